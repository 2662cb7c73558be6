"""Counts how often the gate fails a build against itself, and how often it catches a slowdown.

python benchmarks/check_gate.py compare -- --input-len 32 --output-len 8 --num-prompts 4
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

# As a sitecustomize.py, this makes every step take a fifth longer.
SLOWDOWN = """
import time
from minivllm.core.scheduler import Scheduler

schedule = Scheduler.schedule
update = Scheduler.update

def timed_schedule(self, now, depth):
    self.step_start = now
    return schedule(self, now, depth)

def slow_update(self, plan, result, now):
    end = now + 0.2 * (now - self.step_start)
    while time.perf_counter() < end:
        pass
    return update(self, plan, result, end)

Scheduler.schedule = timed_schedule
Scheduler.update = slow_update
"""


def bench(*arguments: str | Path, python: str | Path = sys.executable) -> str:
    command = [python, "-m", "minivllm_cli", "bench", *arguments, "--output-json", "-"]
    run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode > 1:  # Status 1 is only a failed gate.
        sys.exit(run.stderr)
    return run.stdout


def write_slow_python(folder: Path) -> Path:
    (folder / "sitecustomize.py").write_text(SLOWDOWN)
    command = shlex.join(["env", f"PYTHONPATH={folder}", sys.executable])
    script = folder / "python"
    script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    script.chmod(0o755)
    return script


def count_outcomes(mode: str, flags: list[str], rounds: int, folder: Path) -> None:
    pythons = {"same": sys.executable, "slow": write_slow_python(folder)}
    counts = {build: Counter() for build in pythons}
    before = folder / "before.json"
    after = folder / "after.json"
    if mode == "compare":
        before.write_text(bench(*flags))
    for build in ["same", "same", "slow"] * rounds:
        if mode == "ab":
            side_b = ["--b", f"python={pythons['slow']}"] if build == "slow" else []
            record = bench("ab", *flags, *side_b)
        else:
            after.write_text(bench(*flags, python=pythons[build]))
            record = bench("compare", before, after)
            if build == "same":  # Each run is judged against the unchanged build's latest.
                after.replace(before)
        counts[build][json.loads(record)["outcome"]] += 1
        print(json.dumps(counts), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("mode", choices=["compare", "ab"])
    parser.add_argument("flags", nargs="*", help="for minivllm bench, after --")
    with tempfile.TemporaryDirectory() as scratch:
        count_outcomes(**vars(parser.parse_args()), folder=Path(scratch))
