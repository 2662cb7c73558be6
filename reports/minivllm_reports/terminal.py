"""A document on a terminal."""

import io
import string
from itertools import cycle

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table as RichTable
from rich.text import Text

from minivllm_reports.document import Chart, Document, Table, visible
from minivllm_reports.quantities import number

_PLOT_WIDTH = 56
_PLOT_HEIGHT = 12
_FILE_WIDTH = 200  # A file or a pipe has no edge to wrap at.


def open_console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _FILE_WIDTH
    return console


def plain_text(document: Document) -> str:
    out = io.StringIO()
    console = Console(file=out, width=_FILE_WIDTH, color_system=None, markup=False, emoji=False)
    show(document, console)
    return out.getvalue()


def show(document: Document, console: Console) -> None:
    console.print(Text(visible(document.title), "bold"))
    width = max(map(len, document.facts), default=0)
    for name, value in document.facts.items():
        console.print(Text.assemble((f"{name:{width}}  ", "dim"), visible(value)), soft_wrap=True)
    for table in document.tables:
        console.print(Text("\n" + visible(table.title), "bold"))
        if table.caption:
            console.print(Text(visible(table.caption), "dim"))
        console.print(_table(table))
    for chart in document.charts:
        if chart.kind == "points" and any(series.x for series in chart.series):
            console.print(Text("\n" + chart.title, "bold"))
            console.print(_scatter(chart), soft_wrap=True)
    endings = [Text(visible(note), "dim") for note in document.notes]
    for warning in document.warnings:
        endings.append(Text.assemble(("warning: ", "yellow"), visible(warning)))
    if document.conclusion:
        endings.append(Text(visible(document.conclusion), "bold"))
    if endings:
        console.print(Text("\n").join([Text(), *endings]), soft_wrap=not console.is_terminal)


def _table(table: Table) -> RichTable:
    left_padding = 0 if len(table.columns) > 6 else 1  # A wide table is packed closer.
    shown = RichTable(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, left_padding)
    )
    for name, numeric in zip(table.columns, table.numeric_columns(), strict=True):
        justify: JustifyMethod = "right" if numeric else "left"
        shown.add_column(Text(visible(name)), justify=justify, overflow="fold")
    for row in table.texts():
        shown.add_row(*map(Text, row))
    return shown


def _scatter(chart: Chart) -> str:
    """Each series is a letter; `*` marks a place that several share. Both axes start at 0."""
    max_x = max(x for series in chart.series for x in series.x) or 1
    max_y = max(y for series in chart.series for y in series.y) or 1
    grid = [[" "] * (_PLOT_WIDTH + 1) for _ in range(_PLOT_HEIGHT + 1)]
    legend = []
    for letter, series in zip(cycle(string.ascii_letters), chart.series):
        legend.append(f"{letter}: {visible(series.name)}")
        for x, y in zip(series.x, series.y, strict=True):
            if x >= 0 and y >= 0:
                row = grid[round((1 - y / max_y) * _PLOT_HEIGHT)]
                column = round(x / max_x * _PLOT_WIDTH)
                row[column] = letter if row[column] in (" ", letter) else "*"
    y_ticks = {0: number(max_y).text, _PLOT_HEIGHT: "0"}
    lines = [chart.y_label]
    for index, row in enumerate(grid):
        lines.append(f"{y_ticks.get(index, ''):>8} |{''.join(row)}".rstrip())
    lines.append(f"{'':9}+{'-' * (_PLOT_WIDTH + 1)}")
    lines.append(f"{'':9}0{chart.x_label:^{_PLOT_WIDTH - 7}}{number(max_x).text:>8}")
    return "\n".join(lines + legend)
