"""Runs `bench ab --base` and `memdiff`, and writes the job summary. action.yml has the inputs."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from minivllm.errors import InputError
from minivllm.records.record import read_json
from minivllm.utils.logs import configure_logging, one_line
from minivllm_bench.commits.build import build_of
from minivllm_bench.commits.repository import Repository, git
from minivllm_reports.document import Document
from minivllm_reports.render import render
from minivllm_reports.views import view

STATUS = {"passed": 0, "undecided": 0, "refused": 2, "failed": 1}  # From best to worst.
KV_POOL = "--kv-cache-memory=256MiB"


def given(name: str) -> str:
    return os.environ.get(f"INPUT_{name.upper().replace('-', '_')}", "").strip()


def words(name: str) -> list[str]:
    try:
        return shlex.split(given(name))
    except ValueError as error:
        raise InputError(f"The input {name} cannot be split into flags: {error}.") from None


def limits(*names: str) -> list[str]:
    return [f"--{name}={given(name)}" for name in names if given(name)]


def minivllm(*arguments: object, python: str = sys.executable, writes: Path) -> None:
    """Runs a command. One that fails its gate still writes its file, and so raises nothing."""
    command = [python, "-P", "-m", "minivllm_cli", *map(str, arguments)]
    line = ""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace") as process:
        for line in process.stderr or ():
            sys.stderr.write(line)
    if not writes.exists():
        reason = line.strip().removeprefix("error: ")
        raise InputError(reason or f"minivllm stopped with status {process.returncode}.")


def find_base() -> str:
    """By default actions/checkout fetches only the commit under test."""
    base = given("base")
    if not base.strip("0"):  # The first push of a branch replaces the commit 000...
        raise InputError("This event has no base commit. Set the input `base`.")
    repository = Repository.here()
    with suppress(InputError):
        repository.resolve(base)
        return base
    is_shallow = git(repository.root, "rev-parse", "--is-shallow-repository") == "true"
    depth = ["--depth=1"] if is_shallow else []
    git(repository.root, "fetch", *depth, "--", "origin", base.removeprefix("origin/"))
    return repository.resolve("FETCH_HEAD")


def ab(record: Path) -> None:
    flags = [*words("args"), *limits("max-regression"), *words("ab-args")]
    minivllm("bench", "ab", f"--base={find_base()}", *flags, "--output-json", record, writes=record)


def memdiff(record: Path) -> None:
    flags = words("args")
    # The default size of the pool follows free memory, which differs between two runs.
    if not re.search("kv.cache.memory|kv.blocks|gpu.blocks|--config", given("args")):
        flags.append(KV_POOL)
    snapshots = {record.with_name("base.pkl"): find_base(), record.with_name("head.pkl"): None}
    for snapshot, ref in snapshots.items():
        with build_of(ref) as python:
            minivllm("profile", *flags, "--snapshot", snapshot, python=python, writes=snapshot)
    gates = limits("max-growth", "max-peak-growth")
    minivllm("memdiff", *snapshots, *gates, "--output-json", record, writes=record)


def judge(gate: Callable[[Path], None], file: Path) -> tuple[str, Document]:
    try:
        gate(file)
    except InputError as error:
        return "refused", Document(file.stem, conclusion=f"Not judged. {error}")
    record = read_json(file)
    return record["outcome"] or "passed", view(record)


def append(variable: str, text: str) -> None:
    with open(os.environ.get(variable, os.devnull), "a", encoding="utf-8") as file:
        file.write(text)


def main() -> int:
    configure_logging()
    folder = Path(tempfile.mkdtemp(prefix="minivllm-", dir=os.environ.get("RUNNER_TEMP")))
    outputs, documents = {}, []
    for name, gate in (("ab", ab), ("memdiff", memdiff)):
        outcome, document = judge(gate, folder / f"{name}.json")
        outputs[f"{name}-outcome"] = outcome
        documents.append(document)
        if outcome != "passed":
            level = "error" if STATUS[outcome] else "warning"
            message = one_line(document.conclusion).replace("%", "%25")
            print(f"::{level} title=minivllm {name}::{message}", flush=True)
    worst = max(outputs.values(), key=list(STATUS).index)

    summary = render(documents, "markdown")
    (folder / "summary.md").write_text(summary, encoding="utf-8")
    append("GITHUB_STEP_SUMMARY", summary)
    outputs |= {"outcome": worst, "results": str(folder)}
    append("GITHUB_OUTPUT", "".join(f"{name}={value}\n" for name, value in outputs.items()))

    gated = [file for file in sorted(folder.glob("*.json")) if read_json(file)["outcome"]]
    for format, name, records in (
        ("junit", "junit.xml", gated),
        ("github-action-benchmark", "benchmark.json", list(folder.glob("ab.json"))),
    ):
        file = folder / name
        with suppress(InputError):  # `report` has said why, and the gates' outcome stands.
            if records:
                minivllm("report", *records, "--format", format, "-o", file, writes=file)
    return STATUS[worst]


if __name__ == "__main__":
    sys.exit(main())
