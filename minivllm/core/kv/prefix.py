"""The key under which a full block can be found."""

from __future__ import annotations


def chain_hash(parent_hash: int, tokens: tuple[int | bytes, ...]) -> int:
    return hash((parent_hash, tokens))


class Prefix:
    """All the tokens up to the end of one full block: its own, and a link to those before.

    The hash finds a block and the tokens confirm it, so a collision is never a false hit.
    """

    __slots__ = ("_hash", "hits", "parent", "tokens")

    def __init__(self, parent: Prefix | None, tokens: tuple[int | bytes, ...]) -> None:
        self.parent = parent
        self.tokens = tokens
        self.hits = 0  # Requests that found it, for eviction policies.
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
