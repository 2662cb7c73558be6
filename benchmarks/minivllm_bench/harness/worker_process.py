"""An engine under test, in a process of its own: its memory and threads are its alone."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from types import TracebackType
from typing import Any

from minivllm.errors import InputError
from minivllm.utils.logs import debugging
from minivllm.utils.progress import Report, silent

_WORKER = Path(__file__).parents[1] / "worker.py"


class WorkerProcess:
    """Calls methods of a class that worker.py has built, as lines of JSON."""

    def __init__(
        self,
        name: str,
        target: str,
        python: str | None = None,
        environment: dict[str, str] | None = None,
        foreign: bool = False,
    ) -> None:
        """A `foreign` worker's output is kept aside, and its Python need not have minivllm."""
        self.name = name
        self.info: dict[str, Any] = {}
        self._log = tempfile.TemporaryFile() if foreign and not debugging() else None  # noqa: SIM115
        # Another build of ours brings its own worker. A peer's environment has none.
        worker = ["-m", "minivllm_bench.worker"] if python and not foreign else [str(_WORKER)]
        try:
            # In its own session, Ctrl-C reaches only us, and we stop it without a traceback.
            self._process = subprocess.Popen(
                [python or sys.executable, "-P", *worker, target],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=os.environ | (environment or {}),
                text=True,
                start_new_session=True,
            )
        except OSError as error:
            raise InputError(f"{name}: {python} does not run: {error.strerror}.") from error

    @property
    def pid(self) -> int:
        return self._process.pid

    def call(self, method: str, report: Report = silent, /, **arguments: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)
        except BrokenPipeError:
            raise self._died() from None
        for line in self._process.stdout:
            kind, content = json.loads(line)
            if kind == "result":
                return content
            if kind == "error":
                raise InputError(content if self.name == "minivllm" else f"{self.name}: {content}")
            report(*content)
        raise self._died()

    def _died(self) -> InputError:
        status = self._process.wait()
        advice = "It may have run out of memory." if status == -9 else self._last_words()
        return InputError(f"{self.name} stopped with status {status}. {advice}")

    def _last_words(self) -> str:
        if self._log:
            self._log.seek(0)
            if lines := self._log.read().decode(errors="replace").strip().splitlines():
                return lines[-1]
        return "Set MINIVLLM_LOG_LEVEL=DEBUG to see more."

    def __enter__(self) -> WorkerProcess:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)  # With any processes that a peer started.
        with contextlib.suppress(BrokenPipeError):
            self._process.__exit__(None, None, None)
        if self._log:
            self._log.close()
