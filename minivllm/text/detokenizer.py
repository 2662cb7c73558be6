"""Decodes a token at a time, so that the pieces join to the full decode."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"
_PROMPT_CONTEXT = 5


class Detokenizer:
    """A token's text can depend on its neighbours: a leading space, or part of a character.

    So new tokens are decoded after some that were already read, and the difference is given out.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._unread: list[int] = []
        self._remember(list(prompt[-_PROMPT_CONTEXT:]))
        if self._context_text.endswith(_INCOMPLETE):
            self._remember([])

    def _remember(self, context: list[int]) -> None:
        self._context, self._context_text = context, self._decode(context)

    def add(self, token: int) -> str:
        self._unread.append(token)
        text = self._pending()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._remember(self._unread)
        self._unread = []
        return text

    def flush(self) -> str:
        """What is left at the end, even if it is half a character."""
        text = self._pending() if self._unread else ""
        self._unread = []
        return text

    def _pending(self) -> str:
        return self._decode(self._context + self._unread)[len(self._context_text) :]
