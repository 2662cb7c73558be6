"""Two configurations, or two builds, measured in turns."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from minivllm.config.engine_config import EngineConfig
from minivllm.records.record import Record, new_record
from minivllm_bench.harness import results, session
from minivllm_bench.stats.compare import Gate, compare
from minivllm_bench.stats.samples import samples_of
from minivllm_bench.workloads.options import WorkloadOptions
from minivllm_bench.workloads.workload import Source

logger = logging.getLogger("minivllm.bench")


@dataclass(frozen=True)
class Side:
    name: str
    label: str
    config: EngineConfig
    python: str | None = None  # Of an environment that holds another build.


def run_ab(
    sides: Sequence[Side],
    workload: WorkloadOptions,
    repeats: int,
    objectives: Mapping[str, float],
    gate: Gate,
) -> Record:
    source = Source(workload, sides[0].config.model, sides[0].config.seed)
    with ExitStack() as running:
        engines = [
            running.enter_context(
                session.start_engine(session.sharing_gpu(side.config, 2), side.name, side.python)
            )
            for side in sides
        ]
        task = session.prepare(source, engines, objectives)
        logger.info("Running %s %d times on each side.", task.describe(), repeats)
        for engine in engines:
            session.warm_up(engine, task)
        measured = session.take_turns(engines, task, repeats)

    runs = [
        new_record(
            "bench.throughput", **results.describe_run(engine.info, task, own, None, side.label)
        )
        for side, engine, own in zip(sides, engines, measured, strict=True)
    ]
    a, b = (samples_of(run, side.name) for run, side in zip(runs, sides, strict=True))
    record = compare(a, b, gate, paired=True)
    if sides[0].python != sides[1].python and a.versions["build"] == b.versions["build"]:
        record["warnings"].append("Both interpreters loaded the same code. Check PYTHONPATH.")
    return record | {"workload": runs[0]["workload"], "runs": runs}
