"""`bench throughput` and `bench latency`: repeated runs of a workload, beside any baselines."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from minivllm.config.engine_config import EngineConfig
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
        return WorkloadSource(self.workload, self.config.model, self.config.seed)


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
        prepared = session.prepare(source, [engine], benchmark.objectives)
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
    max_len = config.max_model_len or Checkpoint(config.model).spec.max_positions
    default_count = DEFAULT_PROMPTS["gpu" if "cuda" in config.device else "cpu"]
    workload = source.workload(default_count, max_len)
    warnings = []
    try:
        workload.check_fits(max_len)
    except InputError as error:
        warnings.append(str(error))
    return new_record(
        "bench.workload", model_id=config.model, warnings=warnings, workload=workload.describe()
    )
