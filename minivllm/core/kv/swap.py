"""The second tier: blocks that the pool evicted, still findable by their prefix."""

from collections import OrderedDict

from minivllm.core.kv.prefix import Prefix
from minivllm.core.step import Moves


class SwapTable:
    """When it is full the least recent block is dropped, to be computed again if it is wanted.

    A block stays here after it is loaded, so evicting it again costs no copy.
    """

    def __init__(self, num_slots: int) -> None:
        self.num_slots = num_slots
        self._entries: OrderedDict[Prefix, tuple[Prefix, int]] = OrderedDict()  # Key and slot.
        self._pinned: set[int] = set()
        self._stores: dict[int, int] = {}  # By slot: a step may give one slot away twice.
        self._loads: list[tuple[int, int]] = []

    def __len__(self) -> int:
        return len(self._entries)

    def clear(self) -> None:
        self._entries.clear()

    def find(self, prefix: Prefix) -> Prefix | None:
        entry = self._entries.get(prefix)
        return entry[0] if entry else None

    def store(self, block: int, prefix: Prefix) -> None:
        if prefix in self._entries:
            self._entries.move_to_end(prefix)
        elif (slot := self._vacate()) is not None:
            self._entries[prefix] = prefix, slot
            self._stores[slot] = block

    def pin(self, prefix: Prefix) -> None:
        """A step stores before it loads, so a slot that it will load must not be given away."""
        self._entries.move_to_end(prefix)
        self._pinned.add(self._entries[prefix][1])

    def load(self, prefix: Prefix, block: int) -> None:
        self._loads.append((self._entries[prefix][1], block))

    def take_moves(self) -> tuple[Moves, Moves]:
        """This step's stores and loads, as (slot, block) in order of slot."""
        moves = tuple(sorted(self._stores.items())), tuple(sorted(self._loads))
        self._stores, self._loads, self._pinned = {}, [], set()
        return moves

    def _vacate(self) -> int | None:
        if len(self._entries) < self.num_slots:
            return len(self._entries)
        oldest = next(iter(self._entries.values()), None)
        if oldest is None or oldest[1] in self._pinned:
            return None
        del self._entries[oldest[0]]
        return oldest[1]
