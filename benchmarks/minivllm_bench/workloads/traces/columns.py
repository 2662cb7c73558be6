"""Finds the columns by name, and makes a Trace of them. Tables and JSON both end up here."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from minivllm.errors import InputError
from minivllm_bench.workloads.traces.lengths import parse_lengths
from minivllm_bench.workloads.traces.times import UNITS, parse_times
from minivllm_bench.workloads.traces.trace import Trace, without_failures

MOONCAKE_BLOCK = 512

_AMOUNT = "(tokens?|tokencount|len|length|size)(tokens)?"
_ROLES = {
    "input": rf"(num|n)?(input|prompt|context|request|prefill|in){_AMOUNT}|isl",
    "output": rf"(num|n)?(output|completion|generat(ed|ion)|response|decode|out|new){_AMOUNT}|osl",
    "time": r"(timestamps?|ts|(date|arrival|start)?time|arrival|arrivedat|created(at)?)"
    rf"(?P<unit>{'|'.join(UNITS)}|utc)?",
    "date": "date|day",
    "prefix": "hashids",
}
# Taken only when no column has a plainer name.
_FALLBACKS = {
    "input": "input|prompt|in",
    "output": "output|completion|maxtokens|out",
}
_FORMATS = {"contexttokens": "Azure", "requesttokens": "BurstGPT"}


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).lower()


def find_roles(names: Iterable[str]) -> dict[str, list[str]]:
    """The names that could be each of input, output, time and prefix."""
    names = list(names)

    def matching(pattern: str | None) -> list[str]:
        return [name for name in names if pattern and re.fullmatch(pattern, plain_name(name))]

    found = {role: matching(one) or matching(_FALLBACKS.get(role)) for role, one in _ROLES.items()}
    return {role: matches for role, matches in found.items() if matches}


def choose_roles(names: Sequence[str], where: str) -> dict[str, str]:
    roles = find_roles(names)
    for role in ("input", "output"):
        if role not in roles:
            shown = ", ".join(name[:30] for name in names[:8])
            raise InputError(
                f"{where}: no {role} length among the names ({shown}). Name one {role}_len."
            )
        if len(roles[role]) > 1:
            both = " and ".join(map(repr, roles[role][:2]))
            raise InputError(f"{where}: both {both} could be the {role} length. Rename one.")
    # A bare "time" is as likely a duration, so any other name for the arrival goes first.
    roles.get("time", []).sort(
        key=lambda name: plain_name(name).startswith("time") and "stamp" not in name.lower()
    )
    if "date" in roles and "time" not in roles:
        roles["time"] = roles.pop("date")
    return {role: matches[0] for role, matches in roles.items()}


@dataclass(frozen=True)
class Columns:
    file: str
    format: str
    names: dict[str, str]  # By role.
    values: dict[str, list[Any]]  # By role: text from a table, any value from JSON.
    place: Callable[[int], str]  # "line 7", for a row.
    european: bool  # A table with semicolons, where a comma may be a decimal mark.
    notes: list[str]

    def to_trace(self) -> Trace:
        rows = len(self.values["input"])

        def blame(index: int, fault: str) -> InputError:
            return self._blame("input" if index < rows else "output")(index % rows, fault)

        # Together, since either column may show which mark is the decimal one.
        lengths = parse_lengths(self.values["input"] + self.values["output"], blame, self.european)
        inputs, outputs = lengths[:rows], lengths[rows:]
        format = _FORMATS.get(plain_name(self.names["input"]), self.format)
        trace = Trace(self.file, format, inputs, outputs, notes=self.notes)
        if "prefix" in self.names:
            ids = self._prefix_ids()
            trace = replace(trace, format="Mooncake", prefix_ids=ids, prefix_block=MOONCAKE_BLOCK)
        if "time" in self.names:
            try:
                times = parse_times(
                    self._moments(), self._unit(trace), self._blame("time"), self.european
                )
                trace = replace(trace, arrivals=times)
            except ValueError as error:
                trace = replace(trace, no_arrivals=str(error))
        return without_failures(trace, self.place)

    def _blame(self, role: str) -> Callable[[int, str], InputError]:
        def blame(row: int, fault: str) -> InputError:
            value = self.values[role][row]
            what = (
                "is missing"
                if value is None or not str(value).strip()
                else f"{value!r:.40} {fault}"
            )
            return InputError(f"{self.file}, {self.place(row)}: {self.names[role]} {what}.")

        return blame

    def _moments(self) -> list[Any]:
        times = self.values["time"]
        if "date" in self.values and re.match(r"\s*\d{1,2}:", str(times[0])):
            return [f"{day} {time}" for day, time in zip(self.values["date"], times, strict=True)]
        return times

    def _unit(self, trace: Trace) -> str | None:
        """The unit of times that are plain numbers, if the name or the format gives it."""
        match = re.fullmatch(_ROLES["time"], plain_name(self.names["time"]))
        if match and match["unit"] in UNITS:
            return match["unit"]
        mooncake_keys = self.format == "JSON" and plain_name(self.names["input"]) == "inputlength"
        if trace.format == "Mooncake" or mooncake_keys:
            return "ms"
        return "s" if trace.format == "BurstGPT" else None

    def _prefix_ids(self) -> list[list[int]]:
        lists = []
        for row, ids in enumerate(self.values["prefix"]):
            plain = isinstance(ids, list) and set(map(type, ids)) <= {int}
            if not plain and re.fullmatch(r"(-?\d++(\.0+)?|[\s,;'\"\[\]])*+", str(ids)):
                ids = list(map(int, re.findall(r"(-?\d+)(?:\.0+)?", str(ids))))
            if not isinstance(ids or [], list) or not set(map(type, ids or [])) <= {int}:
                raise self._blame("prefix")(row, "is not a list of whole numbers")
            lists.append(ids or [])
        return lists
