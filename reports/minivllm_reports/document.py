"""What a report says, apart from how it is shown. Every string in it is plain text."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

# Control characters but tab and newline, direction overrides, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """Spells out the characters that a terminal would obey rather than show."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class Detail(str):
    """A minor fact, note or warning. A terminal shows it only with --verbose; a page folds it."""


@dataclass(frozen=True)
class Quantity:
    """A number, exact for a spreadsheet and as text for people."""

    value: float | None
    text: str


Cell = str | Quantity
Row = dict[str, Cell]  # By the heading of the column.


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    caption: str = ""  # Explains the labels that are too short to explain themselves.
    is_detail: bool = False  # A terminal shows it only with --verbose, and a page folds it.

    @classmethod
    def of(cls, title: str, rows: Sequence[Mapping[str, Cell]], caption: str = "") -> Self:
        """The columns are the rows' keys. A row that lacks a key has a blank cell there."""
        columns = list(dict.fromkeys(column for row in rows for column in row))
        cells = [[row.get(column, "") for column in columns] for row in rows]
        return cls(title, columns, cells, caption)

    @classmethod
    def of_columns(
        cls, title: str, columns: Mapping[str, Mapping[str, Cell]], caption: str = ""
    ) -> Self:
        """Each column has its cells by the name of the row. The names become the first column."""
        rows: dict[str, Row] = {}
        for heading, cells in columns.items():
            for name, cell in cells.items():
                rows.setdefault(name, {"": name})[heading] = cell
        return cls.of(title, list(rows.values()), caption)

    def as_detail(self) -> Self:
        return replace(self, is_detail=True)

    def numeric_columns(self) -> list[bool]:
        return [
            any(isinstance(row[index], Quantity) for row in self.rows)
            for index in range(len(self.columns))
        ]

    def texts(self) -> list[list[str]]:
        return [
            [cell.text if isinstance(cell, Quantity) else visible(cell) for cell in row]
            for row in self.rows
        ]


@dataclass(frozen=True)
class Series:
    name: str
    x: Sequence[float]
    y: Sequence[float]
    labels: Sequence[str] = ()  # One for each point.
    # Its points are too far apart for a line to be true between them.
    is_dotted: bool = field(default=False, kw_only=True)


class Mark(NamedTuple):
    """A labelled line across a chart, at a value of one axis."""

    axis: Literal["x", "y"]
    value: float
    label: str


class Highlight(NamedTuple):
    """A ringed point with a bold label, such as the present setting or the recommendation."""

    x: float
    y: float
    label: str


def frontier(
    points: Iterable[tuple[float, float]], high_x: bool = False, high_y: bool = False
) -> list[tuple[float, float]]:
    """The points that no other beats on both axes, by x. Low is better, unless a flag says high."""
    x_sign, y_sign = (-1 if high else 1 for high in (high_x, high_y))
    kept: list[tuple[float, float]] = []
    for x, y in sorted(points, key=lambda point: (x_sign * point[0], y_sign * point[1])):
        if not kept or y_sign * y < y_sign * kept[-1][1]:
            kept.append((x, y))
    return sorted(kept)


@dataclass(frozen=True)
class Chart:
    """`lines` joins each series' points, `dots` marks them, and `points` does both.

    `areas` stacks its series, which share their x. The last is lowest, and grey.
    `bars` has a bar for each series, whose y is the length and, optionally, an interval's ends.
    `intervals` is as `bars`, with a dot in place of the bar.
    A `history` has a series of labelled runs for each machine, and then their levels.
    A `roofline` has logarithmic axes; its first series is the roof, and the others are points.
    A terminal shows only the kind `points`.
    """

    kind: Literal["lines", "points", "dots", "areas", "bars", "intervals", "history", "roofline"]
    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    marks: Sequence[Mark] = ()
    is_detail: bool = False  # As a table's. A page opens with its first chart in any case.
    # The rest are for `lines`, `points` and `dots`.
    log_x: bool = False
    from_zero: bool = True  # Otherwise the axes fit the points and the marks.
    frontier: Sequence[tuple[float, float]] = ()  # A broad line behind these points.
    highlights: Sequence[Highlight] = ()

    def as_detail(self) -> Self:
        return replace(self, is_detail=True)


class Box(NamedTuple):
    row: int
    left: float  # The left edge and the width are shares of the diagram's width.
    width: float
    colour: str
    label: str
    details: str


@dataclass(frozen=True)
class Diagram:
    """Rows of boxes, such as a timeline or a flame graph. Only an HTML page shows it."""

    title: str
    caption: str
    boxes: Sequence[Box]
    row_names: Sequence[str] = ()
    ticks: Sequence[tuple[float, str]] = ()

    @property
    def num_rows(self) -> int:
        return max(len(self.row_names), *(box.row + 1 for box in self.boxes))


@dataclass
class Document:
    title: str
    facts: dict[str, str] = field(default_factory=dict)
    tables: list[Table] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    conclusion: str = ""  # The answer, with which every format opens.
    diagrams: list[Diagram] = field(default_factory=list)
    headlines: dict[str, str] = field(default_factory=dict)  # A page sets these figures large.

    def part(self, detail: bool) -> Self:
        """With only the detail, or with only the rest."""

        def belongs(text: str) -> bool:
            return isinstance(text, Detail) == detail

        return replace(
            self,
            facts={name: value for name, value in self.facts.items() if belongs(value)},
            tables=[table for table in self.tables if table.is_detail == detail],
            charts=[chart for chart in self.charts if chart.is_detail == detail],
            notes=list(filter(belongs, self.notes)),
            warnings=list(filter(belongs, self.warnings)),
        )
