"""Reads config.json into a ModelSpec. A family is one function and one table of names."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal

from minivllm.model.spec import ModelSpec, RopeSpec, WeightNames
from minivllm.options import check, integer, number
from minivllm_kernels.shapes import Heads

Config = Mapping[str, Any]

LLAMA_NAMES = WeightNames(
    root="model.",
    embedding="embed_tokens",
    final_norm="norm",
    layer="layers.{}.",
    attention_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    query_norm="self_attn.q_norm",
    key_norm="self_attn.k_norm",
    attention_out="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    mlp_in=("mlp.gate_proj", "mlp.up_proj"),
    mlp_out="mlp.down_proj",
)

GPT2_NAMES = WeightNames(
    root="transformer.",
    embedding="wte",
    position_embedding="wpe",
    final_norm="ln_f",
    layer="h.{}.",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    mlp_in=("mlp.c_fc",),
    mlp_out="mlp.c_proj",
    transposed=True,
)

# The settings that each kind of RoPE cannot do without.
_ROPE_KINDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "original_max_position_embeddings"),
}
_ACTIVATIONS: dict[str, Literal["silu", "gelu_tanh"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_POSITIVE = number(0, above=True)


def read_spec(config: Config) -> ModelSpec:
    family = config.get("model_type")
    if not isinstance(family, str) or family not in _FAMILIES:
        raise ValueError(
            f"The architecture {family!r} is not supported. "
            f"Choose a model whose model_type is one of: {', '.join(_FAMILIES)}."
        )
    for architecture in config.get("architectures") or ():
        if not str(architecture).endswith(("CausalLM", "Model")):
            raise ValueError(f"{architecture} does not generate text. Choose a causal model.")
    return _FAMILIES[family](config)


def _llama(config: Config, positions: int = 2048, head_size: int | None = None) -> ModelSpec:
    hidden, query = _count(config, "hidden_size"), _count(config, "num_attention_heads")
    size = _count(config, "head_dim", head_size or hidden // query)
    heads = Heads(query, _count(config, "num_key_value_heads", query), size)
    if heads.query % heads.kv or heads.size % 2:
        raise ValueError("Heads must have an even size, and divide evenly among the KV heads.")
    positions = _count(config, "max_position_embeddings", positions)
    rope = _rope(config, positions)
    if rope.kind in ("yarn", "linear"):  # Configs add these without raising the limit beside them.
        stretched = rope.scaling["factor"] * rope.scaling["original_max_position_embeddings"]
        positions = max(positions, int(stretched))
    return ModelSpec(
        family=config["model_type"],
        names=LLAMA_NAMES,
        vocab_size=_count(config, "vocab_size"),
        hidden_size=hidden,
        mlp_size=_count(config, "intermediate_size"),
        num_layers=_count(config, "num_hidden_layers"),
        heads=heads,
        max_positions=positions,
        rope=rope,
        attention_scale=heads.size**-0.5,
        activation=_activation(config.get("hidden_act", "silu")),
        gated=True,
        norm_eps=check("rms_norm_eps", config.get("rms_norm_eps", 1e-6), _POSITIVE),
        qkv_bias=bool(config.get("attention_bias")),
        out_bias=bool(config.get("attention_bias")),
        mlp_bias=bool(config.get("mlp_bias")),
        tied=bool(config.get("tie_word_embeddings")),
    )


def _qwen(config: Config, head_size: int | None = None) -> ModelSpec:
    spec = replace(_llama(config, 32768, head_size), mlp_bias=False)
    slides = spec.num_layers > config.get("max_window_layers", 28)
    if kinds := config.get("layer_types"):
        slides = "sliding_attention" in kinds
    if slides and config.get("use_sliding_window"):
        raise ValueError("Sliding-window attention is not supported. Choose a model without it.")
    return spec


def _qwen2(config: Config) -> ModelSpec:
    return replace(_qwen(config), qkv_bias=True, out_bias=False)


def _qwen3(config: Config) -> ModelSpec:
    return replace(_qwen(config, head_size=128), qk_norm=True)


def _gpt2(config: Config) -> ModelSpec:
    if config.get("scale_attn_by_inverse_layer_idx"):
        raise ValueError("scale_attn_by_inverse_layer_idx is not supported. Choose another model.")
    hidden, query = _count(config, "n_embd"), _count(config, "n_head")
    if hidden % (2 * query):
        raise ValueError("n_embd must divide into n_head heads of an even size.")
    return ModelSpec(
        family="gpt2",
        names=GPT2_NAMES,
        vocab_size=_count(config, "vocab_size"),
        hidden_size=hidden,
        mlp_size=_count(config, "n_inner", 4 * hidden),
        num_layers=_count(config, "n_layer"),
        heads=Heads(query, query, hidden // query),
        max_positions=_count(config, "n_positions", 1024),
        rope=None,
        attention_scale=(hidden // query) ** -0.5 if config.get("scale_attn_weights", True) else 1,
        activation=_activation(config.get("activation_function", "gelu_new")),
        gated=False,
        norm_eps=check("layer_norm_epsilon", config.get("layer_norm_epsilon", 1e-5), _POSITIVE),
        layer_norm=True,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        tied=bool(config.get("tie_word_embeddings", True)),
    )


_FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    "llama": _llama,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "gpt2": _gpt2,
}


def _count(config: Config, key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if value is None:
        raise ValueError(f"{key} is missing.")
    return int(check(key, value, integer(1)))


def _activation(name: str) -> Literal["silu", "gelu_tanh"]:
    if name not in _ACTIVATIONS:
        raise ValueError(
            f"The activation {name!r} is not supported: only {', '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS[name]


def _rope(config: Config, positions: int) -> RopeSpec:
    """Older files have rope_theta and rope_scaling; newer ones have rope_parameters."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    settings = {
        "rope_theta": config.get("rope_theta", 10000.0),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "original_max_position_embeddings": positions,
    } | dict(given)
    kind = settings.get("rope_type", settings.get("type", "default"))
    if kind not in _ROPE_KINDS:
        raise ValueError(f"RoPE type {kind!r} is not supported: only {', '.join(_ROPE_KINDS)}.")
    if settings["partial_rotary_factor"] not in (None, 1):
        raise ValueError("RoPE over part of a head (partial_rotary_factor) is not supported.")
    for key in ("rope_theta", *_ROPE_KINDS[kind]):
        check(f"RoPE's {key}", settings.get(key), _POSITIVE)
    return RopeSpec(kind, settings["rope_theta"], settings)
