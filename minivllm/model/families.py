"""Reads config.json into a ModelSpec. A family is one function, and one table in names.py."""

from collections.abc import Callable
from dataclasses import replace

from minivllm.errors import InputError
from minivllm.model import names, settings
from minivllm.model.settings import POSITIVE, Config, count, refuse_unless
from minivllm.model.spec import ExpertsSpec, ModelSpec
from minivllm.utils import entry_points
from minivllm.utils.options import check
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
    hidden, query = count(config, "hidden_size"), count(config, "num_attention_heads")
    heads = Heads(
        query,
        count(config, "num_key_value_heads", query),
        count(config, "head_dim", hidden // query),
    )
    if heads.query % heads.kv or heads.size % 2:
        raise InputError("Heads must have an even size, and divide evenly among the KV heads.")
    positions = count(config, "max_position_embeddings", 2048)
    rope = settings.rope(config, positions, heads.size)
    trained = rope.scaling["original_max_position_embeddings"]
    if rope.kind in ("yarn", "linear"):  # Configs add these without raising the limit beside them.
        positions = max(positions, int(rope.scaling["factor"] * trained))
    return ModelSpec(
        family="llama",
        names=names.LLAMA,
        vocab_size=count(config, "vocab_size"),
        hidden_size=hidden,
        mlp_size=count(config, "intermediate_size"),
        num_layers=count(config, "num_hidden_layers"),
        heads=heads,
        max_positions=positions,
        default_len=min(trained, positions) if rope.kind == "longrope" else None,
        rope=rope,
        attention_scale=heads.size**-0.5,
        activation=settings.activation(config.get("hidden_act", "silu")),
        gated=True,
        norm_eps=check("rms_norm_eps", config.get("rms_norm_eps", 1e-6), POSITIVE),
        qkv_bias=bool(config.get("attention_bias")),
        out_bias=bool(config.get("attention_bias")),
        mlp_bias=bool(config.get("mlp_bias")),
        tied=bool(config.get("tie_word_embeddings")),
    )


def _sliding_llama(config: Config) -> ModelSpec:
    spec = replace(llama(config), qkv_bias=False, out_bias=False, mlp_bias=False)
    return replace(spec, windows=settings.windows(config, range(spec.num_layers)))


def _mistral(config: Config) -> ModelSpec:
    return _sliding_llama({"sliding_window": 4096, "num_key_value_heads": 8, **config})


def _phi3(config: Config) -> ModelSpec:
    given = {"rms_norm_eps": 1e-5, **config, "layer_types": None}
    for key in ("rope_scaling", "rope_parameters"):
        rope = given.get(key) or {}
        if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # LongRoPE's first names.
            given[key] = {**rope, "rope_type": "longrope"}
    return replace(_sliding_llama(given), names=names.PHI3)


def _mixtral(config: Config) -> ModelSpec:
    spec = _sliding_llama({"rms_norm_eps": 1e-5, "rope_theta": 1e6, **config, "layer_types": None})
    return replace(spec, names=names.MIXTRAL, experts=_experts(config, normalise=True))


def _experts(config: Config, normalise: bool) -> ExpertsSpec:
    total = count(config, "num_experts" if "num_experts" in config else "num_local_experts")
    if (chosen := count(config, "num_experts_per_tok")) > total:
        raise InputError(f"num_experts_per_tok is {chosen}, and there are {total} experts.")
    return ExpertsSpec(total, chosen, normalise)


def _qwen(config: Config) -> ModelSpec:
    spec = replace(llama({"max_position_embeddings": 32768, **config}), mlp_bias=False)
    if not config.get("use_sliding_window"):
        return spec
    later = range(config.get("max_window_layers", 28), spec.num_layers)
    return replace(spec, windows=settings.windows({"sliding_window": 4096, **config}, later))


def _qwen2(config: Config) -> ModelSpec:
    return replace(_qwen(config), qkv_bias=True, out_bias=False)


def _qwen3(config: Config) -> ModelSpec:
    return replace(_qwen({"head_dim": 128, **config}), qk_norm=True)


def _qwen3_moe(config: Config) -> ModelSpec:
    refuse_unless(config, "mlp_only_layers", [])
    refuse_unless(config, "decoder_sparse_step", 1)
    expert_size = count(config, "moe_intermediate_size")
    return replace(
        _qwen({**config, "max_window_layers": 0, "intermediate_size": expert_size}),
        names=names.QWEN3_MOE,
        qk_norm=True,
        experts=_experts(config, bool(config.get("norm_topk_prob"))),
    )


# The published checkpoints leave out whatever has these values.
_GEMMA3_DEFAULTS = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "hidden_activation": "gelu_pytorch_tanh",
}


def _gemma3_text(given: Config) -> ModelSpec:
    config = _GEMMA3_DEFAULTS | dict(given)
    for key in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
        refuse_unless(config, key, False)
    by_type = given.get("rope_parameters") or {}
    far = {
        "rope_theta": given.get("rope_theta", 1e6),
        "rope_parameters": by_type.get("full_attention"),
    }
    near = {
        "rope_theta": given.get("rope_local_base_freq", 1e4),
        "rope_parameters": by_type.get("sliding_attention"),
    }
    spec = llama(config | far | {"hidden_act": config["hidden_activation"]})
    period = count(config, "sliding_window_pattern", 6)
    windows = settings.windows(config, (i for i in range(spec.num_layers) if (i + 1) % period))
    return replace(
        spec,
        names=names.GEMMA3,
        windows=windows,
        own_ropes=dict.fromkeys(windows, settings.rope(near, spec.max_positions, spec.heads.size)),
        attention_scale=check("query_pre_attn_scalar", config["query_pre_attn_scalar"], POSITIVE)
        ** -0.5,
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
    tied, image_token = bool(config.get("tie_word_embeddings")), count(config, "image_token_id")
    return replace(llama(text), names=names.IDEFICS3, tied=tied, image_token=image_token)


def _gpt2(config: Config) -> ModelSpec:
    refuse_unless(config, "scale_attn_by_inverse_layer_idx", False)
    hidden, query = count(config, "n_embd"), count(config, "n_head")
    if hidden % (2 * query):
        raise InputError("The hidden size must divide into heads of an even size.")
    return ModelSpec(
        family="gpt2",
        names=names.GPT2,
        fragile_head=True,
        vocab_size=count(config, "vocab_size"),
        hidden_size=hidden,
        mlp_size=count(config, "n_inner", 4 * hidden),
        num_layers=count(config, "n_layer"),
        heads=Heads(query, query, hidden // query),
        max_positions=count(config, "n_positions", 1024),
        rope=None,
        attention_scale=(hidden // query) ** -0.5 if config.get("scale_attn_weights", True) else 1,
        activation=settings.activation(config.get("activation_function", "gelu_new")),
        gated=False,
        norm_eps=check("layer_norm_epsilon", config.get("layer_norm_epsilon", 1e-5), POSITIVE),
        layer_norm=True,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        tied=bool(config.get("tie_word_embeddings", True)),
    )


_OPT_KEYS = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_inner": "ffn_dim",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
}


def _opt(config: Config) -> ModelSpec:
    """Of the published sizes, only 350M has what is refused here."""
    refuse_unless(config, "word_embed_proj_dim", config.get("hidden_size"))
    refuse_unless(config, "_remove_final_layer_norm", False)
    for key in ("do_layer_norm_before", "layer_norm_elementwise_affine", "enable_bias"):
        refuse_unless(config, key, True)
    sizes = {theirs: count(config, own) for theirs, own in _OPT_KEYS.items()}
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
