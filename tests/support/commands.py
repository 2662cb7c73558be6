"""Runs the real commands, and finds what they need."""

import io
import itertools
import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

from minivllm.records.reader import validate_records
from minivllm_cli.app import run_command

COMMAND = [sys.executable, "-m", "minivllm_cli"]
# In one process, so that a local cluster is also started after another has stopped.
WITH_RAY = pytest.mark.xdist_group("ray")


def minivllm(*arguments, stdin="", status=0, **environment):
    """Runs a command in this process. `status=None` accepts any exit status."""
    words = list(map(str, arguments))
    logger = logging.getLogger("minivllm")
    with pytest.MonkeyPatch.context() as patch, ExitStack() as undo:
        undo.enter_context(mock.patch.dict(os.environ, environment))
        for name in ("handlers", "propagate"):
            patch.setattr(logger, name, getattr(logger, name))
        undo.callback(logger.setLevel, logger.level)
        undo.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        with _captured("stdout", 1) as stdout, _captured("stderr", 2) as stderr:
            returncode = run_command(words)
    run = subprocess.CompletedProcess(words, returncode, stdout.getvalue(), stderr.getvalue())
    return _checked(run, status, environment)


def spawn(*arguments, stdin="", status=0, **environment):
    """Runs a command in a new process, for what is settled when Python starts or imports."""
    run = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        input=stdin,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    return _checked(run, status, environment)


def _checked(run, status, environment):
    assert status in (None, run.returncode), run.stderr
    assert "Traceback" not in run.stderr or environment.get("MINIVLLM_LOG_LEVEL")
    return run


@contextmanager
def _captured(name, descriptor):
    """Takes the descriptor too, since a command's workers inherit it."""
    text, original = io.StringIO(), os.dup(descriptor)
    with tempfile.TemporaryFile("a+", buffering=1) as file, mock.patch.object(sys, name, file):
        os.dup2(file.fileno(), descriptor)
        try:
            yield text
        finally:
            os.dup2(original, descriptor)
            os.close(original)
        file.seek(0)
        text.write(file.read())


def record_of(*arguments, run=minivllm, **options):
    """The record that a command writes, which must fit its schema."""
    record = json.loads(run(*arguments, "--output-json", "-", **options).stdout)
    validate_records(record, "The command's output")
    return record


def small(folder):
    """Flags that run a tiny model the same way on every machine."""
    return ["--model", folder, "--device", "cpu", "--threads", "1"]


@contextmanager
def busy_machine():
    """Every core's time grows far more than ours, and no run is too short to show it."""
    ticks, cpu_times = itertools.count(), psutil.cpu_times

    def busy_cores(percpu):
        seconds = 100 * next(ticks)
        return [core._replace(user=core.user + seconds) for core in cpu_times(percpu=True)]

    with (
        mock.patch("psutil.cpu_times", busy_cores),
        mock.patch("minivllm.utils.machine_load.MIN_SECONDS", 0),
    ):
        yield


def real_data(name):
    if "MINIVLLM_TEST_DATA" not in os.environ:
        pytest.skip("MINIVLLM_TEST_DATA does not name a folder of real inputs")
    return Path(os.environ["MINIVLLM_TEST_DATA"], name)


def require_programs(*names):
    if missing := [name for name in names if not shutil.which(name)]:
        stop = pytest.fail if os.environ.get("MINIVLLM_TEST_ALL_PROGRAMS") else pytest.skip
        stop(f"needs {', '.join(missing)}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def eventually(condition, seconds=30):
    """Its first true value. The limit only ends a test that has failed."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return value
