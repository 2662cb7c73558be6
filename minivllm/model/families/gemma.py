"""The Gemma families, whose local layers have a sliding window and a RoPE of their own."""

from dataclasses import replace
from typing import Any

from minivllm.errors import InputError
from minivllm.model import names
from minivllm.model.families.llama import llama
from minivllm.model.settings import (
    Config,
    read_experts,
    read_float,
    read_int,
    read_layer_types,
    read_rope,
    read_windows,
    refuse_unless,
    text_config,
)
from minivllm.model.spec import ModelSpec
from minivllm_kernels.shapes import (
    Heads,
)

# The published checkpoints leave out whatever has these values.
_GEMMA3_DEFAULTS: dict[str, Any] = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "hidden_activation": "gelu_pytorch_tanh",
}


def gemma3_text(config: Config) -> ModelSpec:
    config = _GEMMA3_DEFAULTS | dict(config)
    for key in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
        refuse_unless(config, key, False)
    by_type = config.get("rope_parameters") or {}
    global_rope = {
        "rope_theta": config.get("rope_theta", 1e6),
        "rope_parameters": by_type.get("full_attention"),
    }
    local_rope = {
        "rope_theta": config.get("rope_local_base_freq", 1e4),
        "rope_parameters": by_type.get("sliding_attention"),
    }
    spec = llama(config | global_rope | {"hidden_act": config["hidden_activation"]})
    period = read_int(config, "sliding_window_pattern", 6)
    windows = read_windows(config, (i for i in range(spec.num_layers) if (i + 1) % period))
    rope = read_rope(local_rope, spec.max_positions, spec.heads.size)
    return replace(
        spec,
        names=names.GEMMA3,
        # This family's limit already counts RoPE's factor.
        max_positions=read_int(config, "max_position_embeddings", spec.max_positions),
        scaled_positions=spec.max_positions,
        windows=windows,
        own_ropes=dict.fromkeys(windows, rope),
        attention_scale=read_float(config, "query_pre_attn_scalar", 256) ** -0.5,
        qk_norm=True,
        norm_offset=1,
        embedding_scale=spec.hidden_size**0.5,
    )


def gemma3(config: Config) -> ModelSpec:
    """The larger sizes come with a vision tower, which we leave out."""
    return replace(
        gemma3_text(config.get("text_config") or {}), names=names.with_vision(names.GEMMA3)
    )


_GEMMA4_DEFAULTS: dict[str, Any] = _GEMMA3_DEFAULTS | {
    "vocab_size": 262144,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
}
_GEMMA4_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}


def gemma4_text(config: Config) -> ModelSpec:
    """Global layers have wider heads. The last layers may read the caches of earlier ones."""
    config = _GEMMA4_DEFAULTS | dict(config)
    refuse_unless(config, "use_bidirectional_attention", "vision")
    ropes = config.get("rope_parameters") or _GEMMA4_ROPES
    local = {"rope_parameters": ropes.get("sliding_attention")}
    spec = llama(config | local | {"hidden_act": config["hidden_activation"]})
    kinds = "sliding_attention", "full_attention"
    default = (kinds[(i + 1) % 6 == 0] for i in range(spec.num_layers))
    layer_types = [*read_layer_types(config, default, *kinds)[:-1], "full_attention"]
    global_layers = [i for i, kind in enumerate(layer_types) if kind == "full_attention"]
    heads = _global_heads(config, spec.heads, global_layers)
    rope = read_rope(
        {"rope_parameters": ropes.get("full_attention")}, spec.max_positions, heads.size
    )
    kv_sources = _kv_sources(config, layer_types)
    is_wide = config.get("use_double_wide_mlp")
    per_layer_size = config["hidden_size_per_layer_input"] or 0
    if per_layer_size:
        refuse_unless(config, "vocab_size_per_layer_input", spec.vocab_size)
    has_cap = config.get("final_logit_softcapping") is not None
    spec = replace(
        spec,
        names=names.GEMMA4,
        windows=read_windows(config | {"layer_types": layer_types}, ()),
        own_heads=dict.fromkeys(global_layers, heads),
        own_ropes=dict.fromkeys(global_layers, rope),
        kv_sources=kv_sources,
        keys_as_values=frozenset(global_layers if config.get("attention_k_eq_v") else ()),
        dense_sizes=dict.fromkeys(kv_sources if is_wide else (), 2 * spec.mlp_size),
        per_layer_size=per_layer_size and read_int(config, "hidden_size_per_layer_input"),
        attention_scale=1,
        qk_norm=True,
        value_norm=True,
        embedding_scale=spec.hidden_size**0.5,
        logit_soft_cap=read_float(config, "final_logit_softcapping", 0) if has_cap else None,
    )
    if not config.get("enable_moe_block"):
        return spec
    if spec.dense_sizes:
        raise InputError("use_double_wide_mlp is not supported together with enable_moe_block.")
    experts = read_experts(config, "num_experts", "top_k_experts")
    return replace(
        spec,
        names=names.GEMMA4_MOE,
        mlp_size=read_int(config, "moe_intermediate_size"),
        experts=replace(experts, shared_size=spec.mlp_size),
    )


def _global_heads(config: Config, local: Heads, global_layers: list[int]) -> Heads:
    """The published files have two keys for them, and transformers saves `per_layer_config`."""
    own: dict[str, Any] = {"head_dim": config.get("global_head_dim", 512)}
    if config.get("attention_k_eq_v"):
        own["num_key_value_heads"] = config.get("num_global_key_value_heads")
    if "per_layer_config" in config:
        by_layer = {int(i): keys for i, keys in (config["per_layer_config"] or {}).items() if keys}
        own = by_layer.get(global_layers[0], {})
        expected = dict.fromkeys(global_layers if own else (), own)
        used = {i: keys for i, keys in by_layer.items() if i <= global_layers[-1]}
        if used != expected or own.keys() - {"head_dim", "num_key_value_heads"}:
            raise InputError("per_layer_config may only set the heads of all global layers alike.")
    kv_heads = read_int(own, "num_key_value_heads", local.kv)
    heads = Heads(local.query, kv_heads, read_int(own, "head_dim", local.size))
    if heads.query % heads.kv or heads.size % 2:
        raise InputError("Heads must have an even size, and divide evenly among the KV heads.")
    return heads


def _kv_sources(config: Config, layer_types: list[str]) -> dict[int, int]:
    """Each of the last layers reads the cache of the last earlier layer of its type."""
    first = len(layer_types) - (config.get("num_kv_shared_layers") or 0)
    last_of_type = {kind: i for i, kind in enumerate(layer_types[: max(0, first)])}
    if last_of_type.keys() != set(layer_types):
        raise InputError("num_kv_shared_layers leaves a type of layer with no cache to read.")
    return {i: last_of_type[layer_types[i]] for i in range(first, len(layer_types))}


def gemma4(config: Config) -> ModelSpec:
    spec = gemma4_text(text_config(config, tied=True))
    return replace(spec, names=names.with_vision(spec.names))


def gemma4_unified_text(config: Config) -> ModelSpec:
    defaults = {"sliding_window": 1024, "max_position_embeddings": 262144}
    return gemma4_text({**defaults, **config, "hidden_size_per_layer_input": 0})


def gemma4_unified(config: Config) -> ModelSpec:
    spec = gemma4_unified_text(text_config(config, tied=True))
    return replace(spec, names=names.with_vision(spec.names))
