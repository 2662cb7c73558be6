"""Documents as Markdown and as CSV."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence

from minivllm_reports.document import Cell, Document, Quantity, Table, visible
from minivllm_reports.quantities import counted

_MARKUP = re.compile(r"[\\`*\[\]|~$#!]|(?<!\w)_|_(?!\w)|__+")
# GitHub makes mentions, links and emoji even of escaped text. An empty comment breaks them up.
_LINKED = re.compile(r"(@|\\#|:(?=[a-z+-][\w+-]*:|//)|\bwww)(?=\S)")


def markdown(documents: Sequence[Document]) -> str:
    return "\n\n".join(block for document in documents for block in _blocks(document)) + "\n"


def _blocks(document: Document) -> Iterator[str]:
    yield f"## {_escape(document.title)}"
    if document.conclusion:
        yield f"**{_escape(document.conclusion)}**"
    yield from _body(document.part(detail=False))
    detail = document.part(detail=True)
    if folded := list(_body(detail)):
        warnings = f", with {counted(len(detail.warnings), 'warning')}" if detail.warnings else ""
        yield from (f"<details><summary>Details{warnings}</summary>", *folded, "</details>")


def _body(document: Document) -> Iterator[str]:
    if document.facts:
        yield "\n".join(f"- {name}: {_escape(value)}" for name, value in document.facts.items())
    for table in document.tables:
        yield f"### {_escape(table.title)}"
        if table.caption:
            yield _escape(table.caption)
        yield _table(table)
    yield from (f"> **Warning:** {_escape(warning)}" for warning in document.warnings)
    yield from (f"Note: {_escape(note)}" for note in document.notes)


def _table(table: Table) -> str:
    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(cells) + " |"

    rule = ("--:" if numeric else "---" for numeric in table.numeric_columns())
    rows = (line(map(_escape, row)) for row in table.texts())
    return "\n".join([line(map(_escape, table.columns)), line(rule), *rows])


def _escape(text: str) -> str:
    text = visible(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    text = _MARKUP.sub(lambda match: "".join("\\" + char for char in match[0]), text)
    return _LINKED.sub(r"\1<!---->", text).replace("\n", "<br>")


def comma_separated(documents: Sequence[Document]) -> str:
    """One value to a row, so that unlike records fit one sheet. Numbers are not rounded."""
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(["record", "title", "table", "row", "column", "value"])
    for index, document in enumerate(documents, 1):
        for entry in _entries(document):
            writer.writerow([index, *map(_csv_value, (document.title, *entry))])
    return out.getvalue()


def _entries(document: Document) -> Iterator[tuple[Cell, ...]]:
    yield from (("Facts", name, "", value) for name, value in document.facts.items())
    for table in document.tables:
        for name, *cells in table.rows:
            for column, cell in zip(table.columns[1:], cells, strict=True):
                yield table.title, name, column, cell
    yield from (("Warnings", "", "", warning) for warning in document.warnings)
    yield from (("Notes", "", "", note) for note in document.notes)
    if document.conclusion:
        yield "Conclusion", "", "", document.conclusion


def _csv_value(cell: Cell) -> str | float | None:
    """Text that starts like a formula gets a quote mark first, or a spreadsheet would run it."""
    if isinstance(cell, Quantity):
        return cell.value
    text = visible(cell)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
