"""CSV and its relatives."""

from __future__ import annotations

import csv
import io
import re
from typing import Any

from minivllm_bench.traces.columns import Columns, choose_roles, find_roles
from minivllm_bench.traces.trace import Trace, left_out

HEADER_WITHIN = 50  # Lines.
_DELIMITERS = ",;\t| "
_SUMMARY = re.compile(r"\s*((grand |sub)?totals?|sum|average|mean|median)\s*:?\s*", re.IGNORECASE)


def read_table(text: str, name: str) -> Trace:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    top = text.split("\n", HEADER_WITHIN)[:HEADER_WITHIN]
    skipped, delimiter, header = _find_header(top, name)
    names = choose_roles(header, f"{name}, line {skipped + 1}")
    stream = io.StringIO(text)
    for _ in range(skipped + 1):
        stream.readline()

    values: dict[str, list[Any]] = {role: [] for role in names}
    takers = [(header.index(column), values[role].append) for role, column in names.items()]
    width, inputs = len(header), header.index(names["input"])
    lines: list[int] = []
    others: list[int] = []
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
    line = skipped + 2  # Of the row being read, which may span several.
    for row in reader:
        ordinary = len(row) == width and row[inputs].isdigit() and row[0][-1:].isdigit()
        if ordinary or _is_request(row, header, inputs, f"{name}, line {line}"):
            lines.append(line)
            for column, take in takers:
                take(row[column] if column < len(row) else None)
        elif any(cell.strip() for cell in row):
            others.append(line)
        if (
            reader.line_num + skipped + 1 > line
            and stream.tell() == len(text)
            and text.count('"') % 2
        ):
            raise ValueError(f"{name}, line {line}: a quote is opened and never closed.")
        line = reader.line_num + skipped + 2
    if not lines:
        raise ValueError(f"{name} has a header and no requests.")

    what = "line(s) with a comment, a total or the header again"
    notes = [left_out(len(others), what, f"line {others[0]}")] if others else []
    columns = Columns(
        name, "CSV", names, values, lambda row: f"line {lines[row]}", delimiter == ";", notes
    )
    return columns.to_trace()


def _find_header(lines: list[str], name: str) -> tuple[int, str, list[str]]:
    """The first line that names both lengths, or else the best try, for its error message."""
    tries = []
    for number, line in enumerate(lines):
        for delimiter in _DELIMITERS if line.strip() else ():
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            cells = [cell.strip() for cell in cells]
            found = len(find_roles(cells).keys() & {"input", "output"})
            # A title may mention both, but its words are not followed by rows of numbers.
            wordy = delimiter == " " and len(cells) > 3
            tries.append(
                (found - wordy, delimiter != " " and len(cells) > 1, -number, delimiter, cells)
            )
    if not tries:
        raise ValueError(f"{name} is empty, or has no header in its first {HEADER_WITHIN} lines.")
    _, _, negated, delimiter, cells = max(tries, key=lambda one: one[:3])
    return -negated, delimiter, cells


def _is_request(row: list[str], header: list[str], inputs: int, where: str) -> bool:
    cells = [cell.strip() for cell in row]
    if not any(cells) or cells[0].startswith("#") or _SUMMARY.fullmatch(cells[0]):
        return False
    if len(cells) > inputs and cells[inputs].lstrip("\ufeff").lower() == header[inputs].lower():
        return False
    if any(cells[len(header) :]):
        raise ValueError(
            f"{where}: {len(cells)} fields under a header of {len(header)}. "
            "Put quotes around a value that holds the separator."
        )
    return True
