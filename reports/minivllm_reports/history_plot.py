"""The plot of one metric over a history of runs."""

import math
from itertools import pairwise

from matplotlib.axes import Axes

from minivllm_reports.document import Chart, visible

# None is red, which marks a change point.
_COLOURS = ["#0b6bcb", "#e07b00", "#1a8a5a", "#6b55c9", "#7a6a55", "#00929f"]
_MAX_MACHINE_LINES = 6  # Runners that take turns are told apart by colour alone.
_MAX_VECTOR_POINTS = 500
_INCHES_PER_TICK = 1.25  # A date, and its share of the margins.


def draw_history(axes: Axes, chart: Chart) -> None:
    """A series with labels is one machine's runs. One without is a level of that machine."""
    machines = [series for series in chart.series if series.labels]
    colours = {one.name: _COLOURS[index % len(_COLOURS)] for index, one in enumerate(machines)}
    runs = sorted(
        (x, label, one.name) for one in machines for x, label in zip(one.x, one.labels, strict=True)
    )
    is_crowded = len(runs) > _MAX_VECTOR_POINTS
    has_legend = 1 < len(machines) <= len(_COLOURS)
    for series in machines:
        axes.plot(
            series.x,
            series.y,
            "o",
            markersize=1.5 if is_crowded else 3.5,
            alpha=0.7,
            color=colours[series.name],
            label=visible(series.name) if has_legend else "",
            rasterized=is_crowded,
        )
    for level in chart.series[len(machines) :]:
        colour = "black" if len(machines) == 1 or is_crowded else colours.get(level.name)
        axes.plot(level.x, level.y, color=colour, linewidth=1.2)

    changes = [after[0] - 0.5 for before, after in pairwise(runs) if before[2] != after[2]]
    if len(changes) <= _MAX_MACHINE_LINES:
        for index, place in enumerate(changes):
            label = "" if index else "change of machine"
            axes.axvline(place, color="grey", linestyle=":", label=label)

    max_ticks = int(axes.figure.bbox.width / axes.figure.dpi / _INCHES_PER_TICK)
    ticks = runs[:: math.ceil(len(runs) / max_ticks)]
    axes.set_xticks([x for x, _, _ in ticks], [visible(label) for _, label, _ in ticks])
    axes.margins(y=0.15)
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.grid(axis="y", alpha=0.3)
