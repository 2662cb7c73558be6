"""Charts as images, through matplotlib."""

import io
import textwrap
import warnings

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from minivllm_reports.document import Chart, Mark, visible
from minivllm_reports.history_plot import draw_history as _history

_COLOURS = ["#0b6bcb", "#e07b00", "#1a8a5a", "#b8397a", "#6b55c9", "#7a6a55", "#00929f", "#c23b22"]
_MARKERS = "osD^vP*"


def chart_image(chart: Chart, format: str) -> bytes:
    height = 1.3 + 0.32 * len(chart.series) if chart.kind in ("bars", "intervals") else 3.8
    # Dollar signs in a label are text, not mathematics.
    style = matplotlib.rc_context({"text.parse_math": False, "font.size": 9})
    with style, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((7.5, height), dpi=130, layout="constrained")
        axes = figure.subplots()
        drawers = {"bars": _bars, "intervals": _bars, "history": _history, "roofline": _roofline}
        drawers.get(chart.kind, _curves)(axes, chart)
        for mark in chart.marks:
            _mark(axes, mark)
        axes.set(xlabel=chart.x_label, ylabel=chart.y_label, axisbelow=True)
        axes.set_title(chart.title, loc="left", fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
        out = io.BytesIO()
        figure.savefig(out, format=format)
    return out.getvalue()


def _label(name: str) -> str:
    return textwrap.fill(visible(name), 40, max_lines=2)


def _bars(axes: Axes, chart: Chart) -> None:
    for row, series in enumerate(chart.series):
        if chart.kind == "bars":
            axes.barh(row, series.y[0], 0.6, color=_COLOURS[0])
        else:
            axes.plot(series.y[0], row, "o", color=_COLOURS[0], zorder=3)
        if len(series.y) == 3:
            axes.plot(series.y[1:], [row, row], "|-", color="black", linewidth=1)
    axes.set_yticks(range(len(chart.series)), [_label(series.name) for series in chart.series])
    axes.axvline(0, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.grid(axis="x", alpha=0.3)


def _mark(axes: Axes, mark: Mark) -> None:
    colour = _COLOURS[-1]
    if mark.axis == "x":
        axes.axvline(mark.value, color=colour, linestyle="--", linewidth=1)
        place, transform = (mark.value, 1.0), axes.get_xaxis_transform()
    else:
        axes.axhline(mark.value, color=colour, linestyle="--", linewidth=1)
        place, transform = (0.0, mark.value), axes.get_yaxis_transform()
    label = visible(mark.label)
    axes.annotate(label, place, (3, -10), transform, "offset points", color=colour)


def _roofline(axes: Axes, chart: Chart) -> None:
    """A point's colour shows its label (the operation), and its shape its series (the stage)."""
    roof, *groups = chart.series
    axes.loglog(roof.x, roof.y, color="black", linewidth=1.2, label=roof.name)
    names = list(dict.fromkeys(label for series in groups for label in series.labels))
    for marker, series in zip(_MARKERS, groups, strict=False):
        axes.plot([], [], marker, color="grey", label=_label(series.name))
        for x, y, label in zip(series.x, series.y, series.labels, strict=True):
            axes.plot(x, y, marker, color=_colour(names.index(label)), alpha=0.8)
    for index, name in enumerate(names):
        axes.plot([], [], color=_colour(index), linewidth=5, label=_label(name))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,g}")
        axis.set_minor_formatter("")
    axes.grid(alpha=0.3)


def _colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def _curves(axes: Axes, chart: Chart) -> None:
    linestyle = "" if chart.kind == "dots" else "-"
    lines = []
    for index, series in enumerate(chart.series):
        is_marked = chart.kind != "lines" or len(series.x) == 1  # One point makes no line.
        marker = _MARKERS[index % len(_MARKERS)] if is_marked else None
        colour = _colour(index)
        lines += axes.plot(series.x, series.y, linestyle=linestyle, marker=marker, color=colour)
        for x, y, label in zip(series.x, series.y, series.labels, strict=False):
            axes.annotate(
                visible(label), (x, y), xytext=(5, -10), textcoords="offset points", color=colour
            )
    labels = [_label(series.name) for series in chart.series]
    axes.legend(lines, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    if all(isinstance(x, int) for series in chart.series for x in series.x):  # Such as layers.
        axes.locator_params(axis="x", integer=True)
    axes.update_datalim([(0, 0)])
    axes.autoscale_view()
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.grid(alpha=0.3)
