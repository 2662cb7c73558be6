"""A user's text, as the tokens to calibrate or to judge a model on."""

import re
from pathlib import Path
from typing import Any

from minivllm.errors import InputError
from minivllm.text.prompt_file import MAX_PROMPT_FILE_BYTES, is_json_lines, parse_prompts
from minivllm.text.tokenizer import Tokenizer
from minivllm.utils.files import read_text, reading, without_fence

MAX_CHARS_PER_TOKEN = 16  # Bounds how much of a long text is encoded.
_BLANK_ROW = re.compile(
    r'^\{[^{}\n]*(?<!\\)"(text|prompt)": *(""|null) *(,[^{}\n]*)?\}$', re.MULTILINE
)


def read_corpus(path: Path, tokenizer: Tokenizer | None, vocab_size: int, wanted: int) -> list[int]:
    """The first `wanted` tokens. Plain text is one document, and JSON Lines has one to a line."""
    source = read_text(path, MAX_PROMPT_FILE_BYTES)
    if not source.strip():
        raise InputError(f"{path} is empty. Give it some text.")
    with reading(path):
        if not is_json_lines(without_fence(source), str(path)):
            return encode_start(source.strip(), tokenizer, wanted)
        # Data sets such as WikiText have blank rows, which a file of prompts may not.
        entries = parse_prompts(_BLANK_ROW.sub("", source), str(path))
    tokens: list[int] = []
    for entry in entries:
        try:
            tokens += _encode_document(entry.prompt, tokenizer, vocab_size, wanted)
        except InputError as error:
            raise InputError(f"{entry.where}: {error}") from None
        if len(tokens) >= wanted:
            break
    return tokens[:wanted]


def encode_start(text: str, tokenizer: Tokenizer | None, wanted: int) -> list[int]:
    return _require(tokenizer).encode(text[: MAX_CHARS_PER_TOKEN * wanted])[:wanted]


def _encode_document(
    prompt: dict[str, Any], tokenizer: Tokenizer | None, vocab_size: int, max_tokens: int
) -> list[int]:
    if "prompt" in prompt:  # Only an EOS token keeps plain documents apart.
        return [
            *encode_start(prompt["prompt"], tokenizer, max_tokens),
            *_require(tokenizer).eos_ids,
        ]
    if "messages" in prompt:
        return _require(tokenizer).encode_chat(prompt["messages"])[1]
    if not all(type(id) is int and 0 <= id < vocab_size for id in prompt["prompt_token_ids"]):
        raise InputError("Give text, messages, or token ids within the vocabulary.")
    return prompt["prompt_token_ids"]


def _require(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise InputError(
            'The model has no tokenizer. Give JSON Lines such as {"prompt_token_ids": [1, 2, 3]}.'
        )
    return tokenizer
