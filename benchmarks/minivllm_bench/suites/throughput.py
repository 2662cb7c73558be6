"""`bench throughput` and `bench latency`: repeated runs of a workload, beside any baselines."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from minivllm.config.engine_config import EngineConfig
from minivllm.engine.create import open_checkpoint
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.records.record import Record, new_record
from minivllm_bench.harness import results, session
from minivllm_bench.peers.baselines import Baseline, start_peer
from minivllm_bench.workloads.options import DEFAULT_PROMPTS, WorkloadOptions
from minivllm_bench.workloads.workload import WorkloadSource

logger = logging.getLogger("minivllm.bench")

LATENCY_PERCENTILES = (10, 25, 50, 75, 90, 99)


@dataclass(frozen=True)
class Benchmark:
    config: EngineConfig
    workload: WorkloadOptions
    repeats: int
    warmups: int = 1
    objectives: Mapping[str, float] = field(default_factory=dict)
    baselines: Sequence[Baseline] = ()
    label: str | None = None

    def open_source(self) -> WorkloadSource:
        return WorkloadSource(self.workload, self.config, self.config.seed)


def run_throughput(benchmark: Benchmark) -> Record:
    source = benchmark.open_source()
    installed = []
    install_hints = {}
    for baseline in benchmark.baselines:
        if hint := baseline.install_hint():
            logger.warning(hint)
            install_hints[baseline.name] = hint
        else:
            installed.append(baseline)

    with ExitStack() as stack:
        config = session.share_gpu_memory(benchmark.config, 1 + len(installed))
        engine = stack.enter_context(session.start_engine(config))
        prepared = session.prepare(source, [engine.info], benchmark.objectives)
        logger.info("Running %s on the %s.", prepared.describe(), engine.info["setting"])
        for _ in range(benchmark.warmups):
            session.warm_up(engine, prepared)
        peers = []
        peer_errors = {}
        for baseline in installed:
            try:
                peers.append(stack.enter_context(start_peer(baseline, engine.info, prepared)))
            except InputError as error:
                logger.warning("%s", error)
                peer_errors[baseline.name] = str(error)
        with session.start_probe(engine.info["options"]) as probe:
            our_repeats, *repeats_by_peer = session.measure_interleaved(
                [engine, *peers], prepared, benchmark.repeats, probe, peer_errors
            )

    return new_record(
        "bench.throughput",
        **results.describe_run(engine.info, prepared, our_repeats, probe.info, benchmark.label),
        warmups=benchmark.warmups,
        baselines=[
            results.describe_peer(
                peer.name, peer.info, repeats, our_repeats, engine.info["options"], probe.info
            )
            for peer, repeats in zip(peers, repeats_by_peer, strict=True)
            if peer.name not in peer_errors
        ],
        absent_baselines=install_hints,
        broken_baselines=peer_errors,
    )


def run_latency(benchmark: Benchmark) -> Record:
    """A throughput run of one batch, with the keys of `vllm bench latency` added."""
    record = run_throughput(benchmark)
    if record["num_prompts"] > record["options"]["max_num_seqs"]:
        record["warnings"].append("The requests did not run as one batch. Raise --max-num-seqs.")
    latencies = [repeat["metrics"]["duration"] for repeat in record["repeats"]]
    return record | {
        "kind": "bench.latency",
        "avg_latency": float(np.mean(latencies)),
        "latencies": latencies,
        "percentiles": {str(p): float(np.percentile(latencies, p)) for p in LATENCY_PERCENTILES},
    }


def describe_workload(benchmark: Benchmark) -> Record:
    """The record of `--dry-run`, which loads no weights."""
    config = benchmark.config
    source = benchmark.open_source()
    checkpoint = open_checkpoint(config)  # A mistake is reported before the wait for torch.
    on_cpu, max_len, warnings = _resolve_limits(config, checkpoint)
    workload = source.workload(DEFAULT_PROMPTS["cpu" if on_cpu else "gpu"], max_len)
    try:
        workload.check_fits(max_len)
    except InputError as error:
        warnings.append(str(error))
    return new_record(
        "bench.workload",
        model_id=config.model,
        revision=checkpoint.commit,
        warnings=warnings,
        workload=workload.describe(),
    )


def _resolve_limits(config: EngineConfig, checkpoint: Checkpoint) -> tuple[bool, int, list[str]]:
    """Whether the engine would run on a CPU, its longest request, and any warnings.

    A run may be planned for another machine, so what this one lacks is only a warning.
    """
    from minivllm.runtime import resolve
    from minivllm_bench.harness.sizing import Sizing

    max_len = resolve.max_model_len(config, checkpoint)
    cannot_start = "The engine would not start here, so the KV pool's limit is left out. {}"
    try:
        ops = resolve.open_backend(config)
    except InputError as error:
        return "cuda" not in config.device, max_len, [cannot_start.format(error)]
    sizing = Sizing(config, ops)
    try:
        return ops.device.type == "cpu", sizing.max_len(sizing.num_kv_blocks()), []
    except MemoryError as error:
        return ops.device.type == "cpu", max_len, [cannot_start.format(error)]
