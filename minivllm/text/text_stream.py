"""Reads text that arrives in pieces, with the same result wherever it is cut."""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]  # It yields when it must wait for more text.
Sink = Callable[[str], object]


class TextStream:
    def __init__(self) -> None:
        self.text = ""
        self.position = 0  # A reader may move it back, to read the text in another way.
        self.has_ended = False

    def take(self, marker: str) -> Reading[bool]:
        """Passes the marker if it comes next."""
        if found := (yield from self.sees(marker)):
            self.position += len(marker)
        return found

    def sees(self, marker: str) -> Reading[bool]:
        while not self.text.startswith(marker, self.position):
            if self.has_ended or not marker.startswith(self.text[self.position :]):
                return False
            yield
        return True

    def at_end(self) -> Reading[bool]:
        while self.position == len(self.text) and not self.has_ended:
            yield
        return self.position == len(self.text)

    def take_while(self, is_wanted: Callable[[str], bool] = str.isspace) -> Reading[str]:
        start = self.position
        while not (yield from self.at_end()) and is_wanted(self.text[self.position]):
            self.position += 1
        return self.text[start : self.position]

    def until(self, markers: tuple[str, ...], sink: Sink = len) -> Reading[str]:
        """Passes the first marker and returns it, or "" at the end. `sink` gets the text before."""
        pattern, starts, longest = _index(markers)
        while True:
            end = len(self.text)
            # Text that may be the start of a marker is held back.
            last = () if self.has_ended else range(max(self.position, end - longest), end)
            held = next((at for at in last if self.text[at:] in starts), end)
            match = pattern.search(self.text, self.position)
            if match and match.start() < held:
                sink(self.text[self.position : match.start()])
                self.position = match.end()
                return match[0]
            sink(self.text[self.position : held])
            self.position = held
            if self.has_ended:
                return ""
            yield

    def brackets(self, sink: Sink = len, quote: str = '"', stop: str = "") -> Reading[bool]:
        """Passes the object or list that comes next. False if the end or `stop` comes inside it."""
        depth, in_string = 0, False
        inside = ('\\"', "\\\\", quote) if quote == '"' else (quote,)
        outside = *"{}[]", quote, stop
        while found := (yield from self.until(inside if in_string else outside, sink)):
            if found == stop:
                break
            sink(found)
            in_string ^= found == quote
            depth += (found in ("{", "[")) - (found in ("}", "]"))
            if not depth:
                return True
        return False


@lru_cache(64)
def _index(markers: tuple[str, ...]) -> tuple[re.Pattern[str], set[str], int]:
    longest_first = sorted(filter(None, markers), key=len, reverse=True)
    pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
    starts = {marker[:size] for marker in markers for size in range(1, len(marker))}
    return pattern, starts, max(map(len, markers), default=0)
