"""The change between two sides whose runs were made in pairs, over several starts of each.

Two rules make the interval narrow on a busy machine, and keep it honest:

- A pair of runs counts less the more that something else slowed it. The weight treats the sides
  alike, so it favours neither.
- One process can be lucky in its memory layout. So each start is one sample of the interval,
  however many runs it made.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from minivllm_bench.stats.intervals import CONFIDENCE, MAX_LOG_RATIO, Ratio

# The fastest fifth of the pairs, and at least this many, count in full.
FULL_WEIGHT_SHARE = 0.2
MIN_FULL_WEIGHT_PAIRS = 5
# A pair that is this much slower than those counts half. Its variance is about twice theirs.
HALF_WEIGHT_SLOWDOWN = 0.07
# A start counts as at most this many runs, since more runs do not average out its luck.
MAX_RUNS_A_START = 8
# Beside a busy neighbour, these make a pair's weight follow the inverse of its variance.
SHARED_LOAD_WEIGHT = 0.4
IMBALANCE_WEIGHT = 3

MIN_STARTS_TO_STOP = 3
EARLY_SHARE_OF_ERRORS = 0.4


class Estimate(NamedTuple):
    mean: float
    half_width: float | None  # None if there was only one start.


def disturbance(log_times: ArrayLike, core_waits: Sequence[Sequence[float] | None]) -> list[float]:
    """How much slower than usual something else made each pair, as a logarithm.

    Each argument has a row for each side. One slow side may be the regression itself. So that
    counts only as far as the system says that one side's threads waited longer for a core.
    A load that all sides met does less harm.
    """
    of_fastest = np.min(log_times, axis=0)
    imbalance = np.ptp(np.array(core_waits), axis=0) if all(core_waits) else 0
    return list(SHARED_LOAD_WEIGHT * of_fastest + IMBALANCE_WEIGHT * imbalance)


class PairedRuns:
    def __init__(self, starts: Sequence[int], slowness: ArrayLike, confidence: float) -> None:
        """For each pair: the start that it belongs to, and a logarithm of how slow it was."""
        self._confidence = confidence
        _, self._starts = np.unique(starts, return_inverse=True)
        slowness = np.asarray(slowness)
        num_full = max(MIN_FULL_WEIGHT_PAIRS, round(FULL_WEIGHT_SHARE * len(slowness)))
        excess = np.maximum(0, slowness - np.sort(slowness)[:num_full].max())
        weights = 1 / (1 + (excess / HALF_WEIGHT_SLOWDOWN) ** 2)
        totals = np.bincount(self._starts, weights)
        self._run_weights = weights / totals[self._starts]  # These add up to 1 in each start.
        start_weights = totals / (totals + MAX_RUNS_A_START)
        self._start_weights = start_weights / start_weights.sum()

    def estimate(self, values: ArrayLike) -> Estimate:
        """The weighted mean of a value for each pair, with a cluster-robust t-interval."""
        from scipy import special

        weights = self._start_weights
        by_start = np.bincount(self._starts, self._run_weights * np.asarray(values))
        mean = float(weights @ by_start)
        if len(weights) < 2:
            return Estimate(mean, None)
        # This is the CR2 variance, with the degrees of freedom of Bell and McCaffrey.
        # With equal weights it is the paired t-interval.
        leverage = weights / (1 - weights)
        variance = float(weights * leverage @ (by_start - mean) ** 2)
        projection = np.eye(len(weights)) - np.sqrt(np.outer(weights, weights))
        degrees = 1 / (leverage @ projection**2 @ leverage)
        quantile = float(special.stdtrit(degrees, (1 + self._confidence) / 2))
        return Estimate(mean, quantile * math.sqrt(variance))

    def ratio(self, a: Sequence[float], b: Sequence[float]) -> Ratio:
        mean, half_width = self.estimate(np.log(b) - np.log(a))
        if half_width is None:
            return Ratio(math.exp(mean))
        high = min(mean + half_width, MAX_LOG_RATIO)
        return Ratio(math.exp(mean), math.exp(mean - half_width), math.exp(high))

    def geometric_mean(self, values: Sequence[float]) -> float:
        return math.exp(self.estimate(np.log(values)).mean)


class Looks:
    """Spends the allowed rate of errors over repeated looks, so that stopping early is valid.

    The rates of all looks add up to no more than that of one, whatever their number.
    """

    def __init__(self) -> None:
        self._spent = 0.0

    def early(self, num_starts: int) -> float:
        """The confidence that an interval needs if the run is to stop after this many starts."""
        # From the first look on, these shares add up to 1.
        share = (MIN_STARTS_TO_STOP - 1) / (num_starts * (num_starts - 1))
        rate = (1 - CONFIDENCE) * EARLY_SHARE_OF_ERRORS * share
        self._spent += rate
        return 1 - rate

    def last(self) -> float:
        return CONFIDENCE + self._spent
