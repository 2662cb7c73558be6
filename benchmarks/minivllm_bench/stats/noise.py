"""Evidence that something other than the engine shaped a result."""

import math
import statistics
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from minivllm.utils import machine_load

MAX_DURATION_SPREAD = 0.05  # A spread is the standard deviation over the mean.
MAX_LATENCY_SPREAD = 0.1
MAX_DRIFT = 0.05


def warnings_for(repeats: Sequence[dict[str, Any]]) -> list[str]:
    of_timing = _timing_warnings([repeat["metrics"] for repeat in repeats])
    return of_timing + machine_load.warnings_for(*(repeat["machine"] for repeat in repeats))


def _timing_warnings(repeats: Sequence[dict[str, Any]]) -> list[str]:
    if len(repeats) < 2:
        return []
    durations = [metrics["duration"] for metrics in repeats]
    listed = ", ".join(f"{duration:.3g}" for duration in durations[:10])
    if len(durations) > 10:
        listed += ", …"

    warnings = []
    spread = _spread(durations)
    if spread > MAX_DURATION_SPREAD:
        warnings.append(f"Noisy: repeats spread by {spread:.0%} ({listed} s). Add repeats.")
    else:  # When arrivals set the duration, noise shows only in the latencies.
        for latency in ("ttft", "tpot"):
            means = [metrics.get(f"mean_{latency}_ms") or 0 for metrics in repeats]
            if all(means) and _spread(means) > MAX_LATENCY_SPREAD:
                warnings.append(
                    f"Noisy: mean {latency.upper()} spread by {_spread(means):.0%} "
                    f"({min(means):.3g} to {max(means):.3g} ms). Add repeats."
                )
    drift = _drift(durations)
    if abs(drift) > MAX_DRIFT:
        warnings.append(
            f"Drift: the time of a repeat moved by {drift:+.0%} ({listed} s). "
            "The machine was heating, warming up or changing load."
        )
    return warnings


def _spread(values: Sequence[float]) -> float:
    return statistics.stdev(values) / statistics.mean(values)


def _drift(durations: Sequence[float]) -> float:
    """The relative change from first to last, or 0 if there is scatter rather than a trend."""
    if len(durations) < 3 or len(set(durations)) == 1:
        return 0
    order = range(len(durations))
    monotonic = len({later > earlier for earlier, later in pairwise(durations)}) == 1
    correlated = len(durations) >= 6 and abs(statistics.correlation(order, durations)) >= 0.8
    if not (monotonic or correlated):
        return 0
    slope = statistics.linear_regression(order, list(map(math.log, durations))).slope
    return math.expm1(slope * (len(durations) - 1))
