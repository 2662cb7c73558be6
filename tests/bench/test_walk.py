"""From a failed pull request to its cause and its commit, with the GitHub Action and `bisect`."""

import json
import os
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from minivllm_bench.commits.build import kept_kernels
from minivllm_bench.commits.project import Project
from minivllm_bench.suites.ab_commits import CommitComparer
from support.commands import record_of, small
from support.repositories import ROOT, Repo

ACTION = ROOT / ".github/actions/gate"
SAMPLER = "minivllm/runtime/sampler.py"
LINE = "    tokens = ops.sample(logits, draws)\n"
SLOW_LINES = f"    __import__('time').sleep(0.05)\n    _KEPT.append(torch.ones(1 << 18))\n{LINE}"
WORKLOAD = ["--input-len", "8", "--output-len", "4", "--num-prompts", "1"]
EFFORT = ["--repeats", "3", "--metric", "mean_tpot_ms"]


def run_action(folder, **inputs):
    """Runs the action's step as a runner does. Returns its process, its outputs and its summary."""
    action = YAML(typ="safe").load(ACTION / "action.yml")
    [step] = action["runs"]["steps"]
    assert "${{" not in step["run"]
    values = {name: declared["default"] for name, declared in action["inputs"].items()}
    values |= {"python": sys.executable} | inputs
    expressions = {f"${{{{ inputs.{name} }}}}": value for name, value in values.items()}
    environment = {name: expressions[expression] for name, expression in step["env"].items()}
    environment |= {
        "GITHUB_ACTION_PATH": str(ACTION),
        "GITHUB_OUTPUT": str(folder / "output"),
        "GITHUB_STEP_SUMMARY": str(folder / "summary"),
        "RUNNER_TEMP": str(folder),
    }
    command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
    run = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert "Traceback" not in run.stderr, run.stderr
    outputs = dict(line.split("=", 1) for line in (folder / "output").read_text().splitlines())
    assert outputs.keys() == action["outputs"].keys()
    return run, outputs, (folder / "summary").read_text()


@pytest.mark.slow
def test_the_action_fails_and_says_why_when_it_cannot_judge(tmp_path, monkeypatch):
    monkeypatch.chdir(Repo.of_empty_packages(tmp_path / "repo").root)
    run, outputs, summary = run_action(tmp_path, base="0" * 40)
    assert (run.returncode, outputs["outcome"]) == (2, "refused")
    assert "This event has no base commit" in summary and "::error " in run.stdout


@pytest.mark.slow
def test_a_failed_pull_request_leads_to_its_cause_and_its_commit(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    repo = Repo.of_our_source(tmp_path / "repo")
    base = repo.git("rev-parse", "HEAD")
    with zipfile.ZipFile(kept_kernels(Project(repo.root)), "w") as kept:  # Compiling takes minutes.
        for library in Project(ROOT).files(".so"):
            kept.write(library, library.relative_to(ROOT))
    repo.git("switch", "--quiet", "--create", "feature")
    slow = (repo.root / SAMPLER).read_text().replace(LINE, SLOW_LINES) + "_KEPT = []\n"
    culprit = repo.commit("Tidy the sampler", {SAMPLER: slow})
    broken = repo.commit("Start a helper", {SAMPLER: slow + "def helper(\n"})
    tip = repo.commit("Finish the helper", {SAMPLER: slow + "def helper(): ...\n"})
    flags = [*map(str, small(tiny())), *WORKLOAD]

    # As actions/checkout leaves it, the pull request's clone lacks the base.
    repo.git("clone", "--quiet", "--depth=1", repo.root.as_uri(), tmp_path / "runner")
    monkeypatch.chdir(tmp_path / "runner")
    inputs = {"args": shlex.join(flags), "ab-args": shlex.join(EFFORT), "max-growth": "1MiB"}
    run, outputs, summary = run_action(tmp_path, base=base, **inputs, **{"max-regression": "100%"})
    assert run.returncode == 1, run.stderr
    assert outputs["ab-outcome"] == outputs["memdiff-outcome"] == "failed"
    results = Path(outputs["results"])
    cause = json.loads((results / "ab.json").read_text())["causes"][0]["name"]
    assert "sampl" in cause and cause in summary and "sampler.py" in summary
    assert (results / "junit.xml").read_text().count("<failure") >= 2
    assert json.loads((results / "benchmark.json").read_text())

    # The search opens with the comparison that the action just made, and engines start slowly.
    compare = CommitComparer.compare
    known = {(base, tip): json.loads((results / "ab.json").read_text())}
    monkeypatch.setattr(
        CommitComparer, "compare", lambda self, *call: known.get(call[:2]) or compare(self, *call)
    )
    monkeypatch.chdir(repo.root)
    before = repo.contents()
    record = record_of(
        "bench", "bisect", "main", "feature", *flags, *EFFORT, "--max-regression=100%"
    )
    assert record["first_bad"] == {"commit": culprit, "subject": "Tidy the sampler"}
    assert "sampl" in record["causes"][0]["name"]
    assert {step["commit"]: step["verdict"] for step in record["steps"]}[broken] == "skipped"
    assert repo.contents() == before
