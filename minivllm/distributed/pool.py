"""What the executor needs from a way to start workers: local processes, or Ray."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Protocol


class WorkerDied(Exception):
    pass


class WorkerHandle(Protocol):
    address: str  # The worker's machine, as the other workers reach it.
    device: str
    threads: int
    pid: int

    def call(self, method: str, *args: Any) -> Future[Any]:
        """Calls a method of `Worker`. Calls run in order, but `is_waiting` skips the queue."""


class WorkerPool(Protocol):
    @property
    def workers(self) -> Sequence[WorkerHandle]: ...

    def kill(self) -> None:
        """Ends every worker, and returns once they have gone."""
