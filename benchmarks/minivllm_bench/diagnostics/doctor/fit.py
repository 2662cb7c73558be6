"""Whether a model fits, worked out from its config.json by the rules that the engine follows.

Of a model that is divided among ranks, it is the largest shard that must fit.
"""

from typing import Any

import torch

from minivllm.config.engine_config import EngineConfig
from minivllm.engine.create import create_scheduler
from minivllm.engine.length_history import resolve_block_size
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.scheme import weight_bytes
from minivllm.loader.weights import DTYPES, dtype_name
from minivllm.model.shard import ParallelLayout
from minivllm.model.spec import ModelSpec
from minivllm.runtime import memory
from minivllm.runtime.resolve import choose_precision, max_model_len, token_budget
from minivllm_bench.diagnostics.doctor.findings import Finding, from_error, warning
from minivllm_kernels.interface import Backend

SAMPLING_COPIES = 10  # Of the logits, that a GPU's sort for top-p holds at once.


def check_fit(config: EngineConfig, ops: Backend) -> tuple[dict[str, Any], list[Finding]]:
    block_size = resolve_block_size(config)
    checkpoint, device = Checkpoint.configured(config), ops.device
    (layout := ParallelLayout.of(config)).check(checkpoint.spec)
    shards = (layout.shard(checkpoint.spec, rank).spec for rank in range(layout.world_size))
    spec, max_len = (
        max(shards, key=lambda one: one.parameters),
        max_model_len(config, checkpoint),
    )
    stored = DTYPES.get(checkpoint.declared_dtype, torch.float32)
    ops, dtype, cache_dtype = choose_precision(config, ops, stored, checkpoint.scheme(config))
    weights = weight_bytes(spec, dtype.itemsize, scheme := checkpoint.scheme(config))
    step = _step_bytes(spec, config, ops, dtype)
    block_bytes = spec.cache_layout(config, block_size, cache_dtype.itemsize).all_groups_bytes
    free = memory.free_memory(device)
    fit = {
        "model_id": config.model,
        "parameters": spec.parameters,
        "dtype": scheme.format if scheme else dtype_name(dtype),
        "max_model_len": max_len,
        "free_bytes": free,
        "weight_bytes": weights,
        "step_bytes": step,
        "kv_bytes_per_token": block_bytes / block_size,
        "most_kv_tokens": max(0, free - weights - step) // block_bytes * block_size,
    }
    try:
        memory.check_weights_fit(weights, device)
        default = memory.default_pool_bytes(config, device, free - weights, weights, step)
        blocks = memory.count_blocks(config, device, free - weights, block_bytes, default)
    except MemoryError as error:
        return fit | {"fits": False, "kv_tokens": 0}, [from_error(str(error))]
    tokens, found = blocks * block_size, []
    cache = checkpoint.spec.cache_layout(config, block_size, cache_dtype.itemsize)
    scheduler = create_scheduler(config, spec, cache, blocks, token_budget(config, device))
    capacity = scheduler.kv.capacity
    if capacity + 1 < max_len:
        flag = "--kv-cache-memory" if device.type == "cpu" else "--gpu-memory-utilization"
        found.append(
            warning(
                f"The KV pool holds {capacity:,} tokens, less than one sequence of {max_len:,}.",
                f"Raise {flag} if you need longer ones.",
            )
        )
    return fit | {"fits": True, "kv_tokens": tokens}, found


def _step_bytes(spec: ModelSpec, config: EngineConfig, ops: Backend, dtype: torch.dtype) -> int:
    """An estimate. On a GPU the engine measures it as it starts."""
    budget = token_budget(config, ops.device)
    width = 4 * spec.hidden_size + (2 + spec.gated) * spec.mlp_size
    logits = 4 * min(config.max_num_seqs, budget) * spec.vocab_size
    copies = 2 if ops.capabilities.graphs == "cpu" else SAMPLING_COPIES
    return budget * width * ops.activation_dtype(dtype).itemsize + copies * logits
