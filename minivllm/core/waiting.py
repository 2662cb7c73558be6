"""The requests that wait, in their policy's order, with ageing so that none starves."""

import math

from minivllm.core.policies import Policy
from minivllm.core.priority_queue import Ranking
from minivllm.core.request import Request

# If the overdue always went first, any long queue would become first come, first served.
TURNS_PER_OVERDUE = 4


class WaitingQueue:
    """Once the oldest request has waited `patience` seconds, every fourth turn is the oldest's."""

    def __init__(self, policy: Policy, patience: float) -> None:
        self._policy, self._patience = policy, patience
        self._requests: dict[int, Request] = {}
        self._by_rank, self._by_age = Ranking(), Ranking()
        self._turns = 0  # Since an overdue request last had one.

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
        """Those that may be admitted next, best first. An overdue one lets none pass."""
        if overdue := self._overdue(now):
            return [overdue]
        return [self._requests[one] for one in self._by_rank.leaders(self._policy.lookahead)]

    def admit(self, request: Request, now: float) -> None:
        if request is self._overdue(now):
            self._turns, request.rank = 0, -math.inf  # It has made way long enough.
        else:
            self._turns += 1
        self.discard(request)
        self._policy.admitted(request)

    def _overdue(self, now: float) -> Request | None:
        oldest = self._requests[self._by_age.first()]
        due = self._turns + 1 >= TURNS_PER_OVERDUE and now - oldest.arrival >= self._patience
        return oldest if due else None
