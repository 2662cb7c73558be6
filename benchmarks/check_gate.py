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
from pathlib import Path

SLOWDOWN = """
import time
from minivllm.core.engine import Engine

step = Engine.step

def slow_step(self):
    start = time.perf_counter()
    execute = self.executor.execute

    def slow_execute(plan):
        result = execute(plan)
        end = start + 1.2 * (time.perf_counter() - start)
        while time.perf_counter() < end:
            pass
        return result

    self.executor.execute = slow_execute
    try:
        return step(self)
    finally:
        del self.executor.execute

Engine.step = slow_step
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


def outcome(mode: str, python: str, flags: list[str], folder: Path) -> str:
    if mode == "ab":
        record = minivllm(sys.executable, "ab", *flags, "--b", f"python={python}")
    else:
        (folder / "a.json").write_text(minivllm(sys.executable, *flags))
        (folder / "b.json").write_text(minivllm(python, *flags))
        record = minivllm(sys.executable, "compare", str(folder / "a.json"), str(folder / "b.json"))
    return str(json.loads(record)["outcome"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("mode", choices=["compare", "ab"])
    parser.add_argument("flags", nargs="*", help="for minivllm bench, after --")
    arguments = parser.parse_args()
    counts: dict[str, Counter[str]] = {"same": Counter(), "slow": Counter()}
    with tempfile.TemporaryDirectory() as scratch:
        pythons = {"same": sys.executable, "slow": slow_python(Path(scratch))}
        for build in ["same", "same", "slow"] * 10:
            counts[build][
                outcome(arguments.mode, pythons[build], arguments.flags, Path(scratch))
            ] += 1
            print(json.dumps(counts), flush=True)


if __name__ == "__main__":
    main()
