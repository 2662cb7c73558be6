"""Histograms of lengths: lines of `length, count`, a JSON object of them, or a length history."""

import csv
import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from minivllm.engine.length_history import LengthHistory
from minivllm.errors import InputError
from minivllm.records.record import is_record
from minivllm.utils.files import read_text
from minivllm_bench.workloads.traces.columns import plain_name
from minivllm_bench.workloads.traces.lengths import parse_lengths, readings
from minivllm_bench.workloads.traces.table import is_remark

MAX_HISTOGRAM_BYTES = 16 << 20
MAX_DISTINCT = 2_000_000  # Lengths, once ranges are spread out.
MAX_COUNT = 10**12
MAX_LINE = 100_000  # What lies past it is no length and no count.

_COUNT = re.compile(
    r"(num(berof)?|n)?(counts?|cnt|requests?(count)?|freq(uency)?|n|occurrences|weight)"
)
_LENGTH = re.compile("len|token|range|bucket|bin|size")
_CUMULATIVE = re.compile("le|cum.*")
_EDGES = re.compile(r"(min|low|from|start|left)\w*"), re.compile(r"(max|high|to|end|right)\w*")
_RANGE = re.compile(r"(.+?)\s*(?:[-–—:]|\.\.+|to)\s*(.+)")
_INTERVAL = re.compile(r"([\[(])\s*([\d.]+)\s*[,;]\s*([\d.]+)\s*([\])])")


class Histogram(NamedTuple):
    counts: Counter[int]  # By length.
    output_share: float | None  # Of all tokens, if the file says.


class _Row(NamedTuple):
    where: str
    lengths: str
    requests: str


def read_histogram(path: Path, needs_header: bool = False) -> Histogram:
    """Two bare columns could as well be requests, so a caller that is unsure `needs_header`."""
    text = read_text(path, MAX_HISTOGRAM_BYTES)
    if not text.lstrip().startswith(("{", "[[", "[{")):
        return Histogram(_spread(*_table_rows(text, str(path), needs_header), str(path)), None)
    try:
        if not isinstance(content := json.loads(text), dict):
            raise json.JSONDecodeError("", "", 0)
        if is_record(content):
            history = LengthHistory.read(path)
            tokens = sum(length * count for length, count in history.lengths.items())
            counts = _not_empty(history.lengths, str(path))
            return Histogram(counts, history.output_tokens / tokens)
        pairs = json.loads(text, object_pairs_hook=list)
    except (json.JSONDecodeError, RecursionError):
        raise InputError(f'{path} should be one JSON object, such as {{"1-64": 10}}.') from None
    rows = [_Row(f"key {key!r:.40}", key, str(count)) for key, count in pairs]
    return Histogram(_spread(rows, False, str(path)), None)


def _table_rows(text: str, name: str, needs_header: bool) -> tuple[list[_Row], bool]:
    """The rows, and whether the table has semicolons. Titles may stand above it."""
    lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    last = next((line for _, line in reversed(lines) if not is_remark(line.strip())), "")
    delimiter = next((one for one in "\t;|," if one in _INTERVAL.sub("", last)), " ")
    rows: list[_Row] = []
    header: list[str] = []
    for number, cells in _split(lines, delimiter):
        where = f"line {number}"
        if not any(cells) or is_remark(cells[0]) or cells == header:
            continue
        if not rows and not any(map(readings, cells)) and not _is_lengths(cells[0]):
            header = cells
        elif (len(header) > 1 or not needs_header) and (picked := _pick(cells, header)):
            rows.append(_Row(where, *picked))
        else:
            raise InputError(
                f"{name}, {where}: expected a length or a range, and a count, as in `65-128,40`. "
                "A header must name one `count`, which is not cumulative. "
                "For a file of requests, use --trace."
            )
    return rows, delimiter == ";"


def _split(lines: list[tuple[int, str]], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    for number, line in lines:
        bare = _INTERVAL.sub(lambda match: _as_range(*match.groups()), line.strip(" |"))
        [cells] = csv.reader([bare[:MAX_LINE]], delimiter=delimiter, skipinitialspace=True)
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        yield number, cells


def _as_range(opening: str, low: str, high: str, closing: str) -> str:
    """The whole numbers in an interval, whose ends pandas writes as 0.999 or 64.0."""
    try:
        first = math.floor(float(low)) + 1 if opening == "(" else math.ceil(float(low))
        last = math.ceil(float(high)) - 1 if closing == ")" else math.floor(float(high))
    except (ValueError, OverflowError):
        return f"{low}-{high}"
    return f"{first}-{last}"


def _is_lengths(cell: str) -> bool:
    match = _RANGE.fullmatch(cell)
    return bool(match and all(map(readings, match.groups()))) or bool(
        re.match(r"[<>≥≤]|\d+\+", cell)
    )


def _pick(cells: list[str], header: list[str]) -> tuple[str, str] | None:
    """The length and the count. With a header, only if it plainly names a count."""
    if not header or len(header) == 1:  # One cell is a title.
        return (cells[0], cells[1]) if len(cells) == 2 else None
    names = list(map(plain_name, header))
    counts = [index for index, name in enumerate(names) if _COUNT.fullmatch(name)]
    cumulative = any(_CUMULATIVE.fullmatch(name) for name in names)
    if len(counts) != 1 or len(cells) != len(names) or cumulative:
        return None
    others = [index for index, name in enumerate(names) if name and index != counts[0]]
    edges = [next((i for i in others if edge.fullmatch(names[i])), None) for edge in _EDGES]
    if edges[0] is not None and edges[1] is not None:
        return f"{cells[edges[0]]}-{cells[edges[1]]}", cells[counts[0]]
    named = [i for i in others if _LENGTH.search(names[i])] or others
    return (cells[named[0]], cells[counts[0]]) if len(named) == 1 else None


def _spread(rows: list[_Row], european: bool, name: str) -> Counter[int]:
    """A range includes both ends, and its requests lie evenly across it."""
    values = []
    for row in rows:
        match = None if readings(row.lengths) else _RANGE.fullmatch(row.lengths)
        values += [*(match.groups() if match else [row.lengths] * 2), row.requests]

    def blame(index: int, fault: str) -> InputError:
        fault = fault.replace(" of tokens", "")
        return InputError(f"{name}, {rows[index // 3].where}: {values[index]!r:.40} {fault}.")

    numbers = parse_lengths(values, blame, european, MAX_COUNT).reshape(-1, 3).tolist()
    counts: Counter[int] = Counter()
    if sum(min(count, max(0, high - low + 1)) for low, high, count in numbers) > MAX_DISTINCT:
        raise InputError(f"{name} spans more than {MAX_DISTINCT:,} lengths. Narrow its ranges.")
    for row, (low, high, count) in zip(rows, numbers, strict=True):
        width = high - max(low, 1) + 1
        if count and (width < 1 or high > 10**9):
            raise InputError(f"{name}, {row.where}: {row.lengths!r} holds no length from 1 to 10⁹.")
        places = min(count, width)
        for place in range(places):
            share = (place + 1) * count // places - place * count // places
            counts[max(low, 1) + (2 * place + 1) * width // (2 * places)] += share
    return _not_empty(counts, name)


def _not_empty(counts: Counter[int], name: str) -> Counter[int]:
    if not counts:
        raise InputError(f"{name} counts no requests. Give lines of a length and a count.")
    return counts
