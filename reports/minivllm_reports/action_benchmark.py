"""Records as the JSON of github-action-benchmark, for its tool `customSmallerIsBetter`.

That action takes one direction for a whole file, so each rate is written as its inverse.
"""

import json
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from minivllm.errors import InputError
from minivllm.records.metrics import metric_unit

Entry = dict[str, Any]

# By the metric: the entry's name and unit.
_RATES = {
    "output_throughput": ("Time per output token, all requests", "ms/token"),
    "total_token_throughput": ("Time per token, in and out", "ms/token"),
}
_COSTS = {
    "mean_ttft_ms": ("Mean TTFT", "ms"),
    "p99_ttft_ms": ("P99 TTFT", "ms"),
    "mean_tpot_ms": ("Mean TPOT", "ms"),
    "p99_itl_ms": ("P99 ITL", "ms"),
    "mean_e2el_ms": ("Mean end to end", "ms"),
    "peak_memory_bytes": ("Peak memory", "bytes"),
    "peak_gpu_memory_bytes": ("Peak GPU memory", "bytes"),
}
# More hits are better, and a lost one shows in the tokens computed. Functions are in the hundreds.
_OMITTED_COUNTS = ("cache_hit_tokens", "functions")


def action_benchmark(records: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
    """Each record comes with the name of its file."""
    entries: dict[str, Entry] = {}
    for file, record in records:
        # The action follows a series by its name, so the name holds nothing that a commit changes.
        label = f" ({record['label']})" if record.get("label") else ""
        for entry in _entries(file, record):
            name = f"{record['kind']}{label}: {entry['name']}"
            if name in entries:
                raise InputError(
                    f"{file} is a second {record['kind']} record{label}, and the two would share "
                    "their names. Give each run its own --label, or report them apart."
                )
            entries[name] = entry | {"name": name}
    return json.dumps(list(entries.values()), indent=2) + "\n"


def _entries(file: str, record: Mapping[str, Any]) -> Iterator[Entry]:
    match record["kind"]:
        case "bench.throughput" | "bench.serve":
            yield from _run_entries(file, record)
        case "bench.latency":
            yield {"name": "Batch latency", "unit": "ms", "value": 1000 * record["avg_latency"]}
            yield from _run_entries(file, record)
        case "bench.ab":
            yield from _run_entries(file, record["runs"][1])
        case "bench.counts":
            yield from _count_entries(record["counts"])
        case "bench.startup":
            for start in ("cold", "warm"):
                yield {"name": f"{start} start", "unit": "s", "value": record[start]["seconds"]}
        case kind:
            raise InputError(
                f"{file} is a {kind} record, which has no figures for github-action-benchmark. "
                "Give one of bench, or of bench latency, serve, ab, counts or startup."
            )


def _run_entries(file: str, run: Mapping[str, Any]) -> Iterator[Entry]:
    if run["failed"]:
        raise InputError(f"Requests failed in {file}, so its times would mislead. Run it again.")
    for metric, (name, unit) in (_RATES | _COSTS).items():
        samples = [value for one in run["repeats"] if (value := one["metrics"].get(metric))]
        if not samples:
            continue
        extra = f"Median of {len(samples)} repeat(s)\n{run['model_id']}\n{run['setting']}"
        if metric in _RATES:
            extra = f"{statistics.median(samples):.4g} {metric_unit(metric)}\n{extra}"
            samples = [1000 / rate for rate in samples]
        entry = {"name": name, "unit": unit, "value": statistics.median(samples), "extra": extra}
        if len(samples) > 1:
            entry["range"] = f"± {statistics.stdev(samples):.3g}"
        yield entry


def _count_entries(counts: Mapping[str, Any], prefix: str = "") -> Iterator[Entry]:
    for key, value in counts.items():
        name = prefix + key
        if name in _OMITTED_COUNTS:
            continue
        if isinstance(value, Mapping):
            yield from _count_entries(value, f"{name}.")
        else:
            yield {"name": name, "unit": "bytes" if "bytes" in name else "count", "value": value}
