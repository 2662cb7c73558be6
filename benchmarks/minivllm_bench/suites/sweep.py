"""Every combination of some options' values, measured in rounds and saved after each run."""

import hashlib
import itertools
import json
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from minivllm.config.engine_config import EngineConfig
from minivllm.errors import InputError
from minivllm.records.environment import hardware, versions
from minivllm.records.record import Record, new_record
from minivllm_bench.harness import results, session
from minivllm_bench.harness.worker_process import WorkerProcess
from minivllm_bench.workloads.options import WorkloadOptions
from minivllm_bench.workloads.workload import Source

logger = logging.getLogger("minivllm.bench")

MAX_POINTS = 1000


@dataclass
class Point:
    values: dict[str, Any]  # Of the options that vary.
    config: EngineConfig
    workload: WorkloadOptions
    key: str  # Equal only where a saved run still measures the same thing.
    run: Record = field(default_factory=lambda: {"repeats": []})
    error: str | None = None

    @property
    def name(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.values.items()) or "defaults"


class Sweep:
    def __init__(
        self,
        config_file: Path | None,
        engine: Mapping[str, list[Any]],
        workload: Mapping[str, list[Any]],
        repeats: int,
        objectives: Mapping[str, float],
        label: str | None,
    ) -> None:
        self._repeats, self._objectives, self._label = repeats, objectives, label
        lists = {
            name: list(dict.fromkeys(values)) for name, values in {**engine, **workload}.items()
        }
        if (count := math.prod(map(len, lists.values()))) > MAX_POINTS:
            raise InputError(f"That is {count:,} combinations, and the limit is {MAX_POINTS:,}.")
        self._varied = [name for name, values in lists.items() if len(values) > 1]
        self._sources: dict[tuple[Any, ...], Source] = {}
        self.points = []
        machine = [hardware(None), versions(), dict(objectives)]
        for combination in itertools.product(*lists.values()):
            given = dict(zip(lists, combination, strict=True))
            config = EngineConfig.load(config_file, **{name: given[name] for name in engine})
            options = WorkloadOptions(**{name: given[name] for name in workload})
            key = _digest([asdict(config), asdict(options), _file_state(options), machine])
            self.points.append(
                Point({name: _shown(given[name]) for name in self._varied}, config, options, key)
            )
        self._source(self.points[0])

    @property
    def key(self) -> str:
        return _digest([point.key for point in self.points])

    def resume(self, saved: Record, name: str) -> None:
        """Take over the runs of an earlier sweep, none of which may be lost."""
        if saved.get("kind") != "bench.sweep":
            raise InputError(
                f"{name} is not a sweep. Choose another file, or replace it with --restart."
            )
        runs = {point["key"]: point["run"] for point in saved["points"] if point["run"]["repeats"]}
        if runs.keys() - {point.key for point in self.points}:
            raise InputError(
                f"{name} holds runs with other options, code or hardware. "
                "Choose another file, or replace it with --restart."
            )
        for point in self.points:
            point.run = runs.get(point.key, point.run)
        done = sum(len(run["repeats"]) for run in runs.values())
        logger.info("Resuming with %d run(s) from %s; --restart measures them again.", done, name)

    def run(self, save: Callable[[Record], None]) -> Record:
        """Each round measures every point once, so that drift falls on all alike."""
        for round in range(self._repeats):
            for point in self.points[:: -1 if round % 2 else 1]:
                if point.error or len(point.run["repeats"]) > round:
                    continue
                try:
                    # A fresh engine, so that no point inherits another's memory.
                    with session.start_engine(point.config) as engine:
                        self._measure(point, engine, round)
                except ValueError as error:
                    point.error = str(error)
                    logger.warning("%s: %s", point.name, error)
                save(self.record())
        return self.record()

    def _measure(self, point: Point, engine: WorkerProcess, round: int) -> None:
        task = session.prepare(self._source(point), [engine], self._objectives)
        session.warm_up(engine, task)
        repeats = [*point.run["repeats"], session.measure(engine, task, point.name)]
        point.run = results.describe_run(engine.info, task, repeats, None, point.name)
        speed = repeats[-1]["metrics"]["output_throughput"]
        logger.info(
            "Round %d of %d, %s: %.1f output tok/s", round + 1, self._repeats, point.name, speed
        )

    def _source(self, point: Point) -> Source:
        key = point.workload, point.config.model, point.config.seed
        if key not in self._sources:
            self._sources[key] = Source(*key)
        return self._sources[key]

    def record(self) -> Record:
        return new_record(
            "bench.sweep",
            label=self._label,
            complete=all(len(point.run["repeats"]) >= self._repeats for point in self.points),
            varied=self._varied,
            points=[
                {
                    "name": one.name,
                    "values": one.values,
                    "key": one.key,
                    "error": one.error,
                    "run": one.run,
                }
                for one in self.points
            ],
        )


def _shown(value: Any) -> Any:
    return "none" if value is None else "inf" if value == math.inf else value


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def _file_state(options: WorkloadOptions) -> tuple[int, int] | None:
    path = Path(options.trace or options.prompts or "")
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None
