"""Typed reads from unpickled data, any part of which may be of any shape."""

from typing import Any

Entry = dict[str, Any]

MAX_NUMBER = 1 << 64
MAX_TEXT = 500  # Longer names are cut. Many frames can share one string.


class Malformed(Exception):
    """Completes "it is not a snapshot: ..."."""


def entries(value: Any, what: str) -> list[Entry]:
    if not isinstance(value, list | tuple):
        raise Malformed(f"{what} should be a list, not {_kind(value)}")
    for item in value:
        if type(item) is not dict:
            found = "itself" if item is value else _kind(item)
            raise Malformed(f"the list of {what} holds {found}")
    return value  # type: ignore[return-value]


def whole(entry: Entry, key: str, what: str, default: int | None = None) -> int:
    value = entry.get(key, default)
    if type(value) is not int or not 0 <= value < MAX_NUMBER:
        raise Malformed(_complaint(entry, key, what, "a whole number of 64 bits"))
    return value


def text(entry: Entry, key: str, what: str) -> str:
    value = entry.get(key)
    if type(value) is not str:
        raise Malformed(_complaint(entry, key, what, "text"))
    return value[:MAX_TEXT]


def _complaint(entry: Entry, key: str, what: str, wanted: str) -> str:
    return f"{what} has " + (f"a {key!r} that is not {wanted}" if key in entry else f"no {key!r}")


def _kind(value: Any) -> str:
    return "nothing" if value is None else f"a value of type {type(value).__name__}"
