"""Lets memray see a malloc that is called through ctypes.

memray patches each library's table of imports, and ctypes calls by address instead. Python's raw
allocator has the same signatures, and calls malloc through such a table.
"""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_NAMES = ("malloc", "calloc", "realloc", "free")


def _address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


@contextmanager
def visible_to_memray() -> Iterator[None]:
    """Covers the functions that are looked up inside the block."""
    if sys.flags.dev_mode or "debug" in os.environ.get("PYTHONMALLOC", ""):
        yield  # Python then pads its blocks, and a library could not free one.
        return
    process = ctypes.CDLL(None)
    raw = {
        _address(process[name]): _address(process[f"PyMem_Raw{name.title()}"]) for name in _NAMES
    }
    look_up = ctypes.CDLL.__getitem__

    def look_up_raw(library: Any, name: str) -> Any:
        function = look_up(library, name)
        if address := raw.get(_address(function)):
            function = library._FuncPtr(address)
            function.__name__ = name
        return function

    ctypes.CDLL.__getitem__ = look_up_raw  # type: ignore[method-assign]
    try:
        yield
    finally:
        ctypes.CDLL.__getitem__ = look_up  # type: ignore[method-assign]
