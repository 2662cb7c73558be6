"""LFM2: short gated convolutions, with attention in a few layers."""

from dataclasses import replace
from typing import Any

from minivllm.errors import InputError
from minivllm.model import names
from minivllm.model.families.llama import llama
from minivllm.model.layer_spec import RecurrentSpec
from minivllm.model.settings import (
    Config,
    read_int,
    read_layer_types,
)
from minivllm.model.spec import ModelSpec
from minivllm_kernels.shapes import (
    round_up,
)

_DEFAULTS: dict[str, Any] = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "rope_theta": 1e6,
}


def lfm2(config: Config) -> ModelSpec:
    renamed = {
        "intermediate_size": _mlp_size(config),
        "rms_norm_eps": config.get("norm_eps", 1e-5),
        "tie_word_embeddings": config.get("tie_embedding", config.get("tie_word_embeddings", True)),
    }
    spec = llama({**_DEFAULTS, **config, **renamed})
    kinds = "conv", "full_attention"
    attending = config.get("full_attn_idxs")
    default = (kinds[attending is None or i in attending] for i in range(spec.num_layers))
    layer_types = read_layer_types(config, default, *kinds)
    recurrent = RecurrentSpec(
        layers=frozenset(i for i, kind in enumerate(layer_types) if kind == "conv"),
        channels=spec.hidden_size,
        taps=read_int(config, "conv_L_cache", 3),
        bias=bool(config.get("conv_bias")),
    )
    if recurrent.taps < 2:
        raise InputError("conv_L_cache must be at least 2.")
    return replace(
        spec, names=names.LFM2, qk_norm=True, recurrent=recurrent if recurrent.layers else None
    )


def _mlp_size(config: Config) -> int:
    size = read_int(config, "block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if not config.get("block_auto_adjust_ff_dim", True):
        return size
    size = int(2 * size / 3)
    if (multiplier := config.get("block_ffn_dim_multiplier", 1)) is None:
        return size
    return round_up(int(multiplier * size), read_int(config, "block_multiple_of", 256))
