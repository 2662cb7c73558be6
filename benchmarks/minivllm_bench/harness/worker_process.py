"""Runs an engine in a separate process, so that its memory and threads are measured alone."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from minivllm.errors import InputError
from minivllm.utils.logs import configure_logging, debugging, explain
from minivllm.utils.progress import ProgressCallback, silent
from minivllm_bench.driver.adapter import RpcHandler

_WORKER_SCRIPT = str(Path(__file__).parents[1] / "worker.py")


class MinivllmHandler(RpcHandler):
    """The base class of handlers that can import minivllm. They log and fail as the CLI does."""

    def __init__(self, report: ProgressCallback) -> None:
        super().__init__(report)
        configure_logging()

    def explain(self, error: Exception) -> str:
        return explain(error)


class WorkerProcess:
    """Starts worker.py with a handler, `module:Class`, and calls its methods by lines of JSON."""

    def __init__(
        self,
        name: str,
        handler: str,
        python: str | None = None,
        environment: dict[str, str] | None = None,
        is_peer: bool = False,
    ) -> None:
        """A peer's output is hidden, and its Python may lack minivllm."""
        self.name = name
        self.info: dict[str, Any] = {}
        self._log = tempfile.TemporaryFile() if is_peer and not debugging() else None  # noqa: SIM115
        # Another build of minivllm runs its own worker.py.
        script = ["-m", "minivllm_bench.worker"] if python and not is_peer else [_WORKER_SCRIPT]
        try:
            self._process = subprocess.Popen(
                [python or sys.executable, "-P", *script, handler],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=os.environ | (environment or {}),
                text=True,
                start_new_session=True,  # Ctrl-C reaches only the parent, which stops the worker.
            )
        except OSError as error:
            raise InputError(f"{name}: {python} does not run: {error.strerror}.") from error
        self.pid = self._process.pid

    def call(self, method: str, report: ProgressCallback = silent, /, **arguments: Any) -> Any:
        """Raises InputError if the method fails or the worker dies."""
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):  # A dead worker is reported below.
            print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            kind, content = json.loads(line)
            if kind == "result":
                return content
            if kind == "error":
                raise InputError(content if self.name == "minivllm" else f"{self.name}: {content}")
            report(*content)
        status = self._process.wait()
        raise InputError(f"{self.name} stopped with status {status}. {self._explain_exit(status)}")

    def _explain_exit(self, status: int) -> str:
        if status == -signal.SIGKILL:
            return "It may have run out of memory."
        if self._log:
            self._log.seek(0)
            if lines := self._log.read().decode(errors="replace").strip().splitlines():
                return lines[-1]
        return "Set MINIVLLM_LOG_LEVEL=DEBUG to see more."

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)  # The group has any processes that a peer started.
        with suppress(BrokenPipeError):
            self._process.__exit__(None, None, None)
        if self._log:
            self._log.close()
