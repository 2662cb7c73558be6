"""Decodes a token at a time, so that the pieces join to the full decode."""

from collections.abc import Callable, Sequence

_PARTIAL_CHARACTER = "\ufffd"
_PROMPT_CONTEXT_TOKENS = 5


class Detokenizer:
    """A token's text can depend on its neighbours: a leading space, or part of a character.

    So new tokens are decoded after a context of earlier ones, whose own text is then cut off.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._pending: list[int] = []  # Tokens whose text has not been returned yet.
        self._set_context(list(prompt[-_PROMPT_CONTEXT_TOKENS:]))
        if self._context_text.endswith(_PARTIAL_CHARACTER):
            self._set_context([])

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text()
        if not text or text.endswith(_PARTIAL_CHARACTER):
            return ""
        self._set_context(self._pending)
        self._pending = []
        return text

    def peek(self, token: int) -> str:
        """What `add` would return for a token, which is not added."""
        text = self._decode([*self._context, *self._pending, token])[len(self._context_text) :]
        return "" if text.endswith(_PARTIAL_CHARACTER) else text

    def flush(self) -> str:
        """The text that is left at the end, even if it is half a character."""
        text = self._pending_text() if self._pending else ""
        self._pending = []
        return text

    def _set_context(self, context: list[int]) -> None:
        self._context = context
        self._context_text = self._decode(context)

    def _pending_text(self) -> str:
        return self._decode(self._context + self._pending)[len(self._context_text) :]
