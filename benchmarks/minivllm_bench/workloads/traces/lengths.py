"""Token counts, as programs and spreadsheets write them."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minivllm.errors import InputError
from minivllm_bench.workloads.options import MAX_LENGTH

Blame = Callable[[int, str], InputError]  # From a row and its fault.

_SPACED = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}\b)")
_NUMBER = (
    r"(\d{{1,3}}(?:{group}\d{{3}})+|\d{{1,2}}(?:,\d\d)+,\d{{3}}|\d+)(?:{point}\d*)?(?:e[+-]?\d+)?"
)
_ENGLISH = re.compile(_NUMBER.format(group=",", point=r"\."))
_EUROPEAN = re.compile(_NUMBER.format(group=r"\.", point=","))


def readings(value: Any) -> dict[str, float]:
    """What a number means with a decimal point and with a decimal comma, where it can be read."""
    text = _SPACED.sub("", str(value).strip().lower().lstrip("'=+").strip('"'))
    found = {}
    if _ENGLISH.fullmatch(text):
        found["."] = float(text.replace(",", ""))
    if _EUROPEAN.fullmatch(text) and text.count(",") < 2:
        found[","] = float(text.replace(".", "").replace(",", "."))
    return found


def parse_lengths(
    values: list[Any], blame: Blame, european: bool, most: int = MAX_LENGTH
) -> NDArray[np.int64]:
    # A column has few distinct values. JSON's are keyed as text, or true would pass as 1.
    keys = values if set(map(type, values)) in ({str}, {int}) else list(map(str, values))
    whole: dict[Any, dict[str, float]] = {}
    for key in dict.fromkeys(keys):
        possible = readings(key)
        # Outside a European table, 1.024 is more likely a mean than a thousand and twenty-four.
        if not european and "." in possible:
            possible = {".": possible["."]} | {
                m: n for m, n in possible.items() if n == possible["."]
            }
        whole[key] = {mark: n for mark, n in possible.items() if n <= most and n.is_integer()}
        if not whole[key]:
            raise blame(keys.index(key), f"is not a whole number of tokens from 0 to {most:,}")

    # Fixed decimals would be on every value, so 1.000 beside 512 is not plainly one.
    if not european and any(str(key).strip().isdigit() for key in whole):
        for key in whole:
            if re.fullmatch(r"[1-9]\d{0,2}\.000", str(key).strip()):
                whole[key] = readings(key)

    # 1.000 could be one or a thousand. The other values may settle which mark is decimal.
    marks = {".", ","}.intersection(*whole.values())
    counts = {}
    for key, possible in whole.items():
        options = {count for mark, count in possible.items() if mark in marks or not marks}
        if len(options) > 1:
            either = " or ".join(f"{count:.0f}" for count in sorted(options))
            raise blame(keys.index(key), f"could be {either}. Write it with digits alone")
        counts[key] = int(options.pop())
    return np.fromiter(map(counts.__getitem__, keys), np.int64, len(keys))
