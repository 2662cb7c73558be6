"""Histograms of lengths: lines of `length, count`, a JSON object of them, or a length history."""

import json
import math
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from minivllm.engine.length_history import LengthHistory
from minivllm.errors import InputError
from minivllm.records.record import is_record
from minivllm.utils.files import read_text, reading, without_fence
from minivllm.utils.numbers import parse_number
from minivllm_bench.workloads.options import MAX_LENGTH
from minivllm_bench.workloads.traces.columns import plain_name
from minivllm_bench.workloads.traces.numbers import parse_counts
from minivllm_bench.workloads.traces.table import UNCLOSED_QUOTE, is_comment_or_total, read_cells

MAX_HISTOGRAM_BYTES = 16 << 20
MAX_DISTINCT_LENGTHS = 2_000_000  # Once ranges are spread out.
MAX_COUNT = 10**12
MAX_COLUMNS = 64

_COUNT_NAME = re.compile(
    r"(num(berof)?|n)?(counts?|cnt|requests?(count)?|freq(uency)?|n|occurrences|weight)"
)
_LENGTH_NAME = re.compile("len|token|range|bucket|bin|size")
_CUMULATIVE_NAME = re.compile("le|cum.*")
_LOW_NAME = re.compile("min|low|from|start|left")
_HIGH_NAME = re.compile("max|high|to|end|right")
_RANGE = re.compile(r"(.+?)\s*(?:[-–—:]|\.\.+|to)\s*(.+)")  # 65-128
_OPEN_RANGE = re.compile(r"[<>≥≤]|\d+\+")  # >128 or 128+
_INTERVAL = re.compile(r"([\[(])\s*([\d.]+)\s*[,;]\s*([\d.]+)\s*([\])])")  # (64, 128]


class Histogram(NamedTuple):
    counts: Counter[int]  # By length.
    output_share: float | None  # Of all tokens, if the file says.


class _Bin(NamedTuple):
    place: str  # For messages: "line 3".
    lengths: str  # A length or a range, as the file writes it.
    num_requests: str


def read_histogram(path: Path, needs_header: bool = False) -> Histogram:
    """Two bare columns could as well be a trace, so a caller that is unsure sets `needs_header`."""
    with reading(path):
        return _parse(without_fence(read_text(path, MAX_HISTOGRAM_BYTES)), path, needs_header)


def _parse(text: str, path: Path, needs_header: bool) -> Histogram:
    name = str(path)
    if not text.lstrip().startswith(("{", "[[", "[{")):
        lines = [_INTERVAL.sub(_as_range, line.strip(" |")) for line in text.split("\n")]
        delimiter = _find_delimiter(text)
        bins = _table_bins(lines, delimiter, name, needs_header)
        return Histogram(_spread(bins, name, european=delimiter == ";"), None)
    try:
        content = json.loads(text)
    except (json.JSONDecodeError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise InputError(f'{name} should be one JSON object, such as {{"1-64": 10}}.')
    if is_record(content):
        history = LengthHistory.read(path)
        num_tokens = sum(length * count for length, count in history.lengths.items())
        return Histogram(_require_any(history.lengths, name), history.output_tokens / num_tokens)
    pairs = json.loads(text, object_pairs_hook=list)  # A repeated key adds to its bin.
    bins = [_Bin(f"key {key!r:.40}", key, str(count)) for key, count in pairs]
    return Histogram(_spread(bins, name, european=False), None)


def _find_delimiter(text: str) -> str:
    """Looks at the last row of data, since titles may stand above the table."""
    lines = (line for line in reversed(text.split("\n")) if line.strip())
    last = next((line for line in lines if not is_comment_or_total(line.strip())), "")
    return next((delimiter for delimiter in "\t;|," if delimiter in _INTERVAL.sub("", last)), " ")


def _as_range(interval: re.Match[str]) -> str:
    """The whole numbers in an interval, whose ends pandas writes as 0.999 or 64.0."""
    opening, low, high, closing = interval.groups()
    try:
        first = math.floor(float(low)) + 1 if opening == "(" else math.ceil(float(low))
        last = math.ceil(float(high)) - 1 if closing == ")" else math.floor(float(high))
    except (ValueError, OverflowError):
        return f"{low}-{high}"
    return f"{first}-{last}"


def _table_bins(lines: list[str], delimiter: str, name: str, needs_header: bool) -> list[_Bin]:
    num_columns = min(max(line.count(delimiter) for line in lines) + 1, MAX_COLUMNS)
    bins: list[_Bin] = []
    header: list[str] = []
    for line, *row in read_cells("\n".join(lines), delimiter, num_columns).itertuples():
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if any("\n" in cell for cell in cells):
            raise InputError(f"{name}, line {line}: {UNCLOSED_QUOTE}")
        if not cells or is_comment_or_total(cells[0]) or cells == header:
            continue
        if not bins and not any(map(parse_number, cells)) and not _is_range(cells[0]):
            header = cells
            continue
        picked = _lengths_and_count(cells, header)
        if picked is None or (needs_header and len(header) < 2):
            raise InputError(
                f"{name}, line {line}: expected a length or a range, and a count, as in "
                "`65-128,40`. A header must name one `count`, which is not cumulative. "
                "For a file of requests, use --trace."
            )
        bins.append(_Bin(f"line {line}", *picked))
    return bins


def _is_range(cell: str) -> bool:
    match = _RANGE.fullmatch(cell)
    return bool(_OPEN_RANGE.match(cell) or (match and all(map(parse_number, match.groups()))))


def _lengths_and_count(cells: list[str], header: list[str]) -> tuple[str, str] | None:
    """None if the row does not fit the header, or the header leaves a column in question."""
    if len(header) < 2:  # A header of one cell is a title.
        return (cells[0], cells[1]) if len(cells) == 2 else None
    if len(cells) != len(header):
        return None
    columns = list(zip(map(plain_name, header), cells, strict=True))
    counts = [cell for name, cell in columns if _COUNT_NAME.fullmatch(name)]
    if len(counts) != 1 or any(_CUMULATIVE_NAME.fullmatch(name) for name, _ in columns):
        return None
    others = [(name, cell) for name, cell in columns if name and not _COUNT_NAME.fullmatch(name)]
    lows = [cell for name, cell in others if _LOW_NAME.match(name)]
    highs = [cell for name, cell in others if _HIGH_NAME.match(name)]
    if lows and highs:
        return f"{lows[0]}-{highs[0]}", counts[0]
    lengths = [(name, cell) for name, cell in others if _LENGTH_NAME.search(name)] or others
    return (lengths[0][1], counts[0]) if len(lengths) == 1 else None


def _spread(bins: list[_Bin], name: str, european: bool) -> Counter[int]:
    """Requests by length. A range includes both ends, and its requests lie evenly across it."""
    values: list[str] = []  # Three for each bin: its ends and its count.
    for bin in bins:
        match = None if parse_number(bin.lengths) else _RANGE.fullmatch(bin.lengths)
        ends = match.groups() if match else (bin.lengths, bin.lengths)
        values += [*ends, bin.num_requests]

    def error_at(index: int, problem: str) -> InputError:
        return InputError(f"{name}, {bins[index // 3].place}: {values[index]!r:.40} {problem}.")

    numbers = parse_counts(values, error_at, european, MAX_COUNT).reshape(-1, 3).tolist()
    num_distinct = sum(min(count, max(0, high - low + 1)) for low, high, count in numbers)
    if num_distinct > MAX_DISTINCT_LENGTHS:
        raise InputError(f"{name} spans more than {MAX_DISTINCT_LENGTHS:,} lengths. Narrow it.")
    counts: Counter[int] = Counter()
    for bin, (low, high, count) in zip(bins, numbers, strict=True):
        first = max(low, 1)
        width = high - first + 1
        if count and (width < 1 or high > MAX_LENGTH):
            raise InputError(f"{name}, {bin.place}: {bin.lengths!r} holds no length from 1 to 10⁹.")
        # The range is cut into equal slices, and each slice's requests get its middle length.
        num_slices = min(count, width)
        for index in range(num_slices):
            middle = first + (2 * index + 1) * width // (2 * num_slices)
            counts[middle] += (index + 1) * count // num_slices - index * count // num_slices
    return _require_any(counts, name)


def _require_any(counts: Counter[int], name: str) -> Counter[int]:
    if not counts:
        raise InputError(f"{name} counts no requests. Give lines of a length and a count.")
    return counts
