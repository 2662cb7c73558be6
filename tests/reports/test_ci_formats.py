"""JUnit XML as junitparser reads it, and the JSON of github-action-benchmark."""

import json
import re
from pathlib import Path

import pytest
from junitparser import JUnitXml

from minivllm_bench.stats.compare import RegressionGate
from minivllm_bench.stats.counts import compare_counts
from minivllm_reports.action_benchmark import action_benchmark
from support.commands import minivllm

RECORDS = Path(__file__).parents[1] / "release/1/records"
AWKWARD = '<a href="x">&]]> \x00\x1b[31m \ud800 \uffff é 你好'


def stored(name):
    return json.loads((RECORDS / f"{name}.json").read_text())


def results(folder, *records):
    """The results of each test case, by its name."""
    files = [folder / f"{index} & <.json" for index in range(len(records))]
    for file, record in zip(files, records, strict=True):
        file.write_text(json.dumps(record))
    minivllm("report", *files, "-o", folder / "out.xml")
    xml = JUnitXml.fromfile(str(folder / "out.xml"))
    written = xml.tests, xml.failures, xml.errors
    xml.update_statistics()
    assert written == (xml.tests, xml.failures, xml.errors)
    return {case.name: case.result for suite in xml for case in suite}


def kinds(cases):
    return {name: [type(one).__name__ for one in result] for name, result in cases.items()}


@pytest.mark.parametrize("name", ["bench.ab", "bench.compare"])
def test_each_gated_metric_is_a_test_case(tmp_path, name):
    record = stored(name)
    gates = {"mean_ttft_ms": "passed", "mean_tpot_ms": "failed", "p99_itl_ms": "undecided"}
    for metric in record["metrics"]:
        metric |= {"gate": gates.get(metric["name"]), "change": 0.2, "low": 0.1, "high": 0.3}
    cases = results(tmp_path, record | {"outcome": "failed"})
    assert kinds(cases) == {
        "mean_ttft_ms": [],
        "mean_tpot_ms": ["Failure"],
        "p99_itl_ms": ["Skipped"],
    }
    assert "+20.0% (+10.0% to +30.0%)" in cases["mean_tpot_ms"][0].message
    assert re.match(r"TPOT went from [\d.]+ ms to [\d.]+ ms,", cases["mean_tpot_ms"][0].message)
    broken = record | {"outcome": "failed", "b": record["b"] | {"failed": 2}}
    assert kinds(results(tmp_path, broken))["requests"] == ["Failure"]
    refused = record | {"outcome": "refused", "refusal": "The workloads differ."}
    assert kinds(results(tmp_path, refused)) == {"comparable": ["Error"]}


def test_a_count_is_whole_and_has_no_interval(tmp_path):
    a = json.loads((RECORDS.parents[2] / "records/counts_and_startup.json").read_text())
    a, b = (
        a["bench.counts"] | {"counts": a["bench.counts"]["counts"] | {"cache_hit_tokens": hits}}
        for hits in (256, 0)
    )
    [failure] = results(tmp_path, compare_counts(a, b, RegressionGate(0.05), "AB"))[
        "cache_hit_tokens"
    ]
    assert failure.message == "cache_hit_tokens went from 256 to 0, by -100.0%. The limit is 5%."


def test_other_verdicts_are_test_cases_whatever_their_text(tmp_path):
    gate = {"metric": "peak_bytes", "outcome": "failed", "reason": AWKWARD}
    finding = {"severity": "problem", "what": AWKWARD, "fix": "Mend it."}
    cases = results(
        tmp_path,
        stored("memdiff") | {"outcome": "failed", "gates": [gate]},
        stored("verify") | {"model_id": "model", "failures": [AWKWARD]},
        stored("doctor") | {"findings": [finding]},
    )
    failed = {name: result[0].message for name, result in cases.items() if result}
    assert failed.keys() == {"peak_bytes", "model", "no problems"}
    assert all('<a href="x">&]]>' in text and "é 你好" in text for text in failed.values())
    assert not any(results(tmp_path, stored("verify") | {"failures": []}).values())


@pytest.mark.parametrize(
    ("format", "names", "message"),
    [
        ("junit", ["bench.ab", "bench.throughput"], "no gate"),
        ("github-action-benchmark", ["doctor"], "no figures"),
        ("github-action-benchmark", ["bench.serve", "bench.serve"], "its own --label"),
    ],
)
def test_a_record_that_does_not_fit_is_refused(tmp_path, format, names, message):
    files = [RECORDS / f"{name}.json" for name in names]
    run = minivllm("report", *files, "--format", format, "-o", tmp_path / "out", status=2)
    assert message in run.stderr and not (tmp_path / "out").exists()


def test_benchmark_entries_have_the_actions_fields_and_names_of_their_own():
    files = [RECORDS / f"bench.{name}.json" for name in ("throughput", "latency", "serve", "ab")]
    entries = json.loads(minivllm("report", *files, "--format", "github-action-benchmark").stdout)
    assert len({entry["name"] for entry in entries}) == len(entries) > 20
    for entry in entries:
        assert isinstance(entry.pop("value"), int | float)
        assert {"name", "unit"} <= entry.keys() <= {"name", "unit", "range", "extra"}
        assert all(isinstance(text, str) for text in entry.values())


def test_a_rate_is_inverted_so_that_smaller_is_better():
    record = stored("bench.ab")
    record["runs"][1]["repeats"] = [{"metrics": {"output_throughput": x}} for x in (100, 200, 500)]
    [entry] = json.loads(action_benchmark([("r.json", record)]))
    assert (entry["value"], entry["unit"], entry["range"]) == (5, "ms/token", "± 4.04")


def test_counts_are_named_by_their_path():
    record = {"kind": "bench.counts", "counts": {"steps": 3, "kernels": {"matmul": {"bytes": 8}}}}
    record["counts"] |= {"cache_hit_tokens": 64, "functions": {"step": 3}}
    assert json.loads(action_benchmark([("r.json", record)])) == [
        {"name": "bench.counts: steps", "unit": "count", "value": 3},
        {"name": "bench.counts: kernels.matmul.bytes", "unit": "bytes", "value": 8},
    ]
