"""From the forms that a prompt is given in to its tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from minivllm.text.tokenizer import Tokenizer

# Text, {"prompt": text}, {"prompt_token_ids": ids} or {"messages": conversation}.
Prompt = str | Mapping[str, Any]


class Encoded(NamedTuple):
    text: str | None
    tokens: Iterable[int]


def encode(prompt: Any, options: Mapping[str, Any], tokenizer: Callable[[], Tokenizer]) -> Encoded:
    """`options` are the chat template's for a conversation, and the tokenizer's for text."""
    match prompt:
        case {"prompt_token_ids": Iterable() as ids}:
            return Encoded(prompt.get("prompt"), ids.tolist() if hasattr(ids, "tolist") else ids)
        case str(text) | {"prompt": str(text)}:
            return Encoded(text, tokenizer().encode(text, **options))
        case {"messages": messages}:
            return Encoded(
                *tokenizer().encode_chat(messages, **{"add_generation_prompt": True, **options})
            )
    raise ValueError(
        'A prompt is text, {"prompt": text}, {"prompt_token_ids": ids} or {"messages": list}.'
    )


@contextmanager
def blaming(index: int, count: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if count == 1:
            raise
        raise ValueError(f"Prompt {index + 1} of {count}: {error}") from None
