import csv
import json
import time
from collections import Counter

import numpy as np
import pytest
import torch

from minivllm import SamplingParams, profile
from minivllm.core.kv.manager import KVCacheManager
from minivllm.profiling.attribution import attribute
from minivllm.profiling.intervals import OPERATIONS, Intervals
from minivllm.profiling.kernel_times import read_device_trace
from minivllm.profiling.roofline import WorkModel
from minivllm.profiling.verdict import largest_gap
from minivllm.runtime import sampler
from minivllm_reports.render import render
from minivllm_reports.views import view
from support.commands import busy_machine, minivllm, record_of, small
from support.models import VOCAB, load, random_prompt

LIMITS = {"bytes_per_second": 1e10, "flops_per_second": 1e11}
PARAMS = SamplingParams(max_tokens=4, ignore_eos=True, seed=1)
PROMPTS = [random_prompt(20), random_prompt(10, seed=1)]


@pytest.mark.parametrize("backend", ["cpu", "reference", *["triton"] * torch.cuda.is_available()])
def test_calls_and_work_by_hand(tiny, backend):
    llm = load(tiny(), backend, enable_prefix_caching=False)
    expected = [output.outputs for output in llm.generate(PROMPTS, PARAMS)]
    with profile(llm, limits=LIMITS) as result:
        assert [output.outputs for output in llm.generate(PROMPTS, PARAMS)] == expected
    record = result.record
    assert record["steps"]["tokens"] == [30, 2, 2, 2]
    prefill, decode = (
        {row["operation"]: row for row in record["stages"][name]["kernels"]}
        for name in ("prefill", "decode")
    )
    for name in ("qkv", "attention", "attention_out", "add_norm", "mlp_in", "mlp_out"):
        assert (prefill[name]["calls"], decode[name]["calls"]) == (2, 6)

    def done(row, rate):
        return pytest.approx(row[f"{rate}_per_second"] * row["seconds"])

    assert done(prefill["mlp_in"], "flops") == 2 * 30 * 2 * 200 * 72
    assert done(decode["logits"], "bytes") == 3 * VOCAB * 72 * 4
    assert done(prefill["attention"], "flops") == 4 * (210 + 55) * 72 * 2
    floor = 3 * 2 * 100 * 72 * 4 / 1e10
    assert decode["mlp_out"]["share_of_limit"] == pytest.approx(
        floor / decode["mlp_out"]["seconds"]
    )
    if backend == "cpu":
        assert set(decode["qkv"]["runs_as"]) == {"add_norm", "matmul", "rope_cache"}
    assert all(record["phases"].values())
    assert sum(record["phases"].values()) < record["wall_seconds"]
    assert record["largest_gap"]["text"] in str(result)


def test_a_mixture_of_experts_is_profiled(tiny):
    llm = load(tiny("mixtral"))
    with profile(llm, limits=LIMITS) as result:
        llm.generate(PROMPTS, PARAMS)
    calls = {row["operation"]: row["calls"] for row in result.record["stages"]["decode"]["kernels"]}
    assert calls["experts"] == 6 and "mlp_in" not in calls


@pytest.mark.parametrize(("backend", "itemsize"), [("cpu", 4), ("reference", 2)])
def test_activations_are_as_wide_as_the_back_end_keeps_them(tiny, backend, itemsize):
    llm = load(tiny(), backend, dtype="bfloat16")
    assert WorkModel.of_engine(llm._engine).activation_bytes == itemsize


def test_the_trace_nests_and_has_request_tracks_and_counters(tiny, tmp_path):
    llm, path = load(tiny(), max_num_seqs=1, num_kv_blocks=10), tmp_path / "trace.json"
    with profile(llm, chrome_trace=path, limits=LIMITS):
        llm.generate(PROMPTS, PARAMS)
    events = json.loads(path.read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    for track in {(event["pid"], event["tid"]) for event in slices}:
        open_ends = [float("inf")]
        on_track = [event for event in slices if (event["pid"], event["tid"]) == track]
        for event in sorted(on_track, key=lambda event: (event["ts"], -event["dur"])):
            open_ends = [end for end in open_ends if end > event["ts"]]
            assert 0 <= event["ts"] <= event["ts"] + event["dur"] <= open_ends[-1]
            open_ends.append(event["ts"] + event["dur"])
    # Perfetto takes a process's id for that of its main thread, and adds one if it is another's.
    threads = {(event["pid"], event["tid"]) for event in events if event["name"] == "thread_name"}
    assert all((pid, pid) in threads for pid, _ in threads)
    names = Counter((event["cat"], event["name"]) for event in slices)
    assert (names["step", "prefill step"], names["step", "decode step"]) == (2, 6)
    assert (names["kernel", "attention"], names["request", "decode"]) == (16, 2)
    usage = [event["args"]["%"] for event in events if event["name"] == "KV held"]
    assert usage == pytest.approx([20] * 4 + [10] * 4)


def test_the_engine_is_left_as_it_was(tiny):
    llm = load(tiny())
    decoder, observer = llm._engine.executor.runner.decoder, llm._engine.core.observer
    with pytest.raises(KeyError), profile(llm, limits=LIMITS) as result:
        with pytest.raises(ValueError, match="profiled already"), profile(llm, limits=LIMITS):
            pass
        with pytest.raises(ValueError, match="has not ended"):
            result.save("unused.json")
        raise KeyError
    assert llm._engine.executor.runner.decoder is decoder and llm._engine.core.observer is observer
    assert decoder.ops.log is None
    assert result.record["stages"] == {}


def test_an_empty_block_and_a_stream_that_outlives_the_block(tiny):
    llm = load(tiny())
    with profile(llm, limits=LIMITS) as empty:
        pass
    stream = llm.stream(PROMPTS[0], PARAMS)
    next(stream)
    with profile(llm, limits=LIMITS) as partial:
        next(stream)
    assert len(list(stream)) == 2
    assert (list(empty.record["stages"]), list(partial.record["stages"])) == ([], ["decode"])
    page = render([view(empty.record), view(partial.record)], "html")
    assert "took no step" in page and 'alt="Roofline"' in page


def test_a_graphs_kernels_take_their_names_from_an_eager_run():
    def annotation(time):
        return {"cat": "user_annotation", "name": "minivllm.x", "ts": time}

    def launch(time, *names):
        kernels = [
            {
                "cat": "kernel",
                "name": name,
                "ts": time + 5 + i,
                "dur": 1,
                "args": {"correlation": time},
            }
            for i, name in enumerate(names)
        ]
        return [{"cat": "cuda_runtime", "ts": time, "args": {"correlation": time}}, *kernels]

    events = [annotation(7000), *launch(7010, "gemm", "act", "gemm")]
    events += [annotation(7100), *launch(7110, "gemm"), *launch(7120, "act")]
    events += [annotation(7200), *launch(7210, "gemm"), *launch(7400, "copy")]
    kernels = read_device_trace(events, [1.0, 2.0, 3.0])
    assert kernels.start[:3] == pytest.approx([1.000015, 1.000016, 1.000017])
    labels = np.array([OPERATIONS.index("mlp_in"), OPERATIONS.index("mlp_out")])
    operations = Intervals(labels, np.array([2.0, 3.0]), np.array([2.0001, 3.0001]))
    attribution = attribute(kernels, operations, eager_runs=[(2.0, 3.0001)])
    names = [OPERATIONS[index] for index in attribution.operation]
    assert names == ["mlp_in", "mlp_in", "mlp_out"] * 2 + ["other"]
    assert attribution.starts_call.tolist() == [True, False, True] * 2 + [True]


def test_the_largest_gap_is_not_the_slowest_kernel():
    def row(operation, seconds, share):
        return {"operation": operation, "seconds": seconds, "share_of_limit": share} | {
            "bound_by": "bandwidth"
        }

    stage = {
        "seconds": 16,
        "phases": {"schedule": 0.5, "prepare": 0.2, "detokenise": 0.3},
        "kernels": [row("mlp_in", 10, 0.9), row("attention", 4, 0.5)],
        "between_kernels_seconds": 1,
    }
    assert largest_gap({"stages": {"decode": stage}})["text"] == (
        "The largest gap to the roofline is in decode: attention took 4.00 s, at 50% of what this "
        "machine's memory bandwidth allows. Closing it would save 2.00 s, "
        "or 12% of the engine's time."
    )


@pytest.mark.parametrize(
    ("owner", "function", "what", "row"),
    [
        (lambda llm: sampler, "sample", "sample", "sampling on the host"),
        (lambda llm: llm._engine.executor.runner, "_forward", "between_kernels", "between kernels"),
        (lambda llm: llm._engine, "step", "outside_steps", "outside steps"),
    ],
    ids=["sampling", "forward", "outside steps"],
)
def test_the_verdict_names_where_time_was_added(tiny, monkeypatch, owner, function, what, row):
    llm = load(tiny(), "reference")
    original, added = getattr(owner(llm), function), [0]

    def slowed(*arguments):
        added[0] += 1000  # On the clocks alone, so that no real delay can outweigh it.
        return original(*arguments)

    def clock():
        return time.perf_counter() + added[0]

    monkeypatch.setattr(llm._engine.core, "clock", clock)
    for module in ("intervals", "tracer"):
        monkeypatch.setattr(f"minivllm.profiling.{module}.perf_counter", clock)
    monkeypatch.setattr(owner(llm), function, slowed)
    with profile(llm, limits=LIMITS) as result:
        llm.generate(PROMPTS, SamplingParams(max_tokens=1))
    assert result.record["largest_gap"]["what"] == what
    cells = csv.DictReader(render([view(result.record)], "csv").splitlines())
    [ms] = [cell["value"] for cell in cells if (cell["row"], cell["column"]) == (row, "ms")]
    assert float(ms) == pytest.approx(1000 * added[0], rel=0.01)


def test_a_busy_machine_is_reported(tiny):
    llm = load(tiny())
    with busy_machine(), profile(llm, limits=LIMITS) as result:
        llm.generate(PROMPTS, PARAMS)
    assert "Other processes used" in str(result)


@pytest.mark.slow
def test_the_command_counts_waiting_for_arrivals_as_idle(tiny, tmp_path):
    lengths = ["--input-len", "8", "--output-len", "2", "--num-prompts", "2"]
    page = tmp_path / "profile.html"
    record = record_of("profile", *small(tiny()), *lengths, "--request-rate", "1", "--html", page)
    assert record["requests"][1]["added"] >= 1 and record["idle_seconds"] > 0
    assert [request["output_len"] for request in record["requests"]] == [2, 2]
    assert "request 3" in page.read_text()


@pytest.mark.parametrize("leaks", [False, True])
@pytest.mark.slow
def test_the_leak_check_counts_the_blocks_of_its_own_engine_only(tiny, monkeypatch, leaks):
    other = load(tiny())
    other._engine.core.scheduler.kv.pool.allocate()
    if leaks:
        monkeypatch.setattr(KVCacheManager, "free", lambda self, request: None)
    work = ["--input-len", 20, "--output-len", 2, "--num-prompts", 1, "--num-kv-blocks", 64]
    flags = ["--leak-check", "--max-growth", "1GiB"]
    record = record_of("profile", *small(tiny()), *work, *flags, status=1 if leaks else 0)
    assert bool(record["leak_check"]["warnings"]) == leaks


def test_clashing_outputs_are_refused_before_the_run(tmp_path):
    file = tmp_path / "out"
    run = minivllm("profile", "--model", "none", "--html", file, "--snapshot", file, status=2)
    assert "Two outputs" in run.stderr
