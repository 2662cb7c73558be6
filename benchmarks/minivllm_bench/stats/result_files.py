"""Reads the files that `bench compare` takes: our records, and the results of `vllm bench`."""

import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any, NotRequired

from typing_extensions import TypedDict

from minivllm.errors import InputError
from minivllm.records.reader import SCHEMAS, validate
from minivllm.records.record import MAX_RECORD_BYTES, Record, check_version, is_record
from minivllm.text.prompt_file import json_values
from minivllm.utils.files import read_text
from minivllm_bench.stats.causes import mean_breakdown
from minivllm_bench.stats.profiles import profile_samples
from minivllm_bench.stats.samples import Samples, arrival_facts, record_samples
from minivllm_bench.stats.startup import startup_samples


class VllmLatency(TypedDict):
    avg_latency: float
    latencies: NotRequired[list[float] | None]


class VllmThroughput(TypedDict):
    num_requests: int
    total_num_tokens: int
    requests_per_second: float
    tokens_per_second: float


class VllmServe(TypedDict):
    num_prompts: NotRequired[int | None]
    completed: int
    failed: NotRequired[int]
    total_input_tokens: int
    total_output_tokens: int
    output_throughput: float


def read_samples(path: Path) -> Samples:
    """A result file, or several results of like runs: in a folder, or appended to one file."""
    files = sorted([*path.glob("*.json"), *path.glob("*.json.gz")]) if path.is_dir() else [path]
    results = [
        _result_samples(content, str(file))
        for file in files
        for _, content in json_values(read_text(file, MAX_RECORD_BYTES), str(file))
    ]
    if not results:
        raise InputError(f"{path} holds no results.")
    return results[0] if len(results) == 1 else _pool(results, str(path))


def _pool(results: list[Samples], name: str) -> Samples:
    """The repeats of one process are not independent, so each result counts as one sample."""
    first = results[0]
    runs = []
    for result in results:
        for aspect in ("workload", "model", "hardware", "options", "versions", "objectives"):
            if getattr(result, aspect) != getattr(first, aspect):
                raise InputError(
                    f"{result.name} and {first.name} differ in {aspect}. Keep them apart."
                )
        means = {metric: statistics.mean(values) for metric, values in result.metrics.items()}
        runs.append(means | {"failed": result.failed})
    warnings = [warning for result in results for warning in result.warnings]
    breakdowns = [mean_breakdown(result.breakdowns) for result in results if result.breakdowns]
    if len(breakdowns) < len(runs):
        breakdowns = []
    return replace(first, name=name, runs=runs, warnings=warnings, starts=[], breakdowns=breakdowns)


def _result_samples(content: Any, name: str) -> Samples:
    if not isinstance(content, dict):
        raise InputError(f"{name} should hold a JSON object.")
    samples = _our_samples(content, name) if is_record(content) else _vllm_samples(content, name)
    if not samples.metrics or samples.failed < 0:
        raise InputError(f"{name} is damaged: a time, a rate or a count of failures is below 0.")
    return samples


def _our_samples(content: Record, name: str) -> Samples:
    check_version(content, name)
    kind = content["kind"]
    if kind == "profile":
        return profile_samples(validate(content, SCHEMAS[kind], name), name)
    if kind == "bench.startup":
        return startup_samples(validate(content, SCHEMAS[kind], name), name)
    if kind == "bench.counts":
        raise InputError(f"{name} holds counts. Compare two files that each hold one such record.")
    if kind not in ("bench.throughput", "bench.latency", "bench.serve"):
        raise InputError(
            f"{name} is a {kind} record. Compare those of profile, or of bench throughput, "
            "latency, serve, counts or startup."
        )
    return record_samples(validate(content, SCHEMAS[kind], name), name)


def _vllm_samples(content: Record, name: str) -> Samples:
    runs: list[dict[str, Any]]
    workload: dict[str, Any] = {"mode": "throughput"}
    if "avg_latency" in content:
        latency = validate(content, VllmLatency, name)
        seconds = latency.get("latencies") or [latency["avg_latency"]]
        runs = [{"avg_latency": value} for value in seconds]
        workload["mode"] = "latency"
    elif "tokens_per_second" in content:
        offline = validate(content, VllmThroughput, name)
        runs = [
            {
                "request_throughput": offline["requests_per_second"],
                "total_token_throughput": offline["tokens_per_second"],
            }
        ]
        workload["requests"] = offline["num_requests"]
        workload["total_tokens"] = offline["total_num_tokens"]
        workload |= {"request_rate": "inf", "max_concurrency": None}
    elif "output_throughput" in content:
        serve = validate(content, VllmServe, name)
        num_requests = serve.get("num_prompts") or serve["completed"] + serve.get("failed", 0)
        runs = [content | {"failed": num_requests - serve["completed"]}]
        workload |= {"requests": num_requests, **arrival_facts(content)}
        if num_requests == serve["completed"]:  # vLLM's totals count only completed requests.
            workload["input_tokens"] = serve["total_input_tokens"]
            workload["output_tokens"] = serve["total_output_tokens"]
            workload["total_tokens"] = serve["total_input_tokens"] + serve["total_output_tokens"]
    else:
        raise InputError(f"{name} is not a result of minivllm bench or vllm bench.")
    model = {"model": content["model_id"]} if "model_id" in content else {}
    return Samples(name, runs, workload, model, starts=[0] * len(runs))
