"""Requests from a file of real prompts."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from minivllm.errors import InputError
from minivllm.text.prompt_file import MAX_PROMPT_FILE_BYTES, as_number, ignored, parse_prompts
from minivllm.text.tokenizer import Tokenizer
from minivllm.utils.files import read_text, reading
from minivllm.utils.options import check, integer
from minivllm_bench.workloads.options import DEFAULT_OUTPUT_LEN, MAX_LENGTH
from minivllm_bench.workloads.traces.columns import is_output_length
from minivllm_bench.workloads.traces.trace import Trace


def read_prompts(path: Path, tokenizer: Callable[[], Tokenizer], with_lengths: bool) -> Trace:
    """`tokenizer` is called only for text. Output lengths are read only `with_lengths`."""
    entries = parse_prompts(read_text(path, MAX_PROMPT_FILE_BYTES), str(path))
    prompts = []
    output_lens = np.zeros(len(entries), np.int64)
    unused: dict[str, Any] = {}
    with reading(path):
        for row, entry in enumerate(entries):
            fields = entry.sampling | entry.others
            lengths = (key for key in fields if key == "max_tokens" or is_output_length(key))
            try:
                if with_lengths and (key := next(lengths, None)):
                    length = as_number(fields.pop(key))
                    output_lens[row] = check(key, length, integer(1, MAX_LENGTH))
                prompts.append(_encode(entry.prompt, tokenizer))
            except InputError as error:
                raise InputError(f"{entry.where}: {error}") from None
            unused |= fields
    notes = ignored(unused)
    is_unset = output_lens == 0
    default = DEFAULT_OUTPUT_LEN[0]
    if is_unset.any() and not is_unset.all():
        count = int(is_unset.sum())
        notes.append(f"{count:,} prompt(s) have no output length, and get {default} tokens.")
    return Trace(
        name=str(path),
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
