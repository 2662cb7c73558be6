"""Traces in CSV and its relatives, with titles, comments and totals among the rows."""

from __future__ import annotations

import csv
import io
import re
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from minivllm.errors import InputError
from minivllm.utils.numbers import parse_number
from minivllm_bench.workloads.traces.columns import LENGTH_ROLES, Columns, choose_roles, find_roles
from minivllm_bench.workloads.traces.trace import Trace, Units, left_out

if TYPE_CHECKING:
    import pandas as pd

MAX_HEADER_LINE = 50
MAX_HEADER_CHARS = 100_000
UNCLOSED_QUOTE = "a quote is opened and not closed on its row."

_DELIMITERS = ",;\t|"
_PAD = "\f"  # Fills the cells that a short row lacks. It is white space, so strip() removes it.
_SPARE_COLUMNS = 4  # Read past the header's last column, to notice rows that are too long.
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]$|N/A$)")  # Not a spreadsheet's #DIV/0!.
_TOTAL = re.compile(r"((grand |sub)?totals?( \w+)?|sum|average|mean|median)\s*:?", re.IGNORECASE)
# pandas writes its index under no name.
_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(u?u?id|index|idx|no|name)|request|req|row|#|)\.?|.*[a-z]I[dD]"
)
_ID_PART = re.compile(r"\b(\w*\d\w*|[a-f]+|\w)\b")  # What varies between the ids of one scheme.


class _Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]


def read_table(text: str, name: str, units: Units) -> Trace:
    header = _find_header(text, name)
    names = choose_roles(header.cells, f"{name}, line {header.line}")
    positions = {role: header.cells.index(column) for role, column in names.items()}
    rows, notes = _only_requests(_read_rows(text, header, name), header, positions["input"], name)
    if rows.empty:
        raise InputError(f"{name} has a header and no requests.")
    trace = Columns(
        file=name,
        format="CSV",
        names=names,
        values={role: rows[position].tolist() for role, position in positions.items()},
        place=lambda row: f"line {rows.index[row]}",
        units=units,
        all_names=header.cells,
        european=header.delimiter == ";",
        notes=notes,
    ).to_trace()

    # The third of three rows may be the sum by chance, so there its first cell must be no number.
    min_rows = 4 if parse_number(rows.iat[-1, 0]) else 3
    is_sum = all(lens[-1] == lens[:-1].sum() for lens in (trace.input_lens, trace.output_lens))
    # A total has no time or prefix ids of its own.
    own_cells = [rows.iat[-1, at] for role, at in positions.items() if role not in LENGTH_ROLES]
    is_total = is_sum and not re.search(r"\d", "".join(map(str, own_cells)))
    id_columns = [rows[at] for at, cell in enumerate(header.cells) if _ID_NAME.fullmatch(cell)]
    if is_total and len(trace) >= min_rows and not any(map(_ends_in_an_id, id_columns)):
        where = f"{name}, line {rows.index[-1]}"
        advice = "Remove it, or if it is a request, move it up."
        raise InputError(f"{where}: this is the sum of the rows above. {advice}")
    return trace


def _ends_in_an_id(column: pd.Series) -> bool:
    """A total has a label there, nothing, or the sum of the ids."""
    *above, last = column.str.strip()
    if all(cell.isdecimal() for cell in (*above, last)):
        return int(last) == int(above[-1]) + 1 or int(last) != sum(map(int, above))
    return bool(last) and _ID_PART.sub("0", last) in {_ID_PART.sub("0", cell) for cell in above}


def read_cells(text: str, delimiter: str, num_columns: int, first_line: int = 1) -> pd.DataFrame:
    """Every row as text, cut or padded to `num_columns`, and indexed by the line it starts on."""
    import pandas as pd

    # The padding of pandas itself looks like empty fields, so rows get ours first. The spaces are
    # skipped, which leaves room in a buffer that pandas 2 can overflow on rows of unequal length.
    padding = f"{delimiter}  {_PAD}" * num_columns
    options: dict[str, Any] = {
        "sep": delimiter,
        "header": None,
        "usecols": range(num_columns),
        "dtype": object,
        "na_filter": False,
        "skipinitialspace": True,
    }
    data = (text.removesuffix("\n") + "\n").replace("\n", padding + "\n").encode()
    try:
        rows = pd.read_csv(io.BytesIO(data), **options)
    except pd.errors.ParserError as error:
        if "out of memory" in str(error):
            raise MemoryError from None
        # A quote is still open. Closing it lets us name its line.
        rows = pd.read_csv(io.BytesIO(data + f'"{padding}'.encode()), **options)
    rows.index += first_line
    if len(rows) < data.count(b"\n"):  # Some quoted cells hold line breaks.
        rows = rows.map(lambda cell: str(cell).replace(padding, "")).astype(object)
        num_breaks = rows.map(lambda cell: str(cell).count("\n")).sum(axis="columns")
        rows.index += num_breaks.cumsum().shift(fill_value=0).to_numpy()
    return rows


def is_comment_or_total(first_cell: str) -> bool:
    return bool(_COMMENT.match(first_cell) or _TOTAL.fullmatch(first_cell))


def _find_header(text: str, name: str) -> _Header:
    """The first line that names both lengths, or else the nearest miss, for its error message."""
    lines = text.split("\n", MAX_HEADER_LINE)[:MAX_HEADER_LINE]
    # Spaces come last, because a title's words could pass for columns.
    candidates = [
        _Header(number, delimiter, [cell.strip() for cell in cells])
        for delimiters in (_DELIMITERS, " ")
        for number, line in enumerate(lines, 1)
        for delimiter in delimiters
        for cells in csv.reader(
            [line[:MAX_HEADER_CHARS]], delimiter=delimiter, skipinitialspace=True
        )
        if "".join(cells).strip()
    ]
    if not candidates:
        raise InputError(f"{name} is empty, or has no header in its first {MAX_HEADER_LINE} lines.")

    def rank(header: _Header) -> tuple[int, bool]:
        num_lengths = len(find_roles(header.cells).keys() & LENGTH_ROLES)
        return num_lengths, not num_lengths and len(header.cells) > 1  # Or else it is a title.

    return max(candidates, key=rank)


def _read_rows(text: str, header: _Header, name: str) -> pd.DataFrame:
    """The rows below the header. A stray quote that swallows later rows is an error."""
    body = (text.removesuffix("\n") + "\n").split("\n", header.line)[-1]
    rows = read_cells(body, header.delimiter, len(header.cells) + _SPARE_COLUMNS, header.line + 1)
    if len(rows) < body.count("\n"):
        for line, *cells in rows.itertuples():
            quoted_lines = [quoted for cell in cells for quoted in cell.split("\n")[1:]]
            if any(_looks_like_a_row(quoted, header) for quoted in quoted_lines):
                raise InputError(f"{name}, line {line}: {UNCLOSED_QUOTE}")
    return rows


def _looks_like_a_row(line: str, header: _Header) -> bool:
    cells = line.split(header.delimiter)
    return len(cells) >= len(header.cells) and sum(bool(parse_number(cell)) for cell in cells) >= 2


def _only_requests(
    rows: pd.DataFrame, header: _Header, input_column: int, name: str
) -> tuple[pd.DataFrame, list[str]]:
    """Drops blank rows, comments, totals and repeated headers, with a note unless all are blank."""
    width = len(header.cells)
    is_plain = rows[input_column].str.isdigit() & rows[0].str[:1].str.isdigit()
    input_name = header.cells[input_column].lower()
    blank_lines = []
    other_lines = []
    for line, *row in rows[~is_plain | (rows[width] != _PAD)].itertuples():
        cells = [cell.strip() for cell in row]
        is_header = cells[input_column].lstrip("\ufeff").lower() == input_name
        if not any(cells):
            blank_lines.append(line)
        elif is_header or is_comment_or_total(cells[0]):
            other_lines.append(line)
        elif any(cells[width:]) or (row[width] != _PAD and _has_split_number(cells)):
            raise InputError(
                f"{name}, line {line}: the row has more fields than the header's {width}. "
                "Put quotes around a value that holds the separator."
            )
    what = "line(s) with a comment, a total or the header again"
    notes = [left_out(len(other_lines), what, f"line {other_lines[0]}")] if other_lines else []
    return rows.drop(index=blank_lines + other_lines), notes


def _has_split_number(cells: list[str]) -> bool:
    """Whether an unquoted 1,024 may be what pushed an empty field past the header."""
    return any(
        re.fullmatch(r"\d{1,3}", left) and re.fullmatch(r"0\d\d", right)
        for left, right in pairwise(cells)
    )
