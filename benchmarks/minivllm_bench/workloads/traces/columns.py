"""Finds the columns by name, and makes a Trace of them. Tables and JSON both end up here.

A column's role is input, output, time, date, prefix, session or delay.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from minivllm.errors import InputError
from minivllm.text.prompt_file import ignored
from minivllm.utils.numbers import parse_number
from minivllm_bench.workloads.options import TIME_UNITS
from minivllm_bench.workloads.traces.numbers import parse_counts
from minivllm_bench.workloads.traces.prefix_ids import MOONCAKE_BLOCK, tokens_per_id
from minivllm_bench.workloads.traces.sessions import as_sessions, history_left_out, is_missing
from minivllm_bench.workloads.traces.times import parse_numbers, parse_times
from minivllm_bench.workloads.traces.trace import Trace, Units, left_out

LENGTH_ROLES = ("input", "output")
SESSION_ROLES = ("session", "delay")
MIN_UNIX_TIME = 1e9

_AMOUNT = "(tokens?(count)?|toks|len|length|size)(tokens)?"
_ROLES = {
    "input": rf"(num|n)?(input|prompt|context|request|prefill|in){_AMOUNT}|isl",
    "output": rf"(num|n)?(output|completion|generat(ed|ion)|response|decode|out|new){_AMOUNT}|osl",
    "time": r"(timestamps?|ts|(date|arrival|start)?time|arrival|arrivedat|created(at)?)"
    rf"(?P<unit>{'|'.join(TIME_UNITS)}|utc)?",
    "date": "date|day",
    "prefix": "hashids",
    "session": "(session|conversation|conv|thread)(id)?",
    "delay": rf"(delay|think(ing)?time)(?P<unit>{'|'.join(TIME_UNITS)})?",
}
# These names count only when no column has a clearer one.
_VAGUE_ROLES = {"input": "input|prompt|in", "output": "output|completion|maxtokens|out"}
_ASKED_OUTPUT = f"(expected|max)(new|output|completion){_AMOUNT}"  # And these, only after those.
_SESSION_FIELD = re.compile(r"(parent)?(session|conversation|chat)(id)?|turn.*|delay.*|think.*")
_FORMAT_BY_INPUT = {"contexttokens": "Azure", "requesttokens": "BurstGPT"}
_WHOLE_PROMPT = re.compile("(prompt|context|request)tokens")  # As servers count them.
_ID_LIST = re.compile(r"(-?\d++(\.0+)?|[\s,;'\"\[\]])*+")


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).lower()


def is_output_length(name: str) -> bool:
    return bool(re.fullmatch(f"{_ROLES['output']}|{_ASKED_OUTPUT}", plain_name(name)))


def find_roles(names: Sequence[str]) -> dict[str, list[str]]:
    """For each role that some name fits, all the names that fit it."""
    roles: dict[str, list[str]] = {}
    for role, pattern in (*_ROLES.items(), *_VAGUE_ROLES.items(), ("output", _ASKED_OUTPUT)):
        if matches := [name for name in names if re.fullmatch(pattern, plain_name(name))]:
            roles.setdefault(role, matches)
    return roles


def choose_roles(names: Sequence[str], where: str) -> dict[str, str]:
    """One name for each role. Both lengths must be there, and unambiguous."""
    roles = find_roles(names)
    for role in LENGTH_ROLES:
        if role not in roles:
            shown = ", ".join(name[:30] for name in names[:8])
            raise InputError(
                f"{where}: no {role} length among the names ({shown}). Name one {role}_len."
            )
        if len(roles[role]) > 1:
            both = " and ".join(map(repr, roles[role][:2]))
            raise InputError(f"{where}: both {both} could be the {role} length. Rename one.")
    if "time" in roles:
        roles["time"].sort(key=_may_be_a_duration)
    elif "date" in roles:
        roles["time"] = roles.pop("date")
    return {role: matches[0] for role, matches in roles.items()}


def _may_be_a_duration(name: str) -> bool:
    return plain_name(name).startswith("time") and "stamp" not in name.lower()


@dataclass(frozen=True)
class Columns:
    file: str
    format: str
    names: dict[str, str]  # By role.
    values: dict[str, list[Any]]  # By role: text from a table, any value from JSON.
    place: Callable[[int], str]  # Names a row for a message: "line 7".
    units: Units
    all_names: Sequence[str] = ()  # With those that have no role.
    european: bool = False  # A table with semicolons, where a comma may be a decimal mark.
    notes: list[str] = field(default_factory=list)
    prompts: Sequence[list[int]] | None = None
    texts: Sequence[Any] | None = None

    def to_trace(self) -> Trace:
        num_rows = len(self.values["input"])

        def length_error(index: int, problem: str) -> InputError:
            return self._error(LENGTH_ROLES[index // num_rows], index % num_rows, problem)

        # Both columns are parsed together, since either may show which mark is the decimal one.
        both = self.values["input"] + self.values["output"]
        inputs, outputs = parse_counts(both, length_error, self.european).reshape(2, -1)
        format = _FORMAT_BY_INPUT.get(plain_name(self.names["input"]), self.format)
        trace = Trace(self.file, format, inputs, outputs, notes=self.notes)
        trace = replace(trace, prompts=self.prompts, texts=self.texts)
        if "prefix" in self.names:
            trace = self._with_prefixes(trace)
        if "time" in self.names:
            try:
                trace = self.with_arrivals(trace)
            except InputError as error:
                trace = replace(trace, why_no_arrivals=str(error))
        trace = self._with_sessions(trace) if self.units.sessions else self._drop_failed(trace)
        return replace(trace, notes=trace.notes + self._ignored())

    def _ignored(self) -> list[str]:
        # A duration changes no request, but another column of arrivals might have been meant.
        durations = filter(_may_be_a_duration, find_roles(self.all_names).get("time", ()))
        unread = () if self.units.sessions else SESSION_ROLES
        used = {*(name for role, name in self.names.items() if role not in unread), *durations}
        others = [name for name in self.all_names if name not in used]
        notes = ignored(others)
        if unread and any(_SESSION_FIELD.fullmatch(plain_name(name)) for name in others):
            notes.append("Sessions are not replayed: each row is a request of its own.")
        if unread and not self.prompts:
            notes += history_left_out(self.values.get("session", ()))
        return notes

    def _error(self, role: str, row: int, problem: str) -> InputError:
        value = self.values[role][row]
        detail = "is missing" if is_missing(value) else f"{value!r:.40} {problem}"
        return InputError(f"{self.file}, {self.place(row)}: {self.names[role]} {detail}.")

    def _with_sessions(self, trace: Trace) -> Trace:
        if "session" not in self.names:
            raise InputError(f"{self.file} has no session_id to make sessions by. Drop --turns.")
        if "delay" in self.names:
            trace = replace(trace, think_times=self._delays())
        ids = [self.values["session"][row] for row in np.flatnonzero(trace.output_lens)]
        trace = self._drop_failed(trace)
        name = self.names["input"]
        is_whole = bool(_WHOLE_PROMPT.fullmatch(plain_name(name)))
        if is_whole:
            note = f"Took {name} to include the history; name it input_length if it does not."
        else:
            note = f"Took {name} as each turn's new tokens; name it prompt_tokens if it is all."
        trace = replace(trace, notes=trace.notes if self.prompts else [*trace.notes, note])
        trace = as_sessions(trace, ids, is_whole)
        if trace.arrivals is not None and np.isnan(trace.arrivals).any():
            why = f"{self.file}: a session's first turn has no {self.names['time']}."
            return replace(trace, arrivals=None, offsets=None, why_no_arrivals=why)
        return trace

    def _delays(self) -> Any:
        """In seconds. A bare `delay` is in milliseconds, as AIPerf has it."""
        name = plain_name(self.names["delay"])
        match = re.fullmatch(_ROLES["delay"], name)
        unit = TIME_UNITS.get(match["unit"] if match else "") or self.units.seconds_per_tick
        values = [0 if is_missing(value) else value for value in self.values["delay"]]
        error_at = partial(self._error, "delay")
        delays = parse_numbers(values, error_at, self.european)
        if (delays < 0).any():
            raise error_at(int(delays.argmin()), "is below 0")
        return delays * (unit or (1e-3 if name == "delay" else 1))

    def with_arrivals(self, trace: Trace) -> Trace:
        times = self.values["time"]
        if "date" in self.values and re.match(r"\s*\d{1,2}:", str(times[0])):
            times = [f"{day} {time}" for day, time in zip(self.values["date"], times, strict=True)]
        name = self.names["time"]
        match = re.fullmatch(_ROLES["time"], plain_name(name))
        unit = self.units.seconds_per_tick or TIME_UNITS.get(match["unit"] if match else "")
        if not unit and (usual := self._usual_unit(trace)):
            unit = TIME_UNITS[usual]
            note = f"Read {name} in {usual}; --trace-time-unit changes that."
            trace = replace(trace, time_notes=[note])
        rows: Sequence[int] = range(len(times))
        if self.units.sessions:  # A later turn needs no time.
            rows = [row for row in rows if not is_missing(self.values["time"][row])] or rows
            times = [times[row] for row in rows]

        def error_at(index: int, problem: str) -> InputError:
            return self._error("time", rows[index], problem)

        arrivals = np.full(len(trace), np.nan)
        arrivals[rows] = parse_times(times, unit, error_at, self.european)
        return replace(trace, arrivals=arrivals)

    def _usual_unit(self, trace: Trace) -> str | None:
        """The unit in which this format counts from its start, if the times are such counts."""
        first = parse_number(str(self.values["time"][0]).lstrip("-"))
        if not first or min(first.values()) > MIN_UNIX_TIME:
            return None
        if trace.format == "AIPerf" or (self.units.sessions and self.names.get("delay") == "delay"):
            return "ms"
        if trace.format in ("BurstGPT", "prompts", "messages", "ShareGPT"):
            return "s"
        has_mooncake_keys = plain_name(self.names["input"]) == "inputlength"
        if not (trace.format == "Mooncake" or (trace.format == "JSON" and has_mooncake_keys)):
            return None
        # Alibaba's traces have Mooncake's keys, but seconds with fractions, and a chat_id.
        if "chatid" in map(plain_name, self.all_names):
            return "s"
        has_fractions = any(re.search(r"[.,]0*[1-9]", str(time)) for time in self.values["time"])
        return "s" if has_fractions and trace.prefix_block != MOONCAKE_BLOCK else "ms"

    def _with_prefixes(self, trace: Trace) -> Trace:
        ids = [self._prefix_ids(row) for row in range(len(trace))]
        name = self.names["prefix"]
        size = self.units.tokens_per_id
        notes = list(trace.notes)
        if not size:
            num_ids = np.fromiter(map(len, ids), np.int64)
            size = tokens_per_id(trace.input_lens, num_ids)
            if not size:
                raise InputError(
                    f"{self.file}: the lengths do not show how many tokens each of {name} "
                    "stands for. Give --trace-block-size."
                )
            if size != MOONCAKE_BLOCK or (num_ids < trace.input_lens // size).any():
                notes.append(
                    f"Took each of {name} as {size:,} tokens; --trace-block-size changes that."
                )
        return replace(trace, format="Mooncake", prefix_ids=ids, prefix_block=size, notes=notes)

    def _prefix_ids(self, row: int) -> list[int]:
        ids = self.values["prefix"][row]
        if isinstance(ids, list) and set(map(type, ids)) <= {int}:
            return ids
        if _ID_LIST.fullmatch(str(ids)):  # A table's cell, or ids written as "4" or 4.0.
            return list(map(int, re.findall(r"(-?\d+)(?:\.0+)?", str(ids))))
        if ids:
            raise self._error("prefix", row, "is not a list of whole numbers")
        return []

    def _drop_failed(self, trace: Trace) -> Trace:
        """Logs keep failed requests, as rows with no output."""
        failed = trace.output_lens == 0
        if failed.all():
            raise InputError(f"{self.file} holds no request with any output.")
        no_prompt = (trace.input_lens == 0) & ~failed
        if no_prompt.any():
            where = f"{self.file}, {self.place(int(no_prompt.argmax()))}"
            raise InputError(f"{where}: the input length is 0. A prompt needs a token.")
        if not failed.any():
            return trace
        first = self.place(int(failed.argmax()))
        note = left_out(int(failed.sum()), "failed request(s) with no output tokens", first)
        return replace(trace.take(np.flatnonzero(~failed)), notes=[*trace.notes, note])
