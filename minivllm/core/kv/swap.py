"""Swap space: blocks that the pool evicted, still findable by their prefix."""

from collections import OrderedDict
from typing import NamedTuple

from minivllm.core.kv.prefix import Prefix
from minivllm.core.step import BlockPairs


class _Entry(NamedTuple):
    prefix: Prefix  # The stored key, which carries the count of hits.
    slot: int


class SwapTable:
    """When it is full, the least recently used block is dropped, to be recomputed if needed.

    A block stays here after it is swapped in, so evicting it again costs no copy.
    """

    def __init__(self, num_slots: int) -> None:
        self.num_slots = num_slots
        self._entries: OrderedDict[Prefix, _Entry] = OrderedDict()
        self._pinned_slots: set[int] = set()
        self._outgoing: dict[int, int] = {}  # Blocks by slot: a step may fill one slot twice.
        self._incoming: list[tuple[int, int]] = []

    def __len__(self) -> int:
        return len(self._entries)

    def clear(self) -> None:
        self._entries.clear()

    def find(self, prefix: Prefix) -> Prefix | None:
        entry = self._entries.get(prefix)
        return entry.prefix if entry else None

    def swap_out(self, block: int, prefix: Prefix) -> None:
        if prefix in self._entries:
            self._entries.move_to_end(prefix)
        elif (slot := self._allocate_slot()) is not None:
            self._entries[prefix] = _Entry(prefix, slot)
            self._outgoing[slot] = block

    def pin(self, prefix: Prefix) -> None:
        """A step swaps out before it swaps in, so a slot that it will read must not be reused."""
        self._entries.move_to_end(prefix)
        self._pinned_slots.add(self._entries[prefix].slot)

    def swap_in(self, prefix: Prefix, block: int) -> None:
        self._incoming.append((self._entries[prefix].slot, block))

    def take_transfers(self) -> tuple[BlockPairs, BlockPairs]:
        """This step's (slot, block) pairs to swap out and to swap in, in order of slot."""
        transfers = tuple(sorted(self._outgoing.items())), tuple(sorted(self._incoming))
        self._outgoing.clear()
        self._incoming.clear()
        self._pinned_slots.clear()
        return transfers

    def _allocate_slot(self) -> int | None:
        if len(self._entries) < self.num_slots:
            return len(self._entries)
        oldest = next(iter(self._entries.values()), None)
        if oldest is None or oldest.slot in self._pinned_slots:
            return None
        del self._entries[oldest.prefix]
        return oldest.slot
