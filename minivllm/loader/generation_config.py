"""A model's own sampling defaults, under the names of `SamplingParams`."""

from typing import Any

from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.records.record import read_json
from minivllm.sampling_params import SamplingParams

_FROM_TRANSFORMERS = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")},
    "max_new_tokens": "max_tokens",
}
_FROM_GGUF = {
    **{name: name for name in ("top_k", "top_p", "min_p")},
    "temp": "temperature",
    "penalty_repeat": "repetition_penalty",
}


def read_sampling_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    """From generation_config.json, or from a GGUF file's `general.sampling` keys."""
    if gguf := checkpoint.gguf:
        found = {n: gguf.file.get(f"general.sampling.{key}", None) for key, n in _FROM_GGUF.items()}
    else:
        path = checkpoint.folder / "generation_config.json"
        settings = read_json(path) if path.is_file() else {}
        found = {name: settings.get(key) for key, name in _FROM_TRANSFORMERS.items()}
        if settings.get("do_sample") is False:
            found["temperature"] = 0
    return {name: value for name, value in found.items() if value is not None}


def checked_sampling_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    defaults = read_sampling_defaults(checkpoint)
    try:
        SamplingParams(**defaults)
    except InputError as error:
        advice = "Drop --generation-config auto."
        raise InputError(f"In {checkpoint.name}'s sampling defaults, {error} {advice}") from None
    return defaults
