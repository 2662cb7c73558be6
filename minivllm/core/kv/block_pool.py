"""The allocator: which KV blocks are in use, and which free ones still hold a cached prefix."""

from collections.abc import Callable, Iterable

from minivllm.core.kv.eviction import EvictionPolicy
from minivllm.core.kv.prefix import Prefix


class BlockPool:
    """A block is held by requests, cached (free, but still findable by its prefix), or empty."""

    def __init__(self, eviction: EvictionPolicy, on_evict: Callable[[int, Prefix], None]) -> None:
        self.num_blocks = eviction.capacity
        self.ref_counts: dict[int, int] = {}  # Only held blocks have an entry.
        self.num_touched = 0  # Blocks from this id on have never been used.
        self._empty: list[int] = []
        self._eviction = eviction
        self._on_evict = on_evict
        self._block_of: dict[Prefix, int] = {}
        self._prefix_of: dict[int, Prefix] = {}

    @property
    def num_held(self) -> int:
        return len(self.ref_counts)

    @property
    def num_free(self) -> int:
        return self.num_blocks - self.num_held

    @property
    def num_cached(self) -> int:
        return self.num_touched - self.num_held - len(self._empty)

    @property
    def usage(self) -> float:
        return self.num_held / self.num_blocks

    def allocate(self) -> int:
        """A block with one reference. Memory is reused before more is touched, or any evicted."""
        if self._empty:
            block = self._empty.pop()
        elif self.num_touched < self.num_blocks:
            block = self.num_touched
            self.num_touched += 1
        else:
            block, prefix = self._evict()
            self._on_evict(block, prefix)
        self.ref_counts[block] = 1
        return block

    def hold(self, block: int) -> None:
        """Adds a reference to a block that is held or cached."""
        if block not in self.ref_counts:
            self._eviction.remove(block)
        self.ref_counts[block] = self.ref_counts.get(block, 0) + 1

    def release(self, block: int, recompute_cost: float = 1.0) -> None:
        self.ref_counts[block] -= 1
        if self.ref_counts[block] == 0:
            del self.ref_counts[block]
            if block in self._prefix_of:
                self._eviction.add(block, self._prefix_of[block], recompute_cost)
            else:
                self._empty.append(block)

    def release_all(self, blocks: Iterable[int], recompute_cost: float = 1.0) -> None:
        """Among equals, the first is evicted first."""
        for block in blocks:
            self.release(block, recompute_cost)

    def cache(self, block: int, prefix: Prefix) -> Prefix:
        """Makes a computed block findable, unless an equal one is. Returns the pool's own key."""
        cached_block = self._block_of.setdefault(prefix, block)
        return self._prefix_of.setdefault(cached_block, prefix)

    def discard(self, prefix: Prefix) -> None:
        """Empties a cached block before its time, unless it is in use or has had a hit."""
        block = self._block_of.get(prefix)
        if block is None or block in self.ref_counts or self._prefix_of[block].num_hits:
            return
        self._eviction.remove(block)
        del self._block_of[prefix], self._prefix_of[block]
        self._empty.append(block)

    def find(self, prefix: Prefix) -> int | None:
        return self._block_of.get(prefix)

    def prefix_of(self, block: int) -> Prefix:
        return self._prefix_of[block]

    def cached_prefixes(self) -> list[Prefix]:
        return [prefix for block, prefix in self._prefix_of.items() if block not in self.ref_counts]

    def clear_cache(self) -> None:
        for _ in range(self.num_cached):
            block, _ = self._evict()
            self._empty.append(block)

    def audit(self) -> None:
        """Fails if a block is lost, or is in two states."""
        cached = self._prefix_of.keys() - self.ref_counts.keys()
        assert sorted([*self.ref_counts, *cached, *self._empty]) == list(range(self.num_touched))
        assert {block: prefix for prefix, block in self._block_of.items()} == self._prefix_of

    def _evict(self) -> tuple[int, Prefix]:
        block = self._eviction.evict()
        prefix = self._prefix_of.pop(block)
        del self._block_of[prefix]
        return block, prefix
