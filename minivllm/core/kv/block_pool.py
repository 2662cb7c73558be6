"""Which KV blocks are in use, and which free ones still hold a prefix worth finding."""

from collections.abc import Callable

from minivllm.core.kv.eviction import Eviction
from minivllm.core.kv.prefix import Prefix


class BlockPool:
    """A block is held (it has references), cached (free but findable), or blank."""

    def __init__(self, eviction: Eviction, on_evict: Callable[[int, Prefix], None]) -> None:
        self.num_blocks = eviction.capacity
        self.references: dict[int, int] = {}
        self.num_touched = 0  # Blocks from this id on have never been used.
        self._blank: list[int] = []
        self._eviction, self._on_evict = eviction, on_evict
        self._block_of: dict[Prefix, int] = {}
        self._prefix_of: dict[int, Prefix] = {}

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self.references)

    @property
    def num_cached(self) -> int:
        return self.num_touched - len(self.references) - len(self._blank)

    def allocate(self) -> int:
        """A block with one reference. Used memory goes before new, and the cache goes last."""
        if self._blank:
            block = self._blank.pop()
        elif self.num_touched < self.num_blocks:
            block = self.num_touched
            self.num_touched += 1
        else:
            block, prefix = self._evict()
            self._on_evict(block, prefix)
        self.references[block] = 1
        return block

    def forget_cached(self) -> None:
        self._blank += [self._evict()[0] for _ in range(self.num_cached)]

    def _evict(self) -> tuple[int, Prefix]:
        block = self._eviction.evict()
        prefix = self._prefix_of.pop(block)
        del self._block_of[prefix]
        return block, prefix

    def hold(self, block: int) -> None:
        if block not in self.references:
            self._eviction.remove(block)
        self.references[block] = self.references.get(block, 0) + 1

    def release(self, block: int, cost: float = 1.0) -> None:
        self.references[block] -= 1
        if self.references[block] == 0:
            del self.references[block]
            if block in self._prefix_of:
                self._eviction.add(block, self._prefix_of[block], cost)
            else:
                self._blank.append(block)

    def find(self, prefix: Prefix) -> int | None:
        return self._block_of.get(prefix)

    def prefix_of(self, block: int) -> Prefix:
        return self._prefix_of[block]

    def publish(self, block: int, prefix: Prefix) -> Prefix:
        """Make a computed block findable, unless a twin already is. Returns the pool's key."""
        return self._prefix_of.setdefault(self._block_of.setdefault(prefix, block), prefix)

    def audit(self) -> None:
        """Fail if a block is lost, or is in two states."""
        cached = self._prefix_of.keys() - self.references.keys()
        assert sorted([*self.references, *cached, *self._blank]) == list(range(self.num_touched))
        assert {block: prefix for prefix, block in self._block_of.items()} == self._prefix_of
