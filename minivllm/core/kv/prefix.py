"""The key of a full block in the prefix cache."""

from __future__ import annotations


def chain_hash(parent_hash: int, tokens: tuple[int | bytes, ...]) -> int:
    return hash((parent_hash, tokens))


class Prefix:
    """All the tokens up to the end of one full block: its own, and a link to those before.

    The hash finds a block and the tokens confirm it, so a collision is never a false hit.
    """

    __slots__ = ("_hash", "num_hits", "parent", "tokens")

    def __init__(self, parent: Prefix | None, tokens: tuple[int | bytes, ...]) -> None:
        self.parent = parent
        self.tokens = tokens
        self.num_hits = 0  # Eviction policies read this.
        self._hash: int = chain_hash(parent._hash if parent else 0, tokens)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        # Requests build on the pool's own objects, so this walk mostly ends after one link.
        link: Prefix | None = self
        while link is not other:
            if link is None or not isinstance(other, Prefix) or link.tokens != other.tokens:
                return False
            link, other = link.parent, other.parent
        return True
