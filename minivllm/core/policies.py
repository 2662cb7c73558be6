"""Scheduling policies: which request is admitted next, and which is preempted."""

from collections.abc import Reversible

from minivllm.core.request import Request

OUTPUT_WEIGHT = 2  # An output token costs more than a prompt token, which is computed in bulk.
MAX_CLIENTS = 10_000  # The fair policy remembers the past work of this many.


class Policy:
    """First come, first served."""

    lookahead = 1  # How many waiting requests are tried before admission stops.

    def rank(self, request: Request) -> float:
        """Asked once, on arrival. The lowest goes first, and the earliest among equals."""
        return 0

    def admitted(self, request: Request) -> None:
        pass

    def victim(self, running: Reversible[Request]) -> Request:
        """The request to preempt. The last to be admitted has the least work to lose."""
        return next(reversed(running))


class Priority(Policy):
    def rank(self, request: Request) -> float:
        return request.params.priority

    def victim(self, running: Reversible[Request]) -> Request:
        return max(reversed(running), key=lambda request: request.rank)


class Fair(Policy):
    """Start-time fair queueing: each client's requests are laid end to end on a line of work."""

    def __init__(self) -> None:
        self._virtual_time = 0.0
        self._finish_times: dict[str | None, float] = {}  # Where each client's last request ends.
        self._prune_at = 64

    def rank(self, request: Request) -> float:
        client = request.params.client
        start = max(self._virtual_time, self._finish_times.get(client, 0))
        self._finish_times[client] = start + _work(request)
        if len(self._finish_times) > self._prune_at:
            self._forget_idle_clients()
        return start

    def admitted(self, request: Request) -> None:
        self._virtual_time = max(self._virtual_time, request.rank)

    def _forget_idle_clients(self) -> None:
        latest = sorted(self._finish_times.items(), key=lambda item: item[1])[-MAX_CLIENTS:]
        self._finish_times = {client: end for client, end in latest if end > self._virtual_time}
        self._prune_at = 2 * len(self._finish_times) + 64


class ShortestFirst(Policy):
    def rank(self, request: Request) -> float:
        return _work(request)


class LongestFirst(Policy):
    def rank(self, request: Request) -> float:
        return -_work(request)


class Throughput(Policy):
    """Long outputs start first, so that the batch is full to the end, and others fill the gaps."""

    lookahead = 8

    def rank(self, request: Request) -> float:
        return -_expected_output(request)


def _work(request: Request) -> int:
    return request.num_prompt + OUTPUT_WEIGHT * _expected_output(request)


def _expected_output(request: Request) -> int:
    """The output's length is not known, so its limit stands for it."""
    return request.expected_output or request.max_len - request.num_prompt


POLICIES: dict[str, type[Policy]] = {
    "fcfs": Policy,
    "priority": Priority,
    "fair": Fair,
    "sjf": ShortestFirst,
    "ljf": LongestFirst,
    "throughput": Throughput,
}
