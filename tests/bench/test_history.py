"""`bench history` finds the steps that were planted, and no others."""

import gzip
import json
import random
import shutil
from itertools import pairwise
from pathlib import Path

import matplotlib
import pytest
from matplotlib.figure import Figure

from minivllm.records.schemas.counts import KERNEL_COUNTS
from minivllm_bench.stats.change_points import align, noisy_steps
from minivllm_reports.document import Chart, Series
from minivllm_reports.history_plot import draw_history
from support.commands import minivllm, record_of

RECORDS = Path(__file__).parents[1] / "release/1/records"

COUNTED = json.loads((RECORDS.parents[2] / "records/counts_and_startup.json").read_text())


def commit(index):
    return f"{index:02}" * 20


def write(folder, slowdowns, edit=None, source="throughput", scale=("headline", "repeats")):
    """A run for each slowdown, which moves TPOT and throughput."""
    folder.mkdir(exist_ok=True)
    for index, slowdown in enumerate(slowdowns):
        record = json.loads((RECORDS / f"bench.{source}.json").read_text())
        result = record["runs"][1] if source == "ab" else record
        figures = {"headline": [result], "repeats": [one["metrics"] for one in result["repeats"]]}
        for metrics in (one for part in scale for one in figures[part]):
            metrics["mean_tpot_ms"] *= slowdown
            metrics["output_throughput"] /= slowdown
        record["created"] = f"2026-01-01T00:{index:02}:00+00:00"
        record["git"] = {"commit": commit(index), "branch": "main", "dirty": False}
        if edit:
            edit(record, index)
        (folder / f"{99 - index}.json").write_text(json.dumps(record))
    return folder


def history(*arguments):
    return record_of("bench", "history", *arguments)


def points(record, metric="mean_tpot_ms"):
    found = [point for point in record["change_points"] if point["metric"] == metric]
    return [(one["index"], round(one["change"], 3), one["verdict"]) for one in found]


def noisy(seed, step_at=60):
    rng = random.Random(seed)
    return [rng.gauss(1, 0.04) * (1.1 if index >= step_at else 1) for index in range(60)]


def places(values):
    steps = noisy_steps(range(len(values)), values, num_series=7)
    align([steps])
    return [step.index for step in steps]


def test_a_step_is_placed_in_noise():
    found = [places(noisy(seed, step_at=30)) for seed in range(60)]
    assert sum(len(one) == 1 and abs(one[0] - 30) <= 2 for one in found) >= 55


@pytest.mark.slow
def test_seven_flat_metrics_seldom_have_a_change_point():
    assert sum(any(places(noisy(7 * seed + n)) for n in range(7)) for seed in range(40)) <= 2


@pytest.mark.parametrize("index", [0, 1, 30, 58, 59])
def test_an_outlier_is_no_change_point(index):
    for values in (noisy(0), [1.0] * 60):
        values[index] *= 3
        assert places(values) == []


def test_a_fall_to_zero_and_a_trifle():
    assert places([5.0] * 6 + [0.0] * 6) == [6]
    assert places([1.0] * 20 + [1.005] * 20) == []


@pytest.mark.parametrize(
    ("source", "scale"),
    [
        ("throughput", ["headline"]),
        ("latency", ["repeats"]),
        ("serve", ["repeats"]),
        ("ab", ["repeats"]),
    ],
)
def test_a_regression_and_its_fix(tmp_path, source, scale):
    record = history(write(tmp_path, [1] * 4 + [1.25] * 4 + [1] * 4, None, source, scale))
    assert points(record) == [(4, 0.25, "worse"), (8, -0.2, "better")]
    assert points(record, "output_throughput") == [(4, -0.2, "worse"), (8, 0.25, "better")]
    assert len(record["change_points"]) == 4
    first = record["change_points"][0]
    assert (first["commit_before"], first["commit_after"]) == (commit(3), commit(4))


def test_the_report_gives_the_answer_and_the_next_command(tmp_path):
    folder, saved = write(tmp_path / "runs", [1] * 4 + [1.25] * 4), tmp_path / "history.json"
    shown = minivllm("bench", "history", folder, "--output-json", saved).stdout
    for text in (shown, minivllm("report", saved).stdout):
        assert "1 regression in 8 runs: output throughput fell 20.0% at run 4 (0404040)." in text
        assert f"bench bisect {commit(3)[:12]} {commit(4)[:12]} --model models/llama" in text
        assert "models/llama --dtype bfloat16 --threads 1 --num-kv-blocks 64 --input-len" in text
        assert "--input-len 20 --output-len 3 --num-prompts 2" in text
        assert "--metric output_throughput --max-regression 10.0%" in text


@pytest.mark.slow
def test_the_page_plots_each_metric(tmp_path):
    folder, page = write(tmp_path / "runs", [1] * 4 + [1.25] * 4), tmp_path / "history.html"
    minivllm("bench", "history", folder, "--metric", "mean_tpot_ms,p99_e2el_ms", "--html", page)
    assert page.read_text().count("<img") == 2


@pytest.mark.slow
@pytest.mark.parametrize("is_slow", [lambda index: index >= 8, lambda index: index % 2])
def test_a_change_of_machine_is_no_regression(tmp_path, is_slow):
    def move(record, index):
        if is_slow(index):
            record["hardware"] |= {"cpu": "Slow", "usable_cores": 4}
            record["options"] |= {
                "threads": 4,
                "arithmetic": "bfloat16",
                "kv_cache_dtype": "bfloat16",
            }

    record = history(write(tmp_path, [1.5 if is_slow(n) else 1 for n in range(16)], move))
    assert record["change_points"] == [] and len(record["groups"]) == 1
    expected = [n for n in range(1, 16) if is_slow(n) != is_slow(n - 1)]
    assert [one["index"] for one in record["machine_changes"]] == expected

    slowdowns = [(1.5 if is_slow(n) else 1) * (1.2 if n >= 11 else 1) for n in range(16)]
    assert points(history(write(tmp_path, slowdowns, move))) == [(11, 0.2, "worse")]


def test_only_what_matters_parts_runs(tmp_path):
    def drift(record, index):
        record["model_id"] = f"/tmp/job{index}/llama"
        record["label"] = f"night {index}"
        record["options"] |= {"num_kv_blocks": 1000 + index} | ({"revision": None} if index else {})
        record["versions"]["torch"] = str(index)
        record["options"]["block_size"] = 32 if index == 4 else 16
        record["options"]["threads"] = 2 if index == 5 else 1

    groups = history(write(tmp_path, [1] * 6, drift))["groups"]
    assert {group["name"]: len(group["runs"]) for group in groups} == {
        "throughput of llama, threads=1, block_size=16": 4,
        "throughput of llama, threads=1, block_size=32": 1,
        "throughput of llama, threads=2, block_size=16": 1,
    }


@pytest.mark.slow
@pytest.mark.parametrize("key", ["committed", "commit_count", "parents"])
def test_commits_that_were_measured_out_of_order(tmp_path, key):
    def reverse(record, index):
        known = {
            "committed": f"2025-01-01T00:00:0{9 - index}+00:00",
            "commit_count": 9 - index,
            "parents": [commit(index + 1)],
        }
        record["git"] |= {"committed": "2025-01-01T00:00:00+00:00", key: known[key]}

    write(tmp_path, [1] * 3 + [1.25] * 5, reverse)
    assert points(history(tmp_path)) == [(5, -0.2, "better")]
    assert points(history(tmp_path, "--order", "time")) == [(3, 0.25, "worse")]


def test_any_change_of_a_count_is_a_change(tmp_path):
    def count(record, index):
        kernels = {"copy": dict.fromkeys(KERNEL_COUNTS, 0) | {"bytes": 8}} if index == 2 else {}
        counts = {"steps": 100_000 + (index > 0), "cache_hit_tokens": 2 - index // 2}
        counts = COUNTED["bench.counts"]["counts"] | counts | {"kernels": kernels}
        record |= {"kind": "bench.counts", "counts": counts}

    found = history(write(tmp_path, [1] * 3, count))["change_points"]
    assert [(one["index"], one["metric"], one["change"], one["verdict"]) for one in found] == [
        (1, "steps", pytest.approx(1e-5), "worse"),
        (2, "cache_hit_tokens", -0.5, "worse"),
        (2, "kernels.copy.bytes", None, "worse"),
    ]


def test_only_the_runs_that_were_judged_are_counted_as_such(tmp_path):
    record = COUNTED["bench.counts"]
    lacking = {key: value for key, value in record["counts"].items() if key != "steps"}
    for name, one in {"a": record, "b": record, "c": record | {"counts": lacking}}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(one))
    shown = minivllm("bench", "history", write(tmp_path, [1] * 3)).stdout
    assert shown.startswith("No change found in 2 runs. 3 more could not be judged")
    assert "c.json is damaged" in shown


def test_rate_searches_are_alike_and_instruction_sets_are_not(tmp_path):
    def search(record, index):
        found = {"max_request_rate": 9.0 + index, "request_throughput": 20.0}
        record["rate_search"] = found | {"attainment": 0.9, "trials": []}
        record["request_rate"] = record["workload"]["options"]["request_rate"] = 9.0 + index
        record["workload"]["fingerprint"] = str(index)
        record["setting"] = f"cpu back end ({'avx2' if index else 'portable'}, 1 thread)"

    first, second = history(write(tmp_path, [1] * 4, search, "serve"))["groups"]
    assert (first["name"], len(first["runs"])) == ("serve of models/llama, isa=avx2", 3)
    assert second["name"] == "serve of models/llama, isa=portable"
    assert "mean_tpot_ms" not in first["runs"][0]["metrics"]
    assert "--request-rate" not in first["flags"]


@pytest.mark.parametrize(("width", "num_runs"), [(4.4, 3), (4.4, 4), (4.4, 60), (7.5, 6)])
def test_the_dates_of_a_plot_stay_apart(width, num_runs):
    runs = Series("cpu", range(num_runs), [20_000] * num_runs, ["2026-08-08"] * num_runs)
    with matplotlib.rc_context({"font.size": 9}):
        figure = Figure((width, 3), layout="constrained")
        axes = figure.subplots()
        draw_history(axes, Chart("history", "", "", "", [runs]))
        figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in axes.get_xticklabels()]
    assert len(boxes) > 1 and all(left.x1 < right.x0 for left, right in pairwise(boxes))


def test_damage_is_named_and_other_files_are_counted(tmp_path):
    def damage(record, index):
        del record["git"]
        if index == 1:
            del record["repeats"]
        elif index == 2:
            record["repeats"][0]["metrics"]["failed"] = 1
        elif index == 3:
            record["git"] = {"commit": "a", "branch": None, "dirty": False, "committed": "today"}

    folder = write(tmp_path / "nested", [1] * 5, damage)
    whole = (folder / "99.json").read_bytes()
    (tmp_path / "cut.json").write_bytes(whole[:500])
    (tmp_path / "zipped.json.gz").write_bytes(gzip.compress(whole))
    (tmp_path / "list.json").write_text("[]")
    shutil.copy(RECORDS / "doctor.json", tmp_path)
    record = history(tmp_path, folder)
    names = {Path(one["file"]).name for one in record["skipped"]}
    assert names == {"cut.json", "98.json", "97.json", "96.json"}
    assert record["other_files"] == {"doctor": 1, "not a record": 1}
    assert [(one["order"], len(one["runs"])) for one in record["groups"]] == [("time", 3)]
    shown = minivllm("bench", "history", tmp_path).stdout
    assert "Cannot tell from 3 runs" in shown and all(name in shown for name in names)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing"], "There is no missing"),
        (["doctor.json"], "Found no run"),
        (["run.json", "--order", "commit"], "names no commit"),
        (["run.json", "--order", "size"], "--order"),
        (["run.json", "--metric", "speed"], "speed"),
        (["run.json", "--metric", "request_goodput"], "No record has request_goodput"),
        ([".", "--output-json", "run.json"], "is also an input"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, monkeypatch, words, message):
    shutil.copy(RECORDS / "doctor.json", tmp_path)
    shutil.copy(RECORDS / "bench.serve.json", tmp_path / "run.json")
    monkeypatch.chdir(tmp_path)
    [line] = minivllm("bench", "history", *words, status=2).stderr.splitlines()
    assert message in line
