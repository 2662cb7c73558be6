"""Counts how often the gate fails a build against itself, and how often it catches a slowdown.

    python benchmarks/check_gate.py compare -- --input-len 32 --output-len 8 --num-prompts 4

The slow build is this one, with every step of its engine stretched by a fifth.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

BUILDS = ["same", "same", "slow"] * 10
SLOWDOWN = """
import time
from minivllm.core.engine import EngineCore

step = EngineCore.step

def slow_step(self):
    start = time.perf_counter()
    execute = self.executor.runner.execute

    def slow_execute(plan):
        result = execute(plan)
        end = start + 1.2 * (time.perf_counter() - start)
        while time.perf_counter() < end:
            pass
        return result

    self.executor.runner.execute = slow_execute
    try:
        return step(self)
    finally:
        del self.executor.runner.execute

EngineCore.step = slow_step
"""


def minivllm(python: str, *arguments: str) -> str:
    command = [python, "-m", "minivllm_cli", "bench", *arguments, "--output-json", "-"]
    run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode > 1:
        sys.exit(run.stderr)
    return run.stdout


def slow_python(folder: Path) -> str:
    (folder / "sitecustomize.py").write_text(SLOWDOWN)
    script = folder / "python"
    script.write_text(
        "#!/bin/sh\n"
        f'PYTHONPATH={shlex.quote(str(folder))} exec {shlex.quote(sys.executable)} "$@"\n'
    )
    script.chmod(0o755)
    return str(script)


def by_ab(slow: str, flags: list[str], folder: Path) -> Iterator[tuple[str, str]]:
    for build in BUILDS:
        other = ["--b", f"python={slow}"] if build == "slow" else []
        yield build, minivllm(sys.executable, "ab", *flags, *other)


def by_compare(slow: str, flags: list[str], folder: Path) -> Iterator[tuple[str, str]]:
    """Each run is judged against the last run of the unchanged build."""
    before, after = folder / "a.json", folder / "b.json"
    before.write_text(minivllm(sys.executable, *flags))
    for build in BUILDS:
        after.write_text(minivllm(slow if build == "slow" else sys.executable, *flags))
        yield build, minivllm(sys.executable, "compare", str(before), str(after))
        if build == "same":
            after.replace(before)


def main() -> None:
    modes = {"compare": by_compare, "ab": by_ab}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("mode", choices=modes)
    parser.add_argument("flags", nargs="*", help="for minivllm bench, after --")
    arguments = parser.parse_args()
    counts: dict[str, Counter[str]] = {"same": Counter(), "slow": Counter()}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for build, record in modes[arguments.mode](slow_python(folder), arguments.flags, folder):
            counts[build][json.loads(record)["outcome"]] += 1
            print(json.dumps(counts), flush=True)


if __name__ == "__main__":
    main()
