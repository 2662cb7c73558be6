"""A model's tokenizer and chat template, through transformers."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from minivllm.errors import InputError
from minivllm.text.chat import Message, prepare_messages, render_messages
from minivllm.text.pairs import PairTokenizer
from minivllm.text.tokenizer_files import load_tokenizer


class Tokenizer:
    def __init__(self, path: Path) -> None:
        self.inner = load_tokenizer(path)
        # transformers' own decode cleans up spaces, which would rewrite text that was streamed.
        self._decode = self.inner.backend_tokenizer.decode
        # The text of single tokens, for each value of skip_special_tokens.
        self._token_texts: dict[bool, dict[int, str]] = {False: {}, True: {}}

    @property
    def eos_ids(self) -> set[int]:
        return {self.inner.eos_token_id} - {None}

    @property
    def has_chat_template(self) -> bool:
        return bool(self.inner.chat_template)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if not text:
            raise InputError("The prompt is empty. Give it some text.")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError("The prompt is not valid Unicode. Convert it to UTF-8.") from None
        return list(self.inner.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    @cached_property
    def pairs(self) -> PairTokenizer:
        return PairTokenizer(self.inner)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self._decode(ids, skip_special_tokens=skip_special_tokens))

    def decoder(self, skip_special_tokens: bool) -> Callable[[Sequence[int]], str]:
        """`decode` for streaming, which asks for the same single tokens again and again."""
        token_texts = self._token_texts[skip_special_tokens]

        def decode(ids: Sequence[int]) -> str:
            if len(ids) != 1:
                return self._decode(ids, skip_special_tokens)
            if ids[0] not in token_texts:
                token_texts[ids[0]] = self._decode(ids, skip_special_tokens)
            return token_texts[ids[0]]

        return decode

    def token_bytes(self, token: int) -> bytes:
        from minivllm.text.vocabulary import token_bytes

        return token_bytes(self.inner.backend_tokenizer, token)

    @cached_property
    def special_ids(self) -> frozenset[int]:
        added = self.inner.backend_tokenizer.get_added_tokens_decoder()
        return frozenset(token for token, entry in added.items() if entry.special)

    def encode_chat(self, messages: Sequence[Message], **options: Any) -> tuple[str, list[int]]:
        text = self.render_chat(messages, False, **options)
        # The template writes BOS itself if the model wants one.
        return text, self.encode(text, add_special_tokens=False)

    def render_chat(self, messages: Sequence[Message], in_parts: bool, /, **options: Any) -> str:
        """The options are `apply_chat_template`'s. A vision template needs content `in_parts`."""
        template = options.get("chat_template") or self.inner.chat_template
        if not template:
            raise InputError("This model has no chat template. Pass one, or use a plain prompt.")
        prepared = prepare_messages(messages, str(template), in_parts)
        try:
            return render_messages(
                prepared,
                lambda chat: self.inner.apply_chat_template(chat, tokenize=False, **options),
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise InputError(f"The chat template refused the conversation: {error}") from error
