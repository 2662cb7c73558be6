"""Reads the settings of config.json that several families share."""

from collections.abc import Iterable, Mapping
from typing import Any

from minivllm.errors import InputError
from minivllm.model.layer_spec import ExpertsSpec, RopeSpec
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
    "proportional": (),
}
_POSITIVE = number(0, above=True)
_FACTORS = OptionType(
    "a list of numbers above 0", lambda values: list(map(_POSITIVE.convert, values))
)
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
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


def read_layer_types(config: Config, default: Iterable[str], *known: str) -> list[str]:
    """The type of each layer. The config's list may be longer, if it was cut to fewer layers."""
    num_layers = read_int(config, "num_hidden_layers")
    layer_types = list(config.get("layer_types") or default)[:num_layers]
    if len(layer_types) < num_layers:
        raise InputError(f"layer_types lists {len(layer_types)} of the {num_layers} layers.")
    for kind in layer_types:
        if kind not in known:
            raise InputError(f"layer_types {kind!r} is not supported. Choose another model.")
    return layer_types


def read_experts(
    config: Config, count_key: str, chosen_key: str = "num_experts_per_tok"
) -> ExpertsSpec:
    count = read_int(config, count_key)
    top_k = read_int(config, chosen_key)
    if top_k > count:
        raise InputError(f"{chosen_key} is {top_k}, but there are only {count} experts.")
    return ExpertsSpec(count, top_k, normalise=True)


def text_config(config: Config, tied: bool = False) -> Config:
    """The language model of a checkpoint that also has vision or audio, which we leave out."""
    text = config.get("text_config") or {}
    # Either level may say that the head is tied. If one is stored anyway, the loader uses it.
    flags = [
        level["tie_word_embeddings"] for level in (config, text) if "tie_word_embeddings" in level
    ]
    return {**text, "tie_word_embeddings": any(flags) if flags else tied}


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


def read_rope(
    config: Config, max_positions: int, head_size: int, may_be_partial: bool = False
) -> RopeSpec:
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
    share = check("partial_rotary_factor", params["partial_rotary_factor"] or 1, number(0, 1))
    size = head_size if kind == "proportional" else int(head_size * share)
    if size != head_size and not may_be_partial:
        raise InputError("This family has no RoPE over part of a head (partial_rotary_factor).")
    if size % 2 or not size:
        raise InputError(f"partial_rotary_factor leaves RoPE {size} features, and it needs pairs.")
    if kind == "longrope":
        params[ORIGINAL_LEN] = read_int(config, ORIGINAL_LEN, params[ORIGINAL_LEN])
        params["factor"] = params.get("factor") or max_positions / params[ORIGINAL_LEN]
        for key in ("short_factor", "long_factor"):
            if len(check(f"RoPE's {key}", params.get(key), _FACTORS)) != size // 2:
                raise InputError(f"RoPE's {key} must have {size // 2} numbers.")
    for key in ("rope_theta", *_REQUIRED_BY_ROPE_TYPE[kind]):
        check(f"RoPE's {key}", params.get(key), _POSITIVE)
    return RopeSpec(kind, params["rope_theta"], params, None if size == head_size else size)
