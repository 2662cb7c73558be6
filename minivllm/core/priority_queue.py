"""A priority queue whose members can leave from any place."""

import heapq
import itertools
from collections.abc import Iterator
from typing import Any


class Ranking:
    """Of ids: the lowest rank first, and the earliest added among equals."""

    def __init__(self) -> None:
        self._heap: list[tuple[Any, int, int]] = []
        self._live: dict[int, tuple[Any, int, int]] = {}  # Other entries are skipped when met.
        self._order = itertools.count()

    def __len__(self) -> int:
        return len(self._live)

    def __iter__(self) -> Iterator[int]:
        return iter(self._live)

    def add(self, member: int, rank: Any) -> None:
        self._live[member] = entry = rank, next(self._order), member
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._live) + 64:
            self._heap = sorted(self._live.values())

    def remove(self, member: int) -> None:
        self._live.pop(member, None)
        if not self._live:
            self._heap.clear()

    def first(self) -> int:
        while self._live.get(self._heap[0][2]) is not self._heap[0]:
            heapq.heappop(self._heap)
        return self._heap[0][2]

    def pop(self) -> int:
        member = self.first()
        self.remove(member)
        return member

    def leaders(self, count: int) -> list[int]:
        """The first few, in order. They stay in the queue."""
        entries = []
        for _ in range(min(count, len(self))):
            self.first()
            entries.append(heapq.heappop(self._heap))
        for entry in entries:
            heapq.heappush(self._heap, entry)
        return [member for _, _, member in entries]
