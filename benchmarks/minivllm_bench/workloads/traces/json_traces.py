"""Traces in JSON: objects with lengths, ShareGPT conversations, and records."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any

import numpy as np

from minivllm.errors import InputError
from minivllm.records.record import check_version, is_record
from minivllm.text.prompt_file import ignored, json_values, lower_keys
from minivllm_bench.workloads.traces.columns import Columns, choose_roles, find_roles
from minivllm_bench.workloads.traces.trace import Trace, Units, left_out

JsonValues = Iterable[tuple[str, Any]]  # Each value follows its place in the file: "line 3".

_USER_ROLES = {"human", "user"}
_ASSISTANT_ROLES = {"gpt", "assistant", "chatgpt", "bing", "bard"}
_RECORD_ROLES = {
    "input_lens": "input",
    "output_lens": "output",
    "start_times": "time",
    "arrivals": "time",
    "prefix_ids": "prefix",
}


def read_json_trace(
    text: str, name: str, encode: Callable[[str], list[int]], units: Units
) -> Trace:
    rest = json_values(text, name)
    place, first = next(rest, ("", None))
    if not isinstance(first, dict):
        raise InputError(f"{name} holds no requests: expected JSON objects.")
    if is_record(first) or "input_lens" in first:
        if next(rest, None):
            raise InputError(f"{name} holds several results. Give a file with one.")
        return _from_record(first, name, units)
    items = chain([(place, first)], rest)
    if "conversations" in lower_keys(first):
        return _from_conversations(items, name, encode)
    return _from_objects(items, name, units)


def _from_objects(items: JsonValues, name: str, units: Units) -> Trace:
    """Objects may differ in their keys, so roles are chosen for each distinct set of keys."""
    names: dict[str, str] = {}
    values: dict[str, list[Any]] = {}
    roles_by_keys: dict[tuple[str, ...], dict[str, str]] = {}
    places: list[str] = []
    for place, item in items:
        if not isinstance(item, dict):
            raise InputError(f"{name}, {place}: expected a JSON object.")
        keys = tuple(item)
        if keys not in roles_by_keys:
            # A key that only earlier objects have is then reported as missing, by its name.
            absent = [key for role, key in names.items() if role not in find_roles(keys)]
            roles_by_keys[keys] = choose_roles([*keys, *absent], f"{name}, {place}")
            for role in roles_by_keys[keys].keys() - names.keys():
                names[role] = roles_by_keys[keys][role]
                values[role] = [None] * len(places)
        roles = roles_by_keys[keys]
        places.append(place)
        for role, column in values.items():
            column.append(item.get(roles.get(role)))
    # A role may have another name in each object, and all of those are used.
    unused = [
        key for keys, roles in roles_by_keys.items() for key in keys if key not in roles.values()
    ]
    return Columns(name, "JSON", names, values, places.__getitem__, units, unused).to_trace()


def _from_conversations(items: JsonValues, name: str, encode: Callable[[str], list[int]]) -> Trace:
    """Each conversation gives one request: its first question that has an answer."""
    questions = []
    output_lens = []
    unanswered = []
    other_turns = []  # The place of each.
    fields: dict[str, Any] = {}
    for place, item in items:
        try:
            turns = list(map(_role_and_text, lower_keys(item)["conversations"]))
        except (AttributeError, KeyError, TypeError):
            raise InputError(
                f'{name}, {place}: expected "conversations" with "from" and "value" in each turn.'
            ) from None
        for (asker, question), (answerer, answer) in pairwise(turns):
            if question and answer and asker in _USER_ROLES and answerer in _ASSISTANT_ROLES:
                questions.append(question)
                output_lens.append(len(encode(answer)))
                other_turns += [place] * (len(turns) - 2)
                fields |= lower_keys(item)
                break
        else:
            unanswered.append(place)
    if not questions:
        raise InputError(f"{name} holds no conversation with a question and its answer.")
    what = "conversation(s) with no answered question"
    notes = [left_out(len(unanswered), what, unanswered[0])] if unanswered else []
    if other_turns:
        what = "turn(s) beside the first question and its answer"
        notes.append(left_out(len(other_turns), what, other_turns[0]))
    notes += ignored(key for key in fields if key not in ("conversations", "id"))
    prompts = list(map(encode, questions))
    lens = np.array(list(map(len, prompts))), np.array(output_lens)
    return Trace(name, "ShareGPT", *lens, prompts=prompts, texts=questions, notes=notes)


def _role_and_text(turn: dict[str, Any]) -> tuple[str, str]:
    turn = lower_keys(turn)
    text = turn.get("value") or turn.get("content")
    return str(turn.get("from") or turn["role"]).lower(), text if isinstance(text, str) else ""


def _from_record(record: dict[str, Any], name: str, units: Units) -> Trace:
    """Reads a record of `run` or `bench`, or vLLM's detailed results."""
    check_version(record, name)
    workload = record.get("workload") or record
    if record.get("kind") == "run":
        workload = {
            "input_lens": [len(output["prompt_token_ids"]) for output in record["outputs"]],
            "output_lens": [len(output["token_ids"]) for output in record["outputs"]],
        }
    names = {
        role: key for key, role in _RECORD_ROLES.items() if isinstance(workload.get(key), list)
    }
    values = {role: workload[key] for role, key in names.items()}
    if not {"input", "output"} <= names.keys() or len(set(map(len, values.values()))) != 1:
        raise InputError(f"{name} is not the record of one workload. Use `run`'s or `bench`'s.")
    units = units._replace(tokens_per_id=units.tokens_per_id or workload.get("prefix_block"))
    columns = Columns(name, "record", names, values, lambda row: f"request {row + 1}", units)
    return replace(columns.to_trace(), format="record")
