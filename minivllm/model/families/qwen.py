"""The Qwen families."""

from dataclasses import replace
from typing import Any

from minivllm.errors import InputError
from minivllm.model import names
from minivllm.model.families.llama import llama
from minivllm.model.layer_spec import RecurrentSpec
from minivllm.model.settings import (
    Config,
    read_experts,
    read_int,
    read_layer_types,
    read_windows,
    refuse_unless,
    text_config,
)
from minivllm.model.spec import ModelSpec
from minivllm_kernels.shapes import (
    DeltaHeads,
)


def _qwen(config: Config) -> ModelSpec:
    spec = replace(llama({"max_position_embeddings": 32768, **config}), mlp_bias=False)
    if not config.get("use_sliding_window"):
        return spec
    sliding = range(config.get("max_window_layers", 28), spec.num_layers)
    return replace(spec, windows=read_windows({"sliding_window": 4096, **config}, sliding))


def qwen2(config: Config) -> ModelSpec:
    return replace(_qwen(config), qkv_bias=True, out_bias=False)


def qwen3(config: Config) -> ModelSpec:
    return replace(_qwen({"head_dim": 128, **config}), qk_norm=True)


def qwen3_moe(config: Config) -> ModelSpec:
    refuse_unless(config, "mlp_only_layers", [])
    refuse_unless(config, "decoder_sparse_step", 1)
    expert_size = read_int(config, "moe_intermediate_size")
    experts = read_experts(
        config, "num_experts" if "num_experts" in config else "num_local_experts"
    )
    return replace(
        _qwen({**config, "max_window_layers": 0, "intermediate_size": expert_size}),
        names=names.QWEN3_MOE,
        qk_norm=True,
        experts=replace(experts, normalise=bool(config.get("norm_topk_prob"))),
    )


_QWEN3_5_DEFAULTS: dict[str, Any] = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "max_position_embeddings": 32768,
}


def qwen3_5_text(config: Config) -> ModelSpec:
    """Most layers are Gated DeltaNet. For text, its multimodal RoPE is the plain one."""
    refuse_unless(config, "attn_output_gate", True)
    refuse_unless(config, "output_gate_type", "swish", "silu")
    spec = llama({**_QWEN3_5_DEFAULTS, **config}, partial_rope=True)
    period = read_int(config, "full_attention_interval", 4)
    kinds = "linear_attention", "full_attention"
    default = (kinds[(i + 1) % period == 0] for i in range(spec.num_layers))
    layer_types = read_layer_types(config, default, *kinds)
    delta = DeltaHeads(
        key_heads=read_int(config, "linear_num_key_heads", 16),
        value_heads=read_int(config, "linear_num_value_heads", 32),
        key_size=read_int(config, "linear_key_head_dim", 128),
        value_size=read_int(config, "linear_value_head_dim", 128),
    )
    if delta.value_heads % delta.key_heads:
        raise InputError("linear_num_value_heads must be a multiple of linear_num_key_heads.")
    layers = frozenset(i for i, kind in enumerate(layer_types) if kind == "linear_attention")
    taps = read_int(config, "linear_conv_kernel_dim", 4)
    return replace(
        spec,
        names=names.QWEN3_5,
        qk_norm=True,
        norm_offset=1,
        attention_gates=True,
        recurrent=RecurrentSpec(layers, delta.qkv_width, taps, delta) if layers else None,
    )


def qwen3_5_moe_text(config: Config) -> ModelSpec:
    refuse_unless(config, "mlp_only_layers", [])
    shared_size = read_int(config, "shared_expert_intermediate_size")
    return replace(
        qwen3_5_text({**config, "intermediate_size": read_int(config, "moe_intermediate_size")}),
        names=names.QWEN3_5_MOE,
        experts=replace(read_experts(config, "num_experts"), shared_size=shared_size),
    )


def qwen3_5(config: Config) -> ModelSpec:
    spec = qwen3_5_text(text_config(config))
    return replace(spec, names=names.with_vision(spec.names))


def qwen3_5_moe(config: Config) -> ModelSpec:
    spec = qwen3_5_moe_text(text_config(config))
    return replace(spec, names=names.with_vision(spec.names))
