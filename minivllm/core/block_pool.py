"""Which KV blocks are in use, and which free ones still hold a prefix worth finding."""

from __future__ import annotations

from collections import OrderedDict


def chain_hash(parent_hash: int, tokens: tuple[int, ...]) -> int:
    return hash((parent_hash, tokens))


class Prefix:
    """All the tokens up to the end of one full block: its own, and a link to those before.

    The hash finds a block and the tokens confirm it, so a collision is never a false hit.
    """

    __slots__ = ("_hash", "parent", "tokens")

    def __init__(self, parent: Prefix | None, tokens: tuple[int, ...]) -> None:
        self.parent = parent
        self.tokens = tokens
        self._hash: int = chain_hash(parent._hash if parent else 0, tokens)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        # Requests build on the pool's own objects, so this walk mostly ends after one link.
        mine: Prefix | None = self
        while mine is not other:
            if mine is None or not isinstance(other, Prefix) or mine.tokens != other.tokens:
                return False
            mine, other = mine.parent, other.parent
        return True


class BlockPool:
    """A block is held (it has references), cached (free but findable), or blank."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.references: dict[int, int] = {}
        self.num_touched = 0  # Blocks from this id on have never been used.
        self._blank: list[int] = []
        self._cached: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._block_of: dict[Prefix, int] = {}
        self._prefix_of: dict[int, Prefix] = {}

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self.references)

    @property
    def num_cached(self) -> int:
        return len(self._cached)

    def allocate(self) -> int:
        """A block with one reference. Used memory goes before new, and the cache goes last."""
        if self._blank:
            block = self._blank.pop()
        elif self.num_touched < self.num_blocks:
            block = self.num_touched
            self.num_touched += 1
        else:
            block, _ = self._cached.popitem(last=False)
            del self._block_of[self._prefix_of.pop(block)]
        self.references[block] = 1
        return block

    def hold(self, block: int) -> None:
        self._cached.pop(block, None)
        self.references[block] = self.references.get(block, 0) + 1

    def release(self, block: int) -> None:
        self.references[block] -= 1
        if self.references[block] == 0:
            del self.references[block]
            if block in self._prefix_of:
                self._cached[block] = None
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
        states = [*self.references, *self._cached, *self._blank]
        assert sorted(states) == list(range(self.num_touched))
        assert {block: prefix for prefix, block in self._block_of.items()} == self._prefix_of
        assert self._cached.keys() == self._prefix_of.keys() - self.references.keys()
