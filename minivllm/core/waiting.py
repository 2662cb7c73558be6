"""The queue of waiting requests, in their policy's order, with ageing so that none starves."""

import math

from minivllm.core.policies import Policy
from minivllm.core.priority_queue import PriorityQueue
from minivllm.core.request import Request

# If overdue requests always went first, any long queue would become first come, first served.
ADMISSIONS_PER_OVERDUE = 4


class WaitingQueue:
    """Once the oldest request has waited `ageing_seconds`, it gets every fourth admission."""

    def __init__(self, policy: Policy, ageing_seconds: float) -> None:
        self._policy = policy
        self._ageing_seconds = ageing_seconds
        self._requests: dict[int, Request] = {}
        self._by_rank = PriorityQueue()
        self._by_age = PriorityQueue()
        self._admissions_since_overdue = 0

    def __len__(self) -> int:
        return len(self._requests)

    def add(self, request: Request) -> None:
        self._requests[request.id] = request
        self._by_rank.add(request.id, (request.rank, request.id))
        self._by_age.add(request.id, (request.arrival, request.id))

    def discard(self, request: Request) -> None:
        if self._requests.pop(request.id, None):
            self._by_rank.remove(request.id)
            self._by_age.remove(request.id)

    def candidates(self, now: float) -> list[Request]:
        """The requests that may be admitted next, best first. Nothing passes an overdue one."""
        if overdue := self._overdue(now):
            return [overdue]
        return [self._requests[id] for id in self._by_rank.smallest(self._policy.lookahead)]

    def remove_admitted(self, request: Request, now: float) -> None:
        if request is self._overdue(now):
            self._admissions_since_overdue = 0
            request.rank = -math.inf  # It has waited long enough, so it stays ahead if preempted.
        else:
            self._admissions_since_overdue += 1
        self.discard(request)
        self._policy.admitted(request)

    def _overdue(self, now: float) -> Request | None:
        oldest = self._requests[self._by_age.peek()]
        has_turn = self._admissions_since_overdue + 1 >= ADMISSIONS_PER_OVERDUE
        return oldest if has_turn and now - oldest.arrival >= self._ageing_seconds else None
