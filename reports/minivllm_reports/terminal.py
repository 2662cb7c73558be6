"""A document on a terminal."""

import io
import math
import string
import textwrap
from dataclasses import replace
from itertools import cycle

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table as RichTable
from rich.text import Text

from minivllm_reports.document import Chart, Document, Table, visible
from minivllm_reports.quantities import counted, number

_MAX_TITLE_IN_HEADING = 20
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


def show(document: Document, console: Console, verbose: bool = True) -> None:
    shown = document if verbose else document.part(detail=False)
    one_line = not console.is_terminal  # A sentence that is not wrapped can be searched for.
    if shown.conclusion:
        console.print(Text(visible(shown.conclusion) + "\n", "bold"), soft_wrap=one_line)
    console.print(Text(visible(shown.title), "bold"))
    _show_facts(shown.facts, console)
    for table in shown.tables:
        console.line()
        _show_table(table, console)
    for chart in _drawable(shown):
        console.print(Text("\n" + chart.title, "bold"))
        console.print(_scatter(chart), soft_wrap=True)
    endings = [Text(visible(note), "dim") for note in shown.notes]
    for warning in shown.warnings:
        endings.append(Text.assemble(("warning: ", "yellow"), visible(warning)))
    if not verbose and (more := _more(document.part(detail=True))):
        endings.append(Text(f"Add --verbose for {more}.", "dim"))
    if endings:
        console.print(Text("\n").join([Text(), *endings]), soft_wrap=one_line)


def _show_facts(facts: dict[str, str], console: Console) -> None:
    indent = max(map(len, facts), default=0) + 2
    for name, value in facts.items():
        text = visible(value)
        if console.is_terminal:
            lines = textwrap.wrap(text, max(console.width - indent, 20), break_on_hyphens=False)
            text = f"\n{'':{indent}}".join(lines)
        console.print(Text.assemble((f"{name:{indent}}", "dim"), text), soft_wrap=True)


def _show_table(table: Table, console: Console) -> None:
    # A short title takes the place of a blank heading, which saves a line.
    if list(table.columns[:1]) == [""] and len(table.title) <= _MAX_TITLE_IN_HEADING:
        table = replace(table, columns=[table.title, *table.columns[1:]])
    else:
        console.print(Text(visible(table.title), "bold"))
    console.print(_table(table))
    if table.caption:
        console.print(Text(visible(table.caption), "dim"))


def _drawable(document: Document) -> list[Chart]:
    charts = (chart for chart in document.charts if chart.kind == "points")
    return [chart for chart in charts if any(series.x for series in chart.series)]


def _more(detail: Document) -> str:
    """What the short form leaves out."""
    counts = {
        "warning": len(detail.warnings),
        "table": len(detail.tables),
        "plot": len(_drawable(detail)),
    }
    listed = [counted(amount, f"more {noun}") for noun, amount in counts.items() if amount]
    if not listed and (detail.facts or detail.notes):
        return "more detail"
    return " and ".join(listed)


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
    """Each series is a letter, and each highlight a digit; `*` marks a place that letters share."""
    groups = [
        (letter, series.name, list(zip(series.x, series.y, strict=True)))
        for letter, series in zip(cycle(string.ascii_letters), chart.series)
    ]
    for digit, (x, y, label) in zip("123456789", chart.highlights, strict=False):
        groups.append((digit, label, [(x, y)]))
    points = [point for _, _, group in groups for point in group]
    xs = [x for x, _ in points] + [mark.value for mark in chart.marks if mark.axis == "x"]
    ys = [y for _, y in points] + [mark.value for mark in chart.marks if mark.axis == "y"]
    min_x = 0 if chart.from_zero and not chart.log_x else min(xs)
    min_y = 0 if chart.from_zero else min(ys)
    scale = math.log if chart.log_x and min_x > 0 else float

    def column_of(x: float) -> int:
        return round((scale(x) - scale(min_x)) / (scale(max(xs)) - scale(min_x) or 1) * _PLOT_WIDTH)

    def row_of(y: float) -> int:
        return round((1 - (y - min_y) / (max(ys) - min_y or 1)) * _PLOT_HEIGHT)

    cells: dict[tuple[int, int], str] = {}
    legend = []
    for sign, name, group in groups:
        legend.append(f"{sign}: {visible(name)}")
        for x, y in group:
            at = row_of(y), column_of(x)
            cells[at] = sign if sign.isdigit() or cells.get(at, sign) == sign else "*"
    for axis, value, label in chart.marks:
        sign = "|" if axis == "x" else "-"
        legend.append(f"{sign}: {visible(label)}")
        for i in range(_PLOT_WIDTH + 1):
            cells.setdefault((i, column_of(value)) if axis == "x" else (row_of(value), i), sign)
    y_ticks = {0: _tick(max(ys)), _PLOT_HEIGHT: _tick(min_y)}
    lines = [chart.y_label]
    for row in range(_PLOT_HEIGHT + 1):
        drawn = "".join(cells.get((row, column), " ") for column in range(_PLOT_WIDTH + 1))
        lines.append(f"{y_ticks.get(row, ''):>8} |{drawn}".rstrip())
    lines.append(f"{'':9}+{'-' * (_PLOT_WIDTH + 1)}")
    x_label = chart.x_label.center(_PLOT_WIDTH - 6 - len(_tick(min_x)))
    lines.append(f"{'':9}{_tick(min_x)}{x_label}{_tick(max(xs)):>8}")
    return "\n".join(lines + legend)


def _tick(value: float) -> str:
    return number(value).text if value else "0"
