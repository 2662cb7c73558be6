"""Reads the settings of config.json that several families have."""

from collections.abc import Iterable, Mapping
from typing import Any

from minivllm.errors import InputError
from minivllm.model.spec import RopeSpec
from minivllm.utils.options import Kind, check, integer, number
from minivllm_kernels.shapes import Activation

Config = Mapping[str, Any]

POSITIVE = number(0, above=True)
# The settings that each kind of RoPE cannot do without.
_TRAINED = "original_max_position_embeddings"
_ROPE_KINDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _TRAINED),
    "yarn": ("factor", _TRAINED),
    "longrope": ("factor", _TRAINED),
}
_FACTORS = Kind("a list of numbers above 0", lambda values: list(map(POSITIVE.convert, values)))
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def count(config: Config, key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if value is None:
        raise InputError(f"{key} is missing.")
    return int(check(key, value, integer(1)))


def refuse_unless(config: Config, key: str, *allowed: Any) -> None:
    if config.get(key) is not None and config[key] not in allowed:
        raise InputError(f"{key} {config[key]!r} is not supported. Choose another model.")


def activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise InputError(
            f"The activation {name!r} is not supported: only {', '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS[name]


def windows(config: Config, layers: Iterable[int]) -> dict[int, int]:
    """`layers` are those that slide, unless the config lists each layer's type."""
    if config.get("sliding_window") is None:
        return {}
    if kinds := config.get("layer_types"):
        for kind in kinds:
            refuse_unless(
                {"layer_types": kind}, "layer_types", "sliding_attention", "full_attention"
            )
        layers = [index for index, kind in enumerate(kinds) if kind == "sliding_attention"]
    return dict.fromkeys(layers, count(config, "sliding_window"))


def rope(config: Config, positions: int, head_size: int) -> RopeSpec:
    """Older files have rope_theta and rope_scaling; newer ones have rope_parameters."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    settings = {
        "rope_theta": config.get("rope_theta", 10000.0),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        _TRAINED: positions,
    } | dict(given)
    kind = settings.get("rope_type", settings.get("type", "default"))
    if kind not in _ROPE_KINDS:
        raise InputError(f"RoPE type {kind!r} is not supported: only {', '.join(_ROPE_KINDS)}.")
    if settings["partial_rotary_factor"] not in (None, 1):
        raise InputError("RoPE over part of a head (partial_rotary_factor) is not supported.")
    if kind == "longrope":
        settings[_TRAINED] = count(config, _TRAINED, settings[_TRAINED])
        settings["factor"] = settings.get("factor") or positions / settings[_TRAINED]
        for key in ("short_factor", "long_factor"):
            if len(check(f"RoPE's {key}", settings.get(key), _FACTORS)) != head_size // 2:
                raise InputError(f"RoPE's {key} must have {head_size // 2} numbers.")
    for key in ("rope_theta", *_ROPE_KINDS[kind]):
        check(f"RoPE's {key}", settings.get(key), POSITIVE)
    return RopeSpec(kind, settings["rope_theta"], settings)
