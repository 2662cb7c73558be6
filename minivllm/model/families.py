"""Reads config.json into a ModelSpec. A family is one function, and one table in names.py."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from minivllm.errors import InputError
from minivllm.model import names
from minivllm.model.settings import (
    ORIGINAL_LEN,
    Config,
    read_activation,
    read_float,
    read_int,
    read_rope,
    read_windows,
    refuse_unless,
)
from minivllm.model.spec import ExpertsSpec, ModelSpec
from minivllm.utils import entry_points
from minivllm_kernels.shapes import Heads


def read_spec(config: Config) -> ModelSpec:
    family = config.get("model_type")
    if not isinstance(family, str) or not (
        family in FAMILIES or family in entry_points.names("families")
    ):
        known = [*FAMILIES, *entry_points.names("families")]
        raise InputError(
            f"The architecture {family!r} is not supported. "
            f"Choose a model whose model_type is one of: {', '.join(known)}."
        )
    for architecture in config.get("architectures") or ():
        if not str(architecture).endswith(("CausalLM", "Model", "ConditionalGeneration")):
            raise InputError(f"{architecture} does not generate text. Choose a causal model.")
    read = FAMILIES.get(family) or entry_points.load("families", family)
    return replace(read(config), family=family)


def llama(config: Config) -> ModelSpec:
    hidden = read_int(config, "hidden_size")
    num_heads = read_int(config, "num_attention_heads")
    num_kv_heads = read_int(config, "num_key_value_heads", num_heads)
    heads = Heads(num_heads, num_kv_heads, read_int(config, "head_dim", hidden // num_heads))
    if heads.query % heads.kv or heads.size % 2:
        raise InputError("Heads must have an even size, and divide evenly among the KV heads.")
    positions = read_int(config, "max_position_embeddings", 2048)
    rope = read_rope(config, positions, heads.size)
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


def _sliding_llama(config: Config) -> ModelSpec:
    spec = replace(llama(config), qkv_bias=False, out_bias=False, mlp_bias=False)
    return replace(spec, windows=read_windows(config, range(spec.num_layers)))


def _mistral(config: Config) -> ModelSpec:
    return _sliding_llama({"sliding_window": 4096, "num_key_value_heads": 8, **config})


def _phi3(config: Config) -> ModelSpec:
    config = {"rms_norm_eps": 1e-5, **config, "layer_types": None}
    for key in ("rope_scaling", "rope_parameters"):
        rope = config.get(key) or {}
        if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # LongRoPE's early names.
            config[key] = {**rope, "rope_type": "longrope"}
    return replace(_sliding_llama(config), names=names.PHI3)


def _mixtral(config: Config) -> ModelSpec:
    spec = _sliding_llama({"rms_norm_eps": 1e-5, "rope_theta": 1e6, **config, "layer_types": None})
    return replace(spec, names=names.MIXTRAL, experts=_experts(config, normalise=True))


def _experts(config: Config, normalise: bool) -> ExpertsSpec:
    count = read_int(config, "num_experts" if "num_experts" in config else "num_local_experts")
    top_k = read_int(config, "num_experts_per_tok")
    if top_k > count:
        raise InputError(f"num_experts_per_tok is {top_k}, but there are only {count} experts.")
    return ExpertsSpec(count, top_k, normalise)


def _qwen(config: Config) -> ModelSpec:
    spec = replace(llama({"max_position_embeddings": 32768, **config}), mlp_bias=False)
    if not config.get("use_sliding_window"):
        return spec
    sliding = range(config.get("max_window_layers", 28), spec.num_layers)
    return replace(spec, windows=read_windows({"sliding_window": 4096, **config}, sliding))


def _qwen2(config: Config) -> ModelSpec:
    return replace(_qwen(config), qkv_bias=True, out_bias=False)


def _qwen3(config: Config) -> ModelSpec:
    return replace(_qwen({"head_dim": 128, **config}), qk_norm=True)


def _qwen3_moe(config: Config) -> ModelSpec:
    refuse_unless(config, "mlp_only_layers", [])
    refuse_unless(config, "decoder_sparse_step", 1)
    expert_size = read_int(config, "moe_intermediate_size")
    return replace(
        _qwen({**config, "max_window_layers": 0, "intermediate_size": expert_size}),
        names=names.QWEN3_MOE,
        qk_norm=True,
        experts=_experts(config, normalise=bool(config.get("norm_topk_prob"))),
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


def _gemma3_text(config: Config) -> ModelSpec:
    """Local layers have a sliding window, and other RoPE settings than the global ones."""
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


def _gemma3(config: Config) -> ModelSpec:
    """The larger sizes come with a vision tower, which we leave out."""
    return replace(_gemma3_text(config.get("text_config") or {}), names=names.GEMMA3_WITH_VISION)


def _idefics3(config: Config) -> ModelSpec:
    text = config.get("text_config") or {}
    refuse_unless(text, "model_type", "llama")
    tied = bool(config.get("tie_word_embeddings"))
    image_token = read_int(config, "image_token_id")
    return replace(llama(text), names=names.IDEFICS3, tied=tied, image_token=image_token)


def _gpt2(config: Config) -> ModelSpec:
    refuse_unless(config, "scale_attn_by_inverse_layer_idx", False)
    hidden = read_int(config, "n_embd")
    num_heads = read_int(config, "n_head")
    head_size = hidden // num_heads
    if hidden % (2 * num_heads):
        raise InputError("The hidden size must divide into heads of an even size.")
    return ModelSpec(
        family="gpt2",
        names=names.GPT2,
        fragile_head=True,
        vocab_size=read_int(config, "vocab_size"),
        hidden_size=hidden,
        mlp_size=read_int(config, "n_inner", 4 * hidden),
        num_layers=read_int(config, "n_layer"),
        heads=Heads(num_heads, num_heads, head_size),
        max_positions=read_int(config, "n_positions", 1024),
        rope=None,
        attention_scale=head_size**-0.5 if config.get("scale_attn_weights", True) else 1,
        activation=read_activation(config.get("activation_function", "gelu_new")),
        gated=False,
        norm_eps=read_float(config, "layer_norm_epsilon", 1e-5),
        layer_norm=True,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        tied=bool(config.get("tie_word_embeddings", True)),
    )


_GPT2_TO_OPT_KEYS = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_inner": "ffn_dim",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
}


def _opt(config: Config) -> ModelSpec:
    """GPT-2 under other names. Of the published sizes, only 350M has a setting refused here."""
    refuse_unless(config, "word_embed_proj_dim", config.get("hidden_size"))
    refuse_unless(config, "_remove_final_layer_norm", False)
    for key in ("do_layer_norm_before", "layer_norm_elementwise_affine", "enable_bias"):
        refuse_unless(config, key, True)
    sizes = {key: read_int(config, opt_key) for key, opt_key in _GPT2_TO_OPT_KEYS.items()}
    spec = _gpt2({"activation_function": "relu", **config, **sizes})
    return replace(spec, names=names.OPT, position_offset=2)


FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    "llama": llama,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "gpt2": _gpt2,
    "mistral": _mistral,
    "opt": _opt,
    "phi3": _phi3,
    "gemma3_text": _gemma3_text,
    "gemma3": _gemma3,
    "mixtral": _mixtral,
    "qwen3_moe": _qwen3_moe,
    "idefics3": _idefics3,
}
