"""DeepSeek-V3's layout: latent attention, and routed and shared experts after dense layers."""

import math
from dataclasses import replace

from minivllm.errors import InputError
from minivllm.model import names
from minivllm.model.families.llama import llama
from minivllm.model.layer_spec import ExpertsSpec, LatentSpec, RopeSpec
from minivllm.model.settings import (
    Config,
    read_experts,
    read_float,
    read_int,
    refuse_unless,
)
from minivllm.model.spec import ModelSpec
from minivllm_kernels.shapes import (
    LatentHeads,
)


def deepseek_v3(config: Config) -> ModelSpec:
    refuse_unless(config, "scoring_func", "sigmoid")
    refuse_unless(config, "topk_method", "noaux_tc")
    refuse_unless(config, "moe_layer_freq", 1)
    has_query_rank = config.get("q_lora_rank", True) is not None
    latent = LatentSpec(
        query_rank=read_int(config, "q_lora_rank", 1536) if has_query_rank else None,
        kv_rank=read_int(config, "kv_lora_rank", 512),
        plain_size=read_int(config, "qk_nope_head_dim", 128),
        rope_size=read_int(config, "qk_rope_head_dim", 64),
        value_size=read_int(config, "v_head_dim", 128),
    )
    as_llama = {"head_dim": latent.rope_size, "num_key_value_heads": 1}
    spec = llama({"max_position_embeddings": 4096, **config, **as_llama})
    assert spec.rope
    interleaved = bool(config.get("rope_interleave", True))
    num_dense = min(config.get("first_k_dense_replace", 3) or 0, spec.num_layers)
    spec = replace(
        spec,
        names=names.DEEPSEEK_V3,
        heads=LatentHeads(spec.heads.query, 1, latent.cached_size),
        latent=latent,
        rope=replace(spec.rope, size=latent.rope_size, interleaved=interleaved),
        attention_scale=latent.query_size**-0.5 * _yarn_scale(spec.rope) ** 2,
    )
    expert_size = read_int(config, "moe_intermediate_size")
    return replace(
        spec,
        mlp_size=expert_size,
        dense_sizes=dict.fromkeys(range(num_dense), spec.mlp_size),
        experts=_experts(config, expert_size),
    )


def _yarn_scale(rope: RopeSpec) -> float:
    """RoPE's table scales only the features that it turns, so this one scales the whole score."""
    if rope.kind == "default" or not rope.scaling.get("mscale_all_dim"):
        return 1
    return 1 + 0.1 * rope.scaling["mscale_all_dim"] * math.log(max(rope.scaling["factor"], 1))


def _experts(config: Config, expert_size: int) -> ExpertsSpec:
    experts = replace(
        read_experts(config, "n_routed_experts"),
        normalise=bool(config.get("norm_topk_prob", True)),
        groups=read_int(config, "n_group", 8),
        chosen_groups=read_int(config, "topk_group", 4),
        scale=read_float(config, "routed_scaling_factor", 2.5),
        shared_size=expert_size * (config.get("n_shared_experts", 1) or 0),
    )
    group_size, remainder = divmod(experts.count, experts.groups)
    if remainder or group_size < 2:
        raise InputError("n_routed_experts must divide into n_group groups of at least two.")
    if not experts.chosen <= experts.chosen_groups * group_size <= experts.count:
        raise InputError(
            "topk_group must be at most n_group, and hold num_experts_per_tok experts."
        )
    return experts
