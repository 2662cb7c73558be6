"""Builds with a slowdown planted in one place, to try the gate on."""

import shlex
import sys
from pathlib import Path

_START = """
import time

def spin(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass

def after(owner, name, delay):
    function = getattr(owner, name)

    def slowed(*args, **kwargs):
        start = time.perf_counter()
        result = function(*args, **kwargs)
        spin(delay(time.perf_counter() - start))
        return result

    setattr(owner, name, slowed)

def repeat(name, times):
    from minivllm_kernels.cpu.backend import CpuBackend

    function = getattr(CpuBackend, name)

    def repeated(*args, **kwargs):
        return [function(*args, **kwargs) for _ in range(times)][-1]

    setattr(CpuBackend, name, repeated)
"""
# `size` is a share of each step, the number of extra launches, or the seconds added to each call.
PLACES = {
    "step": "from minivllm.runtime.model_runner import ModelRunner\n"
    "after(ModelRunner, 'execute', lambda seconds: {size} * seconds)",
    "matmul": "repeat('project_activate', 1 + {size})",
    "attention": "repeat('attention', 1 + {size})",
    "sampling": "from minivllm.runtime import sampler\n"
    "after(sampler, 'sample_spans', lambda _: {size})",
    "scheduler": "from minivllm.core.scheduler import Scheduler\n"
    "after(Scheduler, 'schedule', lambda _: {size})",
    "detokenising": "from minivllm.engine.generation import Generation\n"
    "after(Generation, 'update', lambda _: {size})",
}


def slow_python(folder: Path, place: str, size: float) -> Path:
    """An interpreter for `python=`, whose sitecustomize.py plants the slowdown."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "sitecustomize.py").write_text(_START + PLACES[place].format(size=size) + "\n")
    command = shlex.join(["env", f"PYTHONPATH={folder}", sys.executable])
    script = folder / "python"
    script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    script.chmod(0o755)
    return script
