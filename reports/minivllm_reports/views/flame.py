"""A flame graph of the difference, from stacks with their bytes before and after."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from minivllm.utils.units import format_size
from minivllm_reports.document import Box, Diagram
from minivllm_reports.quantities import size_change

MIN_WIDTH = 0.001  # Widths are shares of the whole graph.
MIN_LABELLED_WIDTH = 0.03
_CAPTION = (
    "Callers are above their callees. A box is as wide as the changes below it; "
    "red grew and blue shrank. Hover for figures."
)


@dataclass
class _Node:
    before: int = 0
    after: int = 0
    width: int = 0
    children: dict[str, _Node] = field(default_factory=dict)


def flame_graph(title: str, stacks: Iterable[tuple[Sequence[str], int, int]]) -> Diagram:
    root = _Node()
    for frames, before, after in stacks:
        path = [root]
        for frame in frames:
            path.append(path[-1].children.setdefault(frame, _Node()))
        for node in path:
            node.before += before
            node.after += after
            node.width += abs(after - before)
    boxes = _boxes("all", root, row=0, left=0.0, total=root.width or 1)
    return Diagram(title, _CAPTION, list(boxes))


def _boxes(name: str, node: _Node, row: int, left: float, total: int) -> Iterator[Box]:
    width = node.width / total
    if width < MIN_WIDTH:
        return
    change = size_change(node.after - node.before).text
    details = f"{name}\n{format_size(node.before)} → {format_size(node.after)} ({change})"
    label = f"{name.rpartition('/')[2]} ({change})" if width >= MIN_LABELLED_WIDTH else ""
    yield Box(row, left, width, _colour(node), label, details)
    for child_name, child in sorted(node.children.items()):
        yield from _boxes(child_name, child, row + 1, left, total)
        left += child.width / total


def _colour(node: _Node) -> str:
    """Red for growth and blue for shrinkage, deeper for a larger share of the box."""
    change = node.after - node.before
    if not change:
        return "#e3e7ed"
    hue = 8 if change > 0 else 210
    lightness = 92 - 24 * min(1, abs(change) / node.width)
    return f"hsl({hue} 85% {lightness:.0f}%)"
