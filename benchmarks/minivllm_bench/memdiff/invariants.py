"""Checks that a device's trace could have led to its segments. docs/memory.md has the rules."""

from bisect import bisect_left

from minivllm_bench.memdiff.fields import BLOCK_ACTIONS, Event


class _Ranges:
    """Ranges of addresses, of which no two overlap."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self.sizes: dict[int, int] = {}  # By start.

    def overlap(self, address: int, size: int) -> bool:
        index = bisect_left(self._starts, address + size)
        return index > 0 and (start := self._starts[index - 1]) + self.sizes[start] > address

    def add(self, address: int, size: int) -> bool:
        if self.overlap(address, size):
            return False
        self._starts.insert(bisect_left(self._starts, address), address)
        self.sizes[address] = size
        return True

    def remove(self, address: int, size: int) -> bool:
        if self.sizes.get(address) != size:
            return False
        del self._starts[bisect_left(self._starts, address)], self.sizes[address]
        return True


class Heap:
    """A device's segments and live blocks: at first as the snapshot has them, and then earlier."""

    def __init__(self) -> None:
        self._segments = _Ranges()
        self._blocks = _Ranges()
        self._allocated: set[int] = set()  # The blocks whose free has not been requested.
        self._has_overlap = False

    def add_segment(self, address: int, size: int) -> None:
        if size:
            self._segments.add(address, size)

    def add_block(self, address: int, size: int, is_allocated: bool) -> None:
        if size and not self._blocks.add(address, size):
            self._has_overlap = True
        if size and is_allocated:
            self._allocated.add(address)

    def contradiction(self, trace: list[Event]) -> str | None:
        """Undoes the events from last to first, since a trace may have lost its start."""
        if self._has_overlap:
            return "it ends in blocks that overlap"
        undo_block, undo_segment = self._undo_block, self._undo_segment
        for index in reversed(range(len(trace))):
            action, address, size = trace[index]
            undo = undo_block if action in BLOCK_ACTIONS else undo_segment
            if size and (fault := undo(action, address, size)):
                return f"event {index:,} ({action} of {size:,} bytes at {address:#x}) {fault}"
        return None

    def _undo_block(self, action: str, address: int, size: int) -> str | None:
        if action == "free_completed":
            return None if self._blocks.add(address, size) else "frees what is in use afterwards"
        if action == "free_requested":
            if self._blocks.sizes.get(address) != size or address in self._allocated:
                return "is followed by no such free, completed or pending"
            self._allocated.add(address)
        elif self._blocks.remove(address, size):
            self._allocated.discard(address)
        elif size > self._blocks.sizes.get(address, 0):
            return "allocates more than is then freed or held"
        else:
            return "allocates less than is then freed or held"
        return None

    def _undo_segment(self, action: str, address: int, size: int) -> str | None:
        if self._blocks.overlap(address, size):
            return "covers a live block"
        if action == "segment_alloc" and not self._segments.remove(address, size):
            return "reserves what is then neither freed nor held"
        if action == "segment_free" and not self._segments.add(address, size):
            return "frees what is reserved afterwards"
        return None
