"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Holds back text that may be the start of a stop string, so that none of one is streamed."""

    def __init__(self, stops: Sequence[str], include: bool) -> None:
        self.matched: str | None = None
        self._stops = stops
        self._include = include
        self._held = ""

    def add(self, piece: str, armed: bool = True) -> str:
        """The text that is now safe to show. A match while not `armed` is passed over."""
        if not self._stops:
            return piece
        text, seen = self._held + piece, len(self._held)
        # The first to end wins, however the text was cut into pieces.
        matches = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if armed and (start := text.find(stop, max(0, seen - len(stop) + 1))) >= 0
        ]
        if matches:
            end, start, self.matched = min(matches)
            self._held = ""
            return text[: end if self._include else start]
        safe = next((i for i in range(len(text)) if self._may_start(text[i:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _may_start(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stops)
