"""A priority queue of ids, any of which can be removed."""

import heapq
import itertools
from typing import Any

Entry = tuple[Any, int, int]  # The priority, the order of adding, and the id.


class PriorityQueue:
    """The lowest priority goes first, and the earliest added among equals.

    Removal is lazy: an entry stays in the heap until it reaches the top, and is then skipped.
    """

    def __init__(self) -> None:
        self._heap: list[Entry] = []
        self._live: dict[int, Entry] = {}
        self._order = itertools.count()

    def add(self, id: int, priority: Any) -> None:
        self._live[id] = priority, next(self._order), id
        heapq.heappush(self._heap, self._live[id])
        if len(self._heap) > 2 * len(self._live) + 64:  # Most entries are dead.
            self._heap = sorted(self._live.values())

    def remove(self, id: int) -> None:
        self._live.pop(id, None)
        if not self._live:
            self._heap.clear()

    def peek(self) -> int:
        while self._live.get(self._heap[0][-1]) is not self._heap[0]:
            heapq.heappop(self._heap)
        return self._heap[0][-1]

    def pop(self) -> int:
        id = self.peek()
        self.remove(id)
        return id

    def smallest(self, count: int) -> list[int]:
        """The first few ids, in order. They stay in the queue."""
        entries = []
        for _ in range(min(count, len(self._live))):
            self.peek()  # This drops dead entries from the top.
            entries.append(heapq.heappop(self._heap))
        for entry in entries:
            heapq.heappush(self._heap, entry)
        return [id for _, _, id in entries]
