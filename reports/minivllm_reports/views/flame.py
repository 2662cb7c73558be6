"""A differential flame graph, from stacks with their bytes before and after."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from minivllm.utils.units import format_size
from minivllm_reports.document import Box, Diagram, growth

NARROWEST, NARROWEST_LABELLED = 0.001, 0.03
_CAPTION = (
    "Callers are above their callees. A box is as wide as the larger of before and after; "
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
            node.width += max(before, after, 0)
    return Diagram(title, _CAPTION, list(_boxes("all", root, 0, 0.0, root.width or 1)))


def _boxes(name: str, node: _Node, row: int, left: float, whole: int) -> Iterator[Box]:
    if node.width / whole < NARROWEST:
        return
    change = node.after - node.before
    strength = min(1, abs(change) / node.width)
    colour = (
        f"hsl({8 if change > 0 else 210} 85% {92 - 24 * strength:.0f}%)" if change else "#e3e7ed"
    )
    sizes = f"{format_size(node.before)} → {format_size(node.after)} ({growth(change).text})"
    label = name.rpartition("/")[2] if node.width / whole >= NARROWEST_LABELLED else ""
    yield Box(row, left, node.width / whole, colour, label, f"{name}\n{sizes}")
    for child_name, child in sorted(node.children.items()):
        yield from _boxes(child_name, child, row + 1, left, whole)
        left += child.width / whole
