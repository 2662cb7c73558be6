"""Each use of the seed draws from a stream of its own, so that no option disturbs another's."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray


class Stream(IntEnum):
    INPUTS = 0
    OUTPUTS = 1
    GAPS = 2
    TOKENS = 3
    PREFIXES = 4
    TURNS = 5
    THINK_TIMES = 6
    TOOLS = 7
    TOOL_LENS = 8
    TOOL_TIMES = 9


def rng(seed: int, *stream: int) -> np.random.Generator:
    return np.random.default_rng([number % 2**64 for number in (seed, *stream)])


def draw_lengths(seed: int, stream: Stream, ends: tuple[int, int], count: int) -> NDArray[np.int64]:
    return rng(seed, stream).integers(*ends, size=count, endpoint=True)
