"""Counts each byte once, however many storages share it."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

Frames = list[dict[str, Any]]


def segment(address: int, size: int, frames: Frames) -> dict[str, Any]:
    """A CPU has no caching allocator, so each block is a whole segment."""
    block = {"address": address, "size": size, "requested_size": size, "frames": frames}
    return {
        "device": 0,
        "address": address,
        **dict.fromkeys(("total_size", "allocated_size", "active_size", "requested_size"), size),
        "stream": 0,
        "segment_type": "large" if size > 1 << 20 else "small",
        "segment_pool_id": (0, 0),
        "is_expandable": False,
        "frames": frames,
        "blocks": [block | {"state": "active_allocated"}],
    }


class Block(NamedTuple):
    address: int
    size: int
    frames: Frames


@dataclass(slots=True)
class Buffer:
    """Storages that overlap are views of one allocation, which any one of them keeps alive."""

    start: int
    end: int
    first_storage: int  # Its id.
    num_storages: int
    blocks: list[Block]  # What each storage added to those before it.


_START = attrgetter("start")


class Buffers:
    def __init__(self) -> None:
        self._buffers: list[Buffer] = []  # By address. No two overlap.

    def blocks(self) -> list[Block]:
        return [block for buffer in self._buffers for block in buffer.blocks]

    def overlapping(self, address: int, size: int) -> list[Buffer]:
        return self._buffers[self._indices(address, size)]

    def add(self, storage_id: int, address: int, size: int, frames: Frames) -> list[Block]:
        """Returns the parts of the storage that no other had covered."""
        indices = self._indices(address, size)
        shared = self._buffers[indices]
        starts = [address, *(buffer.end for buffer in shared)]
        ends = [*(buffer.start for buffer in shared), address + size]
        gaps = zip(starts, ends, strict=True)
        new = [Block(start, end - start, frames) for start, end in gaps if start < end]
        merged, *others = *shared, Buffer(address, address + size, storage_id, 1, new)
        for other in others:
            merged.start = min(merged.start, other.start)
            merged.end = max(merged.end, other.end)
            merged.num_storages += other.num_storages
            merged.blocks += other.blocks
        self._buffers[indices] = [merged]
        return new

    def remove(self, address: int) -> list[Block]:
        """Takes out a storage that starts here, and returns the blocks that this frees."""
        index = bisect_right(self._buffers, address, key=_START) - 1
        self._buffers[index].num_storages -= 1
        return [] if self._buffers[index].num_storages else self._buffers.pop(index).blocks

    def _indices(self, address: int, size: int) -> slice:
        first = bisect_right(self._buffers, address, key=attrgetter("end"))
        return slice(first, bisect_left(self._buffers, address + size, key=_START))
