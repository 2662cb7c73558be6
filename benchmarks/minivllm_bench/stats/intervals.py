"""Confidence intervals for the ratio of two sets of timings.

Noise in timing is multiplicative, so all work on logarithms, and a ratio is of geometric means.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

CONFIDENCE = 0.95


class Ratio(NamedTuple):
    value: float
    low: float | None  # None with too few samples.
    high: float | None


def paired_ratio(a: Sequence[float], b: Sequence[float]) -> Ratio:
    """b over a, where a[i] and b[i] were measured side by side and shared the machine's mood."""
    logs = [math.log(after / before) for before, after in zip(a, b, strict=True)]
    reach = _reach(statistics.variance(logs) / len(logs), len(logs) - 1) if len(logs) > 1 else None
    return _exponential(statistics.mean(logs), reach)


def unpaired_ratio(a: Sequence[float], b: Sequence[float]) -> Ratio:
    """b over a, by Welch's method."""
    return _exponential(*_welch(*([math.log(value) for value in side] for side in (a, b))))


def linear_ratio(a: Sequence[float], b: Sequence[float]) -> Ratio:
    """b over a without logarithms, for samples that hold a zero."""
    difference, reach = _welch(a, b)
    value, base = 1 + difference / statistics.mean(a), statistics.mean(a)
    if reach is None:
        return Ratio(value, None, None)
    return Ratio(value, max(0, value - reach / base), value + reach / base)


def _welch(a: Sequence[float], b: Sequence[float]) -> tuple[float, float | None]:
    """The difference of the means, and half the width of its interval."""
    difference = statistics.mean(b) - statistics.mean(a)
    if min(len(a), len(b)) < 2:
        return difference, None
    variances = [statistics.variance(side) / len(side) for side in (a, b)]
    spread = sum(one**2 / (len(side) - 1) for one, side in zip(variances, (a, b), strict=True))
    return difference, _reach(sum(variances), sum(variances) ** 2 / spread if spread else 1)


def _reach(variance: float, freedom: float) -> float:
    from scipy.special import stdtrit  # Student's t quantile. Slow to import.

    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(variance)


def _exponential(centre: float, reach: float | None) -> Ratio:
    if reach is None:
        return Ratio(math.exp(centre), None, None)
    return Ratio(math.exp(centre), math.exp(centre - reach), math.exp(min(centre + reach, 100)))
