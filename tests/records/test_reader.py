"""Whatever release 1 wrote opens whole, and a damaged record ends in one line."""

import copy
import gzip
import json
import random
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from minivllm import InputError, load_records
from minivllm.engine.length_history import LengthHistory
from minivllm.records.reader import SCHEMAS, read_records, validate_records
from minivllm_bench.stats.compare import RegressionGate, compare
from minivllm_bench.stats.result_files import read_samples
from minivllm_bench.suites.history import run_history
from minivllm_bench.tune.cost_model import CostModel
from minivllm_reports.render import render
from minivllm_reports.views import view
from support.commands import minivllm, record_of

ROOT = Path(__file__).parents[2]
RELEASE = ROOT / "tests/release/1"
FILES = [*sorted(RELEASE.glob("records/*.json")), RELEASE / "cost_model.json"]
BRANCHES = Path(__file__).with_name("release_1_branches.json.gz")  # From make_branches.py.
RECORDS = {path.stem: json.loads(path.read_text()) for path in FILES}
RECORDS |= json.loads(gzip.decompress(BRANCHES.read_bytes()))
RECORDS |= json.loads(Path(__file__).with_name("counts_and_startup.json").read_text())
RECORDS["bench.history"] = run_history(FILES, order=None)
RECORDS |= json.loads(gzip.decompress(BRANCHES.with_name("bisect.json.gz").read_bytes()))
RECORDS |= json.loads(gzip.decompress(BRANCHES.with_name("plan.json.gz").read_bytes()))

DROP = object()
WRONG_VALUES = [DROP, DROP, None, "text", True, 0, -1, 1.5, float("nan"), [], [1], {}, {"a": 1}]


def report(content):
    documents = [view(record, "r.json") for record in validate_records(content, "r.json")]
    return render(documents, "markdown") + render(documents, "csv")


def edited(record, path, value):
    """A copy that shares all but the containers on the way to `path`."""
    record = copy.copy(record)
    key, *rest = path
    if rest:
        record[key] = edited(record[key], rest, value)
    elif value is DROP:
        del record[key]
    else:
        record[key] = value
    return record


def all_paths(value):
    """The path of every field, and of the first two items of every list."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(len(value), 2)):
            yield (key,)
            yield from ((key, *rest) for rest in all_paths(value[key]))


def saved(folder, content):
    path = folder / "r.json"
    path.write_text(json.dumps(content))
    return path


def test_there_is_a_stored_record_of_every_kind():
    kinds = {record["kind"] for record in RECORDS.values()}
    assert kinds == SCHEMAS.keys() - {"length_history"} | {"report"}


@pytest.mark.parametrize("name", RECORDS)
def test_what_release_1_wrote_is_reported(name, tmp_path):
    path = saved(tmp_path, RECORDS[name])
    assert read_records(path) == RECORDS[name].get("records", [RECORDS[name]])
    assert "Record" in minivllm("report", path).stdout


def test_unknown_keys_are_kept_at_any_depth(tmp_path):
    record = RECORDS["bench.throughput"] | {"new": {"a": [1]}}
    record = edited(record, ("repeats", 0, "metrics", "new"), "text")
    record = edited(record, ("workload", "options", "new"), None)
    assert record_of("report", saved(tmp_path, record))["records"] == [record]


@pytest.mark.parametrize(
    ("name", "path", "value", "message"),
    [
        ("run", ("outputs",), DROP, "'outputs' is missing"),
        ("run", ("created",), "today", "'created' should be a time in ISO 8601"),
        ("bench.latency", ("p95_itl_ms",), DROP, "'p95_itl_ms' is missing"),
        ("bench.latency", ("duration",), float("inf"), "'duration' should be a finite number"),
        ("bench.latency", ("request_rate",), None, "'request_rate' should be a valid number"),
        ("bench.serve", ("options", "dtype"), DROP, "'options.dtype' is missing"),
        ("bench.serve", ("repeats",), [], "'repeats' should not be empty"),
        (
            "bench.sweep",
            ("points", 1, "run", "repeats", 0, "metrics", "duration"),
            "1.5",
            "'points[1].run.repeats[0].metrics.duration' should be a valid number",
        ),
        ("profile", ("wall_seconds",), 0, "'wall_seconds' should be above 0"),
        ("profile", ("steps", "end"), [], "'steps' should have lists of one length"),
    ],
)
def test_damage_is_named_by_its_file_and_field(tmp_path, name, path, value, message):
    file = saved(tmp_path, edited(RECORDS[name], path, value))
    [line] = minivllm("report", file, status=2).stderr.splitlines()
    assert line.startswith(f"error: {file} is damaged: {message}. ")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"a": 1}, "r.json is not a minivllm record"),
        ({"schema_version": 1, "kind": "bench.throughput"}, "r.json is damaged"),
        ({"schema_version": 1, "kind": "bench.new"}, "unknown kind 'bench.new'"),
        ({"schema_version": 2, "kind": "run"}, "schema_version 2"),
        (json.loads((RELEASE / "history.json").read_text()), "is a length history"),
        (edited(RECORDS["report"], ("records", 1), {}), "Record 2 of r.json is not a minivllm"),
        (edited(RECORDS["report"], ("records", 0, "setting"), 1), "Record 1 of r.json is damaged"),
    ],
)
def test_other_content_is_refused(content, message):
    with pytest.raises(InputError, match=message):
        report(content)


@pytest.mark.parametrize("name", RECORDS)
def test_a_damaged_record_is_reported_or_refused_in_one_line(name):
    rng = random.Random(name)
    paths = list(all_paths(RECORDS[name]))
    for _ in range(40):
        damaged = edited(RECORDS[name], rng.choice(paths), rng.choice(WRONG_VALUES))
        try:
            assert report(damaged)
        except InputError as error:
            assert "r.json" in str(error) and "\n" not in str(error)


def test_a_damaged_benchmark_is_compared_and_loaded_or_refused(tmp_path):
    rng = random.Random(0)
    record = RECORDS["bench.throughput"]
    baseline = read_samples(RELEASE / "records/bench.throughput.json")
    for path in rng.sample(list(all_paths(record)), 30):
        file = saved(tmp_path, edited(record, path, rng.choice(WRONG_VALUES)))
        with suppress(InputError):
            assert report(compare(read_samples(file), baseline, RegressionGate(0.05)))
            assert len(load_records(file))


@pytest.mark.parametrize(
    ("path", "value", "field"),
    [
        (("decode", 0, 0), 1000, "decode"),
        (("head",), [[1, 0.5]], "head"),
        (("prefill", 1, 1), 0, r"prefill\[1\]\[1\]"),
        (("attention",), {}, "attention"),
        (("attention", "8"), [1.0], "attention.8"),
        (("attention", "eight"), [1.0] * 3, "attention.eight"),
        (("request_seconds",), float("inf"), "request_seconds"),
        (("kv_cache_dtype",), "int3", "kv_cache_dtype"),
    ],
)
def test_a_damaged_cost_model_is_refused(tmp_path, path, value, field):
    with pytest.raises(InputError, match=rf"r\.json is damaged: '{field}' "):
        CostModel.load(saved(tmp_path, edited(RECORDS["cost_model"], path, value)))


def test_a_history_needs_no_header_and_its_damage_is_named(tmp_path):
    history = {"kind": "length_history", "lengths": {"10": 4}, "output_tokens": 0}
    assert LengthHistory.read(saved(tmp_path, history)).lengths == {10: 4}
    for lengths, field in (
        ({"10": 0}, "10"),
        ({"10": 1.5}, "10"),
        ({"0": 1}, "0"),
        ({"x": 1}, "x"),
    ):
        with pytest.raises(InputError, match=f"damaged: 'lengths.{field}' .* Remove it"):
            LengthHistory.read(saved(tmp_path, history | {"lengths": lengths}))


def test_a_command_that_shows_its_own_record_imports_no_pydantic():
    """Some versions of Typer parse with pydantic, so memdiff's function is called directly."""
    program = f"""
import contextlib, pathlib, sys, typer
import minivllm_bench.suites.ab, minivllm_bench.tune.cost_model, minivllm_cli.app
from minivllm.records.schemas import bench, diagnostics, memdiff, tune
from minivllm_cli.memdiff import memdiff
with contextlib.suppress(typer.Exit):
    memdiff([pathlib.Path({str(RELEASE / "before.pkl.gz")!r})] * 2)
assert not {{"pydantic", "pydantic_core", "pandas", "scipy"}} & sys.modules.keys()
"""
    assert "Totals" in subprocess.check_output([sys.executable, "-c", program], text=True)
