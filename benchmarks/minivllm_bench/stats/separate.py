"""The change between two sides that ran at different times.

The repeats of one process say nothing of how the next process, or the next minute, will differ.
So their t-interval is too narrow, and is widened by all the evidence that the records hold.
"""

import math
from collections.abc import Sequence

from minivllm_bench.stats.intervals import MAX_LOG_RATIO, Ratio, unpaired_ratio
from minivllm_bench.stats.samples import Samples

# Noise lasts for many repeats, so those of one process count as at most this many samples.
MAX_SAMPLES_A_PROCESS = 2
# Two processes on a steady machine differ by less than this, 19 times in 20.
PROCESS_LUCK = 0.03
# Threads wait for each other, so losing a share of the cores costs about twice that share.
LOAD_EXPONENT = 2
MAX_LOAD = 0.9


def half_width(t_half_width: float, a: Samples, b: Samples, luck: float = PROCESS_LUCK) -> float:
    """A t-interval's half, widened if a side is the repeats of one process."""
    counts = [len(side.runs) for side in (a, b) if side.is_one_process]
    if not counts:
        return t_half_width
    return math.hypot(t_half_width * math.sqrt(max(1, max(counts) / MAX_SAMPLES_A_PROCESS)), luck)


def ratio(of_a: Sequence[float], of_b: Sequence[float], a: Samples, b: Samples) -> Ratio:
    plain = unpaired_ratio(of_a, of_b)
    if plain.low is None:
        return plain
    factor = math.exp(min(half_width(math.log(plain.value / plain.low), a, b), MAX_LOG_RATIO))
    return Ratio(plain.value, plain.value / factor, plain.value * factor)


def load_factors(a: Samples, b: Samples) -> tuple[float, float]:
    """How many times slower other programs may have made A than B, and B than A."""
    ratio = ((1 - min(a.load, MAX_LOAD)) / (1 - min(b.load, MAX_LOAD))) ** LOAD_EXPONENT
    return max(1, 1 / ratio), max(1, ratio)
