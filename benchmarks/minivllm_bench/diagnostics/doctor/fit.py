"""Whether a model fits, by the engine's own rules but from config.json alone."""

import torch

from minivllm.config.engine_config import EngineConfig
from minivllm.core.request_factory import RequestFactory
from minivllm.engine.create import create_scheduler
from minivllm.engine.length_history import resolve_block_size
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.scheme import weight_bytes
from minivllm.loader.weights import DTYPES, dtype_name
from minivllm.model.shard import ParallelLayout
from minivllm.model.spec import ModelSpec
from minivllm.records.record import Record
from minivllm.runtime import memory, resolve
from minivllm_bench.diagnostics.doctor.findings import Finding, from_error, warning
from minivllm_kernels.interface import Backend
from minivllm_kernels.reference import ReferenceBackend


def check_fit(config: EngineConfig, ops: Backend) -> tuple[Record, list[Finding]]:
    """If the model is divided among ranks, its largest shard must fit."""
    block_size = resolve_block_size(config)
    checkpoint = Checkpoint.configured(config)
    spec = checkpoint.spec
    parallel = ParallelLayout.of(config)
    parallel.check(spec)
    shards = (parallel.shard(spec, rank) for rank in range(parallel.world_size))
    shard = max(shards, key=lambda shard: shard.spec.parameters)
    max_len = resolve.max_model_len(config, checkpoint)
    scheme = checkpoint.scheme(config)
    stored_dtype = DTYPES.get(checkpoint.declared_dtype, torch.float32)
    ops, dtype, cache_dtype = resolve.choose_precision(config, ops, stored_dtype, scheme)

    layout = spec.cache_layout(config, block_size, cache_dtype.itemsize)
    block_bytes = layout.for_stage(shard.layers, shard.spec.heads).all_groups_bytes
    weights = weight_bytes(shard.spec, dtype.itemsize, scheme)
    step = _estimate_step_bytes(shard.spec, config, ops, dtype)
    free = memory.free_memory(ops.device)
    fit = {
        "model_id": config.model,
        "parameters": shard.spec.parameters,
        "dtype": scheme.format if scheme else dtype_name(dtype),
        "max_model_len": max_len,
        "free_bytes": free,
        "weight_bytes": weights,
        "step_bytes": step,
        "kv_bytes_per_token": block_bytes / block_size,
        "most_kv_tokens": max(0, free - weights - step) // block_bytes * block_size,
    }
    try:
        memory.check_weights_fit(weights, ops.device)
        default = memory.default_pool_bytes(config, ops.device, free - weights, weights, step)
        num_blocks = memory.count_blocks(config, ops.device, free - weights, block_bytes, default)
    except MemoryError as error:
        return fit | {"fits": False, "kv_tokens": 0}, [from_error(error)]

    findings = []
    token_budget = resolve.token_budget(config, ops.device)
    kv = create_scheduler(config, spec, layout, num_blocks, token_budget).kv
    if RequestFactory(kv, spec.vocab_size, max_len).max_len < max_len:
        flag = "--kv-cache-memory" if ops.device.type == "cpu" else "--gpu-memory-utilization"
        what = f"The KV pool holds {kv.capacity:,} tokens, less than one sequence of {max_len:,}."
        findings.append(warning(what, f"Raise {flag} if you need longer sequences."))
    return fit | {"fits": True, "kv_tokens": num_blocks * block_size}, findings


def _estimate_step_bytes(
    spec: ModelSpec, config: EngineConfig, ops: Backend, dtype: torch.dtype
) -> int:
    """The activations and logits of a full step. On a GPU, the engine measures this at startup."""
    num_tokens = resolve.token_budget(config, ops.device)
    width = 4 * spec.hidden_size + (3 if spec.gated else 2) * spec.mlp_size
    logit_bytes = 4 * min(config.max_logit_rows, num_tokens) * spec.vocab_size
    # The reference's sampler sorts the logits for top-p, which holds about ten copies of them.
    num_copies = 10 if type(ops).sample is ReferenceBackend.sample else 2
    return num_tokens * width * ops.activation_dtype(dtype).itemsize + num_copies * logit_bytes
