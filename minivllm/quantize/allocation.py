"""Chooses each matrix's type, for the least KL in a number of bytes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Cost(NamedTuple):
    """Of one matrix in one type."""

    nbytes: int
    kl: float


def upgrades(costs: Sequence[Sequence[Cost]], max_bytes: float) -> Iterator[list[int]]:
    """Yields ever larger choices of a type for each matrix, as indices into its costs.

    A matrix's first type is its smallest. Each step takes the change that saves most KL for a
    byte, among those that fit. That assumes that the matrices' KLs add up, as small ones do.
    """
    chosen = [0] * len(costs)
    while True:
        yield list(chosen)
        current = [options[index] for options, index in zip(costs, chosen, strict=True)]
        room = max_bytes - sum(cost.nbytes for cost in current)
        changes = [
            ((old.kl - new.kl) / (new.nbytes - old.nbytes), matrix, index)
            for matrix, old in enumerate(current)
            for index, new in enumerate(costs[matrix])
            if 0 < new.nbytes - old.nbytes <= room and new.kl < old.kl
        ]
        if not changes:
            return
        _, matrix, chosen[matrix] = max(changes)
