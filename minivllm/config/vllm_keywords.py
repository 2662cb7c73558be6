"""Keywords of vLLM scripts that are not engine options of ours."""

from collections.abc import Mapping
from typing import Any

from minivllm.errors import InputError
from minivllm.utils.options import refuse_unknown

# Each is ignored if it has one of these values, which ask for nothing that we lack.
_HARMLESS: dict[str, tuple[object, ...]] = {
    "trust_remote_code": (True, False),  # No model that we run needs its repository's code.
    "disable_log_stats": (True, False),
    "distributed_executor_backend": (None,),
    "seed": (None,),
}


def as_engine_options(keywords: Mapping[str, Any]) -> dict[str, Any]:
    options = {
        name: value for name, value in keywords.items() if value not in _HARMLESS.get(name, ())
    }
    speculative = options.pop("speculative_config", None)
    return options | _speculative_options(speculative)


def _speculative_options(config: Mapping[str, Any] | None) -> dict[str, Any]:
    """Translates vLLM's `speculative_config`. The n-gram sizes are ours to choose."""
    if not isinstance(config, Mapping | None):
        raise InputError('speculative_config is a dict, such as {"method": "ngram"}.')
    keys = dict(config or {})
    known = ("method", "model", "num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max")
    refuse_unknown(keys, known, "key of speculative_config")
    method = keys.get("method", "draft_model")
    if keys and not (method == "ngram" or (method == "draft_model" and keys.get("model"))):
        raise InputError('speculative_config needs {"method": "ngram"}, or a draft "model".')
    options = {
        "speculative_model": "ngram" if method == "ngram" else keys.get("model"),
        "num_speculative_tokens": keys.get("num_speculative_tokens"),
    }
    return {name: value for name, value in options.items() if value is not None}
