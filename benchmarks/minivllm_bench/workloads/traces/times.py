"""Arrival times, as numbers or as dates in their usual spellings. Only differences matter."""

import contextlib
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minivllm.utils.numbers import parse_number
from minivllm_bench.workloads.traces.numbers import ErrorAt

Seconds = NDArray[np.float64]

_DAY = 86400
_SPREADSHEET_DAYS = (43000, 55000)  # Days since 1900, for dates from 2017 to 2050.
_CLOCK = re.compile(
    r"(?<![\d:])(\d{1,2}):(\d\d)(?::(\d\d(?:[.,]\d+)?))?(?![\d:.,])"  # 11:59:58.5
    r"\s*(?:([ap])\.?m\.?)?"  # pm
    r"\s*(?:z\b|utc|gmt)?\s*(?:([+-])(\d\d):?(\d\d)?)?"  # utc+01:00
)
_COMPACT = re.compile(r"20\d{12}(\.\d+)?")  # 20240131235958
_WEEKDAY = re.compile(r"\(?\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?\)?")
_NUMERIC_DATE = re.compile(r"(\d\d?)[./ -]+(\d\d?)(?:[./ -]+(\d{4}|\d\d))?\.?")  # 01/02/2024
_ADVICE = "Write it like 2024-02-01 13:45:00"


def parse_times(
    values: list[Any], unit: float | None, error_at: ErrorAt, european: bool
) -> Seconds:
    """Seconds from the earliest time. `unit` is the seconds in a plain number, if that is known."""
    first = str(values[0]).strip()
    if _COMPACT.fullmatch(first):
        values = [re.sub(r"^\s*(\d{8})", r"\1T", str(value)) for value in values]
    elif parse_number(first.lstrip("-")):
        numbers = parse_numbers(values, error_at, european)
        return (numbers - numbers.min()) * (unit or _infer_unit(numbers, error_at))
    seconds = _parse_dates(list(map(str, values)), error_at)
    return seconds - seconds.min()


def _infer_unit(numbers: Seconds, error_at: ErrorAt) -> float:
    """Seconds in one unit. The size of a Unix time shows its unit; other numbers are seconds."""
    earliest = numbers.min()
    if _SPREADSHEET_DAYS[0] < earliest < _SPREADSHEET_DAYS[1] and (numbers % 1).any():
        if np.ptp(numbers) < 1 and (np.round(numbers, 3) != numbers).any():
            return _DAY
        raise error_at(0, "could be seconds or a spreadsheet's days. Give --trace-time-unit")
    return next((unit for unit in (1e-9, 1e-6, 1e-3) if earliest * unit > 1e8), 1.0)


def parse_numbers(values: list[Any], error_at: ErrorAt, european: bool) -> Seconds:
    if not european:
        with contextlib.suppress(TypeError, ValueError):
            numbers = np.array(values, np.float64)
            if numbers.ndim == 1 and np.isfinite(numbers).all():
                return numbers
    parsed = list(map(parse_number, values))
    marks = {".", ","}  # The decimal marks that fit every value so far.
    for row, by_mark in enumerate(parsed):
        marks &= {mark for mark, number in by_mark.items() if np.isfinite(number)}
        if not marks:
            raise error_at(row, "is not a number like those before it")
    if european and len(marks) == 2:
        for row, by_mark in enumerate(parsed):
            if by_mark["."] != by_mark[","]:
                either = f"{by_mark['.']:g} or {by_mark[',']:g}"
                raise error_at(row, f"could be {either}. Save the file with commas")
    mark = "." if "." in marks else ","
    return np.array([by_mark[mark] for by_mark in parsed])


def _parse_dates(texts: list[str], error_at: ErrorAt) -> Seconds:
    import pandas as pd

    with contextlib.suppress(ValueError):
        moments = pd.to_datetime(texts, format="ISO8601", utc=True).as_unit("us")
        # pandas 2.2 gives a time with no zone the zone of the row before it.
        has_zone = {text.endswith("Z") or "+" in text or "-" in text[11:] for text in texts}
        if len(has_zone) == 1 and not moments.hasnans:
            return np.asarray((moments - moments[0]) / pd.Timedelta(seconds=1))

    # pandas parses other spellings slowly, and picks the order of day and month row by row.
    # So the time of day is cut out, and only the few distinct days go to pandas.
    days = []
    seconds = []
    for row, original in enumerate(texts):
        text = original.strip().lower().lstrip("'")
        clock = _CLOCK.search(text)
        if not clock:
            raise error_at(row, f"has no time of day. {_ADVICE}")
        seconds.append(_clock_seconds(clock, row, error_at))
        days.append(re.sub(r"(?<=\d)t$|\bat\s*$", "", text[: clock.start()]) + text[clock.end() :])
    return _DAY * _day_offsets(days, error_at) + seconds


def _clock_seconds(clock: re.Match[str], row: int, error_at: ErrorAt) -> float:
    """Seconds from midnight in UTC."""
    hour, minute, second, am_pm, zone_sign, zone_hour, zone_minute = clock.groups(default="0")
    hours = int(hour)
    if am_pm in ("a", "p"):
        hours = hours % 12 + (12 if am_pm == "p" else 0)
    seconds = float(second.replace(",", "."))
    if hours > 24 or int(minute) > 59 or seconds >= 61:
        raise error_at(row, "is not a time")
    zone_minutes = (60 * int(zone_hour) + int(zone_minute)) * (-1 if zone_sign == "-" else 1)
    return 60 * (60 * hours + int(minute) - zone_minutes) + seconds


def _day_offsets(days: list[str], error_at: ErrorAt) -> Seconds:
    """Days from the first row's. If both orders of day and month fit, they must agree."""
    distinct = list(dict.fromkeys(days))
    offsets = []  # For each order that fits every day.
    first_misfits = []
    for order in ("%d %m", "%m %d"):
        ordinals = np.array([_day_ordinal(day.strip(" ,"), order) for day in distinct])
        if np.isnan(ordinals).any():
            first_misfits.append(np.isnan(ordinals).argmax())
        else:
            offsets.append(ordinals - ordinals[0])
    if not offsets:
        misfit = distinct[max(first_misfits)]
        raise error_at(days.index(misfit), "is not a date like those before it")
    differs = offsets[0] != offsets[-1]
    if differs.any():
        problem = f"could have the day or the month first. {_ADVICE}"
        raise error_at(days.index(distinct[differs.argmax()]), problem)
    offset_of = dict(zip(distinct, offsets[0], strict=True))
    return np.array([offset_of[day] for day in days])


def _day_ordinal(text: str, order: str) -> float:
    """NaN if the text is no date. A missing month is January, and a missing year is 2000."""
    import pandas as pd

    date = _WEEKDAY.sub("", text).strip(" ,")
    try:
        if match := _NUMERIC_DATE.fullmatch(date):
            first, second, year = match.groups(default="2000")
            date_format = f"{order} %Y" if len(year) == 4 else f"{order} %y"
            return pd.to_datetime(f"{first} {second} {year}", format=date_format).toordinal()
        if re.fullmatch(r"\d{0,2}", text):  # At most a day of the month.
            text = f"jan {text}"
        has_year = re.search(r"\d{3}|\d\D+\d", date)
        return pd.Timestamp(text if has_year else f"{text} 2000").toordinal()
    except (ValueError, OverflowError):
        return np.nan
