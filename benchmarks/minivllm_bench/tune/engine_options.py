"""What a tuner does with each engine option. One that is not listed reaches the calibration."""

from typing import Any

from minivllm.config.engine_config import EngineConfig

# These choose the steps, and not what a step costs. So one cost model serves all their values.
SCHEDULING = (
    *("block_size", "length_history", "max_model_len", "kv_cache_memory", "num_kv_blocks"),
    *("scheduling_policy", "ageing_seconds", "max_num_seqs", "max_num_batched_tokens"),
    *("enable_prefix_caching", "eviction_policy", "swap_space", "swap_dir", "seed"),
    "mamba_block_size",
)
# The simulator has one device and no drafts.
UNSIMULATED = (
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
    *("enable_expert_parallel", "distributed_executor_backend", "ray_address", "worker_timeout"),
    *("kv_store", "kv_store_timeout", "speculative_model", "num_speculative_tokens"),
)
# These change the steps themselves, so a prediction without them says nothing of the deployment.
REFUSED = ("kv_store", "speculative_model")


def calibrated_options(config: EngineConfig) -> dict[str, Any]:
    """The options that a cost model is measured with, besides the model. Defaults are left out."""
    others = ("model", *SCHEDULING, *UNSIMULATED)
    return {name: value for name, value in config.changes().items() if name not in others}


def unsimulated_options(config: EngineConfig) -> list[str]:
    return [name for name in config.changes() if name in UNSIMULATED]


def as_flags(names: list[str]) -> str:
    return ", ".join("--" + name.replace("_", "-") for name in names)
