"""Starts an engine whose work depends on nothing but its options, and records its counts."""

import logging
from dataclasses import replace
from typing import Any

from minivllm.config.engine_config import EngineConfig
from minivllm.engine.create import open_checkpoint
from minivllm.engine.length_history import resolve_block_size
from minivllm.errors import InputError
from minivllm.records.environment import hardware
from minivllm.records.record import Record, new_record
from minivllm.utils.progress import progress
from minivllm_bench.harness import session
from minivllm_bench.harness.worker_process import WorkerProcess
from minivllm_bench.workloads.options import WorkloadOptions
from minivllm_bench.workloads.workload import WorkloadSource

logger = logging.getLogger("minivllm.bench")

HANDLER = "minivllm_bench.suites.counts.engine:CountingEngine"
POOL_BYTES = 1 << 30  # The engine's own default follows the free memory.


def with_defaults(flags: dict[str, Any]) -> WorkloadOptions:
    """A short workload, in which later requests find the earlier ones' prefix in the cache."""
    defaults: dict[str, Any] = {"num_prompts": 8}
    if "trace" not in flags:
        defaults["output_len"] = 16
    if not flags.keys() & {"trace", "prompts", "input_len", "prefix_len"}:
        defaults |= {"input_len": 128, "prefix_len": 64}
    return WorkloadOptions(**defaults | flags)


def run_counts(config: EngineConfig, options: WorkloadOptions, label: str | None = None) -> Record:
    config = _repeatable(config)
    source = WorkloadSource(options, config, config.seed)
    open_checkpoint(config)  # A mistake is reported before the wait for torch.
    # In a new process with a fixed seed, every cache starts empty and every set has one order.
    with WorkerProcess("minivllm", HANDLER, environment={"PYTHONHASHSEED": "0"}) as engine:
        info = engine.info = engine.call("start", options=config.changes())
        task = session.prepare(source, [engine.info], objectives={})
        logger.info("Counting %s on the %s.", task.describe(), info["setting"])
        with progress("Counting", unit="tokens") as report:
            limit = options.max_concurrency
            counts = engine.call("count", report, jobs=task.jobs, max_concurrency=limit)
    return new_record(
        "bench.counts",
        label=label,
        model_id=config.model,
        setting=info["setting"],
        options=info["options"],
        versions=info["versions"],
        hardware=hardware(None if info["options"]["device"] == "cpu" else info["kernels"]),
        workload=task.workload.describe(),
        counts=counts,
    )


def _repeatable(config: EngineConfig) -> EngineConfig:
    if config.has_workers:
        raise InputError(
            "bench counts sees only one process. Drop --tensor-parallel-size, "
            "--pipeline-parallel-size, --data-parallel-size and --distributed-executor-backend."
        )
    if config.kv_store:
        raise InputError("A store's hits depend on time, so counts would vary. Drop --kv-store.")
    if config.compile:
        raise InputError("bench counts cannot see the kernels of torch.compile. Drop --compile.")
    if config.num_kv_blocks is None and config.kv_cache_memory is None:
        config = replace(config, kv_cache_memory=POOL_BYTES)
    # A run that added to the history could change the next one's block size.
    return replace(config, block_size=resolve_block_size(config), length_history=None)
