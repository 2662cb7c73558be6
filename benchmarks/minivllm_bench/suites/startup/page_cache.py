"""Drops files from the system's page cache, with no privileges, and checks that they left."""

import ctypes
import mmap
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def evict(files: Iterable[Path]) -> tuple[int, int]:
    """Returns the bytes of the files, and how many of them are still in memory.

    Pages that a running program has mapped stay, and so does all of a file system in memory.
    """
    total = cached = 0
    for path in files:
        with suppress(OSError), path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            left = _drop(file.fileno(), size) if size else 0
            total += size
            cached += left
    return total, cached


def _drop(descriptor: int, size: int) -> int:
    if not hasattr(os, "posix_fadvise"):  # macOS has none.
        return size
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_bytes(descriptor, size):
        with suppress(OSError):
            os.fdatasync(descriptor)  # A page that is not yet on the disk cannot be dropped.
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    return cached_bytes(descriptor, size)


def cached_bytes(descriptor: int, size: int) -> int:
    """Linux answers "all" for a file that this user neither owns nor may write."""
    pages = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
    with mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY) as mapping:
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapping)))
        if ctypes.CDLL(None).mincore(address, ctypes.c_size_t(size), pages):
            return size
    return min(size, (len(pages) - pages.raw.count(0)) * mmap.PAGESIZE)
