"""The throughput and latency benchmarks: a workload, repeated, beside any peers."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from minivllm.config.engine_config import EngineConfig
from minivllm.loader.checkpoint import Checkpoint
from minivllm.records.record import Record, new_record
from minivllm_bench.harness import results, session
from minivllm_bench.peers.baselines import Baseline, start_peer
from minivllm_bench.workloads.options import DEFAULT_PROMPTS, WorkloadOptions
from minivllm_bench.workloads.workload import Source

logger = logging.getLogger("minivllm.bench")

_LATENCY_PERCENTILES = (10, 25, 50, 75, 90, 99)


@dataclass(frozen=True)
class Benchmark:
    config: EngineConfig
    workload: WorkloadOptions
    repeats: int
    warmups: int = 1
    objectives: Mapping[str, float] = field(default_factory=dict)
    baselines: Sequence[Baseline] = ()
    label: str | None = None


def run_throughput(benchmark: Benchmark, kind: str = "bench.throughput") -> Record:
    config = benchmark.config
    source = Source(benchmark.workload, config.model, config.seed)
    absent = {one.name: hint for one in benchmark.baselines if (hint := one.install_hint())}
    for hint in absent.values():
        logger.warning(hint)
    present = [baseline for baseline in benchmark.baselines if baseline.name not in absent]

    with ExitStack() as running:
        engine = running.enter_context(
            session.start_engine(session.sharing_gpu(config, 1 + len(present)))
        )
        task = session.prepare(source, [engine], benchmark.objectives)
        logger.info("Running %s on the %s.", task.describe(), engine.info["setting"])
        session.warm_up(engine, task, benchmark.warmups)
        peers, broken = [], {}
        for baseline in present:
            try:
                peers.append(running.enter_context(start_peer(baseline, engine.info, task)))
            except ValueError as error:
                logger.warning("%s", error)
                broken[baseline.name] = str(error)
        with session.start_probe(engine.info["options"]) as probe:
            ours, *theirs = session.take_turns(
                [engine, *peers], task, benchmark.repeats, probe, broken
            )

    return new_record(
        kind,
        **results.describe_run(engine.info, task, ours, probe.info, benchmark.label),
        warmups=benchmark.warmups,
        baselines=[
            results.describe_peer(peer.name, peer.info, repeats, ours)
            for peer, repeats in zip(peers, theirs, strict=True)
            if peer.name not in broken
        ],
        absent_baselines=absent,
        broken_baselines=broken,
    )


def run_latency(benchmark: Benchmark) -> Record:
    """One batch at a time, with the keys of `vllm bench latency` added."""
    record = run_throughput(benchmark, "bench.latency")
    if record["num_prompts"] > (most := record["options"]["max_num_seqs"]):
        record["warnings"].append(f"max_num_seqs is {most}, so the requests were not one batch.")
    seconds = [repeat["metrics"]["duration"] for repeat in record["repeats"]]
    percentiles = np.percentile(seconds, _LATENCY_PERCENTILES).tolist()
    return record | {
        "avg_latency": float(np.mean(seconds)),
        "latencies": seconds,
        "percentiles": dict(zip(map(str, _LATENCY_PERCENTILES), percentiles, strict=True)),
    }


def describe_workload(benchmark: Benchmark) -> Record:
    """What a run would be asked to do, without loading the model."""
    config = benchmark.config
    source = Source(benchmark.workload, config.model, config.seed)
    max_len = config.max_model_len or Checkpoint(config.model).spec.max_positions
    workload = source.workload(
        DEFAULT_PROMPTS["gpu" if "cuda" in config.device else "cpu"], max_len
    )
    warnings = []
    try:
        workload.check_fits(max_len)
    except ValueError as error:
        warnings.append(str(error))
    return new_record(
        "bench.workload", model_id=config.model, warnings=warnings, workload=workload.describe()
    )
