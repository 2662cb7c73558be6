"""Tells a change from noise, and decides whether it fails the gate."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from minivllm.records.metrics import regression_interval
from minivllm.records.record import Record, new_record
from minivllm.records.schemas.counts import COUNTS
from minivllm.utils.options import refuse_unknown
from minivllm_bench.stats import machine_speed
from minivllm_bench.stats.change import Change, mean
from minivllm_bench.stats.intervals import CONFIDENCE
from minivllm_bench.stats.samples import Samples

HIGHER_IS_BETTER = (
    "output_throughput",
    "total_token_throughput",
    "request_throughput",
    "request_goodput",
)
LOWER_IS_BETTER = (
    "avg_latency",
    *(
        f"{statistic}_{latency}_ms"
        for latency in ("ttft", "tpot", "itl", "e2el")
        for statistic in ("mean", "median", "p99")
    ),
    "peak_memory_bytes",
    "peak_gpu_memory_bytes",
    "cold_start_ms",
    "warm_start_ms",
)
METRICS = HIGHER_IS_BETTER + LOWER_IS_BETTER
# The default gate has few metrics, since each is one more chance for noise to fail a build.
GATED = (
    "output_throughput",
    "total_token_throughput",
    "avg_latency",
    "mean_ttft_ms",
    "mean_tpot_ms",
    "warm_start_ms",
)
MAX_MACHINE_CHANGE = 0.1  # A larger change in the machine's own limits gets a warning.
MAX_NEGLIGIBLE_CHANGE = 0.02  # An interval within this is "no difference", even if it excludes 0.
MAX_NO_DIFFERENCE = 0.05  # An interval that holds 0 is "no difference" only if it is within this.
WORKLOADS_DIFFER = "The workloads differ, so there is no gate. Run both with the same options."


@dataclass(frozen=True)
class RegressionGate:
    max_regression: float
    metrics: Sequence[str] = ()  # If empty, the metrics of GATED that both sides have.

    def __post_init__(self) -> None:
        refuse_unknown(self.metrics, METRICS + COUNTS, "metric")


def compare(
    a: Samples,
    b: Samples,
    gate: RegressionGate,
    paired: bool = False,
    confidence: float = CONFIDENCE,
) -> Record:
    """`confidence` is that of this look at paired runs. All the looks together have CONFIDENCE."""
    shared = [name for name in METRICS if name in a.metrics and name in b.metrics]
    gated = list(gate.metrics) or [name for name in GATED if name in shared]
    refusal = _refusal(a, b, gated, shared)
    adjusted = not paired and machine_speed.can_adjust(a, b)

    def change_of(name: str) -> Change:
        return Change(name, a, b, paired, adjusted, confidence)

    rows = []
    for name in shared:
        row = _judge(change_of(name), gate.max_regression)
        if refusal or name not in gated:
            row["gate"] = None
        rows.append(row)
    headline = _headline(rows)

    return new_record(
        "bench.ab" if paired else "bench.compare",
        outcome="refused" if refusal else _outcome(rows, b.failed),
        refusal=refusal,
        max_regression=gate.max_regression,
        pace_adjusted=adjusted,
        confidence=CONFIDENCE,
        a=a.describe(),
        b=b.describe(),
        differences={
            "workload": differences(a.workload, b.workload),
            "model": differences(a.model, b.model),
            "hardware": differences(a.hardware, b.hardware),
            "options": differences(a.options, b.options),
            "versions": differences(a.versions, b.versions),
        },
        warnings=_warnings(a, b),
        metrics=rows,
        headline=headline,
        **_explain(headline, a, b, change_of),
    )


def _headline(rows: list[Record]) -> str | None:
    """The metric that the verdict opens with: the surest regression, or else the largest change."""

    def importance(row: Record) -> tuple[bool, bool, float]:
        sure_change = abs(row["change"]) if row["low"] is None else max(row["low"], -row["high"])
        return row["gate"] == "failed", row["verdict"] == "worse", sure_change

    gated = [row for row in rows if row["gate"] and row["change"] is not None]
    if any(row["name"] == "output_throughput" for row in gated):  # The two change alike.
        gated = [row for row in gated if row["name"] != "total_token_throughput"]
    return max(gated, key=importance)["name"] if gated else None


def _explain(
    headline: str | None, a: Samples, b: Samples, change_of: Callable[[str], Change]
) -> Record:
    """The causes of the headline's change if it has a breakdown, or else of the run's duration."""
    for name in (headline, "duration") if headline else ():
        if all(side.has_breakdown(name) for side in (a, b)):
            change = change_of(name)
            ends = [None if end is None else end - 1 for end in change.ratio()]
            explained = {"name": name, **dict(zip(("change", "low", "high"), ends, strict=True))}
            return {"explained": explained, **change.attribute()}
    return {"explained": None, "causes": [], "causes_by_stage": [], "causes_by_phase": []}


def _refusal(a: Samples, b: Samples, gated: list[str], shared: list[str]) -> str | None:
    """Why the gate cannot judge these two, if it cannot."""
    if differences(a.workload, b.workload):
        return WORKLOADS_DIFFER
    if not gated or not set(gated) <= set(shared):
        return f"The two do not both have {', '.join(gated) or 'a gated metric'}."
    if "request_goodput" in gated and a.objectives != b.objectives:
        return "The --goodput objectives differ, so goodput cannot be gated."
    if a.failed:
        return f"Requests failed in {a.name}, so it cannot be the baseline. Run it again."
    return None


def _outcome(rows: list[Record], num_failed_requests: int) -> str:
    gates = {row["gate"] for row in rows}
    if num_failed_requests or "failed" in gates:
        return "failed"
    return "undecided" if "undecided" in gates else "passed"


def _judge(change: Change, max_regression: float) -> Record:
    """One metric's change from A to B, its verdict, and whether it would pass the gate."""
    a, b = change.means()
    raw_a, raw_b = mean(change.raw.a), mean(change.raw.b)
    row: Record = {
        "name": change.name,
        "a": a,
        "b": b,
        "change": None,
        "low": None,
        "high": None,
        "verdict": "cannot tell",
        "gate": "undecided",
        "a_samples": change.of_a,
        "b_samples": change.of_b,
        "raw_a": raw_a,
        "raw_b": raw_b,
        "raw_change": raw_b / raw_a - 1 if raw_a else None,
        "machine_change": math.expm1(change.log_speed_ratio),
    }
    if a == 0:  # A change from zero has no percentage.
        return row
    ratio = change.ratio()
    row["change"] = ratio.value - 1
    if ratio.low is None or ratio.high is None:
        return row

    low, high = ratio.low - 1, ratio.high - 1
    best, worst = regression_interval(change.name, low, high)
    if best > max_regression:
        row["gate"] = "failed"
    elif worst <= max_regression:
        row["gate"] = "passed"
    return row | {"low": low, "high": high, "verdict": _verdict(best, worst)}


def _verdict(best: float, worst: float) -> str:
    """`best` and `worst` are the ends of the interval of a regression."""
    largest_change = max(-best, worst)
    if largest_change > MAX_NEGLIGIBLE_CHANGE and best > 0:
        return "worse"
    if largest_change > MAX_NEGLIGIBLE_CHANGE and worst < 0:
        return "better"
    return "no difference" if largest_change <= MAX_NO_DIFFERENCE else "cannot tell"


def differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, list[Any]]:
    differing = {key: [a[key], b[key]] for key in a if key in b and a[key] != b[key]}
    if len(differing) > 1:  # A workload's fingerprint says only that something differs.
        differing.pop("fingerprint", None)
    return differing


def _warnings(a: Samples, b: Samples) -> list[str]:
    warnings = [f"{side.name}: {warning}" for side in (a, b) for warning in side.warnings]
    if bool(a.hardware) != bool(b.hardware) and a.workload.get("max_concurrency"):
        warnings.append(
            "minivllm's TTFT and end-to-end times count the wait under --max-concurrency. "
            "vLLM's may not."
        )
    if not (a.hardware and b.hardware):
        warnings.append("The hardware is not recorded on both sides, so it was not compared.")
    if not a.workload.keys() & b.workload.keys() - {"mode"}:
        warnings.append("The workload is not recorded on both sides, so it was not compared.")
    for key, rate in (("bytes_per_second", "bandwidth"), ("flops_per_second", "arithmetic rate")):
        if key in a.limits and key in b.limits:
            change = b.limits[key] / a.limits[key] - 1
            if abs(change) > MAX_MACHINE_CHANGE:
                warnings.append(
                    f"The machine's own {rate} moved by {change:+.0%} between the two. "
                    "`minivllm bench ab` runs them side by side."
                )
    return warnings
