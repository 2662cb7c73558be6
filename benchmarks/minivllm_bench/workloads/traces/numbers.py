"""A column of counts, whose values together show which mark is the decimal one."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minivllm.errors import InputError
from minivllm.utils.numbers import parse_number
from minivllm_bench.workloads.options import MAX_LENGTH

ErrorAt = Callable[[int, str], InputError]  # Makes the error for a value's index and its problem.


def parse_counts(
    values: list[Any], error_at: ErrorAt, european: bool, maximum: int = MAX_LENGTH
) -> NDArray[np.int64]:
    """Whole numbers from 0 to `maximum`. A `european` table is expected to use decimal commas."""
    # Each distinct value is parsed once. Mixed types are keyed as text, or true would pass as 1.
    keys = values if set(map(type, values)) in ({str}, {int}) else list(map(str, values))
    distinct = dict.fromkeys(keys)
    has_bare_digits = any(str(key).strip().isdigit() for key in distinct)
    candidates = {}
    for key in distinct:
        by_mark = parse_number(key)
        # Fixed decimals would be on every value, so 1.000 beside 512 may be a thousand.
        may_be_thousands = has_bare_digits and re.fullmatch(r"[1-9]\d{0,2}\.000", str(key).strip())
        # Otherwise 1.024 is more likely a mean than a thousand and twenty-four.
        if "." in by_mark and not european and not may_be_thousands:
            by_mark = {mark: number for mark, number in by_mark.items() if number == by_mark["."]}
        candidates[key] = {
            mark: int(number)
            for mark, number in by_mark.items()
            if number <= maximum and number.is_integer()
        }
        if not candidates[key]:
            raise error_at(keys.index(key), f"is not a whole number from 0 to {maximum:,}")

    # A decimal mark that fits every value decides the values that fit both.
    marks = {".", ","}.intersection(*candidates.values()) or {".", ","}
    counts = {}
    for key, fitting in candidates.items():
        choices = sorted({count for mark, count in fitting.items() if mark in marks})
        if len(choices) > 1:
            problem = f"could be {choices[0]} or {choices[1]}. Write it with digits alone"
            raise error_at(keys.index(key), problem)
        counts[key] = choices[0]
    return np.fromiter(map(counts.__getitem__, keys), np.int64, len(keys))
