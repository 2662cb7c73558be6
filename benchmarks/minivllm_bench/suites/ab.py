"""`bench ab`: two configurations, or two builds, measured in interleaved runs."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from minivllm.config.engine_config import EngineConfig
from minivllm.records.record import Record, new_record
from minivllm_bench.harness import results, session
from minivllm_bench.stats.compare import RegressionGate, compare
from minivllm_bench.stats.samples import samples_of
from minivllm_bench.workloads.options import WorkloadOptions
from minivllm_bench.workloads.workload import WorkloadSource

logger = logging.getLogger("minivllm.bench")


@dataclass(frozen=True)
class Side:
    name: str  # A or B.
    label: str
    config: EngineConfig
    python: str | None = None  # The interpreter of an environment that holds another build.


def run_ab(
    sides: Sequence[Side],
    workload: WorkloadOptions,
    num_repeats: int,
    objectives: Mapping[str, float],
    gate: RegressionGate,
) -> Record:
    source = WorkloadSource(workload, sides[0].config, sides[0].config.seed)
    with ExitStack() as stack:
        engines = []
        for side in sides:
            config = session.share_gpu_memory(side.config, len(sides))
            starting = session.start_engine(config, side.name, side.python)
            engines.append(stack.enter_context(starting))
        prepared = session.prepare(source, engines, objectives)
        logger.info("Running %s %d times on each side.", prepared.describe(), num_repeats)
        for engine in engines:
            session.warm_up(engine, prepared)
        repeats_by_side = session.measure_interleaved(engines, prepared, num_repeats)

    runs = []
    for side, engine, repeats in zip(sides, engines, repeats_by_side, strict=True):
        run = results.describe_run(engine.info, prepared, repeats, limits=None, label=side.label)
        runs.append(new_record("bench.throughput", **run))
    a, b = (samples_of(run, side.name) for run, side in zip(runs, sides, strict=True))
    record = compare(a, b, gate, paired=True)
    if sides[0].python != sides[1].python and a.versions["build"] == b.versions["build"]:
        record["warnings"].append("Both interpreters loaded the same code. Check PYTHONPATH.")
    return record | {"workload": runs[0]["workload"], "runs": runs}
