"""Finds the runs at which a metric moved to a new level."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

import numpy as np
from numpy.typing import NDArray
from ruptures import KernelCPD
from scipy import ndimage, special

Floats = NDArray[np.float64]

FALSE_ALARMS = 0.01  # The share of flat histories in which any metric may get a change point.
MIN_CHANGE = 0.01
MIN_RUNS = 5
_MIN_NOISE = 0.001  # A constant series has none, and noise is a divisor.
_MAX_DEVIATIONS = 3.0
# The 95% confidence set has the places whose squared error is this few variances above the best.
_MAX_MISFIT = -2 * math.log(1 - math.sqrt(0.95))


@dataclass
class Step:
    """A change of one metric on one machine. Places count the runs of all machines."""

    before: float
    after: float
    misfit: dict[int, float]  # For each place where it may lie, how much worse than the best.
    index: int = 0  # `align` sets these two.
    places: Sequence[int] = ()


def exact_steps(runs: Sequence[int], values: Sequence[float]) -> list[Step]:
    """For counts, which have no noise. `runs` has the index of each value's run."""
    return [
        Step(values[cut - 1], values[cut], _by_run(runs, {cut: 0.0}))
        for cut in range(1, len(values))
        if values[cut - 1] != values[cut]
    ]


def noisy_steps(runs: Sequence[int], values: Sequence[float], num_series: int) -> list[Step]:
    """As `exact_steps`, for timings. The `num_series` of a history share its false alarms."""
    if len(values) < MIN_RUNS or min(values) == max(values):
        return []
    # Noise is a share of the level. But goodput can fall to zero, which has no logarithm.
    has_zero = min(values) == 0
    signal = np.divide(values, max(values)) if has_zero else np.log(values)
    noise = _noise(signal)
    signal = _clip_outliers(signal, noise)

    # PELT proposes cuts under a mild penalty, and a t-test keeps those that noise cannot explain.
    search = KernelCPD("linear", min_size=2).fit((signal - signal.mean()) / noise)
    cuts = [0, *map(int, search.predict(pen=2 * math.log(len(signal))))]
    cuts = _significant(signal, cuts, FALSE_ALARMS / num_series)

    parts = np.split(signal, cuts[1:-1])
    levels = [part.mean() * max(values) if has_zero else math.exp(part.mean()) for part in parts]
    variance = _variance(parts)
    steps = []
    for number, (before, after) in enumerate(pairwise(levels)):
        if abs(after - before) >= MIN_CHANGE * before:
            start, stop = cuts[number], cuts[number + 2]
            misfits = enumerate(_misfits(signal[start:stop]) / variance, start + 1)
            likely = {cut: float(misfit) for cut, misfit in misfits if misfit <= _MAX_MISFIT}
            steps.append(Step(float(before), float(after), _by_run(runs, likely)))
    return steps


def align(series: Sequence[Sequence[Step]]) -> None:
    """One commit moves several metrics on each machine, so steps that may coincide are joined."""
    joined: list[tuple[set[int], dict[int, Step]]] = []  # Shared places, and a step by series.
    numbered = [(number, step) for number, steps in enumerate(series) for step in steps]
    for number, step in sorted(numbered, key=lambda item: len(item[1].misfit)):
        for places, members in joined:
            if number not in members and not places.isdisjoint(step.misfit):
                places.intersection_update(step.misfit)
                members[number] = step
                break
        else:
            joined.append((set(step.misfit), {number: step}))
    for places, members in joined:
        steps = members.values()
        index = _centre({place: fmean(step.misfit[place] for step in steps) for place in places})
        for step in steps:
            step.index, step.places = index, sorted(places)


def _centre(misfit: dict[int, float]) -> int:
    """The mean place, weighted by likelihood. It is less often far off than the likeliest one."""
    mean = fmean(misfit, weights=[math.exp(-value / 2) for value in misfit.values()])
    index = min(misfit, key=lambda place: abs(place - mean))
    while misfit.get(index + 1) == misfit[index]:  # Another machine's run cannot show the change.
        index += 1
    return index


def _by_run(runs: Sequence[int], misfit: dict[int, float]) -> dict[int, float]:
    """A change between two runs on one machine may lie at any other machine's run between them."""
    return {
        place: value
        for cut, value in misfit.items()
        for place in range(runs[cut - 1] + 1, runs[cut] + 1)
    }


def _noise(signal: Floats) -> float:
    """A standard deviation from the differences of neighbours, which a few steps hardly move."""
    gap = np.quantile(np.abs(np.diff(signal)), 0.8, method="lower")
    return max(float(gap / (special.ndtri(0.9) * math.sqrt(2))), _MIN_NOISE)


def _clip_outliers(signal: Floats, noise: float) -> Floats:
    """A running median follows a step, and ignores one or two odd runs."""
    median = ndimage.median_filter(signal, size=5, mode="mirror")
    return np.clip(signal, median - _MAX_DEVIATIONS * noise, median + _MAX_DEVIATIONS * noise)


def _significant(signal: Floats, cuts: list[int], false_alarms: float) -> list[int]:
    """Drops the weakest cut until all pass. `cuts` include both ends of the signal."""
    while len(cuts) > 2:
        parts = np.split(signal, cuts[1:-1])
        sizes = np.diff(cuts)
        errors = np.sqrt(_variance(parts) * (1 / sizes[:-1] + 1 / sizes[1:]))
        scores = np.abs(np.diff([part.mean() for part in parts])) / errors
        # The search tried every place, so Bonferroni's correction counts each.
        needed = -special.stdtrit(len(signal) - len(parts), false_alarms / (2 * len(signal)))
        if scores.min() >= needed:
            break
        del cuts[1 + int(scores.argmin())]
    return cuts


def _variance(parts: Sequence[Floats]) -> float:
    """Of runs about their levels. It is larger if neighbours are alike, as in a busy hour."""
    residuals = np.concatenate([part - part.mean() for part in parts])
    squares = max(float(residuals @ residuals), len(residuals) * _MIN_NOISE**2)
    correlation = min(max(float(residuals[1:] @ residuals[:-1]) / squares, 0.0), 0.5)
    return squares / (len(residuals) - len(parts)) * (1 + correlation) / (1 - correlation)


def _misfits(signal: Floats) -> Floats:
    """The squared error of two levels that meet at each place, less that of the best place."""
    left = np.arange(1, len(signal))
    sums = np.cumsum(signal - signal.mean())[:-1]
    explained = sums**2 * len(signal) / (left * (len(signal) - left))
    return explained.max() - explained
