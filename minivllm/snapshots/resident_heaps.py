"""What malloc and Python hold, from their own counters and the garbage collector's lists."""

import ctypes
import gc
import re
import sys
import tracemalloc
from collections.abc import Collection, Iterator, Sequence
from itertools import compress
from operator import not_
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

from minivllm.snapshots.holders_search import array_class

Range = tuple[int, int]  # An address and a size.

_SMALL_OBJECT = 512  # Python keeps objects up to this size in its arenas, and the others in malloc.
_MIN_LEN = 64  # A shorter string or container adds little beside its arena.
_SIZED = {bytes, bytearray, str, list, tuple, dict, set}
_CODE = {FunctionType, BuiltinFunctionType, type, property}  # Most references, and no data.
_ARENA_LINE = re.compile(rb"^(# bytes in allocated blocks|\d+ arenas \*).*= *([\d,]+)$", re.M)


class _Mallinfo(ctypes.Structure):
    """glibc's struct mallinfo2, whose ninth field is the free bytes."""

    _fields_ = (("fields", ctypes.c_size_t * 10),)


class Arenas(NamedTuple):
    used: int
    free: int


def malloc_free_bytes() -> int:
    """Zero where the C library does not say: musl, and glibc before 2.33."""
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if mallinfo is None:
        return 0
    mallinfo.restype = _Mallinfo
    return mallinfo().fields[8]


def main_heap() -> Range:
    with open("/proc/self/maps", "rb") as maps:
        spans = [line.split()[0].split(b"-") for line in maps if line.endswith(b" [heap]\n")]
    start, end = (int(spans[0][0], 16), int(spans[-1][1], 16)) if spans else (0, 0)
    return start, end - start


def python_arenas() -> Arenas:
    """The figures of `sys._debugmallocstats`, which itself writes only to standard error."""
    libc = ctypes.PyDLL(None)
    if not hasattr(libc, "_PyObject_DebugMallocStats"):
        return Arenas(0, 0)
    text = ctypes.create_string_buffer(1 << 14)
    libc.fmemopen.restype = ctypes.c_void_p
    stream = ctypes.c_void_p(libc.fmemopen(text, ctypes.c_size_t(len(text)), b"w"))
    if not stream:
        raise MemoryError("The C library could not open a stream.")
    libc._PyObject_DebugMallocStats(stream)
    libc.fclose(stream)
    sizes = [int(size.replace(b",", b"")) for _, size in _ARENA_LINE.findall(text.value)]
    total, used = sizes if len(sizes) == 2 else (0, 0)
    return Arenas(used, total - used)


def large_objects(tracked: list[Any]) -> tuple[list[Range], list[Range]]:
    """The data of NumPy's arrays, and the objects too large for Python's arenas.

    `tracked` has no array, string or tuple, nor a dict that holds only those. There are millions of
    references, so every pass over them stays in C.
    """
    ndarray = array_class()
    arrays: dict[int, int] = {}
    objects: dict[int, int] = {}
    seen: set[int] = set()
    holders = list(compress(tracked, map(not_, _matches(tracked, _CODE))))
    lists = of_types(holders, {list})
    while holders:
        values = of_types(gc.get_referents(*holders), _SIZED | {ndarray})
        kinds = list(map(type, values))
        for array in list(compress(values, map({ndarray}.__contains__, kinds))):
            while isinstance(array.base, ndarray):
                array = array.base
            if array.flags.owndata:
                arrays[array.__array_interface__["data"][0]] = array.nbytes
            elif type(array.base) in _SIZED:
                values.append(array.base)
                kinds.append(type(array.base))
        dicts = list(compress(values, map({dict}.__contains__, kinds)))
        unlisted = list(compress(values, map({tuple}.__contains__, kinds)))
        unlisted += compress(dicts, map(not_, map(gc.is_tracked, dicts)))
        values, lists = [*compress(values, map(_SIZED.__contains__, kinds)), *lists], []
        long = list(compress(values, map(_MIN_LEN.__lt__, map(len, values))))
        objects.update(zip(map(id, long), map(sys.getsizeof, long), strict=True))
        by_id = dict(zip(map(id, unlisted), unlisted, strict=True))
        holders = list(map(by_id.__getitem__, by_id.keys() - seen))
        seen.update(by_id)
    return list(arrays.items()), [item for item in objects.items() if item[1] > _SMALL_OBJECT]


def large_traced_bytes() -> int:
    """The arrays and large objects that were made while tracemalloc ran."""
    sizes = (trace.size for trace in tracemalloc.take_snapshot().traces)
    return sum(size for size in sizes if size > _SMALL_OBJECT)


def of_types(values: Sequence[Any], types: Collection[type]) -> list[Any]:
    """Exact types run none of the program's code."""
    return list(compress(values, _matches(values, types)))


def _matches(values: Sequence[Any], types: Collection[type]) -> Iterator[bool]:
    ids = set(map(id, types))  # A metaclass may make a type unhashable.
    return map(ids.__contains__, map(id, map(type, values)))
