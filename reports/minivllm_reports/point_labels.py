"""Puts each point's label where it covers no other label, no point and, if it can, no line."""

from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

_MAX_LABELS = 80  # No plot has room for more.
_SIDES = [(1, -1), (1, 1), (-1, 1), (-1, -1), (1, 0), (-1, 0), (0, 1), (0, -1)]
_GAPS = (5, 9, 18, 30)  # In points. A label past the second has a line to its point.


class PointLabel(NamedTuple):
    x: float
    y: float
    text: str
    colour: str
    is_bold: bool = False


def place_labels(figure: Figure, axes: Axes, labels: list[PointLabel]) -> None:
    """Earlier labels choose first. One that finds no room is left out, unless it is bold."""
    if not labels:
        return
    figure.draw_without_rendering()  # This settles the layout.
    pixels = figure.dpi / 72
    taken = [text.get_window_extent() for text in axes.texts]
    for line in axes.lines:
        if line.get_marker() != "None":
            for at in axes.transData.transform(line.get_xydata()):
                taken.append(Bbox([at, at]).padded(pixels * line.get_markersize() / 2))
    drawn = (line for line in axes.lines if line.get_linestyle() != "None")
    paths = [line.get_transform().transform_path(line.get_path()) for line in drawn]
    for x, y, words, colour, is_bold in labels[:_MAX_LABELS]:
        text = axes.annotate(words, (x, y), (0, 0), textcoords="offset points", color=colour)
        text.set(fontsize=8, fontweight="bold" if is_bold else "normal", in_layout=False)
        text.set(ha="center", va="center")
        centred = text.get_window_extent()
        places = []
        for gap in _GAPS:
            for right, up in _SIDES:
                dx = right * (gap * pixels + centred.width / 2)
                dy = up * (gap * pixels + centred.height / 2)
                box = centred.translated(dx, dy)
                is_outside = axes.bbox.count_contains(box.corners()) < 4
                clashes = box.count_overlaps(taken) + len(taken) * is_outside
                crosses = any(path.intersects_bbox(box, filled=False) for path in paths)
                places.append(
                    (clashes + crosses / 2, gap, (right, up), (dx / pixels, dy / pixels), box)
                )
        cost, gap, (right, up), offset, box = min(places, key=lambda place: place[0])
        if cost >= 1 and not is_bold:
            text.remove()
            continue
        text.set_position(offset)
        taken.append(box.padded(pixels))
        if gap > _GAPS[1]:
            style = {"arrowstyle": "-", "color": colour, "linewidth": 0.5, "shrinkB": 4}
            end = (right * gap, up * gap)
            axes.annotate("", (x, y), end, textcoords="offset points", arrowprops=style)
