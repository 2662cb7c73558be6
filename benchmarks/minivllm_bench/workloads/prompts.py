"""Requests from a file of real prompts."""

from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from minivllm.errors import InputError
from minivllm.text.prompt_file import (
    MAX_PROMPT_FILE_BYTES,
    PromptEntry,
    as_number,
    ignored,
    is_json_lines,
    json_values,
    lower_keys,
    parse_prompts,
)
from minivllm.text.tokenizer import Tokenizer
from minivllm.utils.files import read_text, reading, without_fence, without_prose
from minivllm.utils.options import check, integer
from minivllm_bench.workloads.options import DEFAULT_OUTPUT_LEN, MAX_LENGTH, WorkloadOptions
from minivllm_bench.workloads.traces.columns import Columns, find_roles, is_output_length
from minivllm_bench.workloads.traces.conversations import (
    Encoder,
    flatten_turns,
    num_turns,
    read_conversations,
)
from minivllm_bench.workloads.traces.sessions import history_left_out
from minivllm_bench.workloads.traces.trace import Trace, Units


def text_encoder(tokenizer: Callable[[], Tokenizer]) -> Encoder:
    return Encoder(
        lambda text: tokenizer().encode(text, add_special_tokens=False),
        lambda text: tokenizer().encode(text),
        lambda messages: tokenizer().render_chat(messages, False, add_generation_prompt=True),
    )


def read_prompts(path: Path, tokenizer: Callable[[], Tokenizer], options: WorkloadOptions) -> Trace:
    """`tokenizer` is called only for text."""
    name = str(path)
    text = read_text(path, MAX_PROMPT_FILE_BYTES)
    units = Units(seconds_per_tick=options.trace_time_unit, sessions=bool(options.turns))
    with reading(path):
        if _has_conversations(text, name):
            items = flatten_turns(json_values(without_prose(text), name))
            return read_conversations(items, name, text_encoder(tokenizer), units)
        entries = parse_prompts(text, name)
        places = [entry.where.removeprefix(f"{name}, ") for entry in entries]
        rows = [entry.prompt | entry.sampling | entry.others for entry in entries]
        if options.turns:
            if not any("messages" in row or "session" in find_roles(list(row)) for row in rows):
                raise InputError(f"{name} has no messages or session_id. Drop --turns.")
            items = zip(places, rows, strict=True)
            return read_conversations(items, name, text_encoder(tokenizer), units)

        roles = find_roles(list({key: None for entry in entries for key in entry.others}))
        times = {role: roles[role][0] for role in ("time", "date") if role in roles}
        times = times if options.trace_times and "time" in times else {}
        trace = _as_requests(entries, name, tokenizer, not options.output_len, times.values())
        if not times:
            return replace(trace, why_no_arrivals=f"{name} has no field such as timestamp.")
        values = {role: [row.get(key) for row in rows] for role, key in times.items()}
        # Rows of `text` and `output_length` are AIPerf's, whose times are in milliseconds.
        is_aiperfs = "output_length" in rows[0] and '"text"' in text.partition("\n")[0]
        format = "AIPerf" if is_aiperfs else "prompts"
        columns = Columns(name, format, times, values, places.__getitem__, units)
        return replace(columns.with_arrivals(replace(trace, format=format)), format="prompts")


def _has_conversations(text: str, name: str) -> bool:
    """Whether the file is in one of the forms that `run --file` does not take."""
    if not is_json_lines(without_fence(text), name):
        return False
    _, first = next(json_values(without_prose(text), name), ("", None))
    keys = lower_keys(first).keys() if isinstance(first, dict) else set()
    has_prompt = keys & {"prompt", "text", "messages", "prompt_token_ids"}
    return bool(keys & {"conversations", "turns", "text_input", "texts"} and not has_prompt)


def _as_requests(
    entries: list[PromptEntry],
    name: str,
    tokenizer: Callable[[], Tokenizer],
    with_lengths: bool,
    used: Collection[str],
) -> Trace:
    """Each entry is one request. Output lengths are read only `with_lengths`."""
    prompts = []
    output_lens = np.zeros(len(entries), np.int64)
    unused: dict[str, Any] = {}
    num_earlier = 0
    for row, entry in enumerate(entries):
        fields = entry.sampling | entry.others
        lengths = (key for key in fields if key == "max_tokens" or is_output_length(key))
        try:
            if with_lengths and (key := next(lengths, None)):
                length = as_number(fields.pop(key))
                output_lens[row] = check(key, length, integer(1, MAX_LENGTH))
            prompts.append(_encode(entry.prompt, tokenizer))
            if "messages" in entry.prompt:
                num_earlier += num_turns(entry.prompt["messages"]) - 1
        except InputError as error:
            raise InputError(f"{entry.where}: {error}") from None
        unused |= fields
    notes = ignored(key for key in unused if key not in used)
    if num_earlier:
        notes.append(
            f"Left out {num_earlier:,} earlier turn(s), which are sent only as history; "
            "--turns all runs them."
        )
    for key in find_roles(list(unused)).get("session", ())[:1]:
        notes += history_left_out([entry.others.get(key) for entry in entries])
    is_unset = output_lens == 0
    default = DEFAULT_OUTPUT_LEN[0]
    if is_unset.any() and not is_unset.all():
        count = int(is_unset.sum())
        notes.append(f"{count:,} prompt(s) have no output length, and get {default} tokens.")
    return Trace(
        name=name,
        format="prompts",
        input_lens=np.array(list(map(len, prompts))),
        output_lens=np.where(is_unset, default, output_lens),
        prompts=prompts,
        texts=[entry.prompt.get("prompt") or entry.prompt.get("messages") for entry in entries],
        notes=notes,
    )


def _encode(prompt: dict[str, Any], tokenizer: Callable[[], Tokenizer]) -> list[int]:
    if "prompt" in prompt:
        return tokenizer().encode(prompt["prompt"])
    if "messages" in prompt:
        return tokenizer().encode_chat(prompt["messages"], add_generation_prompt=True)[1]
    if not all(type(id) is int and id >= 0 for id in prompt["prompt_token_ids"]):
        raise InputError("The prompt must be text, messages, or a list of token ids.")
    return prompt["prompt_token_ids"]
