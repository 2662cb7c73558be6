"""The `mp` back end: workers are processes of this machine. As a program, this is one of them."""

import contextlib
import itertools
import os
import queue
import socket
import subprocess
import sys
import threading
import traceback
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any

from minivllm.config.engine_config import EngineConfig
from minivllm.distributed.pool import Host, WorkerDied
from minivllm.utils import host
from minivllm.utils.logs import debugging


class Process:
    """Started as a program, since multiprocessing would run the user's script again in it."""

    address = "127.0.0.1"

    def __init__(self, device: str, threads: int) -> None:
        self.device, self.threads = device, threads
        ours, theirs = socket.socketpair()
        with theirs:
            # In its own session, Ctrl-C reaches only the driver.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,
            )
        self.pid, self._connection = self._process.pid, Connection(ours.detach())
        self._numbers = itertools.count()
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._open: dict[int, Future[Any]] = {}
        self._death: WorkerDied | None = None
        for work in (self._speak, self._listen):
            threading.Thread(target=work, daemon=True).start()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        number, future = next(self._numbers), Future[Any]()
        self._open[number] = future
        self._outbox.put((number, method, arguments))
        if self._death:
            self._fail_all(self._death)
        return future

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def _speak(self) -> None:
        """On a thread of its own, since a stopped worker can block a send for good."""
        with contextlib.suppress(OSError):
            for message in iter(self._outbox.get, None):
                self._connection.send(message)

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                number, succeeded, value = self._connection.recv()
                future = self._open.pop(number)
                (future.set_result if succeeded else future.set_exception)(value)
        self._outbox.put(None)
        status = self._process.wait()
        cause = f"signal {-status}" if status < 0 else f"status {status}"
        self._death = WorkerDied(f"ended with {cause}" + ", perhaps out of memory" * (status == -9))
        self._fail_all(self._death)

    def _fail_all(self, error: WorkerDied) -> None:
        with contextlib.suppress(KeyError):
            while True:
                self._open.popitem()[1].set_exception(error)


class Processes:
    def __init__(self, config: EngineConfig, ranks: int, replica: int) -> None:
        from minivllm_kernels.choose import select_device

        first = select_device(
            "cpu" if (config.backend, config.device) == ("cpu", "auto") else config.device
        )
        devices = ["cpu"] * ranks
        if first.type != "cpu":
            numbers = (first.index + replica * ranks + rank for rank in range(ranks))
            devices = [str(select_device(f"{first.type}:{number}")) for number in numbers]
        threads = config.threads or max(
            1, host.usable_cores() // (ranks * config.data_parallel_size)
        )
        self.workers = [Process(device, threads) for device in devices]

    def kill(self) -> None:
        for worker in self.workers:
            worker.kill()


def _serve(connection: Connection) -> None:
    calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
    sending, started = threading.Lock(), list[Host]()

    def answer(number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            reply = number, True, started[0].run(method, *arguments) if started else False
        except Exception as error:
            if debugging():
                traceback.print_exc()
            reply = number, False, error
        with sending, contextlib.suppress(OSError):
            connection.send(reply)

    def listen() -> None:
        """However the driver ends, so does this, even from inside a collective."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                call = connection.recv()
                answer(*call) if call[1] == "is_waiting" else calls.put(call)
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    started.append(Host())
    while True:
        answer(*calls.get())


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
