"""One side of a comparison: our records and vLLM's result files, read into one form."""

import itertools
import math
import statistics
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from minivllm.errors import InputError
from minivllm.records.record import MAX_RECORD_BYTES, Record, check_version, is_record
from minivllm.text.prompt_file import json_values
from minivllm.utils.files import read_text

_ALL_AT_ONCE = {"request_rate": "inf", "max_concurrency": None}
_VLLM_THROUGHPUT = {
    "requests_per_second": "request_throughput",
    "tokens_per_second": "total_token_throughput",
}


@dataclass(frozen=True)
class Samples:
    name: str
    runs: list[dict[str, Any]]  # The metrics of each repeat.
    workload: dict[str, Any]
    model: dict[str, Any]
    label: str | None = None
    setting: str | None = None
    hardware: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, Any] = field(default_factory=dict)
    limits: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    objectives: dict[str, float] = field(default_factory=dict)

    @cached_property
    def metrics(self) -> dict[str, list[float]]:
        """Those that every run has."""
        columns = {name: [run.get(name) for run in self.runs] for name in self.runs[0]}
        return {name: values for name, values in columns.items() if all(map(_is_measure, values))}  # type: ignore[misc]

    @property
    def failed(self) -> int:
        return sum(run.get("failed") or 0 for run in self.runs)

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "label": self.label,
            "setting": self.setting,
            "samples": len(self.runs),
            "failed": self.failed,
        }


def _is_measure(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value) and value >= 0


def read_samples(path: Path) -> Samples:
    """A result file, or several results of like runs: in a folder, or appended to one file."""
    files = sorted(path.glob("*.json")) if path.is_dir() else [path]
    sides = [
        samples_of(content, str(file))
        for file in files
        for _, content in json_values(read_text(file, MAX_RECORD_BYTES), str(file))
    ]
    if not sides:
        raise InputError(f"{path} holds no results.")
    if len(sides) == 1:
        return sides[0]
    for side, what in itertools.product(
        sides, ("workload", "model", "hardware", "options", "versions", "objectives")
    ):
        if getattr(side, what) != getattr(sides[0], what):
            raise InputError(f"{side.name} and {sides[0].name} differ in {what}. Keep them apart.")
    # Repeats in one process share its luck, so each result is one sample.
    runs = [
        {name: statistics.mean(values) for name, values in side.metrics.items()}
        | {"failed": side.failed}
        for side in sides
    ]
    warnings = [warning for side in sides for warning in side.warnings]
    return replace(sides[0], name=str(path), runs=runs, warnings=warnings)


def samples_of(content: Any, name: str) -> Samples:
    if not isinstance(content, dict):
        raise InputError(f"{name} should hold a JSON object.")
    check_version(content, name)
    try:
        samples = _ours(content, name) if is_record(content) else _vllms(content, name)
        if samples.metrics and samples.failed >= 0:
            return samples
    except (AttributeError, IndexError, KeyError, TypeError):
        pass
    raise InputError(f"{name} is damaged: it lacks figures that such a result has.")


def _ours(record: Record, name: str) -> Samples:
    if record["kind"] not in ("bench.throughput", "bench.latency", "bench.serve"):
        raise InputError(
            f"{name} is a {record['kind']} record. "
            "Compare those of bench, bench latency or bench serve."
        )
    latency, workload = record["kind"] == "bench.latency", record["workload"]
    runs = [repeat.get("machine", {}) | repeat["metrics"] for repeat in record["repeats"]]
    for run in runs if latency else ():
        run["avg_latency"] = run["duration"]
    shape = {
        key: workload[key] for key in ("requests", "input_tokens", "output_tokens", "fingerprint")
    }
    shape |= {
        "total_tokens": workload["input_tokens"] + workload["output_tokens"],
        **_traffic(record),
    }
    if workload["options"]["trace_times"]:
        shape["request_rate"] = "the trace's"
    return Samples(
        name,
        runs,
        shape | {"mode": "latency" if latency else "throughput"},
        {"model": record["model_id"]},
        record["label"],
        record["setting"],
        record["hardware"],
        {key: value for key, value in record["options"].items() if key != "model"},
        record["versions"],
        record["limits"] or {},
        record["warnings"],
        record["objectives_ms"],
    )


def _vllms(content: Record, name: str) -> Samples:
    model = {"model": content["model_id"]} if "model_id" in content else {}
    if "avg_latency" in content:
        runs = [
            {"avg_latency": one} for one in content.get("latencies") or [content["avg_latency"]]
        ]
        return Samples(name, runs, {"mode": "latency"}, model)
    if "tokens_per_second" in content:
        runs = [{ours: content[theirs] for theirs, ours in _VLLM_THROUGHPUT.items()}]
        shape = {"requests": content["num_requests"], "total_tokens": content["total_num_tokens"]}
        return Samples(name, runs, shape | {"mode": "throughput", **_ALL_AT_ONCE}, model)
    if "output_throughput" in content:
        asked = content.get("num_prompts") or content["completed"] + content.get("failed", 0)
        shape = {"requests": asked, "mode": "throughput", **_traffic(content)}
        if asked == content["completed"]:  # Its totals count only what was completed.
            shape |= {
                f"{side}_tokens": content[f"total_{side}_tokens"] for side in ("input", "output")
            }
            shape["total_tokens"] = shape["input_tokens"] + shape["output_tokens"]
        return Samples(name, [content | {"failed": asked - content["completed"]}], shape, model)
    raise InputError(f"{name} is not a result of minivllm bench or vllm bench.")


def _traffic(content: Record) -> dict[str, Any]:
    traffic: dict[str, Any] = {
        key: content[key]
        for key in ("request_rate", "burstiness", "max_concurrency")
        if key in content
    }
    if traffic.get("request_rate") in ("inf", math.inf):
        traffic |= {"request_rate": "inf", "burstiness": 1}
    return traffic
