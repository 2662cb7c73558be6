"""What a reader sees first, and where the rest goes."""

import gzip
import json
import re
from pathlib import Path

import pytest
from PIL import Image

from minivllm.records.schemas.counts import COUNTS
from minivllm.utils import progress
from minivllm_bench.stats.compare import RegressionGate
from minivllm_bench.stats.counts import compare_counts
from minivllm_bench.suites.history import run_history
from minivllm_reports.document import Detail, Document, Table
from minivllm_reports.render import render
from support.commands import minivllm

ROOT = Path(__file__).parents[2]
RECORDS = ROOT / "tests/release/1/records"
BATCH = ROOT / "reports/results/cpu-batch.json"
SCREEN = {"TTY_COMPATIBLE": "1", "TERM": "dumb", "COLUMNS": "80"}  # A terminal with no colours.
DOCUMENT = Document(
    "Title",
    {"Major": "fact 1", "Minor": Detail("fact 2")},
    [Table("table 1", ["a"], [["x"]]), Table("table 2", ["a", "b"], [["x", "y"]]).as_detail()],
    notes=["note 1", Detail("note 2")],
    warnings=["alarm 1", Detail("alarm 2")],
)


def on_screen(*arguments):
    return [line.rstrip() for line in minivllm(*arguments, **SCREEN).stdout.splitlines()]


def report_of(record, folder, *flags):
    (folder / "r.json").write_text(json.dumps(record))
    return minivllm("report", folder / "r.json", *flags).stdout


def stored(kind):
    text = (ROOT / "tests/records/counts_and_startup.json").read_text()
    zipped = (ROOT / "tests/records/bisect.json.gz").read_bytes()
    return (json.loads(text) | json.loads(gzip.decompress(zipped)))[kind]


def counts(folder):
    return stored("bench.counts")


def startup(folder):
    return stored("bench.startup") | {"uncompiled_modules": 160}


def changed_counts(folder):
    a = stored("bench.counts")
    b = a | {"counts": a["counts"] | {name: 2 * a["counts"][name] + 1 for name in COUNTS}}
    b["counts"]["kernels"] = {}
    b["options"] = a["options"] | {"enable_prefix_caching": False}
    return compare_counts(a, b, RegressionGate(0.05), ["a.json", "b.json"])


def long_bisect(folder):
    record = stored("bench.bisect")
    return record | {"steps": record["steps"] * 10}


def eventful_history(folder):
    """Five regressions, a change of machine, and two damaged files."""
    for index in range(9):
        record = stored("bench.counts")
        record["git"] = {"commit": str(index) * 40, "branch": "main", "dirty": False}
        record["counts"]["steps"] += min(index, 5)
        record["hardware"]["cpu"] = "new" if index > 6 else "old"
        (folder / f"{index}.json").write_text(json.dumps(record))
    for name in ("cut.json", "torn.json"):
        (folder / name).write_text("{")
    return run_history(sorted(folder.iterdir()), None)


@pytest.mark.parametrize(
    ("path", "answer"),
    [
        (BATCH, "Output throughput is 249.7 tok/s, which is 1.45× (0.80–2.61) as fast as openvino"),
        (RECORDS / "bench.latency.json", "A batch of 1 request takes 1.22 ms"),
        (RECORDS / "bench.serve.json", "Output throughput is 808.9 tok/s"),
        (RECORDS / "bench.sweep.json", "Of 2 points, block_size=16 has the highest throughput"),
        (RECORDS / "bench.kernels.json", "The kernels beat plain torch in 6 of 13 cases"),
        (RECORDS / "bench.workload.json", "This would send 2 requests, with 40 tokens in"),
        (counts, f"{counts(None)['counts']['steps']} steps computed"),
        (changed_counts, "Failed: tokens_computed rose"),
        (startup, "The first token comes"),
        (long_bisect, "The first bad commit is"),
        (eventful_history, "5 regressions in 9 runs"),
    ],
    ids=lambda value: getattr(value, "stem", getattr(value, "__name__", "")),
)
def test_a_benchmark_opens_with_its_answer_and_fits_a_screen(path, answer, tmp_path, monkeypatch):
    if callable(path):
        monkeypatch.chdir(tmp_path)
        record, path = path(tmp_path), Path("r.json")
        path.write_text(json.dumps(record))
    lines = on_screen("report", path)
    assert " ".join(lines).startswith(answer)
    assert len(lines) <= 23 and max(map(len, lines)) <= 80
    assert lines[-1].startswith("Add --verbose")
    everything = on_screen("report", path, "-v")
    assert len(everything) >= len(lines) and "--verbose" not in "".join(everything)


def test_failures_are_never_folded(tmp_path):
    record = json.loads(BATCH.read_text()) | {"completed": 12, "failed": 4}
    record["git"] = {"commit": "1a2b3c4d" * 5, "branch": "fix", "dirty": True}
    record["broken_baselines"] = {"vllm": "vllm crashed."}
    text = report_of(record, tmp_path)
    assert text.startswith("4 of 16 requests failed.")
    assert "vllm crashed." in text and "fix at 1a2b3c4-dirty" in text
    assert "5 more warnings" in text


def test_a_long_sweep_lists_its_fastest_points(tmp_path):
    record = json.loads((RECORDS / "bench.sweep.json").read_text())
    point = record["points"][0]
    record["points"] = [
        point | {"values": {"block_size": size}, "run": point["run"] | {"output_throughput": size}}
        for size in range(101, 121)
    ]
    rows = re.compile(r"^1\d\d", re.MULTILINE)
    assert rows.findall(report_of(record, tmp_path)) == list(map(str, range(120, 112, -1)))
    assert len(set(rows.findall(report_of(record, tmp_path, "--verbose")))) == 20


def test_files_keep_the_detail_and_fold_it():
    shown, folded = render([DOCUMENT], "markdown").split("<details>")
    unfolded = re.sub("<details.*?</details>", "", render([DOCUMENT], "html"), flags=re.DOTALL)
    for word in ("fact", "table", "note", "alarm"):
        assert f"{word} 1" in shown and f"{word} 2" in folded and f"{word} 2" not in shown
        assert f"{word} 2" not in unfolded and (f"{word} 1" in unfolded or word == "alarm")
        assert all(f"{word} 2" in render([DOCUMENT], name) for name in ("csv", "html", "terminal"))
    assert "<summary>2 warnings" in render([DOCUMENT], "html")


def test_the_readme_shows_what_its_command_makes(tmp_path, monkeypatch):
    [block] = re.findall(r"```console\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    command, *lines = block.splitlines()
    *arguments, plot = command.removeprefix("$ minivllm ").split()
    monkeypatch.chdir(ROOT)
    assert on_screen(*arguments, tmp_path / "plot.png") == lines
    assert Image.open(tmp_path / "plot.png").size == Image.open(plot).size


@pytest.mark.parametrize(
    ("records", "name", "message"),
    [
        ([BATCH], "p.jpg", "must end in"),
        ([BATCH, BATCH], "p.png", "takes one record"),
        ([RECORDS / "doctor.json"], "p.png", "has no plot"),
    ],
)
def test_a_plot_that_cannot_be_made_is_refused(tmp_path, records, name, message):
    run = minivllm("report", *records, "--plot", tmp_path / name, status=2)
    assert message in run.stderr and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("unit", "done", "total", "line"),
    [
        ("tokens", 500, 2000, "500/2,000 tokens, about 60 s left"),
        ("bytes", 2**20, 10 * 2**20, "1.0 MiB of 10.0 MiB, about 3 min left"),
        ("s", 15, 90, "15/90 s, about 75 s left"),
        ("layers", 0, 4, "0/4 layers"),
    ],
)
def test_progress_has_a_unit_and_a_time_left(capsys, monkeypatch, unit, done, total, line):
    monkeypatch.setattr(progress.time, "monotonic", lambda: 0)
    with progress.progress("Run", unit=unit) as report:
        monkeypatch.setattr(progress.time, "monotonic", lambda: 20)
        report(done, total)
    assert capsys.readouterr().err == f"Run: {line}\n"
