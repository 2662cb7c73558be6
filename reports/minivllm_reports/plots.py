"""Charts as images, through matplotlib."""

import io
import textwrap
import warnings
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from minivllm_reports.document import Chart, Mark, visible
from minivllm_reports.history_plot import draw_history as _history
from minivllm_reports.point_labels import PointLabel, place_labels
from minivllm_reports.quantities import count, number

_COLOURS = ["#0b6bcb", "#e07b00", "#1a8a5a", "#b8397a", "#6b55c9", "#7a6a55", "#00929f", "#c23b22"]
_MARKERS = "osD^vP*"
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # Dollar signs in a label are text, not mathematics.
    "font.size": 9,
    "legend.columnspacing": 1,
    "legend.handlelength": 1.5,
}
_BEHIND_TEXT = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 0.5}


def chart_image(chart: Chart, format: str, width: float = 7.5) -> bytes:
    """`width` is in inches."""
    has_rows = chart.kind in ("bars", "intervals")
    height = 1.3 + 0.34 * len(chart.series) if has_rows else 1.8 + min(width, 7.5) / 4
    letters = int(11 * width)  # As many as fit across the image.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((width, height), dpi=130, layout="constrained")
        axes = figure.subplots()
        drawers = {"bars": _rows, "intervals": _rows, "history": _history, "roofline": _roofline}
        drawers["areas"] = _areas
        drawers.get(chart.kind, _curves)(axes, chart)
        for index, mark in enumerate(chart.marks):
            _mark(axes, mark, index)
        x_label = textwrap.fill(visible(chart.x_label), int(0.7 * letters) if has_rows else letters)
        y_label = textwrap.fill(visible(chart.y_label), int(10 * height))
        axes.set(xlabel=x_label, ylabel=y_label, axisbelow=True)
        title = textwrap.fill(visible(chart.title), letters)
        figure.suptitle(title, x=0.01, ha="left", fontsize=10, fontweight="bold")
        _legend(figure, axes, letters)
        axes.spines[["top", "right"]].set_visible(False)
        if chart.kind not in drawers:
            place_labels(figure, axes, _point_labels(chart))
        out = io.BytesIO()
        figure.savefig(out, format=format)
    return out.getvalue()


def _legend(figure: Figure, axes: Axes, letters: int) -> None:
    """It goes below, and the figure grows by its height, so that the plot keeps its size."""
    lines, names = axes.get_legend_handles_labels()
    if not names:
        return
    names = [textwrap.fill(name.strip(), letters, max_lines=2) for name in names]
    columns = max(1, letters // (max(map(len, names)) + 4))
    legend = figure.legend(lines, names, loc="outside lower left", ncols=columns, frameon=False)
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)


def _label(name: str) -> str:
    return " " + visible(name)  # matplotlib leaves out a label that starts with an underscore.


def _rows(axes: Axes, chart: Chart) -> None:
    is_bars = chart.kind == "bars"
    for row, series in enumerate(chart.series):
        value, *ends = series.y
        if is_bars:
            axes.barh(row, value, 0.6, color=_COLOURS[0])
            place = (max(0, *series.y), row)
            text = (count if isinstance(value, int) else number)(value).text
            axes.annotate(text, place, (4, 0), "data", "offset points", va="center")
        else:
            axes.plot(value, row, "o", color=_COLOURS[0], zorder=3)
        if len(ends) == 2:
            colour, thickness = ("black", 1) if is_bars else (_COLOURS[0], 2)
            axes.plot(ends, [row, row], "|-", color=colour, linewidth=thickness)
    names = [textwrap.fill(visible(series.name), 24, max_lines=2) for series in chart.series]
    axes.set_yticks(range(len(names)), names)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.margins(x=0.2 if is_bars else 0.08)
    axes.set_ylim(len(names) - 0.4, -1 if chart.marks else -0.6)  # Marks' labels go at the top.
    axes.locator_params(axis="x", nbins=5)
    axes.grid(axis="x", alpha=0.3)


def _mark(axes: Axes, mark: Mark, index: int) -> None:
    colour = _COLOURS[-1]
    style: dict[str, Any] = {"color": colour, "linestyle": "--", "linewidth": 1}
    text: dict[str, Any] = {"color": colour, "textcoords": "offset points", "fontsize": 8}
    text["bbox"] = _BEHIND_TEXT
    label = visible(mark.label)
    if mark.axis == "y":
        axes.axhline(mark.value, **style)
        axes.annotate(label, (0, mark.value), (3, 3), axes.get_yaxis_transform(), **text)
        return
    axes.axvline(mark.value, **style)
    # A label is on the side of its line that has more room, and neighbours take turns in height.
    is_left = (axes.transScale + axes.transLimits).transform((mark.value, 1))[0] > 0.5
    offset = (-3 if is_left else 3, -8 - 10 * (index % 2))
    text |= {"ha": "right" if is_left else "left"}
    axes.annotate(label, (mark.value, 1), offset, axes.get_xaxis_transform(), **text)


def _roofline(axes: Axes, chart: Chart) -> None:
    """A point's colour shows its label (the operation), and its shape its series (the stage)."""
    roof, *groups = chart.series
    axes.loglog(roof.x, roof.y, color="black", linewidth=1.2, label=roof.name)
    names = list(dict.fromkeys(label for series in groups for label in series.labels))
    styles: dict[str, dict[str, Any]] = {  # Once the colours repeat, points are hollow.
        name: {"color": _colour(index), "fillstyle": "full" if index < len(_COLOURS) else "none"}
        for index, name in enumerate(names)
    }
    for marker, series in zip(_MARKERS, groups, strict=False):
        axes.plot([], [], marker, color="grey", label=_label(series.name))
        for x, y, label in zip(series.x, series.y, series.labels, strict=True):
            axes.plot(x, y, marker, alpha=0.8, **styles[label])
    for name in names:
        axes.plot([], [], "o", markersize=9, label=_label(name), **styles[name])
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,g}")
        axis.set_minor_formatter("")
    axes.grid(alpha=0.3)


def _areas(axes: Axes, chart: Chart) -> None:
    """The legend and the colours run from the top down."""
    *bands, base = chart.series
    top = [sum(heights) for heights in zip(*(series.y for series in chart.series), strict=True)]
    highest = max(*top, *(mark.value for mark in chart.marks))
    lowest = min(*base.y, *(mark.value for mark in chart.marks))
    for series, colour in [*zip(bands, _COLOURS, strict=False), (base, "#c5cbd6")]:
        bottom = [edge - height for edge, height in zip(top, series.y, strict=True)]
        if any(series.y):
            axes.fill_between(base.x, bottom, top, color=colour, lw=0, label=_label(series.name))
        top = bottom
    axes.locator_params(axis="x", nbins=5, integer=isinstance(base.x[0], int))
    axes.xaxis.set_major_formatter("{x:,.10g}")
    axes.margins(x=0)
    # A base that never moves, such as the weights, would squeeze the rest into a sliver.
    margin = max(0.1 * (highest - lowest), 0.001 * highest)
    axes.set_ylim(max(0, lowest - margin), highest + margin)
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.grid(axis="y", alpha=0.3)


def _colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def _curves(axes: Axes, chart: Chart) -> None:
    for index, series in enumerate(chart.series):
        is_dotted = chart.kind == "dots" or series.is_dotted
        linestyle = "" if is_dotted else "-"
        # One point makes no line.
        is_marked = is_dotted or chart.kind != "lines" or len(series.x) == 1
        marker = _MARKERS[index % len(_MARKERS)] if is_marked else None
        colour = _colour(index)
        name = _label(series.name) if len(chart.series) > 1 else None
        axes.plot(series.x, series.y, linestyle=linestyle, marker=marker, color=colour, label=name)
    if chart.frontier:
        line = zip(*chart.frontier, strict=True)
        axes.plot(*line, color="grey", linewidth=5, alpha=0.3, zorder=1, label="frontier")
    for x, y, _ in chart.highlights:
        axes.plot(x, y, "o", color="black", fillstyle="none", markersize=12, clip_on=False)
        axes.plot(x, y, ".", color="black", zorder=1)  # It need not be a point of any series.
    _scale(axes, chart)
    axes.grid(alpha=0.3)


def _scale(axes: Axes, chart: Chart) -> None:
    if chart.log_x:
        axes.set_xscale("log")
    else:
        axes.locator_params(axis="x", nbins=6)
        if all(isinstance(x, int) for series in chart.series for x in series.x):  # Such as layers.
            axes.locator_params(axis="x", integer=True)
    for mark in chart.marks:  # An objective stays in view, however far the points are from it.
        is_x = mark.axis == "x"
        axes.update_datalim([(mark.value, mark.value)], updatex=is_x, updatey=not is_x)
    if chart.from_zero:
        axes.update_datalim([(0, 0)], updatex=not chart.log_x)
    if chart.marks or _point_labels(chart):
        axes.margins(0.1)
    axes.autoscale_view()
    if chart.from_zero:
        axes.set(xlim=(None if chart.log_x else 0, None), ylim=(0, None))
    if chart.log_x:
        low, high = axes.get_xlim()
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
        axes.xaxis.set_major_formatter("{x:,.10g}")
        axes.xaxis.set_minor_formatter("")


def _point_labels(chart: Chart) -> list[PointLabel]:
    """The highlights come first, and those at one place share a label."""
    names: dict[tuple[float, float], list[str]] = {}
    for x, y, name in chart.highlights:
        names.setdefault((x, y), []).append(visible(name))
    labels = [PointLabel(*at, ", ".join(names[at]), "black", is_bold=True) for at in names]
    for index, series in enumerate(chart.series):
        for x, y, text in zip(series.x, series.y, series.labels, strict=False):
            if text:
                labels.append(PointLabel(x, y, visible(text), _colour(index)))
    return labels
