"""The `mp` back end: workers are processes of this machine. As a program, this is one of them."""

import contextlib
import itertools
import logging
import math
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import traceback
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any

from minivllm.config.engine_config import MAX_THREADS, EngineConfig
from minivllm.distributed.pool import WorkerDied
from minivllm.utils import host, numa
from minivllm.utils.logs import debugging

logger = logging.getLogger(__name__)


class ProcessHandle:
    """Starts a new interpreter, since multiprocessing would run the user's script again in it."""

    address = "127.0.0.1"

    def __init__(self, device: str, threads: int, cpus: set[int] | None = None) -> None:
        self.device = device
        self.threads = threads
        driver_end, worker_end = socket.socketpair()
        with worker_end, numa.bound_to(cpus) if cpus else contextlib.nullcontext():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(worker_end.fileno())],
                pass_fds=[worker_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,  # Ctrl-C then reaches only the driver.
            )
        self.pid = self._process.pid
        self._connection = Connection(driver_end.detach())
        self._call_ids = itertools.count()
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._pending: dict[int, Future[Any]] = {}
        self._death: WorkerDied | None = None
        threading.Thread(target=self._send_calls, daemon=True).start()
        threading.Thread(target=self._receive_replies, daemon=True).start()

    def call(self, method: str, *args: Any) -> Future[Any]:
        call_id = next(self._call_ids)
        future = self._pending[call_id] = Future[Any]()
        self._outbox.put((call_id, method, args))
        if self._death:
            self._fail_pending(self._death)
        return future

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def _send_calls(self) -> None:
        """Sending has a thread of its own, since a stopped worker can block it for good."""
        with contextlib.suppress(OSError):
            for message in iter(self._outbox.get, None):
                self._connection.send(message)

    def _receive_replies(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                call_id, result, error = self._connection.recv()
                if error:
                    self._pending.pop(call_id).set_exception(error)
                else:
                    self._pending.pop(call_id).set_result(result)
        self._outbox.put(None)
        status = self._process.wait()
        cause = f"signal {-status}" if status < 0 else f"status {status}"
        if status == -signal.SIGKILL:
            cause += ", perhaps out of memory"
        self._death = WorkerDied(f"ended with {cause}")
        self._fail_pending(self._death)

    def _fail_pending(self, error: WorkerDied) -> None:
        with contextlib.suppress(KeyError):  # Two threads may be doing this at once.
            while True:
                _, future = self._pending.popitem()
                future.set_exception(error)


class ProcessPool:
    def __init__(self, config: EngineConfig, world_size: int, replica: int) -> None:
        from minivllm_kernels.choose import select_device

        first = select_device(config.preferred_device)
        devices = ["cpu"] * world_size
        if first.type != "cpu":
            indices = (first.index + replica * world_size + rank for rank in range(world_size))
            devices = [str(select_device(f"{first.type}:{index}")) for index in indices]
        num_ranks = world_size * config.data_parallel_size
        if first.type == "cpu" and (bindings := _numa_bindings(config, num_ranks)):
            ranks = range(replica * world_size, (replica + 1) * world_size)
            self.workers = [_start_bound(config, rank, bindings) for rank in ranks]
            return
        cores_each = max(1, host.usable_cores() // num_ranks)
        self.workers = [ProcessHandle(device, config.threads or cores_each) for device in devices]

    def kill(self) -> None:
        for worker in self.workers:
            worker.kill()


def _numa_bindings(config: EngineConfig, num_ranks: int) -> list[numa.Binding]:
    """A binding for each rank of every replica, or none if they are to run unbound."""
    bindings = numa.divide(num_ranks)
    if not bindings:
        return []
    fewest = min(len(binding.cpus) for binding in bindings)
    if config.threads and config.threads > fewest:
        message = "Ranks are not bound to NUMA nodes, where one has %d CPU(s). Lower --threads."
        logger.warning(message, fewest)
        return []
    try:
        with numa.bound_to(bindings[0].cpus):
            pass
    except OSError as error:  # A sandbox may forbid it.
        logger.warning("Ranks cannot be bound to NUMA nodes: %s.", error.strerror)
        return []
    if policy := numa.inherited_memory_policy():
        message = "Memory follows the inherited NUMA policy %s, not its rank. Drop numactl's flag."
        logger.warning(message, policy)
    return bindings


def _start_bound(config: EngineConfig, rank: int, bindings: list[numa.Binding]) -> ProcessHandle:
    binding = bindings[rank]
    threads = min(len(binding.cores), MAX_THREADS)
    if quota := host.container_cores():
        threads = min(threads, max(1, math.ceil(quota) // len(bindings)))
    threads = config.threads or threads
    nodes = " and ".join(map(str, binding.nodes))
    message = "Worker %d is bound to NUMA node %s, with %d thread(s) on %d core(s)."
    logger.info(message, rank, nodes, threads, len(binding.cores))
    return ProcessHandle("cpu", threads, binding.cpus)


def _serve(connection: Connection) -> None:
    calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
    send_lock = threading.Lock()
    worker = None

    def answer(call_id: int, method: str, args: tuple[Any, ...]) -> None:
        result, failure = False, None  # Until the worker exists, `is_waiting` is false.
        try:
            if worker:
                result = worker.dispatch(method, *args)
        except Exception as error:
            if debugging():
                traceback.print_exc()
            failure = error
        with send_lock, contextlib.suppress(OSError):
            connection.send((call_id, result, failure))

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                call_id, method, args = connection.recv()
                if method == "is_waiting":
                    answer(call_id, method, args)
                else:
                    calls.put((call_id, method, args))
        os._exit(0)  # However the driver ends, so does this, even from inside a collective.

    threading.Thread(target=listen, daemon=True).start()
    from minivllm.worker.worker import Worker  # This takes seconds, so the listener starts first.

    worker = Worker()
    while True:
        answer(*calls.get())


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
