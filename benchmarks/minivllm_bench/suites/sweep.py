"""`bench sweep`: every combination of some options' values, saved after each run."""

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
from minivllm.records.reader import validate
from minivllm.records.record import Record, new_record
from minivllm.records.schemas.bench import SweepRecord
from minivllm_bench.harness import results, session
from minivllm_bench.workloads.options import WorkloadOptions
from minivllm_bench.workloads.workload import WorkloadSource

logger = logging.getLogger("minivllm.bench")

MAX_POINTS = 1000


@dataclass
class Point:
    """One combination of values."""

    values: dict[str, Any]  # Only the options that vary.
    config: EngineConfig
    workload: WorkloadOptions
    key: str  # A hash of all that a saved run depends on: options, files, code and hardware.
    error: str | None = None
    run: Record = field(default_factory=lambda: {"repeats": []})

    @property
    def name(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.values.items()) or "defaults"


class Sweep:
    def __init__(
        self,
        config_file: Path | None,
        engine: Mapping[str, list[Any]],
        workload: Mapping[str, list[Any]],
        num_repeats: int,
        objectives: Mapping[str, float],
        label: str | None,
    ) -> None:
        """`engine` and `workload` hold a list of values for each option that was given."""
        self._num_repeats = num_repeats
        self._objectives = objectives
        self._label = label
        axes = {name: dict.fromkeys(values) for name, values in {**engine, **workload}.items()}
        self._varied = [name for name, values in axes.items() if len(values) > 1]
        count = math.prod(map(len, axes.values()))
        if count > MAX_POINTS:
            raise InputError(f"The sweep has {count:,} combinations. Give at most {MAX_POINTS:,}.")

        environment = [hardware(None), versions(), dict(objectives)]
        self._points = []
        for combination in itertools.product(*axes.values()):
            values = dict(zip(axes, combination, strict=True))
            config = EngineConfig.load(config_file, **{name: values[name] for name in engine})
            options = WorkloadOptions(**{name: values[name] for name in workload})
            key = _digest([asdict(config), asdict(options), _file_stamp(options), environment])
            varied = {name: _json_value(values[name]) for name in self._varied}
            self._points.append(Point(varied, config, options, key))
        self.key = _digest([point.key for point in self._points])
        self._sources: dict[object, WorkloadSource] = {}
        self._source(self._points[0])  # A mistake in a file is found before any engine starts.

    def resume(self, saved: Record, path: Path) -> None:
        """Takes over the runs of an earlier sweep, and refuses if any would be lost."""
        advice = "Choose another file, or replace it with --restart."
        if saved.get("kind") != "bench.sweep":
            raise InputError(f"{path} is not a sweep. {advice}")
        validate(saved, SweepRecord, str(path), advice)
        runs = {point["key"]: point["run"] for point in saved["points"] if point["run"]["repeats"]}
        if runs.keys() - {point.key for point in self._points}:
            raise InputError(f"{path} holds runs with other options, code or hardware. {advice}")
        for point in self._points:
            point.run = runs.get(point.key, point.run)
        count = sum(len(run["repeats"]) for run in runs.values())
        logger.info("Resuming with %d run(s) from %s; --restart measures them again.", count, path)

    def run(self, save: Callable[[Record], None]) -> Record:
        """Each round measures every point once, in alternating order, so drift favours none."""
        for index in range(self._num_repeats):
            for point in reversed(self._points) if index % 2 else self._points:
                if point.error or len(point.run["repeats"]) > index:
                    continue
                try:
                    self._measure(point, f"Round {index + 1} of {self._num_repeats}")
                except InputError as error:
                    point.error = str(error)
                    logger.warning("%s: %s", point.name, error)
                save(self._record())
        return self._record()

    def _measure(self, point: Point, round_name: str) -> None:
        # Each run has a fresh engine, so that no point inherits another's memory.
        with session.start_engine(point.config) as engine:
            prepared = session.prepare(self._source(point), [engine.info], self._objectives)
            session.warm_up(engine, prepared)
            repeats = [*point.run["repeats"], session.measure(engine, prepared, point.name)]
        point.run = results.describe_run(engine.info, prepared, repeats, None, point.name)
        throughput = repeats[-1]["metrics"]["output_throughput"]
        logger.info("%s, %s: %.1f output tok/s", round_name, point.name, throughput)

    def _source(self, point: Point) -> WorkloadSource:
        config = point.config
        # A file is read once for each tokenizer, not for each point.
        key = point.workload, config.model, config.changes().get("revision"), config.seed
        if key not in self._sources:
            self._sources[key] = WorkloadSource(point.workload, config, config.seed)
        return self._sources[key]

    def _record(self) -> Record:
        keys = ("name", "values", "key", "error", "run")
        return new_record(
            "bench.sweep",
            label=self._label,
            complete=all(len(point.run["repeats"]) >= self._num_repeats for point in self._points),
            varied=self._varied,
            points=[{key: getattr(point, key) for key in keys} for point in self._points],
        )


def _json_value(value: Any) -> Any:
    return {None: "none", math.inf: "inf"}.get(value, value)


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def _file_stamp(options: WorkloadOptions) -> tuple[int, int] | None:
    path = Path(options.trace or options.prompts or "")
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None
