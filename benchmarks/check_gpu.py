"""Runs the whole GPU path offline, each part within a time limit, and ends with a summary.

It runs this source tree, installed or not, and itself needs only the standard library.
"""

import argparse
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, NoReturn

from check_gpu_plan import FIGURES, PROBE_SECONDS, Figure, Part, stages

ROOT = Path(__file__).resolve().parents[1]
# No part can start an engine without these.
ENGINE_PACKAGES = ("numpy", "psutil", "pydantic", "rich", "scipy", "torch", "transformers", "typer")
COUNT_GPUS = "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"
POLL_SECONDS = 0.05


class Row(NamedTuple):
    name: str
    outcome: str  # passed, FAILED or skipped.
    detail: str


class Running:
    """A part's command, in a process group of its own."""

    def __init__(self, part: Part, environment: dict[str, str]) -> None:
        self.part = part
        self._output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._start = time.monotonic()
        self._process = subprocess.Popen(
            part.command,
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def poll(self) -> Row | None:
        seconds = time.monotonic() - self._start
        status = self._process.poll()
        if status == 0:
            return Row(self.part.name, "passed", f"{seconds:.0f} s")
        if status is not None:
            return Row(self.part.name, "FAILED", f"status {status} after {seconds:.0f} s")
        if seconds > self.part.seconds:
            return Row(self.part.name, "FAILED", f"past its limit of {self.part.seconds:g} s")
        return None

    def stop(self) -> str:
        """Ends whatever it left running, and returns its output."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        with self._output:
            self._output.seek(0)
            return f"$ {shlex.join(self.part.command)}\n{self._output.read()}"


class Check:
    def __init__(self, plan: Sequence[Sequence[Part]], folder: Path, gpus: int) -> None:
        self._plan = plan
        self._parts = {part.name: part for stage in plan for part in stage}
        self._gpus = gpus
        self._log = folder / "check.log"
        self._summary = folder / "summary.txt"
        self._rows = {name: Row(name, "FAILED", "did not finish") for name in self._parts}

    def run(self, environment: dict[str, str]) -> int:
        """Returns the exit status."""
        self._log.write_text("")
        self._summarise()
        for part in self._parts.values():
            if part.record:  # An earlier run's record must not pass for this one's.
                part.record.unlink(missing_ok=True)
        with suppress(KeyboardInterrupt):
            for stage in self._plan:
                # Many processes share the cores, and each would start a thread for every one.
                threads = {"OMP_NUM_THREADS": "1"} if len(stage) > 1 else {}
                self._run_stage(stage, environment | threads)
        outcomes = {row.outcome for row in self._summarise()}
        print(f"\n{self._summary.read_text()}\nEach part's output is in {self._log}.")
        return 1 if "FAILED" in outcomes or "passed" not in outcomes else 0

    def _run_stage(self, stage: Sequence[Part], environment: dict[str, str]) -> None:
        running: list[Running] = []
        try:
            for part in stage:
                if missing := self._missing(part):
                    self._report(Row(part.name, "skipped", f"needs {', '.join(missing)}"), "")
                else:
                    running.append(Running(part, environment))
            while running:
                time.sleep(POLL_SECONDS)
                for job in list(running):
                    if row := job.poll():
                        running.remove(job)
                        self._report(row, job.stop())
        finally:
            for job in running:
                self._report(Row(job.part.name, "FAILED", "interrupted"), job.stop())

    def _missing(self, part: Part) -> list[str]:
        missing = [f"{part.gpus} GPU(s)"] if part.gpus > self._gpus else []
        missing += [name for name in part.packages if not find_spec(name)]
        return missing + [name for name in part.programs if not shutil.which(name)]

    def _report(self, row: Row, output: str) -> None:
        """The files are written at once, since the machine may be taken away at any time."""
        self._rows[row.name] = row
        heading = f"== {row.name}: {row.outcome}, {row.detail}"
        with self._log.open("a") as log:
            print(heading, output, sep="\n", file=log)
        self._summarise()
        last_lines = output.splitlines()[-5:] if row.outcome == "FAILED" else []
        print(heading, *last_lines, sep="\n   ", flush=True)

    def _summarise(self) -> list[Row]:
        figures = [figure for figure in FIGURES if self._parts.keys() >= set(figure.parts)]
        rows = [*self._rows.values(), *map(self._judge, figures)]
        width = max(len(row.name) for row in rows)
        lines = [f"{row.name:{width}}  {row.outcome:7}  {row.detail}\n" for row in rows]
        title = f"On {self._gpus} GPU(s)" if self._gpus else "On a CPU, so no GPU was checked"
        self._summary.write_text(f"{title}:\n{''.join(lines)}")
        return rows

    def _judge(self, figure: Figure) -> Row:
        if lacking := [name for name in figure.parts if self._rows[name].outcome != "passed"]:
            return Row(figure.name, "skipped", f"needs {', '.join(lacking)} to pass")
        try:
            paths = [self._parts[name].record for name in figure.parts]
            value = figure.read(*(json.loads(path.read_text()) for path in paths if path))
            text = figure.template.format(value)
        except (OSError, ValueError, LookupError, TypeError, ArithmeticError) as error:
            return Row(figure.name, "FAILED", f"not in the record: {error!r}")
        if not self._gpus:
            return Row(figure.name, "skipped", f"{text}, not judged on a CPU")
        outcome = "passed" if value >= figure.minimum else "FAILED"
        return Row(
            figure.name, outcome, f"{text}; minimum {figure.template.format(figure.minimum)}"
        )


def child_environment(device: str) -> dict[str, str]:
    sources = [str(ROOT / name) for name in ("", "benchmarks", "cli", "kernels", "reports")]
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    path = os.pathsep.join([*sources, *map(os.path.abspath, given)])
    environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    environment.pop("TRITON_INTERPRET", None)  # The kernels would not run on the card.
    return environment | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})


def count_gpus(environment: dict[str, str], seconds: float) -> int:
    command = [sys.executable, "-c", COUNT_GPUS]
    try:
        output = subprocess.check_output(command, env=environment, timeout=seconds)
    except subprocess.SubprocessError:
        refuse(f"torch failed to start, or took over {seconds:g} s. Check it and the driver.")
    return int(output.split()[-1]) or refuse("torch sees no GPU. Try --device cpu.")


def select(plan: list[list[Part]], only: str | None, scale: float) -> list[list[Part]]:
    names = [part.name for stage in plan for part in stage]
    chosen = names if only is None else only.split(",")
    if unknown := set(chosen) - set(names):
        refuse(f"There is no part {min(unknown)!r}. Choose from {', '.join(names)}.")
    return [
        [part._replace(seconds=part.seconds * scale) for part in stage if part.name in chosen]
        for stage in plan
    ]


def refuse(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", nargs="?", default="gpu-results", type=Path, help="where the records go")
    add("--only", metavar="PART,..", help="run only these parts")
    add("--time-scale", metavar="X", type=float, default=1, help="multiply every time limit")
    add("--model", type=Path, default=ROOT / "benchmarks/shapes/llama-8b", help="shape to time")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries the check itself")
    options = parser.parse_args(words)
    folder, model = options.folder.resolve(), options.model.resolve()
    if not 0 < options.time_scale < 1000:
        refuse("--time-scale must be above 0 and below 1000.")
    if not (model / "config.json").is_file():
        refuse(f"{model} has no config.json. Give --model a model's folder.")
    if missing := [name for name in ENGINE_PACKAGES if not find_spec(name)]:
        refuse(f"The engine needs {', '.join(missing)}. docs/gpu.md shows how to install offline.")
    plan = select(stages(str(model), folder), options.only, options.time_scale)
    environment = child_environment(options.device)
    on_cpu = options.device == "cpu"
    gpus = 0 if on_cpu else count_gpus(environment, PROBE_SECONDS * options.time_scale)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return Check(plan, folder, gpus).run(environment)
    except OSError as error:
        refuse(f"{error}. Check that the records can be written to {folder}.")


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # The parts are then stopped too.
    sys.exit(main(sys.argv[1:]))
