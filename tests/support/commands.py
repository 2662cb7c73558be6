"""The real command, in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

COMMAND = [sys.executable, "-m", "minivllm_cli"]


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
