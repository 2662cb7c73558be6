"""Typed reads from unpickled data, any part of which may be of any shape."""

import math
from typing import Any

Entry = dict[str, Any]  # A segment, a block, an event or a frame.
Event = tuple[str, int, int]  # Action, address and size.

BLOCK_ACTIONS = frozenset({"alloc", "free_requested", "free_completed"})
SEGMENT_ACTIONS = frozenset({"segment_alloc", "segment_free", "segment_map", "segment_unmap"})

MAX_TEXT = 500  # Longer names are cut, since many frames can share one huge string.
MAX_PLAIN_DEPTH = 16
MAX_PLAIN_VALUES = 4_000_000


class MalformedError(Exception):
    """Its message follows "... is not a usable memory snapshot: "."""


def as_entries(value: Any, what: str) -> list[Entry]:
    if not isinstance(value, list | tuple):
        raise MalformedError(f"{what} should be a list, not {_describe(value)}")
    for item in value:
        if type(item) is not dict:
            content = "itself" if item is value else _describe(item)
            raise MalformedError(f"the list of {what} holds {content}")
    return value  # type: ignore[return-value]


def get_int(entry: Entry, key: str, what: str, default: int | None = None) -> int:
    value = entry.get(key, default)
    if type(value) is not int or not 0 <= value < 1 << 64:
        raise _bad_field(entry, key, what, "a whole number of 64 bits")
    return value


def get_str(entry: Entry, key: str, what: str) -> str:
    value = entry.get(key)
    if type(value) is not str:
        raise _bad_field(entry, key, what, "text")
    return value[:MAX_TEXT]


def read_events(trace: list[Entry]) -> list[Event]:
    """An event that is about no block or segment gets the address and size 0."""
    with_range = BLOCK_ACTIONS | SEGMENT_ACTIONS
    events = []
    for entry in trace:
        action, address, size = entry.get("action"), entry.get("addr"), entry.get("size")
        # A trace has millions of events, so a sound one is checked without a call.
        if type(action) is not str or action not in with_range:
            action, address, size = get_str(entry, "action", "an event"), 0, 0
        elif type(address) is not int or type(size) is not int or (address | size) >> 64:
            size, address = get_int(entry, "size", "an event"), get_int(entry, "addr", "an event")
        events.append((action, address, size))
    return events


def as_plain(value: Any, what: str) -> Any:
    """A copy of bounded size, with no cycles. It holds what JSON can, and keys may be numbers.

    Tuples become lists, and long texts are cut. The copy may still be of any shape.
    """
    num_values = 0

    def copy(item: Any, depth: int) -> Any:
        nonlocal num_values
        num_values += 1
        if num_values > MAX_PLAIN_VALUES or depth > MAX_PLAIN_DEPTH:
            raise MalformedError(f"{what} is too large or too deep")
        if type(item) is str:
            return item[:MAX_TEXT]
        if type(item) is int and abs(item) < 1 << 64:
            return item
        if item is None or type(item) is bool or (type(item) is float and math.isfinite(item)):
            return item
        if type(item) in (list, tuple):
            return [copy(child, depth + 1) for child in item]
        if type(item) is dict and all(type(key) in (str, int) for key in item):
            return {copy(key, depth): copy(child, depth + 1) for key, child in item.items()}
        raise MalformedError(f"{what} holds {_describe(item)} that is not plain data")

    return copy(value, 0)


def _bad_field(entry: Entry, key: str, what: str, expected: str) -> MalformedError:
    problem = f"a {key!r} that is not {expected}" if key in entry else f"no {key!r}"
    return MalformedError(f"{what} has {problem}")


def _describe(value: Any) -> str:
    return "nothing" if value is None else f"a value of type {type(value).__name__}"
