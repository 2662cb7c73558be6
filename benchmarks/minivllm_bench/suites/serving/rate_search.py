"""Finds the highest request rate at which enough requests meet the objectives."""

import math
from collections.abc import Callable

PRECISION = 1.1  # It stops when a rate that fails is this near one that passes.
WIDEST = 16  # How many times below the server's throughput it looks.


def highest_rate(passes: Callable[[float], bool], throughput: float) -> float | None:
    """Never above the throughput: a short run can pass there while its queue grows without end."""
    failing, rate = None, throughput
    while not passes(rate):
        failing, rate = rate, rate / 2
        if rate < throughput / WIDEST:
            return None
    while failing and failing / rate > PRECISION:
        middle = math.sqrt(failing * rate)
        rate, failing = (middle, failing) if passes(middle) else (rate, middle)
    return rate
