"""Which cached block gives up its space.

A block is of use only while all those before it are cached. A request frees its blocks from last
to first, so a policy that keeps that order among equals evicts a tail before its head.
"""

import math
from abc import ABC, abstractmethod
from collections import OrderedDict
from dataclasses import dataclass

from minivllm.core.kv.prefix import Prefix
from minivllm.core.priority_queue import Ranking


@dataclass
class Eviction(ABC):
    capacity: int  # Blocks in the pool.

    @abstractmethod
    def add(self, block: int, prefix: Prefix, cost: float) -> None:
        """The block is free. `cost` is that of computing it again; 1 is a short prompt's."""

    @abstractmethod
    def remove(self, block: int) -> None:
        """The block is in use again."""

    @abstractmethod
    def evict(self) -> int: ...


@dataclass
class LeastRecent(Eviction):
    def __post_init__(self) -> None:
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def add(self, block: int, prefix: Prefix, cost: float) -> None:
        self._blocks[block] = None

    def remove(self, block: int) -> None:
        del self._blocks[block]

    def evict(self) -> int:
        return self._blocks.popitem(last=False)[0]


@dataclass
class LeastFrequent(Eviction):
    def __post_init__(self) -> None:
        self._blocks = Ranking()

    def add(self, block: int, prefix: Prefix, cost: float) -> None:
        self._blocks.add(block, prefix.hits)

    def remove(self, block: int) -> None:
        self._blocks.remove(block)

    def evict(self) -> int:
        return self._blocks.pop()


@dataclass
class Adaptive(Eviction):
    """ARC (Megiddo and Modha, 2003): blocks used once and blocks used again, in two LRU lists.

    Each list remembers the hashes that it evicted. When one comes back, that list gets more room.
    """

    def __post_init__(self) -> None:
        self._lists: list[OrderedDict[int, int]] = [OrderedDict(), OrderedDict()]
        self._ghosts: list[OrderedDict[int, None]] = [OrderedDict(), OrderedDict()]
        self._room_for_once = 0.0

    def add(self, block: int, prefix: Prefix, cost: float) -> None:
        key = hash(prefix)
        once, again = self._ghosts
        for own, other, sign in ((once, again, 1), (again, once, -1)):
            if key in own:
                room = self._room_for_once + sign * max(1, len(other) / len(own))
                self._room_for_once = min(max(room, 0), self.capacity)
                del own[key]
                prefix.hits += 1
        self._lists[prefix.hits > 0][block] = key

    def remove(self, block: int) -> None:
        del self._lists[block in self._lists[1]][block]

    def evict(self) -> int:
        once, again = self._lists
        index = int(bool(again) and len(once) <= self._room_for_once)
        block, key = self._lists[index].popitem(last=False)
        self._ghosts[index][key] = None
        if len(self._ghosts[index]) > self.capacity:
            self._ghosts[index].popitem(last=False)
        return block


@dataclass
class Hybrid(Eviction):
    """LRU, with a longer stay for blocks that were used often and are costly to compute.

    Time is counted in blocks freed. Hits are remembered for a while after eviction.
    """

    STAY = 1.0  # Turnovers of the pool that a first hit earns.
    MEMORY = 4  # Evicted blocks that are remembered, in pools.

    def __post_init__(self) -> None:
        self._blocks = Ranking()
        self._prefixes: dict[int, Prefix] = {}
        self._past_uses: OrderedDict[int, int] = OrderedDict()
        self._time = 0

    def add(self, block: int, prefix: Prefix, cost: float) -> None:
        self._time += 1
        self._prefixes[block] = prefix
        prefix.hits += self._past_uses.pop(hash(prefix), 0)
        stay = self.STAY * math.log2(1 + prefix.hits) * math.sqrt(cost)
        self._blocks.add(block, self._time + stay * self.capacity)

    def remove(self, block: int) -> None:
        self._blocks.remove(block)
        del self._prefixes[block]

    def evict(self) -> int:
        block = self._blocks.pop()
        prefix = self._prefixes.pop(block)
        self._past_uses[hash(prefix)] = prefix.hits + 1
        if len(self._past_uses) > self.MEMORY * self.capacity:
            self._past_uses.popitem(last=False)
        return block


EVICTIONS: dict[str, type[Eviction]] = {
    "lru": LeastRecent,
    "lfu": LeastFrequent,
    "arc": Adaptive,
    "hybrid": Hybrid,
}
