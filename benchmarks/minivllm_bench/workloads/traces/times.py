"""Arrival times, as numbers or as dates in their usual spellings. Only differences matter."""

import re
from datetime import UTC, date, datetime
from typing import Any

import numpy as np
from dateutil import parser as date_parser
from numpy.typing import NDArray

from minivllm_bench.workloads.traces.lengths import Blame, readings

Seconds = NDArray[np.float64]

_DAY = 86400
UNITS = {
    "days": _DAY,
    "seconds": 1,
    "secs": 1,
    "sec": 1,
    "s": 1,
    "ms": 1e-3,
    "us": 1e-6,
    "ns": 1e-9,
}
_SPREADSHEET_DAYS = (43000, 55000)  # Days since 1900, for dates from 2017 to 2050.
_CLOCK = re.compile(
    r"(?<![\d:])(\d{1,2}):(\d\d)(?::(\d\d(?:[.,]\d+)?))?(?![\d:.,])\s*(?:([ap])\.?m\.?)?"
    r"\s*(?:z\b|utc|gmt)?\s*(?:([+-])(\d\d):?(\d\d)?)?"
)
_COMPACT = re.compile(r"20\d{12}(\.\d+)?")  # 20240131235958
_EITHER_ORDER = re.compile(r"(\d{1,2})[./-](\d{1,2})[./-](\d{4}|\d\d)")


def parse_times(values: list[Any], unit: str | None, blame: Blame, european: bool) -> Seconds:
    """Seconds from the earliest. `unit` is a key of UNITS, or None if it is not known."""
    start = str(values[0]).strip()
    if _COMPACT.fullmatch(start):
        values = [re.sub(r"^\s*(\d{8})", r"\1T", str(value)) for value in values]
    elif readings(start.lstrip("-")):
        numbers = _numbers(values, blame, european)
        return (numbers - numbers.min()) * (UNITS[unit] if unit else _guess_unit(numbers, blame))
    try:
        moments = [datetime.fromisoformat(value) for value in values]
        first = moments[0]
        seconds = np.array([(moment - first).total_seconds() for moment in moments])
    except (TypeError, ValueError):
        seconds = _spelled_out(values, blame)
    return seconds - seconds.min()


def _guess_unit(numbers: Seconds, blame: Blame) -> float:
    """Unix times give their unit away by their size. Other numbers are seconds."""
    least = numbers.min()
    if _SPREADSHEET_DAYS[0] < least < _SPREADSHEET_DAYS[1] and (numbers % 1).any():
        if np.ptp(numbers) < 1 and np.round(numbers, 3).tolist() != numbers.tolist():
            return _DAY
        raise blame(0, "could be seconds or a spreadsheet's days. Add _s or _days to its name")
    return next((one for one in (1e-9, 1e-6, 1e-3) if least * one > 1e8), 1.0)


def _numbers(values: list[Any], blame: Blame, european: bool) -> Seconds:
    if not european:
        try:
            numbers = np.array(values, np.float64)
            if numbers.ndim == 1 and np.isfinite(numbers).all():
                return numbers
        except (TypeError, ValueError):
            pass
    possible = [readings(value) for value in values]
    marks = {".", ","}
    for row, one in enumerate(possible):
        marks &= {mark for mark, number in one.items() if np.isfinite(number)}
        if not marks:
            raise blame(row, "is not a number like those before it")
    for row, one in enumerate(possible if european and len(marks) == 2 else ()):
        if one["."] != one[","]:
            raise blame(row, f"could be {one['.']:g} or {one[',']:g}. Save the file with commas")
    return np.array([one["." if "." in marks else ","] for one in possible])


def _spelled_out(values: list[Any], blame: Blame) -> Seconds:
    """A file has few distinct days, so each is parsed once, apart from the time of day."""
    days, clocks = [], []
    for row, value in enumerate(values):
        text = str(value).strip().lower().lstrip("'")
        match = _CLOCK.search(text)
        if not match:
            raise blame(row, "has no time of day. Write it like 2024-02-01 13:45:00")
        hour, minute, second, half, sign, zone_hours, zone_minutes = match.groups("0")
        hours = int(hour) if half == "0" else int(hour) % 12 + 12 * (half == "p")
        seconds = float(second.replace(",", "."))
        if hours > 24 or int(minute) > 59 or seconds >= 61:
            raise blame(row, "is not a time")
        zone = (60 * int(zone_hours) + int(zone_minutes)) * (-1 if sign == "-" else 1)
        clocks.append(60 * (60 * hours + int(minute) - zone) + seconds)
        days.append(re.sub(r"(?<=\d)t$|\bat\s*$", "", text[: match.start()]) + text[match.end() :])
    numbers = _day_numbers(days, blame)
    return _DAY * np.array([numbers[day] for day in days], np.float64) + clocks


def _day_numbers(days: list[str], blame: Blame) -> dict[str, int]:
    distinct = list(dict.fromkeys(days))
    orders, faults = [], []
    for day_first in (True, False):
        numbers = [_day_number(day.strip(" ,"), day_first) for day in distinct]
        known = [number for number in numbers if number is not None]
        if len(known) < len(numbers):
            faults.append(numbers.index(None))
        else:
            orders.append([number - known[0] for number in known])
    if not orders:
        raise blame(days.index(distinct[max(faults)]), "is not a date like those before it")
    for day, one, other in zip(distinct, orders[0], orders[-1], strict=True):
        if one != other:
            fault = "could have the day or the month first. Write it like 2024-02-01 13:45:00"
            raise blame(days.index(day), fault)
    return dict(zip(distinct, orders[0], strict=True))


def _day_number(text: str, day_first: bool) -> int | None:
    try:
        if match := _EITHER_ORDER.fullmatch(text):
            first, second, year = map(int, match.groups())
            day, month = (first, second) if day_first else (second, first)
            return date(year if year > 99 else 2000 + year, month, day).toordinal()
        default = datetime(2000, 1, 1, tzinfo=UTC)
        return (date_parser.parse(text, default=default) if text else default).toordinal()
    except (ValueError, OverflowError):
        return None
