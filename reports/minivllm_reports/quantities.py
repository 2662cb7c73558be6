"""The ways in which reports write numbers. Each takes None, for a number that is not known."""

from collections.abc import Callable

from minivllm.records.metrics import metric_unit
from minivllm.utils.units import format_size
from minivllm_reports.document import Quantity


def _formatter(write: Callable[[float], str]) -> Callable[[float | None], Quantity]:
    return lambda value: Quantity(value, "–" if value is None else write(value))


@_formatter
def number(value: float) -> str:
    """About three significant digits."""
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    if abs(value) >= 10:
        return f"{value:.1f}"
    return f"{value:.2g}" if 1e-4 <= abs(value) < 0.1 else f"{value:.2f}"


@_formatter
def precise(value: float) -> str:
    """For errors and perplexities, which may be tiny or differ only in the fourth digit."""
    if value == 0:
        return "0"
    return f"{value:#.4g}" if value >= 1 else f"{value:#.2g}"


count = _formatter("{:,.0f}".format)
size = _formatter(format_size)
size_change = _formatter(
    lambda value: f"+{format_size(value)}" if value > 0 else format_size(value)
)
percent = _formatter("{:.1%}".format)
precise_percent = _formatter("{:.2%}".format)
change = _formatter("{:+.1%}".format)
precise_change = _formatter("{:+.2%}".format)
factor = _formatter("{:.2f}×".format)


def metric_value(key: str, value: float) -> Quantity:
    """With the metric's unit. One that has none is a size or a count."""
    if unit := metric_unit(key):
        return Quantity(value, f"{number(value).text} {unit}")
    return size(value) if key.endswith("bytes") else count(value)


def counted(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def in_ms(seconds: float | None) -> Quantity:
    return number(None if seconds is None else 1000 * seconds)


def in_billions(value: float | None) -> Quantity:
    return number(None if value is None else value / 1e9)
