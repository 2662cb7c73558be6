"""Prompts from a file: one to a line, as plain text or as JSON Lines."""

import difflib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from minivllm.errors import InputError
from minivllm.sampling_params import SamplingParams

MAX_PROMPT_FILE_BYTES = 256 << 20
_PROMPT_KEYS = ("prompt_token_ids", "messages", "prompt", "text")
_LENGTH_ALIASES = ("max_new_tokens", "max_completion_tokens")
_SAMPLING_KEYS = [option.name for option in fields(SamplingParams)]


@dataclass(frozen=True)
class PromptEntry:
    where: str  # For messages: "prompts.txt, line 3".
    prompt: dict[str, Any]  # In a form that LLM takes.
    sampling: dict[str, Any] = field(default_factory=dict)  # The entry's own options.


def parse_prompts(text: str, name: str) -> list[PromptEntry]:
    # Not splitlines(), which also cuts at characters that a prompt may hold.
    lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise InputError(f"{name} holds no prompts. Put one on each line.")
    if is_json_lines(text, name):
        return [_entry(value, f"{name}, {place}") for place, value in json_values(text, name)]
    return [PromptEntry(f"{name}, line {n}", {"prompt": line.rstrip()}) for n, line in lines]


def is_json_lines(text: str, name: str) -> bool:
    suffix = name.lower().removesuffix(".gz").rpartition(".")[2]
    return suffix in ("json", "jsonl", "ndjson") or (suffix != "txt" and text.lstrip()[:2] == '{"')


def json_values(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """Each value of JSON Lines, or of one JSON list, with its place: `line 3` or `item 3`."""
    decode, skip = json.JSONDecoder().raw_decode, json.decoder.WHITESPACE.match  # type: ignore[attr-defined]
    start, line, counted = skip(text).end(), 1, 0
    while start < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decode(text, start)
        except json.JSONDecodeError as error:
            # An unfinished line is only found out on the next one.
            at = line if text[start] == "{" and error.colno == 1 else error.lineno
            raise InputError(f"{name}, line {at}: not valid JSON ({error.msg}).") from None
        except RecursionError:
            raise InputError(f"{name}, line {line}: the JSON is nested too deeply.") from None
        if isinstance(value, list):
            yield from ((f"item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value
        start = skip(text, end).end()


def _entry(value: Any, where: str) -> PromptEntry:
    if isinstance(value, str):
        return PromptEntry(where, {"prompt": value})
    keys = (
        {key.strip().lower(): item for key, item in value.items()}
        if isinstance(value, dict)
        else {}
    )
    kind = next((key for key in _PROMPT_KEYS if keys.get(key) is not None), None)
    if kind is None:
        raise InputError(
            f'{where}: expected an object with "prompt", "messages" or "prompt_token_ids".'
        )
    if not isinstance(keys[kind], str if kind in ("prompt", "text") else list) or not keys[kind]:
        raise InputError(f'{where}: "{kind}" is empty or of the wrong type.')
    keys = {"max_tokens" if key in _LENGTH_ALIASES else key: item for key, item in keys.items()}
    # Data sets carry ids and labels, which we pass over; a near miss is more likely a slip.
    for key in keys.keys() - {*_SAMPLING_KEYS, *_PROMPT_KEYS}:
        if close := difflib.get_close_matches(key, _SAMPLING_KEYS, n=1, cutoff=0.85):
            raise InputError(f"{where}: unknown key {key!r}. Did you mean {close[0]!r}?")
    sampling = {
        key: _as_number(key, keys[key]) for key in _SAMPLING_KEYS if keys.get(key) is not None
    }
    return PromptEntry(where, {"prompt" if kind == "text" else kind: keys[kind]}, sampling)


def _as_number(key: str, value: Any) -> Any:
    """Exports write 8 as 8.0 or "8"."""
    if key == "stop" or not re.fullmatch(r"-?\d+(\.\d+)?", str(value)):
        return value
    whole, _, fraction = str(value).partition(".")
    return float(value) if fraction.strip("0") else int(whole)
