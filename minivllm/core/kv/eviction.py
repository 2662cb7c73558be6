"""Eviction policies: which cached block gives up its space.

A block is of use only while all those before it are cached. A request frees its blocks from last
to first, so a policy that keeps that order among equals evicts a tail before its head.
"""

import math
from abc import ABC, abstractmethod
from collections import OrderedDict
from dataclasses import dataclass

from minivllm.core.kv.prefix import Prefix
from minivllm.core.priority_queue import PriorityQueue


@dataclass
class EvictionPolicy(ABC):
    capacity: int  # Blocks in the pool.

    @abstractmethod
    def add(self, block: int, prefix: Prefix, recompute_cost: float) -> None:
        """The block is now free. A block of a short prompt has a `recompute_cost` of 1."""

    @abstractmethod
    def remove(self, block: int) -> None:
        """The block is in use again."""

    @abstractmethod
    def evict(self) -> int: ...


@dataclass
class LRUPolicy(EvictionPolicy):
    def __post_init__(self) -> None:
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def add(self, block: int, prefix: Prefix, recompute_cost: float) -> None:
        self._blocks[block] = None

    def remove(self, block: int) -> None:
        del self._blocks[block]

    def evict(self) -> int:
        return self._blocks.popitem(last=False)[0]


@dataclass
class LFUPolicy(EvictionPolicy):
    def __post_init__(self) -> None:
        self._blocks = PriorityQueue()

    def add(self, block: int, prefix: Prefix, recompute_cost: float) -> None:
        self._blocks.add(block, prefix.num_hits)

    def remove(self, block: int) -> None:
        self._blocks.remove(block)

    def evict(self) -> int:
        return self._blocks.pop()


@dataclass
class ARCPolicy(EvictionPolicy):
    """Adaptive replacement (Megiddo and Modha, 2003): two LRU lists, by whether a block has hits.

    Each list has a ghost list of the hashes that it evicted. When one of those comes back, its
    list is given more room.
    """

    def __post_init__(self) -> None:
        self._recent: OrderedDict[int, int] = OrderedDict()  # The prefix's hash, by block.
        self._frequent: OrderedDict[int, int] = OrderedDict()
        self._recent_ghosts: OrderedDict[int, None] = OrderedDict()
        self._frequent_ghosts: OrderedDict[int, None] = OrderedDict()
        self._recent_target = 0.0

    def add(self, block: int, prefix: Prefix, recompute_cost: float) -> None:
        key = hash(prefix)
        for ghosts, other_ghosts, direction in (
            (self._recent_ghosts, self._frequent_ghosts, +1),
            (self._frequent_ghosts, self._recent_ghosts, -1),
        ):
            if key in ghosts:
                target = self._recent_target + direction * max(1, len(other_ghosts) / len(ghosts))
                self._recent_target = min(max(target, 0), self.capacity)
                del ghosts[key]
                prefix.num_hits += 1
        blocks = self._frequent if prefix.num_hits else self._recent
        blocks[block] = key

    def remove(self, block: int) -> None:
        blocks = self._frequent if block in self._frequent else self._recent
        del blocks[block]

    def evict(self) -> int:
        if self._frequent and len(self._recent) <= self._recent_target:
            blocks, ghosts = self._frequent, self._frequent_ghosts
        else:
            blocks, ghosts = self._recent, self._recent_ghosts
        block, key = blocks.popitem(last=False)
        ghosts[key] = None
        if len(ghosts) > self.capacity:
            ghosts.popitem(last=False)
        return block


@dataclass
class HybridPolicy(EvictionPolicy):
    """LRU, with a longer stay for blocks that have many hits and are costly to recompute.

    Time is counted in blocks freed. Each doubling of a block's hits lets it stay for one more
    turnover of the pool. Hits are remembered for a while after eviction.
    """

    HISTORY_POOLS = 4  # Evicted blocks are remembered for this many turnovers.

    def __post_init__(self) -> None:
        self._blocks = PriorityQueue()
        self._prefixes: dict[int, Prefix] = {}
        self._past_uses: OrderedDict[int, int] = OrderedDict()  # By the prefix's hash.
        self._time = 0

    def add(self, block: int, prefix: Prefix, recompute_cost: float) -> None:
        self._time += 1
        self._prefixes[block] = prefix
        prefix.num_hits += self._past_uses.pop(hash(prefix), 0)
        turnovers = math.log2(1 + prefix.num_hits) * math.sqrt(recompute_cost)
        self._blocks.add(block, self._time + turnovers * self.capacity)

    def remove(self, block: int) -> None:
        self._blocks.remove(block)
        del self._prefixes[block]

    def evict(self) -> int:
        block = self._blocks.pop()
        prefix = self._prefixes.pop(block)
        self._past_uses[hash(prefix)] = prefix.num_hits + 1
        if len(self._past_uses) > self.HISTORY_POOLS * self.capacity:
            self._past_uses.popitem(last=False)
        return block


EVICTION_CLASSES: dict[str, type[EvictionPolicy]] = {
    "lru": LRUPolicy,
    "lfu": LFUPolicy,
    "arc": ARCPolicy,
    "hybrid": HybridPolicy,
}
