"""What the driver asks of a way to start workers."""

from concurrent.futures import Future
from importlib import import_module
from typing import Any, NamedTuple, Protocol

from minivllm.errors import InputError
from minivllm.utils.logs import explain


class WorkerDied(Exception):
    pass


class RankInfo(NamedTuple):
    rank: int
    address: str
    ranks_on_machine: int  # They share its memory.
    meeting: tuple[str, int]


class Worker(Protocol):
    address: str  # Of its machine, as the other workers reach it.
    device: str
    threads: int
    pid: int

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Of its Rank, without blocking. Calls run in order, but `is_waiting` skips the queue."""


class WorkerPool(Protocol):
    @property
    def workers(self) -> list[Any]: ...

    def kill(self) -> None:
        """Ends every worker, and returns once they have gone."""


class Host:
    """The worker's end: a Rank, whose errors any driver can unpickle."""

    def __init__(self) -> None:
        self._rank = import_module("minivllm.worker.worker").Rank()  # The driver never loads it.

    def run(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._rank, method)(*arguments)
        except Exception as error:
            kind = type(error) if type(error) in (InputError, MemoryError) else RuntimeError
            raise kind(explain(error)) from error
