"""Allows for a machine that was itself faster or slower in one of two separate runs.

A shared machine can drift by more than any regression worth catching. Each repeat records the
bandwidth and arithmetic rate that the machine gave just before and after it. The time of prefill
or of decode is taken to follow whichever of the two limits it.
"""

import math
from statistics import mean
from typing import NamedTuple

from minivllm_bench.stats.samples import Samples

# The model is rough, so an interval is widened by this share of the correction.
MARGIN = 1 / 3
# Under this share of the limit, time goes to the interpreter, which follows the arithmetic rate.
MIN_SHARE_OF_LIMIT = 0.25
_RATE_KEYS = {"arithmetic": "flops_per_second", "bandwidth": "bytes_per_second"}


class Adjusted(NamedTuple):
    """Both sides' samples of a metric, as if measured at side A's mean machine speed."""

    a: list[float]
    b: list[float]
    log_speed_ratio: float  # The logarithm of B's machine speed over A's.


def can_adjust(a: Samples, b: Samples) -> bool:
    """Whether both probed the same machine in the same way, with no arrivals to set the time."""
    probed = all(rate in side.metrics for side in (a, b) for rate in _RATE_KEYS.values())
    alike = a.hardware == b.hardware and a.limits.get("method") == b.limits.get("method")
    return probed and alike and a.workload.get("request_rate") == "inf"


def adjust(a: Samples, b: Samples, metric: str) -> Adjusted:
    weights = _rate_weights(a, metric)
    # A faster machine raises a throughput, and lowers a latency.
    sign = -1 if metric.endswith("throughput") else 1

    def log_speeds(side: Samples) -> list[float]:
        return [
            sum(weight * math.log(run[rate]) for rate, weight in weights.items())
            for run in side.runs
        ]

    reference = mean(log_speeds(a))

    def rescaled(side: Samples) -> list[float]:
        pairs = zip(side.metrics[metric], log_speeds(side), strict=True)
        return [value * math.exp(sign * (log_speed - reference)) for value, log_speed in pairs]

    return Adjusted(rescaled(a), rescaled(b), mean(log_speeds(b)) - reference)


def _rate_weights(side: Samples, metric: str) -> dict[str, float]:
    """How much the metric follows each rate: the share of its time that the rate limits."""
    phases = [side.limits[name] for name in _phases_behind(metric) if name in side.limits]
    total_seconds = sum(phase["seconds"] for phase in phases)
    weights = dict.fromkeys(_RATE_KEYS.values(), 0.0)
    for phase in phases:
        resource = phase["bound_by"] if phase["share"] >= MIN_SHARE_OF_LIMIT else "arithmetic"
        weights[_RATE_KEYS[resource]] += phase["seconds"] / total_seconds
    return weights


def _phases_behind(metric: str) -> list[str]:
    if metric.endswith(("bytes", "goodput")):
        return []
    if "ttft" in metric:
        return ["prefill"]
    if "tpot" in metric or "itl" in metric:
        return ["decode"]
    return ["prefill", "decode"]
