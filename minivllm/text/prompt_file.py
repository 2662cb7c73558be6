"""Prompts from a file: one to a line, as plain text, as JSON Lines or as CSV."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from minivllm.errors import InputError
from minivllm.records.record import json_problem
from minivllm.sampling_params import SamplingParams
from minivllm.text.prompt_table import table_rows
from minivllm.utils.files import reading, without_fence, without_prose

MAX_PROMPT_FILE_BYTES = 256 << 20
MAX_NAMES_SHOWN = 20
_PROMPT_TYPES = {"prompt_token_ids": list, "messages": list, "prompt": str, "text": str}
_ALIASES = {"max_new_tokens": "max_tokens", "max_completion_tokens": "max_tokens"}
_SWITCHES = {"true": True, "false": False}
_NOT_SPACE = re.compile(r"[^ \t\n\r]")
_SAMPLING_KEYS = [option.name for option in fields(SamplingParams)]


@dataclass(frozen=True)
class PromptEntry:
    where: str  # For messages: "prompts.txt, line 3".
    prompt: dict[str, Any]  # In a form that LLM takes.
    sampling: dict[str, Any] = field(default_factory=dict)  # The entry's own options.
    others: dict[str, Any] = field(default_factory=dict)  # Its fields that no engine takes.


def parse_prompts(text: str, name: str) -> list[PromptEntry]:
    with reading(name):
        entries = list(_entries(text, name))
    if not entries:
        raise InputError(f"{name} holds no prompts. Put one on each line.")
    return entries


def ignored(fields: Iterable[str]) -> list[str]:
    """A note of the fields that the file has and the requests lack, if there are any."""
    names = [name[:30] for name in dict.fromkeys(fields) if name]
    if len(names) > MAX_NAMES_SHOWN:
        names[MAX_NAMES_SHOWN:] = [f"and {len(names) - MAX_NAMES_SHOWN:,} more"]
    return [f"Ignored the field(s) {', '.join(names)}."] if names else []


def _entries(text: str, name: str) -> Iterator[PromptEntry]:
    data = without_fence(text)
    if is_json_lines(data, name):
        values = json_values(without_prose(text), name)
        return (_entry(value, f"{name}, {place}") for place, value in values)
    if (rows := table_rows(data, name, _PROMPT_TYPES)) is not None:
        return (_entry(row, where) for where, row in rows)
    # splitlines() would also cut at characters that a prompt may hold, such as U+2028.
    return (
        PromptEntry(f"{name}, line {number}", {"prompt": line.rstrip()})
        for number, line in enumerate(text.split("\n"), 1)
        if line.strip()
    )


def is_json_lines(text: str, name: str) -> bool:
    suffix = name.lower().removesuffix(".gz").rpartition(".")[2]
    return suffix in ("json", "jsonl", "ndjson") or (suffix != "txt" and text.lstrip()[:2] == '{"')


def json_values(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """Each value of JSON Lines, or of one JSON list, after its place: `line 3` or `item 3`."""
    with reading(name):
        yield from _json_values(text, name)


def _json_values(text: str, name: str) -> Iterator[tuple[str, Any]]:
    decoder = json.JSONDecoder()
    line = 1
    start = end = 0
    while match := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, match.start())
        start = match.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # The decoder notices an unfinished object only at the start of the next line.
            bad_line = line if text[start] == "{" and error.colno == 1 else error.lineno
            raise InputError(f"{name}, line {bad_line}: {json_problem(error)}") from None
        except RecursionError:
            raise InputError(f"{name}, line {line}: the JSON is nested too deeply.") from None
        if isinstance(value, list):
            yield from ((f"item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value


def lower_keys(item: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in item.items()}


def _entry(value: Any, where: str) -> PromptEntry:
    if isinstance(value, str):
        return PromptEntry(where, {"prompt": value})
    item = lower_keys(value) if isinstance(value, dict) else {}
    key = next((key for key in _PROMPT_TYPES if item.get(key) is not None), None)
    if key is None:
        expected = 'an object with "prompt", "messages" or "prompt_token_ids"'
        raise InputError(f"{where}: expected {expected}.")
    if not isinstance(item[key], _PROMPT_TYPES[key]) or not item[key]:
        raise InputError(f'{where}: "{key}" is empty or of the wrong type.')
    prompt = {"prompt" if key == "text" else key: item[key]}
    # Logs of requests hold every field, unused ones as null. Those must not hide an alias.
    item = {
        _ALIASES.get(name, name): value
        for name, value in item.items()
        if name != key and value is not None
    }
    others = {name: value for name, value in item.items() if name not in _SAMPLING_KEYS}
    return PromptEntry(where, prompt, _sampling_options(item, where), others)


def _sampling_options(item: dict[str, Any], where: str) -> dict[str, Any]:
    # Data sets carry ids and labels, which are ignored. A near miss is more likely a typo.
    for key in item.keys() - {*_SAMPLING_KEYS, *_PROMPT_TYPES}:
        if similar := difflib.get_close_matches(key, _SAMPLING_KEYS, n=1, cutoff=0.85):
            raise InputError(f"{where}: unknown key {key!r}. Did you mean {similar[0]!r}?")
    options = {key: item[key] for key in _SAMPLING_KEYS if item.get(key) is not None}
    return {key: value if key == "stop" else _unquote(value) for key, value in options.items()}


def _unquote(value: Any) -> Any:
    """A table's cells are all text, and a spreadsheet writes TRUE."""
    return _SWITCHES.get(str(value).lower(), as_number(value))


def as_number(value: Any) -> Any:
    """Exports write 8 as 8.0 or "8"."""
    if not re.fullmatch(r"-?\d+(\.\d+)?", str(value)):
        return value
    whole, _, fraction = str(value).partition(".")
    return float(value) if fraction.strip("0") else int(whole)
