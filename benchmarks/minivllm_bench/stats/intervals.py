"""Confidence intervals for the ratio of two sets of timings.

Noise in timing is multiplicative, so the t-intervals are of logarithms, and a ratio is one of
geometric means.
"""

import math
import warnings
from collections.abc import Sequence
from statistics import mean
from typing import NamedTuple

CONFIDENCE = 0.95
MAX_LOG_RATIO = 100  # Two noisy samples can give an upper end that would overflow a float.


class Ratio(NamedTuple):
    value: float
    low: float | None = None  # The ends are None if a side has only one sample.
    high: float | None = None


def paired_ratio(a: Sequence[float], b: Sequence[float]) -> Ratio:
    """b over a, where a[i] and b[i] were measured back to back, under the same conditions."""
    return _geometric_ratio(a, b, paired=True)


def unpaired_ratio(a: Sequence[float], b: Sequence[float]) -> Ratio:
    """b over a, by Welch's method."""
    return _geometric_ratio(a, b, paired=False)


def linear_ratio(a: Sequence[float], b: Sequence[float]) -> Ratio:
    """b over a by Welch's method without logarithms, for samples that hold a zero."""
    value = mean(b) / mean(a)
    if min(len(a), len(b)) < 2:
        return Ratio(value)
    low, high = _difference_interval(a, b, paired=False)
    return Ratio(value, max(0, 1 + low / mean(a)), 1 + high / mean(a))


def difference_half_width(a: Sequence[float], b: Sequence[float]) -> float | None:
    """Half of Welch's interval for mean(b) - mean(a)."""
    if min(len(a), len(b)) < 2:
        return None
    low, high = _difference_interval(a, b, paired=False)
    return (high - low) / 2


def _geometric_ratio(a: Sequence[float], b: Sequence[float], paired: bool) -> Ratio:
    log_a = [math.log(value) for value in a]
    log_b = [math.log(value) for value in b]
    value = math.exp(mean(log_b) - mean(log_a))
    if min(len(a), len(b)) < 2:
        return Ratio(value)
    low, high = _difference_interval(log_a, log_b, paired)
    return Ratio(value, math.exp(low), math.exp(min(high, MAX_LOG_RATIO)))


def _difference_interval(
    a: Sequence[float], b: Sequence[float], paired: bool
) -> tuple[float, float]:
    """The t-interval of mean(b) - mean(a)."""
    from scipy import stats  # scipy.stats takes about a second to import.

    # Constant samples, such as peak memory, make scipy warn. Their interval is a single point.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        result = stats.ttest_rel(b, a) if paired else stats.ttest_ind(b, a, equal_var=False)
        low, high = result.confidence_interval(CONFIDENCE)
    return float(low), float(high)
