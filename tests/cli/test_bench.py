"""The benchmark commands on a tiny model. Counts and records are checked; speeds never are."""

import json
import math
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from minivllm.loader.checkpoint import Checkpoint
from minivllm_bench.peers.baselines import BASELINES
from minivllm_bench.suites.mixer_cases import FamilyCaseBuilder
from minivllm_kernels.cpu.backend import CpuBackend
from support.commands import COMMAND, minivllm, record_of, small, spawn
from support.models import edited_copy

BRIEF = ["--input-len", "40", "--output-len", "6", "--num-prompts", "5"]


@pytest.fixture(scope="module")
def result(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("results") / "r.json"
    extra = ["--prefix-len", 32, "--max-concurrency", 1, "--goodput", "ttft:60000", "tpot:60000"]
    run = minivllm("bench", *small(tiny()), *BRIEF, *extra, "--output-json", path)
    return path, json.loads(path.read_text()), run.stdout


@pytest.mark.slow
def test_the_record_has_vllms_keys_and_exact_counts(result):
    _, record, table = result
    assert (record["completed"], record["failed"]) == (5, 0)
    assert (record["total_input_tokens"], record["total_output_tokens"]) == (200, 30)
    assert record["output_throughput"] == pytest.approx(30 / record["duration"])
    assert record["total_token_throughput"] == pytest.approx(230 / record["duration"])
    assert record["request_goodput"] == record["request_throughput"]
    assert record["objectives_ms"] == {"ttft": 60000, "tpot": 60000}
    assert min(record[key] for key in ("mean_ttft_ms", "median_tpot_ms", "p99_itl_ms")) > 0
    assert record["seed"] == 0 and record["hardware"]["cpu"] and record["versions"]["torch"]
    assert (
        record["limits"]["prefill"]["steps"] == 3 * 5
        and record["limits"]["decode"]["steps"] == 3 * 25
    )
    assert all(word in table for word in ("cpu back end", "TTFT", "TPOT", "Peak memory"))


@pytest.mark.slow
def test_no_repeat_gains_from_the_one_before(result):
    rates = [repeat["metrics"]["prefix_cache_hit_rate"] for repeat in result[1]["repeats"]]
    assert rates == [4 * 32 / 200] * 3


def test_a_record_is_a_trace_of_the_same_work(result, tiny):
    path, record, _ = result
    again = record_of(
        "bench", "--model", tiny(), "--trace", path, "--max-concurrency", 1, "--dry-run"
    )
    assert again["workload"]["fingerprint"] == record["workload"]["fingerprint"]


@pytest.mark.slow
def test_compare_exits_by_its_outcome_and_loads_no_torch(result, tmp_path):
    path, record, _ = result

    def variant(name, factor, **workload):
        repeats = [
            {"metrics": record["repeats"][0]["metrics"] | {"output_throughput": factor * speed}}
            for speed in (100, 101, 99)
        ]
        changed = record | {"repeats": repeats, "workload": record["workload"] | workload}
        (tmp_path / name).write_text(json.dumps(changed))
        return tmp_path / name

    base = variant("a", 1)
    assert "Passed" in minivllm("bench", "compare", base, variant("b", 0.99)).stdout
    assert "Failed" in minivllm("bench", "compare", base, variant("c", 0.8), status=1).stdout
    minivllm("bench", "compare", base, tmp_path / "c", "--max-regression", "30%")
    unlike = minivllm("bench", "compare", base, variant("d", 0.8, requests=9), status=2)
    assert "requests 5 → 9" in unlike.stdout
    run = spawn("bench", "compare", path, path, PYTHONPROFILEIMPORTTIME="1")
    assert "scipy" in run.stderr and " torch\n" not in run.stderr


@pytest.mark.parametrize("suffix", ["md", "csv", "html", "txt"])
def test_report_writes_each_format(result, tmp_path, suffix):
    minivllm("report", result[0], result[0], "-o", tmp_path / f"r.{suffix}")
    assert (tmp_path / f"r.{suffix}").read_text().count("Peak KV held") >= 2


@pytest.mark.slow
@pytest.mark.parametrize("name", BASELINES)
def test_a_peer_runs_the_same_requests_on_the_same_model(tiny, tmp_path, name):
    if hint := BASELINES[name].install_hint():
        pytest.skip(hint)
    record = record_of(
        *(
            "bench",
            "latency",
            *small(tiny("llama-llama3")),
            "--input-len",
            "9:40",
            "--output-len",
            "2:6",
        ),
        *("--batch-size", 8, "--num-iters", 2, "--baseline", name),
        XDG_CACHE_HOME=str(tmp_path),
    )
    [peer] = record["baselines"]
    for key in ("completed", "total_input_tokens", "total_output_tokens"):
        assert peer[key] == record[key]
    assert peer["first_token_agreement"] >= 0.75  # 16-bit arithmetic may flip a near-tie.
    assert peer["peak_memory_bytes"] > 0 and set(peer["share_of_limit"]) == {"first_tokens", "run"}
    ratios = [
        a["metrics"]["duration"] / b["metrics"]["duration"]
        for a, b in zip(peer["repeats"], record["repeats"], strict=True)
    ]
    assert peer["speedup"]["output_throughput"]["value"] == pytest.approx(
        math.sqrt(math.prod(ratios))
    )
    assert record["avg_latency"] == pytest.approx(sum(record["latencies"]) / 2)


@pytest.mark.slow
def test_failed_requests_fail_the_run_and_a_missing_peer_gets_a_hint(tiny, tmp_path):
    weights = load_file(tiny() / "model.safetensors")
    weights["model.norm.weight"][0] = math.nan
    save_file(weights, edited_copy(tiny(), tmp_path) / "model.safetensors")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    record = record_of(
        *("bench", *small(tmp_path), *BRIEF, "--baseline", "vllm"),
        status=2,
        MINIVLLM_VLLM_PYTHON=str(tmp_path / "bare/bin/python"),
    )
    assert (record["completed"], record["failed"], record["output_throughput"]) == (0, 5, 0)
    assert "not finite" in record["warnings"][0]
    assert "pip install vllm" in record["absent_baselines"]["vllm"]


@pytest.mark.slow
def test_ab_runs_each_side_with_its_own_options(tiny):
    record = record_of(
        *("bench", "ab", *small(tiny()), *BRIEF, "--repeats", 2, "--max-regression", "100%"),
        *("--metric", "output_throughput", "--b", f"block-size=24,python={sys.executable}"),
    )
    assert record["differences"]["options"]["block_size"] == [16, 24]
    assert [len(run["repeats"]) for run in record["runs"]] == [2, 2]
    assert [row["name"] for row in record["metrics"] if row["gate"]] == ["output_throughput"]


@pytest.mark.slow
def test_an_interrupted_sweep_resumes_and_leaves_no_process(tiny, tmp_path):
    path = tmp_path / "s.json"
    arguments = ["bench", "sweep", *small(tiny()), *BRIEF, "--block-size", "8,24"]
    arguments += ["--request-rate", "500,inf", "--repeats", "2", "--output-json", path]
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE) as process:
        while not path.exists():
            assert process.poll() is None
            time.sleep(0.01)
        workers = psutil.Process(process.pid).children()
        os.kill(process.pid, signal.SIGINT)
        assert process.wait(60) == 130 and b"Traceback" not in process.stderr.read()
    assert not psutil.wait_procs(workers, timeout=10)[1]
    before = json.loads(path.read_text())
    assert not before["complete"]

    assert "other options" in minivllm(*arguments, "--seed", 1, status=2).stderr
    run = minivllm(*arguments, "--plot", tmp_path / "s.png")
    after = json.loads(path.read_text())
    assert after["points"][0]["run"]["repeats"][0] == before["points"][0]["run"]["repeats"][0]
    assert [len(point["run"]["repeats"]) for point in after["points"]] == [2] * 4
    assert [point["run"]["options"]["block_size"] for point in after["points"]] == [8, 8, 24, 24]
    rounds = [line[:7] for line in run.stderr.splitlines() if line.startswith("Round")]
    assert rounds == sorted(rounds)
    assert (tmp_path / "s.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_kernels_covers_each_operation(tiny):
    record = record_of("bench", "kernels", *small(tiny()), "--tokens", "2", "--repeats", 1)
    rows = {(row["operation"], row["shape"]): row for row in record["kernels"]}
    assert len(rows) == 4 + 3 * 3
    for length in (512, 1024, 2048):
        row = rows["decode attention", f"16 × {length}"]
        assert row["flops_per_second"] * row["seconds"] == pytest.approx(4 * 16 * length * 72)
    row = rows["projection + activation", "2 tokens"]
    assert row["bytes_per_second"] * row["seconds"] == pytest.approx(4 * (200 * 72 + 2 * 172))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "operations"),
    [
        ("qwen3_5", {"RoPE + cache", "causal convolution", "gated delta rule"}),
        ("deepseek_v3", {"RoPE + cache", "projection by head", "decode attention"}),
        ("gpt_oss", {"projection + activation", "decode attention"}),
    ],
)
def test_kernels_has_each_familys_own_operations(tiny, name, operations, monkeypatch):
    monkeypatch.setattr("minivllm_bench.suites.kernel_cases.CONTEXTS", [16])
    spec = Checkpoint(str(tiny(name)), None).spec
    ops = CpuBackend(torch.device("cpu"), 1, "portable")
    cases = [*FamilyCaseBuilder(spec, ops, torch.float32, torch.float16, 16, None).all_cases([2])]
    assert operations <= {case.operation for case in cases}
    for case in cases:
        assert case.fused()().isfinite().all() and case.unfused(torch.float32)().isfinite().all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--input-len", "9:3"], "or MIN:MAX"),
        (["--baseline", "transfomers"], "Did you mean 'transformers'"),
        (["--goodput", "ttft"], "--goodput takes ttft:MS"),
        (["--input-len", "8", "latency"], "Options go after the mode"),
        (["-v", "latency"], "Options go after the mode"),
        (["--input-len", "500"], "16 of 16 requests are past the context length of 512"),
    ],
)
def test_a_mistake_gets_one_line(tiny, arguments, message):
    [line] = minivllm("bench", *small(tiny()), *arguments, status=2).stderr.splitlines()
    assert message in line
