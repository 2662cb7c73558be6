"""GPT-2 and OPT, which have LayerNorm and learned positions."""

from dataclasses import replace

from minivllm.errors import InputError
from minivllm.model import names
from minivllm.model.settings import (
    Config,
    read_activation,
    read_float,
    read_int,
    refuse_unless,
)
from minivllm.model.spec import ModelSpec
from minivllm_kernels.shapes import (
    Heads,
)


def gpt2(config: Config) -> ModelSpec:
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


def opt(config: Config) -> ModelSpec:
    """GPT-2 under other names. OPT-350M norms after each half, and has a narrow embedding."""
    refuse_unless(config, "_remove_final_layer_norm", False)
    for key in ("layer_norm_elementwise_affine", "enable_bias"):
        refuse_unless(config, key, True)
    sizes = {key: read_int(config, opt_key) for key, opt_key in _GPT2_TO_OPT_KEYS.items()}
    spec = gpt2({"activation_function": "relu", **config, **sizes})
    width = read_int(config, "word_embed_proj_dim", spec.hidden_size)
    return replace(
        spec,
        names=names.OPT,
        position_offset=2,
        post_norm=not config.get("do_layer_norm_before", True),
        embedding_size=None if width == spec.hidden_size else width,
    )
