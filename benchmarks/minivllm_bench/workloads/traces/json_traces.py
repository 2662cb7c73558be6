"""Traces in JSON: objects with lengths, ShareGPT conversations, and records."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any

import numpy as np

from minivllm.errors import InputError
from minivllm.records.record import check_version, is_record
from minivllm.text.prompt_file import json_values
from minivllm_bench.workloads.traces.columns import Columns, choose_roles, find_roles
from minivllm_bench.workloads.traces.trace import Trace, left_out

Items = Iterable[tuple[str, Any]]  # Each with its place in the file.

_ASKS, _ANSWERS = {"human", "user"}, {"gpt", "assistant", "chatgpt", "bing", "bard"}


def read_json_trace(text: str, name: str, encode: Callable[[str], list[int]]) -> Trace:
    items = json_values(text, name)
    place, first = next(items, ("", None))
    if not isinstance(first, dict):
        raise InputError(f"{name} holds no requests: expected JSON objects.")
    if is_record(first) or "input_lens" in first:
        if next(items, None):
            raise InputError(f"{name} holds several results. Give a file with one.")
        return _from_record(first, name)
    everything = chain([(place, first)], items)
    if "conversations" in _lower_keys(first):
        return _from_conversations(everything, name, encode)
    return _from_objects(everything, name)


def _lower_keys(item: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in item.items()}


def _from_objects(items: Items, name: str) -> Trace:
    """Objects may differ in their keys, so each set of keys is looked at anew."""
    names: dict[str, str] = {}
    values: dict[str, list[Any]] = {}
    roles_of: dict[tuple[str, ...], dict[str, str]] = {}
    places: list[str] = []
    for place, item in items:
        if not isinstance(item, dict):
            raise InputError(f"{name}, {place}: expected a JSON object.")
        if (keys := tuple(item)) not in roles_of:
            found = find_roles(keys)
            absent = [key for role, key in names.items() if role not in found]
            roles_of[keys] = choose_roles([*keys, *absent], f"{name}, {place}")
            for role in roles_of[keys].keys() - names.keys():
                names[role], values[role] = roles_of[keys][role], [None] * len(places)
        roles = roles_of[keys]
        places.append(place)
        for role, column in values.items():
            column.append(item.get(roles.get(role)))
    return Columns(name, "JSON", names, values, places.__getitem__, False, []).to_trace()


def _from_conversations(items: Items, name: str, encode: Callable[[str], list[int]]) -> Trace:
    """Each conversation gives one request: its first question that has an answer."""
    prompts, output_lens, unanswered = [], [], []
    for place, item in items:
        try:
            turns = [
                (
                    str(turn.get("from") or turn["role"]).lower(),
                    turn.get("value") or turn.get("content") or "",
                )
                for turn in map(_lower_keys, _lower_keys(item)["conversations"])
            ]
        except (AttributeError, KeyError, TypeError):
            raise InputError(
                f'{name}, {place}: expected "conversations" with "from" and "value" in each turn.'
            ) from None
        for (asker, question), (answerer, answer) in pairwise(turns):
            texts = all(isinstance(text, str) and text for text in (question, answer))
            if texts and asker in _ASKS and answerer in _ANSWERS:
                prompts.append(encode(question))
                output_lens.append(len(encode(answer)))
                break
        else:
            unanswered.append(place)
    if not prompts:
        raise InputError(f"{name} holds no conversation with a question and its answer.")
    what = "conversation(s) with no answered question"
    notes = [left_out(len(unanswered), what, unanswered[0])] if unanswered else []
    input_lens = np.array([len(prompt) for prompt in prompts])
    return Trace(name, "ShareGPT", input_lens, np.array(output_lens), prompts=prompts, notes=notes)


def _from_record(record: dict[str, Any], name: str) -> Trace:
    """Ours from `run` or `bench`, or vLLM's with its detailed results."""
    check_version(record, name)
    if record.get("kind") == "run":
        shape: dict[str, Any] = {
            "input_lens": [len(output["prompt_token_ids"]) for output in record["outputs"]],
            "output_lens": [len(output["token_ids"]) for output in record["outputs"]],
        }
    else:
        shape = record.get("workload") or record
    lists = {
        "input": "input_lens",
        "output": "output_lens",
        "time": "arrivals",
        "prefix": "prefix_ids",
    }
    names = {role: key for role, key in lists.items() if isinstance(shape.get(key), list)}
    values = {role: shape[key] for role, key in names.items()}
    if not {"input", "output"} <= names.keys() or len(set(map(len, values.values()))) != 1:
        raise InputError(
            f"{name} is not the record of one workload. Use one from `run` or `bench`."
        )
    trace = Columns(
        name, "record", names, values, lambda row: f"request {row + 1}", False, []
    ).to_trace()
    return replace(trace, format="record", prefix_block=shape.get("prefix_block") or 0)
