"""Confidence intervals for the ratio of two sets of timings.

Noise in timing is multiplicative, so all work on logarithms, and a ratio is of geometric means.
"""

from __future__ import annotations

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
    if len(logs) < 2:
        return Ratio(math.exp(logs[0]), None, None)
    return _interval(statistics.mean(logs), statistics.variance(logs) / len(logs), len(logs) - 1)


def unpaired_ratio(a: Sequence[float], b: Sequence[float]) -> Ratio:
    """b over a, by Welch's method."""
    sides = [[math.log(value) for value in side] for side in (a, b)]
    difference = statistics.mean(sides[1]) - statistics.mean(sides[0])
    if min(len(a), len(b)) < 2:
        return Ratio(math.exp(difference), None, None)
    variances = [statistics.variance(side) / len(side) for side in sides]
    spread = sum(one**2 / (len(side) - 1) for one, side in zip(variances, sides, strict=True))
    return _interval(difference, sum(variances), sum(variances) ** 2 / spread if spread else 1)


def _interval(centre: float, variance: float, freedom: float) -> Ratio:
    from scipy.special import stdtrit  # Student's t quantile. Slow to import.

    reach = min(stdtrit(freedom, (1 + CONFIDENCE) / 2) * math.sqrt(variance), 100)
    return Ratio(math.exp(centre), math.exp(centre - reach), math.exp(centre + reach))
