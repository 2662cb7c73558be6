"""Server-sent events, as the HTML standard defines their stream."""

import codecs
import json
from collections.abc import Iterator
from typing import NamedTuple


class Event(NamedTuple):
    type: bytes
    data: bytes
    time: float  # When its last line of data came.


class EventParser:
    """Takes a stream in pieces that may end anywhere. Nothing reconnects, so `id` is not kept."""

    def __init__(self) -> None:
        self._rest = b""  # The start of a line.
        self._after_cr = False
        self._type = b""
        self._data: list[bytes] = []
        self._time = 0.0

    def feed(self, piece: bytes, now: float) -> Iterator[Event]:
        # A line ends in CR, LF or CRLF, and the two halves of a CRLF may come apart.
        stream = self._rest + (piece.removeprefix(b"\n") if self._after_cr else piece)
        self._after_cr = piece.endswith(b"\r")
        lines = stream.splitlines()
        self._rest = lines.pop() if lines and not stream.endswith((b"\r", b"\n")) else b""
        for line in lines:
            name, _, value = line.removeprefix(codecs.BOM_UTF8).partition(b":")
            value = value.removeprefix(b" ")
            # Some servers leave out the empty line between events.
            if not line or (name == b"data" and value.strip() and self._has_whole_object()):
                yield from self._dispatch()
            if name == b"event":
                self._type = value
            elif name == b"data":
                self._data.append(value)
                self._time = now
            elif name == b"error":  # llama.cpp's own field.
                yield Event(name, value, now)

    def close(self, now: float) -> Iterator[Event]:
        """The standard drops an event with no empty line after it. We keep one that is whole."""
        if self._rest:
            yield from self.feed(b"\n", now)
        if self._has_whole_object():
            yield from self._dispatch()

    def _has_whole_object(self) -> bool:
        try:
            return bool(self._data) and isinstance(json.loads(b"\n".join(self._data)), dict)
        except ValueError:
            return False

    def _dispatch(self) -> Iterator[Event]:
        if self._data:
            yield Event(self._type or b"message", b"\n".join(self._data), self._time)
        self._type = b""
        self._data = []
