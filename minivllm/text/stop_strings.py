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
        """Returns the text that is now safe to show. A match while not `armed` is ignored."""
        if not self._stops:
            return piece
        text = self._held + piece
        matches = []
        for stop in self._stops if armed else ():
            # A match must end in the new piece: an earlier one was ignored on purpose.
            start = text.find(stop, max(0, len(self._held) - len(stop) + 1))
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        if matches:
            # The first match to end wins, however the text was cut into pieces.
            end, start, self.matched = min(matches)
            self._held = ""
            return text[:end] if self._include else text[:start]
        num_safe = next((i for i in range(len(text)) if self._starts_a_stop(text[i:])), len(text))
        self._held = text[num_safe:]
        return text[:num_safe]

    def flush(self) -> str:
        held = self._held
        self._held = ""
        return held

    def _starts_a_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stops)
