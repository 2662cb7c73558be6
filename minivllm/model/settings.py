"""Reads the settings of config.json that several families share."""

from collections.abc import Iterable, Mapping
from typing import Any

from minivllm.errors import InputError
from minivllm.model.spec import RopeSpec
from minivllm.utils.options import OptionType, check, integer, number
from minivllm_kernels.shapes import Activation

Config = Mapping[str, Any]

ORIGINAL_LEN = "original_max_position_embeddings"  # The context before RoPE scaling extended it.
_REQUIRED_BY_ROPE_TYPE = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", ORIGINAL_LEN),
    "yarn": ("factor", ORIGINAL_LEN),
    "longrope": ("factor", ORIGINAL_LEN),
}
_POSITIVE = number(0, above=True)
_FACTORS = OptionType(
    "a list of numbers above 0", lambda values: list(map(_POSITIVE.convert, values))
)
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def read_int(config: Config, key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if value is None:
        raise InputError(f"{key} is missing.")
    return int(check(key, value, integer(1)))


def read_float(config: Config, key: str, default: float) -> float:
    return check(key, config.get(key, default), _POSITIVE)


def refuse_unless(config: Config, key: str, *supported: Any) -> None:
    """Refuses a setting that the decoder does not implement. An unset one passes."""
    if config.get(key) is not None and config[key] not in supported:
        raise InputError(f"{key} {config[key]!r} is not supported. Choose another model.")


def read_activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        known = ", ".join(_ACTIVATIONS)
        raise InputError(f"The activation {name!r} is not supported: only {known}.")
    return _ACTIVATIONS[name]


def read_windows(config: Config, sliding_layers: Iterable[int]) -> dict[int, int]:
    """Each sliding layer's window. A config's `layer_types` overrides `sliding_layers`."""
    if config.get("sliding_window") is None:
        return {}
    if layer_types := config.get("layer_types"):
        for kind in layer_types:
            if kind not in ("sliding_attention", "full_attention", None):
                raise InputError(f"layer_types {kind!r} is not supported. Choose another model.")
        sliding_layers = [i for i, kind in enumerate(layer_types) if kind == "sliding_attention"]
    return dict.fromkeys(sliding_layers, read_int(config, "sliding_window"))


def read_rope(config: Config, max_positions: int, head_size: int) -> RopeSpec:
    """Older files have rope_theta and rope_scaling; newer ones have rope_parameters."""
    params = {
        "rope_theta": config.get("rope_theta", 10000.0),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        ORIGINAL_LEN: max_positions,
    }
    params.update(config.get("rope_scaling") or config.get("rope_parameters") or {})
    kind = params.get("rope_type", params.get("type", "default"))
    if kind not in _REQUIRED_BY_ROPE_TYPE:
        known = ", ".join(_REQUIRED_BY_ROPE_TYPE)
        raise InputError(f"RoPE type {kind!r} is not supported: only {known}.")
    if params["partial_rotary_factor"] not in (None, 1):
        raise InputError("RoPE over part of a head (partial_rotary_factor) is not supported.")
    if kind == "longrope":
        params[ORIGINAL_LEN] = read_int(config, ORIGINAL_LEN, params[ORIGINAL_LEN])
        params["factor"] = params.get("factor") or max_positions / params[ORIGINAL_LEN]
        for key in ("short_factor", "long_factor"):
            if len(check(f"RoPE's {key}", params.get(key), _FACTORS)) != head_size // 2:
                raise InputError(f"RoPE's {key} must have {head_size // 2} numbers.")
    for key in ("rope_theta", *_REQUIRED_BY_ROPE_TYPE[kind]):
        check(f"RoPE's {key}", params.get(key), _POSITIVE)
    return RopeSpec(kind, params["rope_theta"], params)
