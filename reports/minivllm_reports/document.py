"""What a report says, apart from how it is shown. Every string in it is plain text."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from minivllm.utils.units import format_size

# Control characters but tab and newline, direction overrides, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """Spells out the characters that a terminal would obey rather than show."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


@dataclass(frozen=True)
class Figure:
    """A number as people read it, and as a spreadsheet should get it."""

    value: float | None
    text: str


Cell = str | Figure


def _figure(write: Callable[[float], str]) -> Callable[[float | None], Figure]:
    return lambda value: Figure(value, "–" if value is None else write(value))


def _rounded(value: float) -> str:
    if 0 < abs(value) < 0.1:
        return f"{value:.2g}" if abs(value) >= 1e-4 else "0.00"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.{1 if abs(value) >= 10 else 2}f}"


number = _figure(_rounded)
fine = _figure(lambda value: f"{value:#.4g}" if value >= 1 else f"{value:#.2g}" if value else "0")
fine_change = _figure(lambda value: f"{value:+.2%}")
count = _figure(lambda value: f"{value:,.0f}")
size = _figure(format_size)
growth = _figure(lambda value: ("+" if value > 0 else "") + format_size(value))
share = _figure(lambda value: f"{value:.1%}")
change = _figure(lambda value: f"{value:+.1%}")
times = _figure(lambda value: f"{value:.2f}×")


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def is_numeric(self, column: int) -> bool:
        return any(isinstance(row[column], Figure) for row in self.rows)

    def texts(self) -> list[list[str]]:
        return [[text_of(cell) for cell in row] for row in self.rows]


def text_of(cell: Cell) -> str:
    return cell.text if isinstance(cell, Figure) else visible(cell)


@dataclass(frozen=True)
class Series:
    name: str
    x: Sequence[float]
    y: Sequence[float]
    labels: Sequence[str] = ()  # Of its points.


@dataclass(frozen=True)
class Chart:
    """`lines`, `points` and `dots` plot series: with a line, with both, or with marks alone.

    `bars` has a bar for each series, from its first y; two more are the ends of an interval.
    A `roofline` has logarithmic axes; its first series is the roof, and the others are points.
    """

    kind: Literal["lines", "points", "dots", "bars", "roofline"]
    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]


class Box(NamedTuple):
    row: int
    left: float  # This and the width are shares of the whole diagram's width.
    width: float
    colour: str
    label: str
    details: str


@dataclass(frozen=True)
class Diagram:
    """Rows of boxes, such as a timeline or a flame graph. Only a page shows it."""

    title: str
    caption: str
    boxes: Sequence[Box]
    row_names: Sequence[str] = ()
    ticks: Sequence[tuple[float, str]] = ()

    @property
    def rows(self) -> int:
        return max(len(self.row_names), *(box.row + 1 for box in self.boxes))


@dataclass
class Document:
    title: str
    facts: dict[str, str] = field(default_factory=dict)
    tables: list[Table] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    conclusion: str = ""
    diagrams: list[Diagram] = field(default_factory=list)
