"""Allows for a machine that was itself faster or slower in one of two separate runs.

A shared machine can drift by more than any regression worth catching. Each repeat records the
bandwidth and arithmetic rate that the machine gave around it, and a phase's time is taken to
follow the one that binds it.
"""

import math
from statistics import mean
from typing import Any

from minivllm_bench.stats.samples import Samples

# The model is rough, so this much of each correction is added to the interval as doubt.
DOUBT = 1 / 3
# Under this share of the limit, time goes to the interpreter, which follows the core's speed.
LEAST_SHARE = 0.25
_RATES = {"arithmetic": "flops_per_second", "bandwidth": "bytes_per_second"}
_PHASES = ("prefill", "decode")


def comparable(a: Samples, b: Samples) -> bool:
    """Whether both probed the same machine in the same way, with no arrivals to set the time."""
    probed = all(rate in side.metrics for side in (a, b) for rate in _RATES.values())
    alike = a.hardware == b.hardware and a.limits.get("method") == b.limits.get("method")
    return probed and alike and a.workload.get("request_rate") == "inf"


def at_one_pace(a: Samples, b: Samples, metric: str) -> tuple[list[float], list[float], float]:
    """Both sides' samples as if at A's mean pace, and the log of B's pace over A's."""
    weights = _weights(a.limits, metric)
    paces = [
        [sum(weight * math.log(run[rate]) for rate, weight in weights.items()) for run in side.runs]
        for side in (a, b)
    ]
    sign, usual = -1 if metric.endswith("throughput") else 1, mean(paces[0])
    first, second = (
        [
            value * math.exp(sign * (pace - usual))
            for value, pace in zip(side.metrics[metric], own, strict=True)
        ]
        for side, own in zip((a, b), paces, strict=True)
    )
    return first, second, mean(paces[1]) - usual


def _weights(limits: dict[str, Any], metric: str) -> dict[str, float]:
    """How much the metric follows each rate. Memory and goodput follow neither."""
    if metric.endswith(("bytes", "goodput")):
        return {}
    names = (
        ["prefill"]
        if "ttft" in metric
        else ["decode"]
        if "tpot" in metric or "itl" in metric
        else _PHASES
    )
    phases = [limits[name] for name in names if name in limits]
    weights = dict.fromkeys(_RATES.values(), 0.0)
    for phase in phases:
        resource = phase["bound_by"] if phase["share"] >= LEAST_SHARE else "arithmetic"
        weights[_RATES[resource]] += phase["seconds"] / sum(one["seconds"] for one in phases)
    return weights
