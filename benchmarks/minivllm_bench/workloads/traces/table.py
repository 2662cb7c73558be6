"""CSV and its relatives."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

from minivllm.errors import InputError
from minivllm_bench.workloads.traces.columns import Columns, choose_roles, find_roles
from minivllm_bench.workloads.traces.lengths import readings
from minivllm_bench.workloads.traces.trace import Trace, left_out

HEADER_WITHIN = 50  # Lines.
_DELIMITERS = ",;\t|"
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]$|N/A$)")  # Not a spreadsheet's #DIV/0!.
_SUMMARY = re.compile(r"((grand |sub)?totals?( \w+)?|sum|average|mean|median)\s*:?", re.IGNORECASE)


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    cells: list[str]

    @property
    def lengths_named(self) -> int:
        return len(find_roles(self.cells).keys() & {"input", "output"})


def read_table(text: str, name: str) -> Trace:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    header = _find_header(text, name)
    names = choose_roles(header.cells, f"{name}, line {header.line}")
    values: dict[str, list[Any]] = {role: [] for role in names}
    takers = [(header.cells.index(column), values[role].append) for role, column in names.items()]
    width, inputs = len(header.cells), header.cells.index(names["input"])
    lines: list[int] = []
    others: list[int] = []
    last: list[str] = []
    for line, row in _rows(text, header, name):
        ordinary = len(row) == width and row[inputs].isdigit() and row[0][:1].isdigit()
        if ordinary or _is_request(row, header.cells, inputs, f"{name}, line {line}"):
            lines.append(line)
            last = row
            for column, take in takers:
                take(row[column] if column < len(row) else None)
        elif any(cell.strip() for cell in row):
            others.append(line)
    if not lines:
        raise InputError(f"{name} has a header and no requests.")

    what = "line(s) with a comment, a total or the header again"
    notes = [left_out(len(others), what, f"line {others[0]}")] if others else []
    european = header.delimiter == ";"
    trace = Columns(
        name, "CSV", names, values, lambda row: f"line {lines[row]}", european, notes
    ).to_trace()
    sums = all(lens[-1] == lens[:-1].sum() for lens in (trace.input_lens, trace.output_lens))
    if sums and len(trace) > 2 and (len(trace) > 3 or not readings(last[0])):
        raise InputError(f"{name}, line {lines[-1]}: this is the sum of the rows above. Remove it.")
    return trace


def _find_header(text: str, name: str) -> _Header:
    """The first line that names both lengths, or else the best try, for its error message."""
    lines = list(enumerate(text.split("\n", HEADER_WITHIN)[:HEADER_WITHIN], 1))
    # Spaces come last, because a title's words could pass for columns.
    tries = [
        _Header(number, delimiter, [cell.strip() for cell in cells])
        for delimiters in (_DELIMITERS, " ")
        for number, line in lines
        for delimiter in delimiters
        for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        if len(cells) > 1
    ]
    if not tries:
        raise InputError(f"{name} is empty, or has no header in its first {HEADER_WITHIN} lines.")
    return max(tries, key=lambda header: header.lengths_named)


def _rows(text: str, header: _Header, name: str) -> Iterator[tuple[int, list[str]]]:
    """Each row below the header, with its line. No stray quote may swallow later rows."""
    lines = islice(io.StringIO(text), header.line, None)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
    line = header.line + 1
    for row in reader:
        following = header.line + reader.line_num + 1
        if following - line > 1:
            inside = [part for cell in row for part in cell.split("\n")[1:]]
            if any(_looks_like_a_row(part, header) for part in inside):
                raise InputError(
                    f"{name}, line {line}: a quote is opened and not closed on its row."
                )
        yield line, row
        line = following


def _looks_like_a_row(line: str, header: _Header) -> bool:
    cells = line.split(header.delimiter)
    return len(cells) >= len(header.cells) and sum(bool(readings(cell)) for cell in cells) >= 2


def is_remark(cell: str) -> bool:
    """Whether a row that starts with this cell is a comment or a total."""
    return bool(_COMMENT.match(cell) or _SUMMARY.fullmatch(cell))


def _is_request(row: list[str], header: list[str], inputs: int, where: str) -> bool:
    cells = [cell.strip() for cell in row]
    if not any(cells) or is_remark(cells[0]):
        return False
    if len(cells) > inputs and cells[inputs].lstrip("\ufeff").lower() == header[inputs].lower():
        return False
    # Empty fields at the end are harmless, unless a thousands comma may have pushed them there.
    split_number = len(cells) > len(header) and any(
        re.fullmatch(r"\d{1,3}", left) and re.fullmatch(r"0\d\d", right)
        for left, right in pairwise(cells)
    )
    if any(cells[len(header) :]) or split_number:
        raise InputError(
            f"{where}: {len(cells)} fields under a header of {len(header)}. "
            "Put quotes around a value that holds the separator."
        )
    return True
