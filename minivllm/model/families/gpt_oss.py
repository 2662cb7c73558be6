"""gpt-oss: attention sinks, local and global layers in turn, and experts with biases."""

from dataclasses import replace
from typing import Any

from minivllm.model import names
from minivllm.model.families.llama import llama
from minivllm.model.settings import (
    ORIGINAL_LEN,
    Config,
    read_experts,
    read_windows,
    refuse_unless,
)
from minivllm.model.spec import ModelSpec
from minivllm_kernels.shapes import (
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
)

_DEFAULTS: dict[str, Any] = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "sliding_window": 128,
    "attention_bias": True,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "rope_theta": 150000.0,
    "num_experts_per_tok": 4,
}
_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL_LEN: 4096}


def gpt_oss(config: Config) -> ModelSpec:
    config = {**_DEFAULTS, **config, "rope_parameters": config.get("rope_parameters") or _ROPE}
    refuse_unless(config, "swiglu_alpha", SWIGLU_ALPHA)
    refuse_unless(config, "swiglu_limit", SWIGLU_LIMIT)
    spec = llama(config)
    return replace(
        spec,
        names=names.GPT_OSS,
        windows=read_windows(config, range(0, spec.num_layers, 2)),
        activation="swiglu_oai",
        mlp_bias=True,
        experts=replace(read_experts(config, "num_local_experts"), router_bias=True),
    )
