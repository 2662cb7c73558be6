"""The real command, in a process of its own."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

COMMAND = [sys.executable, "-m", "minivllm_cli"]
# In one process, so that a local cluster is also started after another has stopped.
WITH_RAY = pytest.mark.xdist_group("ray")


def minivllm(*arguments, stdin="", status=0, **environment):
    run = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        input=stdin,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == status, run.stderr
    assert "Traceback" not in run.stderr or environment.get("MINIVLLM_LOG_LEVEL")
    return run


def record_of(*arguments, **options):
    return json.loads(minivllm(*arguments, "--output-json", "-", **options).stdout)


def small(folder):
    """Flags that run a tiny model the same way on every machine."""
    return ["--model", folder, "--device", "cpu", "--threads", "1"]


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
