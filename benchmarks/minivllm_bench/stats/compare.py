"""Tells a change from noise, and decides whether it fails the gate."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from minivllm.records.record import Record, new_record
from minivllm.utils.options import refuse_unknown
from minivllm_bench.stats import machine_speed as pace
from minivllm_bench.stats.intervals import (
    CONFIDENCE,
    Ratio,
    linear_ratio,
    paired_ratio,
    unpaired_ratio,
)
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
        f"{kind}_{name}_ms"
        for name in ("ttft", "tpot", "itl", "e2el")
        for kind in ("mean", "median", "p99")
    ),
    "peak_memory_bytes",
    "peak_gpu_memory_bytes",
)
METRICS = HIGHER_IS_BETTER + LOWER_IS_BETTER
# Few, and steady: each gated metric is one more chance for noise to fail a build.
GATED = (
    "output_throughput",
    "total_token_throughput",
    "avg_latency",
    "mean_ttft_ms",
    "mean_tpot_ms",
)
LIMITS_DIFFER = 0.1
NEGLIGIBLE = 0.02  # A change within this is called none, even if it is certain.
NARROW = 0.05  # An interval that holds zero must lie within this to show that there is none.


@dataclass(frozen=True)
class Gate:
    max_regression: float
    metrics: Sequence[str] = ()  # Those of GATED that both sides have, if empty.

    def __post_init__(self) -> None:
        refuse_unknown(self.metrics, METRICS, "metric")


def compare(a: Samples, b: Samples, gate: Gate, paired: bool = False) -> Record:
    """`outcome` is passed, failed, refused, or undecided where more samples might fail."""
    shared = [name for name in METRICS if name in a.metrics and name in b.metrics]
    unlike = _differences(a.workload, b.workload)
    if len(unlike) > 1:  # The fingerprint says only that something differs.
        unlike.pop("fingerprint", None)
    gated = list(gate.metrics) or [name for name in GATED if name in shared]
    refusal = _refusal(a, b, bool(unlike), gated, shared)

    rows, adjusted = [], not paired and pace.comparable(a, b)
    for name in shared:
        sides, shift = (a.metrics[name], b.metrics[name]), 0.0
        if adjusted:
            first, second, shift = pace.at_one_pace(a, b, name)
            sides = first, second
        ratio = _ratio(*sides, paired, doubt=pace.DOUBT * abs(shift))
        row = _judge(name, *sides, ratio, gate.max_regression) | {
            "machine_change": math.expm1(shift)
        }
        rows.append(row | {"gate": row["gate"] if name in gated and not refusal else None})
    gates = {row["gate"] for row in rows} | ({"failed"} if b.failed else set())
    outcome = (
        "refused"
        if refusal
        else next(one for one in ("failed", "undecided", "passed") if one in gates)
    )
    return new_record(
        "bench.ab" if paired else "bench.compare",
        outcome=outcome,
        refusal=refusal,
        max_regression=gate.max_regression,
        pace_adjusted=adjusted,
        confidence=CONFIDENCE,
        a=a.describe(),
        b=b.describe(),
        differences={
            "workload": unlike,
            "model": _differences(a.model, b.model),
            "hardware": _differences(a.hardware, b.hardware),
            "options": _differences(a.options, b.options),
            "versions": _differences(a.versions, b.versions),
        },
        warnings=_warnings(a, b),
        metrics=rows,
    )


def _refusal(
    a: Samples, b: Samples, unlike: bool, gated: list[str], shared: list[str]
) -> str | None:
    if unlike:
        return "The workloads differ, so there is no gate. Run both with the same options."
    if not gated or not set(gated) <= set(shared):
        return f"The two do not both have {', '.join(gated) or 'a gated metric'}."
    if "request_goodput" in gated and a.objectives != b.objectives:
        return "The --goodput limits differ, so goodput cannot be gated."
    return f"Requests failed in {a.name}, so it is no baseline. Run it again." if a.failed else None


def _ratio(a: list[float], b: list[float], paired: bool, doubt: float) -> Ratio | None:
    if min(a + b) == 0:  # Goodput can fall to nothing, which has no logarithm.
        return linear_ratio(a, b) if max(a) > 0 else None
    if paired:
        return paired_ratio(a, b)
    value, low, high = unpaired_ratio(a, b)
    return Ratio(value, low and low * math.exp(-doubt), high and high * math.exp(doubt))


def _judge(
    name: str, a: list[float], b: list[float], ratio: Ratio | None, limit: float
) -> dict[str, Any]:
    change, low, high = (None if end is None else end - 1 for end in ratio or (None,) * 3)
    verdict, gate = "cannot tell", "undecided"
    if low is not None and high is not None:
        # The least and the most regression that the samples allow.
        least, most = (-high, -low) if name in HIGHER_IS_BETTER else (low, high)
        verdict = _verdict(least, most)
        gate = "failed" if least > limit else "passed" if most <= limit else "undecided"
    return {
        "name": name,
        "a": _centre(a),
        "b": _centre(b),
        "change": change,
        "low": low,
        "high": high,
        "verdict": verdict,
        "gate": gate,
        "a_samples": a,
        "b_samples": b,
    }


def _verdict(least: float, most: float) -> str:
    reach = max(-least, most)
    if reach > NEGLIGIBLE and (least > 0 or most < 0):
        return "worse" if least > 0 else "better"
    return "no difference" if reach <= NARROW else "cannot tell"


def _centre(values: list[float]) -> float:
    return statistics.geometric_mean(values) if min(values) > 0 else statistics.mean(values)


def _differences(a: dict[str, Any], b: dict[str, Any]) -> dict[str, list[Any]]:
    return {key: [a[key], b[key]] for key in a if key in b and a[key] != b[key]}


def _warnings(a: Samples, b: Samples) -> list[str]:
    found = [f"{side.name}: {warning}" for side in (a, b) for warning in side.warnings]
    if bool(a.hardware) != bool(b.hardware) and a.workload.get("max_concurrency"):
        found.append("Our TTFT and end-to-end times count the wait for a place. vLLM's may not.")
    if not (a.hardware and b.hardware):
        found.append("The hardware is not recorded on both sides, so it was not compared.")
    if not a.workload.keys() & b.workload.keys() - {"mode"}:
        found.append("The workload is not recorded on both sides, so it was not compared.")
    for key, what in (("bytes_per_second", "bandwidth"), ("flops_per_second", "arithmetic rate")):
        if key in a.limits and key in b.limits:
            change = b.limits[key] / a.limits[key] - 1
            if abs(change) > LIMITS_DIFFER:
                found.append(
                    f"The machine's own {what} moved by {change:+.0%} between the two. "
                    "`minivllm bench ab` runs them side by side."
                )
    return found
