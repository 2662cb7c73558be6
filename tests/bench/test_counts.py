"""Counts against values worked by hand, and against faults that are planted in the engine."""

import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from minivllm import EngineConfig
from minivllm.core.kv.block_pool import BlockPool
from minivllm.engine.create import create_engine
from minivllm.records.reader import validate_records
from minivllm.records.record import new_record
from minivllm.runtime import sampler
from minivllm_bench.driver.jobs import Job
from minivllm_bench.driver.loop import drive
from minivllm_bench.own_engine import EngineTarget
from minivllm_bench.stats.compare import RegressionGate
from minivllm_bench.stats.counts import compare_counts
from minivllm_bench.suites.counts import c_jobs
from minivllm_bench.suites.counts.engine import count_work
from minivllm_bench.suites.counts.kernels import KernelCounter
from minivllm_kernels.cpu import jobs
from minivllm_kernels.cpu.backend import CpuBackend
from minivllm_reports.views import view
from support.commands import minivllm, record_of, small
from support.models import TRITON_DEVICE, VOCAB

PREFIX = list(range(32))
JOBS = [Job([*PREFIX, 100 + index], 3) for index in range(2)]
WORKLOAD = dict.fromkeys(("requests", "input_tokens", "output_tokens", "max_concurrency"), 1)


def engine_of(folder, **options):
    options = {"device": "cpu", "threads": 1, "num_kv_blocks": 64} | options
    return create_engine(EngineConfig(model=str(folder), **options), with_tokenizer=False)


def counted(folder, requests=JOBS, max_concurrency=1, **options):
    threads = torch.get_num_threads()
    try:
        return count_work(engine_of(folder, **options), requests, max_concurrency)
    finally:
        torch.set_num_threads(threads)


def compared(a, b, metrics=(), **changes):
    facts = {"model_id": "m", "options": {}, "versions": {"python": "3.11", "torch": "2"}}
    facts["workload"] = WORKLOAD | {"fingerprint": "f"}
    sides = [new_record("bench.counts", counts=counts, **facts) for counts in (a, b)]
    record = compare_counts(sides[0], sides[1] | changes, RegressionGate(0, metrics), "AB")
    validate_records(record, "The comparison")
    return record


@pytest.fixture(scope="module")
def baseline(tiny):
    return counted(tiny())


def test_counts_are_those_worked_by_hand(baseline):
    assert baseline["steps"] == 6
    assert baseline["cache_hit_tokens"] == 32
    assert baseline["tokens_computed"] == 33 + 2 + 1 + 2
    assert baseline["tokens_recomputed"] == 0
    assert baseline["peak_kv_blocks"] == 3
    kernels = baseline["kernels"]
    # A layer has 72 features, 120 of queries, keys and values, and an MLP of 100.
    qkv, rest = 72 * 120, 72 * 72 + 3 * 72 * 100
    # After the last attention, only the 6 sampled rows go on.
    products = 38 * (2 * qkv + rest) + 6 * (rest + 72 * VOCAB)
    assert kernels["matmul"]["operations"] == 2 * products
    assert kernels["matmul"]["kernel_launches"] == 6 * (2 * 4 + 1)
    pairs = sum(range(1, 36)) + 33 + 34 + 35
    assert kernels["attention"]["operations"] == 2 * 4 * pairs * 72
    keys = 2 * (33 + 34 + 35)
    assert kernels["attention"]["bytes"] == 2 * 4 * (2 * keys * 24 + 2 * 38 * 72)
    assert baseline["functions"]["core/scheduler.py:Scheduler.schedule"] == 6


def test_every_c_kernel_of_a_step_has_its_work():
    assert set(c_jobs.WORK) == {one for one in jobs.NAMES if not one.startswith(("probe", "check"))}


@pytest.mark.slow
def test_products_are_those_that_torch_counts(tiny):
    folder = tiny("mixtral")
    target = EngineTarget(engine_of(folder, backend="reference", threads=None))
    with FlopCounterMode(display=False) as flops:
        drive(target, JOBS, max_concurrency=1)
    expected = flops.get_flop_counts()["Global"]
    reference = counted(folder, backend="reference")["kernels"]
    assert reference["torch.mm"]["operations"] == expected[torch.ops.aten.mm]
    assert reference["torch.bmm"]["operations"] == expected[torch.ops.aten.bmm]
    # The reference pads its experts' rows. The C kernels run two experts for each row, and no more.
    experts = 2 * (38 + 6) * 2 * 3 * 72 * 100
    matmul = counted(folder)["kernels"]["matmul"]
    assert matmul["operations"] == expected[torch.ops.aten.mm] + experts


def test_a_view_is_free_and_a_copy_is_not():
    pool = torch.zeros(1000, 8)
    rows = torch.tensor([1, 2])
    counter = KernelCounter(pool)
    with torch.inference_mode(), counter.counting():
        pool[:4].reshape(-1).contiguous().float()
        assert not counter.by_kernel()
        pool[:4].T.contiguous()
        pool[rows] = pool[rows]
    kernels = counter.by_kernel()
    assert kernels["torch.clone"] == {
        "kernel_launches": 1,
        "operations": 0,
        "bytes": 256,
        "allocations": 1,
        "allocated_bytes": 128,
    }
    assert kernels["torch.index"]["bytes"] == kernels["torch.index_put_"]["bytes"] == 16 + 2 * 64


def test_a_preempted_request_recomputes_what_it_had(tiny):
    requests = [Job([index] * 16, 20) for index in range(2)]
    counts = counted(tiny(), requests, None, num_kv_blocks=4, enable_prefix_caching=False)
    assert (counts["preemptions"], counts["tokens_recomputed"]) == (1, 32)
    assert counts["tokens_computed"] == 2 * 35 + 32


def test_arrivals_follow_the_steps_and_not_the_wall_clock(tiny):
    # The first step takes 14 ms of that clock and the next 11, so the second request joins step 3.
    requests = [Job([1] * 4, 4), Job([2] * 4, 4, arrival=0.02), Job([3] * 4, 1, arrival=3600)]
    assert counted(tiny(), requests, None)["steps"] == 2 + 4 + 1


def test_equal_runs_pass_on_any_number_of_threads(tiny, baseline):
    again = counted(tiny(), threads=2)
    assert again == baseline
    record = compared(baseline, again)
    assert (record["outcome"], record["causes"]) == ("passed", [])


def test_a_lost_cache_hit_is_caught(tiny, baseline, monkeypatch):
    monkeypatch.setattr(BlockPool, "find", lambda *_: None)
    record = compared(baseline, counted(tiny()))
    assert record["outcome"] == "failed"
    assert view(record).conclusion.startswith("Failed: cache_hit_tokens fell by 32 (-100.0%)")
    cause = {"name": "prefix cache misses", "metric": "tokens_computed", "difference": 32}
    assert record["causes"][0] == cause | {"change": 32 / 38}
    for row in record["metrics"]:
        if changes := [one["change"] for one in record["causes"] if one["metric"] == row["name"]]:
            assert sum(changes) == pytest.approx(row["change"])


@pytest.mark.parametrize("backend", ["cpu", pytest.param("reference", marks=pytest.mark.slow)])
def test_an_added_copy_is_caught_and_named_first(tiny, monkeypatch, backend):
    before = counted(tiny(), backend=backend)
    sample = sampler.sample_spans
    monkeypatch.setattr(
        sampler, "sample_spans", lambda ops, logits, *rest: sample(ops, logits.clone(), *rest)
    )
    after = counted(tiny(), backend=backend)
    assert after["bytes"] - before["bytes"] == 6 * 2 * VOCAB * 4
    assert after["allocations"] - before["allocations"] == 6
    record = compared(before, after)
    assert (record["outcome"], record["causes"][0]["name"]) == ("failed", "torch.clone")
    assert compared(after, before)["outcome"] == "passed"
    assert compared(before, after, metrics=["steps"])["outcome"] == "passed"


def test_an_added_launch_is_counted_in_every_replay_of_its_graph(tiny, baseline, monkeypatch):
    embed = CpuBackend.embed

    def copied(ops, ids, *arguments, **keywords):
        return ops.take_rows(embed(ops, ids, *arguments, **keywords), list(range(len(ids))))

    monkeypatch.setattr(CpuBackend, "embed", copied)
    counts = counted(tiny())
    assert counts["kernel_launches"] - baseline["kernel_launches"] == 6
    assert counts["bytes"] - baseline["bytes"] == 38 * 2 * 72 * 4


def test_a_rise_from_zero_fails(baseline):
    record = compared(baseline, baseline | {"preemptions": 1})
    assert view(record).conclusion == "Failed: preemptions rose by 1 (from 0)."


def test_calls_under_another_python_are_gated_only_by_name(baseline):
    more = baseline | {"python_calls": baseline["python_calls"] + 1}
    newer = {"versions": {"python": "3.13", "torch": "2"}}
    assert compared(baseline, more)["outcome"] == "failed"
    record = compared(baseline, more, **newer)
    assert record["outcome"] == "passed" and "python differ" in record["warnings"][0]
    assert compared(baseline, more, ["python_calls"], **newer)["outcome"] == "failed"


@pytest.mark.slow
def test_tritons_launches_are_counted(tiny):
    pytest.importorskip("triton")
    options = {"backend": "triton", "device": TRITON_DEVICE, "enforce_eager": True}
    kernels = counted(tiny("llama-64"), [Job([1, 2], 1)], **options)["kernels"]
    assert kernels["triton.attention_kernel"]["kernel_launches"] == 2


@pytest.mark.parametrize(
    "flags", [["--tensor-parallel-size", "3"], ["--compile"], ["--kv-store", "redis://127.0.0.1"]]
)
def test_what_cannot_be_counted_is_refused_by_name(tiny, flags):
    assert flags[0] in minivllm("bench", "counts", *small(tiny()), *flags, status=2).stderr


@pytest.mark.slow
def test_the_command_repeats_itself_and_compare_gates_it(tiny, tmp_path):
    flags = ["bench", "counts", *small(tiny()), "--request-rate", "20"]
    first, second = record_of(*flags), record_of(*flags, PYTHONHASHSEED="7")
    assert first["counts"] == second["counts"] and first["counts"]["cache_hit_tokens"]

    def compare(record, *flags, status):
        files = [tmp_path / "a.json", tmp_path / "b.json"]
        for file, content in zip(files, (first, record), strict=True):
            file.write_text(json.dumps(content))
        run = minivllm("bench", "compare", *files, "--max-regression", "0%", *flags, status=status)
        return run.stdout + run.stderr

    assert "cannot see a slower kernel" in compare(second, status=0)
    worse = second | {"counts": second["counts"] | {"bytes": second["counts"]["bytes"] + 1}}
    assert "bytes rose by 1 B" in compare(worse, status=1)
    other = second | {"workload": second["workload"] | {"fingerprint": "0"}}
    assert "workloads differ" in compare(other, status=2)
    assert "not a count" in compare(second, "--metric", "mean_ttft_ms", status=2)
    assert "is damaged" in compare(second | {"counts": {}}, status=2)
    assert "two files of counts" in compare(second | {"kind": "run"}, status=2)
