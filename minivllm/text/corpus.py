"""A user's text, as the tokens to calibrate or to judge a model on."""

import re
from pathlib import Path

from minivllm.errors import InputError
from minivllm.text.prompt_file import MAX_PROMPT_FILE_BYTES, is_json_lines, parse_prompts
from minivllm.text.tokenizer import Tokenizer
from minivllm.utils.files import read_text

MOST_CHARACTERS_A_TOKEN = 16  # More text than this for each wanted token is not encoded.
_BLANK_ROW = re.compile(
    r'^\{[^{}\n]*(?<!\\)"(text|prompt)": *(""|null) *(,[^{}\n]*)?\}$', re.MULTILINE
)


def read_corpus(path: Path, tokenizer: Tokenizer | None, vocab_size: int, wanted: int) -> list[int]:
    """Plain text is one document. JSON Lines are documents end to end."""
    source, tokens = read_text(path, MAX_PROMPT_FILE_BYTES), list[int]()
    if not source.strip():
        raise InputError(f"{path} is empty. Give it some text.")
    if not is_json_lines(source, str(path)):
        return encode_start(source.strip(), tokenizer, wanted)
    # Data sets have blank rows, and documents that nothing but an end token would keep apart.
    source = _BLANK_ROW.sub("", source)
    for entry in parse_prompts(source, str(path)):
        try:
            match entry.prompt:
                case {"prompt": str(text)}:
                    tokens += [*encode_start(text, tokenizer, wanted), *_needed(tokenizer).eos_ids]
                case {"messages": messages}:
                    tokens += _needed(tokenizer).encode_chat(messages)[1]
                case {"prompt_token_ids": list(ids)} if all(
                    type(one) is int and 0 <= one < vocab_size for one in ids
                ):
                    tokens += ids
                case _:
                    raise InputError("Give text, messages, or token ids within the vocabulary.")
        except ValueError as error:
            raise InputError(f"{entry.where}: {error}") from None
        if len(tokens) >= wanted:
            break
    return tokens[:wanted]


def encode_start(text: str, tokenizer: Tokenizer | None, wanted: int) -> list[int]:
    return _needed(tokenizer).encode(text[: MOST_CHARACTERS_A_TOKEN * wanted])[:wanted]


def _needed(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise InputError(
            'The model has no tokenizer. Give JSON Lines such as {"prompt_token_ids": [1, 2, 3]}.'
        )
    return tokenizer
