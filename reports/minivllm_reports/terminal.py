"""A document on a terminal."""

import io
import string

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from minivllm_reports.document import Chart, Document, Table, number, visible

_PLOT_WIDTH, _PLOT_HEIGHT = 56, 12
_UNWRAPPED = 200  # In a file or a pipe there is no edge to wrap at.


def open_console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _UNWRAPPED
    return console


def plain_text(document: Document) -> str:
    out = io.StringIO()
    show(
        document, Console(file=out, width=_UNWRAPPED, color_system=None, markup=False, emoji=False)
    )
    return out.getvalue()


def show(document: Document, console: Console) -> None:
    console.print(Text(visible(document.title), "bold"))
    width = max(map(len, document.facts), default=0)
    for name, value in document.facts.items():
        console.print(Text.assemble((f"{name:{width}}  ", "dim"), visible(value)), soft_wrap=True)
    for table in document.tables:
        console.print(Text("\n" + visible(table.title), "bold"))
        console.print(_table(table))
    for chart in document.charts:
        if chart.kind == "points" and chart.series:
            console.print(Text("\n" + chart.title, "bold"))
            console.print(_scatter(chart), soft_wrap=True)
    endings = [Text(visible(note), "dim") for note in document.notes]
    endings += [Text.assemble(("warning: ", "yellow"), visible(one)) for one in document.warnings]
    endings += [Text(visible(document.conclusion), "bold")] if document.conclusion else []
    if endings:
        console.print(Text("\n").join([Text(), *endings]), soft_wrap=not console.is_terminal)


def _table(table: Table) -> RichTable:
    shown = RichTable(
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        padding=(0, 0, 0, 0 if len(table.columns) > 6 else 1),
    )
    for index, name in enumerate(table.columns):
        numeric = table.is_numeric(index)
        shown.add_column(
            Text(visible(name)), justify="right" if numeric else "left", overflow="fold"
        )
    for row in table.texts():
        shown.add_row(*map(Text, row))
    return shown


def _scatter(chart: Chart) -> str:
    """Each series is a letter; `*` marks a place that several share."""
    right = max(x for series in chart.series for x in series.x) or 1
    top = max(y for series in chart.series for y in series.y) or 1
    grid = [[" "] * (_PLOT_WIDTH + 1) for _ in range(_PLOT_HEIGHT + 1)]
    legend = []
    for index, series in enumerate(chart.series):
        mark = string.ascii_letters[index % len(string.ascii_letters)]
        legend.append(f"{mark}: {visible(series.name)}")
        for x, y in zip(series.x, series.y, strict=True):
            row, column = grid[round((1 - y / top) * _PLOT_HEIGHT)], round(x / right * _PLOT_WIDTH)
            row[column] = mark if row[column] in (" ", mark) else "*"
    labels = [number(top).text, *[""] * (_PLOT_HEIGHT - 1), "0"]
    lines = [
        f"{label:>8} |{''.join(row)}".rstrip() for label, row in zip(labels, grid, strict=True)
    ]
    axis = f"{'':9}0{chart.x_label:^{_PLOT_WIDTH - 7}}{number(right).text:>8}"
    return "\n".join([chart.y_label, *lines, f"{'':9}+{'-' * (_PLOT_WIDTH + 1)}", axis, *legend])
