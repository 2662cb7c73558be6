"""Llama, and the families that change little of it."""

from dataclasses import replace
from typing import Any

from minivllm.errors import InputError
from minivllm.model import names
from minivllm.model.settings import (
    ORIGINAL_LEN,
    Config,
    read_activation,
    read_experts,
    read_float,
    read_int,
    read_rope,
    read_windows,
    refuse_unless,
    text_config,
)
from minivllm.model.spec import ModelSpec
from minivllm_kernels.shapes import (
    Heads,
)


def llama(config: Config, partial_rope: bool = False) -> ModelSpec:
    hidden = read_int(config, "hidden_size")
    num_heads = read_int(config, "num_attention_heads")
    num_kv_heads = read_int(config, "num_key_value_heads", num_heads)
    heads = Heads(num_heads, num_kv_heads, read_int(config, "head_dim", hidden // num_heads))
    if heads.query % heads.kv or heads.size % 2:
        raise InputError("Heads must have an even size, and divide evenly among the KV heads.")
    positions = read_int(config, "max_position_embeddings", 2048)
    rope = read_rope(config, positions, heads.size, partial_rope)
    original_len = rope.scaling[ORIGINAL_LEN]
    if rope.kind in ("yarn", "linear"):  # Configs often add these and leave the old limit.
        positions = max(positions, int(rope.scaling["factor"] * original_len))
    return ModelSpec(
        family="llama",
        names=names.LLAMA,
        vocab_size=read_int(config, "vocab_size"),
        hidden_size=hidden,
        mlp_size=read_int(config, "intermediate_size"),
        num_layers=read_int(config, "num_hidden_layers"),
        heads=heads,
        max_positions=positions,
        default_len=min(original_len, positions) if rope.kind == "longrope" else None,
        rope=rope,
        attention_scale=heads.size**-0.5,
        activation=read_activation(config.get("hidden_act", "silu")),
        gated=True,
        norm_eps=read_float(config, "rms_norm_eps", 1e-6),
        qkv_bias=bool(config.get("attention_bias")),
        out_bias=bool(config.get("attention_bias")),
        mlp_bias=bool(config.get("mlp_bias")),
        tied=bool(config.get("tie_word_embeddings")),
    )


def sliding_llama(config: Config, partial_rope: bool = False) -> ModelSpec:
    spec = replace(llama(config, partial_rope), qkv_bias=False, out_bias=False, mlp_bias=False)
    return replace(spec, windows=read_windows(config, range(spec.num_layers)))


def mistral(config: Config) -> ModelSpec:
    return sliding_llama({"sliding_window": 4096, "num_key_value_heads": 8, **config})


def phi3(config: Config) -> ModelSpec:
    config = {"rms_norm_eps": 1e-5, **config, "layer_types": None}
    for key in ("rope_scaling", "rope_parameters"):
        rope = config.get(key) or {}
        if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # LongRoPE's early names.
            config[key] = {**rope, "rope_type": "longrope"}
    return replace(sliding_llama(config, partial_rope=True), names=names.PHI3)


def mixtral(config: Config) -> ModelSpec:
    spec = sliding_llama({"rms_norm_eps": 1e-5, "rope_theta": 1e6, **config, "layer_types": None})
    count_key = "num_experts" if "num_experts" in config else "num_local_experts"
    return replace(spec, names=names.MIXTRAL, experts=read_experts(config, count_key))


def idefics3(config: Config) -> ModelSpec:
    text = config.get("text_config") or {}
    refuse_unless(text, "model_type", "llama")
    tied = bool(config.get("tie_word_embeddings"))
    image_token = read_int(config, "image_token_id")
    return replace(llama(text), names=names.IDEFICS3, tied=tied, image_token=image_token)


_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    ORIGINAL_LEN: 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def ministral3(config: Config) -> ModelSpec:
    defaults = {"head_dim": 128, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}
    rope = config.get("rope_parameters") or _MINISTRAL3_ROPE
    return sliding_llama({**defaults, **config, "rope_parameters": rope, "layer_types": None})


def mistral3(config: Config) -> ModelSpec:
    """Ministral 3 or Mistral Small, with a vision tower."""
    text = text_config(config, tied=True)
    refuse_unless(text, "model_type", "ministral3", "mistral")
    read = ministral3 if text.get("model_type") == "ministral3" else mistral
    return replace(read(text), names=names.with_vision(names.LLAMA))


def smollm3(config: Config) -> ModelSpec:
    """Some layers have no RoPE. Despite its name, `no_rope_layers` has a 1 for those that do."""
    config = {"rope_theta": 2e6, "num_key_value_heads": 4, "tie_word_embeddings": True, **config}
    spec = llama(config)
    layers = range(spec.num_layers)
    period = read_int(config, "no_rope_layer_interval", 4)
    has_rope = config.get("no_rope_layers") or [(i + 1) % period for i in layers]
    if len(has_rope) < spec.num_layers:
        raise InputError(f"no_rope_layers lists {len(has_rope)} of the {spec.num_layers} layers.")
    without = [i for i in layers if not has_rope[i]]
    windows = read_windows(config, without) if config.get("use_sliding_window") else {}
    return replace(spec, own_ropes=dict.fromkeys(without), windows=windows)


def granite(config: Config) -> ModelSpec:
    return replace(
        llama(config),
        attention_scale=read_float(config, "attention_multiplier", 1),
        embedding_scale=read_float(config, "embedding_multiplier", 1),
        residual_scale=read_float(config, "residual_multiplier", 1),
        logit_scale=1 / read_float(config, "logits_scaling", 1),
    )


def olmo3(config: Config) -> ModelSpec:
    """It norms each update and not its input. Only the global layers' RoPE is scaled."""
    config = {"rope_theta": 5e5, "rms_norm_eps": 1e-5, "sliding_window": 4096, **config}
    by_type = config.get("rope_parameters") or {}
    spec = llama(config | {"rope_parameters": by_type.get("full_attention")})
    local = {
        "rope_theta": config["rope_theta"],
        "rope_parameters": by_type.get("sliding_attention"),
    }
    windows = read_windows(config, (i for i in range(spec.num_layers) if (i + 1) % 4))
    return replace(
        spec,
        names=names.OLMO3,
        windows=windows,
        own_ropes=dict.fromkeys(windows, read_rope(local, spec.max_positions, spec.heads.size)),
        qk_norm=True,
        qk_norm_across_heads=True,
    )


_GLM4_DEFAULTS: dict[str, Any] = {
    "num_key_value_heads": 2,
    "head_dim": 128,
    "partial_rotary_factor": 0.5,
    "attention_bias": True,
    "rms_norm_eps": 1.5625e-07,
    "max_position_embeddings": 131072,
}


def glm4(config: Config) -> ModelSpec:
    spec = llama({**_GLM4_DEFAULTS, **config}, partial_rope=True)
    assert spec.rope
    return replace(
        spec, names=names.GLM4, out_bias=False, rope=replace(spec.rope, interleaved=True)
    )
