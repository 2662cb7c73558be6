"""Traces in JSON: objects with lengths, conversations, and records."""

from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from minivllm.errors import InputError
from minivllm.records.record import check_version, is_record
from minivllm.text.prompt_file import json_values, lower_keys
from minivllm_bench.workloads.traces.columns import SESSION_ROLES, Columns, choose_roles, find_roles
from minivllm_bench.workloads.traces.conversations import (
    Encoder,
    JsonValues,
    flatten_turns,
    read_conversations,
)
from minivllm_bench.workloads.traces.trace import Trace, Units

_RECORD_ROLES = {
    "input_lens": "input",
    "output_lens": "output",
    "start_times": "time",
    "arrivals": "time",
    "prefix_ids": "prefix",
}


def read_json_trace(text: str, name: str, encoder: Encoder, units: Units) -> Trace:
    rest = json_values(text, name)
    place, first = next(rest, ("", None))
    if not isinstance(first, dict):
        raise InputError(f"{name} holds no requests: expected JSON objects.")
    if is_record(first) or "input_lens" in first:
        if next(rest, None):
            raise InputError(f"{name} holds several results. Give a file with one.")
        return _from_record(first, name, units)
    items: JsonValues = chain([(place, first)], rest)
    if isinstance(lower_keys(first).get("turns"), list):
        items = flatten_turns(items)
        _, first = next(flatten_turns([(place, first)]))
    if _is_text(lower_keys(first)):
        return read_conversations(items, name, encoder, units)
    return _from_objects(items, name, units)


def _is_text(item: dict[str, Any]) -> bool:
    """Lengths are preferred to the text beside them, since they need no tokenizer."""
    has_text = item.keys() & {"messages", "text_input", "text", "texts"}
    has_length = any(item[key] is not None for key in find_roles(list(item)).get("input", ()))
    return "conversations" in item or bool(has_text and not has_length)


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
        key
        for keys, roles in roles_by_keys.items()
        for key in keys
        if key not in roles.values() or key in map(names.get, SESSION_ROLES)
    ]
    return Columns(name, "JSON", names, values, places.__getitem__, units, unused).to_trace()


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
    if (turns := workload.get("turns")) and units.sessions:
        if not len(turns) == len(workload.get("think_times") or ()) == len(values["input"]):
            raise InputError(f"{name} does not have a turn and a think time for each request.")
        names |= {"input": "prompt_tokens", "session": "turns", "delay": "think_time"}
        sessions = np.cumsum([not turn for turn in turns]).tolist()
        values |= {"session": sessions, "delay": workload["think_times"]}
        if "time" in values and workload.get("offsets"):
            values["time"] = np.add(values["time"], workload["offsets"]).tolist()
    columns = Columns(name, "record", names, values, lambda row: f"request {row + 1}", units)
    trace = replace(columns.to_trace(), format="record")
    if turns and units.sessions:
        return replace(trace, notes=[])  # What the lengths mean is not in doubt.
    if turns:
        trace.notes.append("Each turn is a request of its own; --turns all runs them as sessions.")
    return trace
