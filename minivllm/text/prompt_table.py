"""Prompts in CSV and its relatives, under a header that names their column."""

import csv
import io
import json
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from minivllm.errors import InputError
from minivllm.utils.numbers import parse_number

logger = logging.getLogger(__name__)

Rows = Iterator[tuple[str, dict[str, Any]]]  # Each follows its place: "prompts.csv, line 3".

MAX_HEADER_LINE = 50
_DELIMITERS = ",;\t|"
_COUNT_NAME = re.compile(r"tokens|len|^osl$")


def table_rows(text: str, name: str, prompt_types: Mapping[str, type]) -> Rows | None:
    """None if the text is no such table. `prompt_types` has the names that a prompt may go by."""
    suffix = name.lower().removesuffix(".gz").rpartition(".")[2]
    is_table = suffix in ("csv", "tsv")
    if suffix == "txt":
        return None
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    delimiters = "\t" + _DELIMITERS if suffix == "tsv" else _DELIMITERS
    # Only a file that is named as a table may have titles, or a single column.
    lines = text.split("\n", MAX_HEADER_LINE)[: MAX_HEADER_LINE if is_table else 1]
    for index, line in enumerate(lines):
        for delimiter in delimiters:
            header = _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
            # Below a row that is as wide, `text` is more likely a value than a name.
            is_first = all(_width(above, delimiter) < len(header) for above in lines[:index])
            names = prompt_types.keys() - (set() if is_first else {"text"})
            if names.intersection(header) and (is_table or len(header) > 1):
                return _rows(text, name, index + 1, delimiter, header, prompt_types)
    if is_table:
        problem = f"{name} has no header that names a `prompt` column"
        widths = {len(row) for row in csv.reader(io.StringIO(text), delimiter=delimiters[0]) if row}
        if len(widths) == 1 and widths != {1}:
            raise InputError(f"{problem}. Add one, or rename it to .txt for a prompt on each line.")
        logger.warning("%s, so each line is a prompt.", problem)
    return None


def _width(line: str, delimiter: str) -> int:
    return sum(bool(cell.strip()) for cell in line.split(delimiter))


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lstrip("\ufeff").lower() for cell in cells]


def _rows(
    text: str,
    name: str,
    header_line: int,
    delimiter: str,
    header: list[str],
    prompt_types: Mapping[str, type],
) -> Rows:
    body = io.StringIO((text + "\n").split("\n", header_line)[-1])
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        where = f"{name}, line {header_line + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error:
            raise InputError(f'{where}: a quote is not closed. Inside quotes, write "".') from None
        if cells is None:
            return
        if "".join(cells[len(header) :]).strip():
            raise InputError(
                f"{where}: the row has more fields than the header's {len(header)}. "
                "Put quotes around a value that holds the separator."
            )
        pairs = zip(header, cells, strict=False)
        row: dict[str, Any] = {key: cell.rstrip() for key, cell in pairs if cell.strip()}
        for key in row:
            if prompt_types.get(key) is list:
                with suppress(ValueError, RecursionError):  # Its type is checked later.
                    row[key] = json.loads(row[key])
            elif _COUNT_NAME.search(key):
                row[key] = _count(row[key], delimiter == ";", f"{where}: {key}")
        if row and (len(header) == 1 or _names(cells) != header):
            if not row.keys() & prompt_types.keys():
                raise InputError(f"{where}: the prompt is empty. Fill it in, or remove the row.")
            yield where, row


def _count(cell: str, european: bool, where: str) -> int | str:
    """What is no whole number is left for its option's check."""
    by_mark = parse_number(cell)
    numbers = by_mark.values() if european or "." not in by_mark else [by_mark["."]]
    counts = sorted({int(number) for number in numbers if number.is_integer()})
    if len(counts) > 1 and "," in cell:
        problem = f"{cell!r} could be {counts[0]} or {counts[1]}"
        raise InputError(f"{where} {problem}. Write it with digits alone.")
    return counts[-1] if counts else cell
