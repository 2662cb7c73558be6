"""One side of a comparison: our records and vLLM's result files, in one form."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

from minivllm.records.schemas.bench import LatencyRecord, ServeRecord, ThroughputRecord
from minivllm.records.schemas.common import GitState
from minivllm.utils.machine_load import MIN_SECONDS
from minivllm_bench.stats.causes import Breakdown


@dataclass(frozen=True)
class Samples:
    name: str
    runs: list[dict[str, Any]]  # The metrics of each repeat.
    workload: dict[str, Any]  # The facts that must be equal on both sides for a gate to judge.
    model: dict[str, Any]
    label: str | None = None
    setting: str | None = None
    hardware: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    versions: Mapping[str, Any] = field(default_factory=dict)
    limits: Mapping[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    objectives: dict[str, float] = field(default_factory=dict)
    git: GitState | None = None
    # For each run, which start of the engine made it. If this is empty, each had its own.
    starts: list[int] = field(default_factory=list)
    breakdowns: list[Breakdown] = field(default_factory=list)  # One for each run, or none.

    @cached_property
    def metrics(self) -> dict[str, list[float]]:
        """The samples of each metric that every run has."""
        return {
            name: [run[name] for run in self.runs]
            for name in self.runs[0]
            if all(_is_sample(run.get(name)) for run in self.runs)
        }

    @property
    def failed(self) -> int:
        return sum(run.get("failed") or 0 for run in self.runs)

    @property
    def is_one_process(self) -> bool:
        return len(set(self.starts)) == 1

    @property
    def load(self) -> float:
        """The share of the cores' time that other programs and guests took, where it is known."""

        def total(key: str) -> float:
            return sum(run.get(key, 0.0) for run in self.runs)

        if total("seconds") < MIN_SECONDS or total("core_seconds") <= 0:
            return 0.0
        return max(0, total("other_cpu_seconds") + total("stolen_seconds")) / total("core_seconds")

    def has_breakdown(self, metric: str) -> bool:
        is_timed = min(self.metrics.get(metric, [0])) > 0
        return is_timed and bool(self.breakdowns) and all(metric in run for run in self.breakdowns)

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "label": self.label,
            "setting": self.setting,
            "git": self.git,
            "samples": len(self.runs),
            "failed": self.failed,
        }


def _is_sample(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value) and value >= 0


def samples_of(record: Mapping[str, Any], name: str) -> Samples:
    """The samples in a record that this process has just made, which needs no validation."""
    return record_samples(cast(ThroughputRecord, record), name)


def record_samples(record: ThroughputRecord | LatencyRecord | ServeRecord, name: str) -> Samples:
    is_latency = record["kind"] == "bench.latency"
    repeats = record["repeats"]
    breakdowns = [{"duration": one["stage_seconds"]} for one in repeats if "stage_seconds" in one]
    runs = []
    for repeat in repeats:
        run = {**repeat.get("machine", {}), **repeat["metrics"]}
        if is_latency:
            run["avg_latency"] = repeat["metrics"]["duration"]
        runs.append(run)
    workload = record["workload"]
    facts = {
        "requests": workload["requests"],
        "input_tokens": workload["input_tokens"],
        "output_tokens": workload["output_tokens"],
        "fingerprint": workload["fingerprint"],
        "total_tokens": workload["input_tokens"] + workload["output_tokens"],
        **arrival_facts(record),
        "mode": "latency" if is_latency else "throughput",
    }
    if workload["options"]["trace_times"]:
        facts["request_rate"] = "the trace's"
    return Samples(
        name,
        runs,
        workload=facts,
        model={"model": record["model_id"]},
        label=record["label"],
        setting=record["setting"],
        hardware=record.get("hardware", {}),
        options={key: value for key, value in record["options"].items() if key != "model"},
        versions=record["versions"],
        limits=record["limits"] or {},
        warnings=record["warnings"],
        objectives=record["objectives_ms"],
        git=record.get("git"),
        starts=[repeat.get("start", 0) for repeat in repeats],
        breakdowns=breakdowns if len(breakdowns) == len(runs) else [],
    )


def arrival_facts(result: Mapping[str, Any]) -> dict[str, Any]:
    """How requests arrived, from the keys that our records share with vLLM's results."""
    keys = ("request_rate", "burstiness", "max_concurrency")
    facts = {key: result[key] for key in keys if key in result}
    if facts.get("request_rate") in ("inf", math.inf):  # Burstiness then has no effect.
        facts |= {"request_rate": "inf", "burstiness": 1}
    return facts
