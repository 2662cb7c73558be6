import mmap
import pickle
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.cuda import _memory_viz

from minivllm import SamplingParams, memory_snapshot
from minivllm_bench.memdiff.gates import GrowthGate
from support.commands import minivllm, record_of, small, spawn
from support.models import load, random_prompt
from support.snapshots import block, changes, diff, saved, snapshot

MIB = 1 << 20
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
ANY_PEAK = [GrowthGate.parse("", "peak_bytes", "1TiB")]


def line():
    return sys._getframe(1).f_lineno


def by_line(record, key="delta_bytes"):
    return {site["line"]: site[key] for site in record["sites"] if site[key] and site["line"]}


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_users_own_code_is_recorded(device):
    older = torch.zeros(MIB, device=device)
    with memory_snapshot(device=device) as recorder:
        before = recorder.take()
        kept, kept_at = torch.ones(MIB, device=device)[:1], line()
        passing, passing_at = torch.empty(3 * MIB, device=device), line()
        del passing, older
        after = recorder.take()
    record = diff(before, after)
    assert by_line(record) == {kept_at: 4 * MIB}
    assert by_line(record, "delta_peak_bytes") == {kept_at: 4 * MIB, passing_at: 12 * MIB}
    assert (record["delta"]["allocated_bytes"], record["delta"]["peak_bytes"]) == (0, 16 * MIB)
    assert kept.item() == 1


@pytest.mark.slow
def test_training_resizing_and_odd_tensors():
    with memory_snapshot(device="cpu") as recorder:
        before = recorder.take()
        layer, made_at = torch.nn.Linear(256, 256, bias=False), line()
        _, backward_at = layer(torch.ones(4, 256)).sum().backward(), line()
        grown = torch.empty(1)
        _, resized_at = grown.resize_(1000), line()
        odd = torch.empty(9, device="meta"), torch.empty(0), torch.nn.LazyLinear(3)
        sparse, sparse_at = torch.ones(10, 10).to_sparse(), line()
        array = np.ones(100)
        shared, shared_at = (torch.from_numpy(array), torch.from_numpy(array)), line()
        record = diff(before, recorder.take())
    expected = {made_at: MIB // 4, backward_at: MIB // 4, resized_at: 4000}
    assert by_line(record) == expected | {sparse_at: 100 * (2 * 8 + 4), shared_at: 800}
    assert len(odd) + len(shared) + len(sparse) == 15


@pytest.mark.usefixtures("small_heap")
def test_windows_on_a_tensor_add_nothing():
    with memory_snapshot(device="cpu") as recorder:
        before = recorder.take()
        data, made_at = torch.zeros(16 * MIB), line()
        array = data.numpy()
        windows = [torch.from_numpy(array[i:]).view(-1) for i in range(1, 1001)]
        record = diff(before, recorder.take(), gates=ANY_PEAK)
    assert by_line(record) == {made_at: 64 * MIB} and len(windows) == 1000
    assert (record["delta"]["allocated_bytes"], record["delta"]["peak_bytes"]) == (64 * MIB,) * 2
    assert record["outcome"] == "passed"


WRAPPERS = [
    lambda view: torch.from_numpy(np.frombuffer(view, np.uint8)),
    lambda view: torch.frombuffer(view, dtype=torch.uint8),
    lambda view: torch.frombuffer(view, dtype=torch.uint8).view(-1),
    lambda view: torch.from_dlpack(np.frombuffer(view, np.uint8)),
]
WINDOW = st.tuples(st.sampled_from(WRAPPERS), st.integers(0, 999), st.integers(1, 300))


@pytest.mark.slow
@pytest.mark.usefixtures("small_heap")
@settings(max_examples=30)
@given(st.sampled_from([bytearray, lambda size: mmap.mmap(-1, size)]), st.data())
def test_each_byte_of_a_shared_buffer_counts_once(make_buffer, data):
    windows = data.draw(st.lists(WINDOW, min_size=12, max_size=12))
    view = memoryview(make_buffer(1300))
    with memory_snapshot(device="cpu") as recorder:
        before = recorder.take()
        tensors = [wrap(view[start : start + size]) for wrap, start, size in windows]
        held = recorder.take()
        del tensors
        record = diff(before, held, recorder.take(), gates=ANY_PEAK)
    covered = {byte for _, start, size in windows for byte in range(start, start + size)}
    grown = record["between"][0]["allocated_bytes"] - record["before"]["allocated_bytes"]
    assert grown == record["delta"]["peak_bytes"] == len(covered)
    assert (record["delta"]["allocated_bytes"], record["outcome"]) == (0, "passed")


@pytest.mark.usefixtures("small_heap")
def test_memory_that_changes_hands_unseen_keeps_the_trace_true():
    view = memoryview(bytearray(4000))
    with memory_snapshot(device="cpu") as recorder:
        before = recorder.take()
        torch.frombuffer(view, dtype=torch.uint8).max()  # No operation makes it, but one reads it.
        kept = torch.frombuffer(view[:1000], dtype=torch.uint8)
        record = diff(before, recorder.take(), gates=ANY_PEAK)
    assert (record["delta"]["allocated_bytes"], record["delta"]["peak_bytes"]) == (len(kept), 4001)
    assert record["outcome"] == "passed"


@pytest.mark.usefixtures("small_heap")
@pytest.mark.parametrize("size", [15 * MIB, 1], ids=["likely at its address", "elsewhere"])
def test_a_storage_that_is_emptied_is_freed(size):
    with memory_snapshot(device="cpu") as recorder:
        before = recorder.take()
        emptied = torch.empty(16 * MIB)
        emptied.untyped_storage().resize_(0)  # As FSDP does. It is no operation.
        kept, kept_at = torch.empty(size), line()
        record = diff(before, recorder.take(), gates=ANY_PEAK)
    assert by_line(record) == {kept_at: kept.nbytes} and record["outcome"] == "passed"


@pytest.mark.slow
def test_what_a_kept_graph_saved_before_the_block_is_counted():
    weight, kept = torch.ones(MIB, requires_grad=True), []
    taken = []
    for _ in range(2):
        with memory_snapshot(device="cpu") as recorder:
            taken.append(recorder.take())
        kept.append(weight.exp().sum())
    assert diff(*taken)["delta"]["allocated_bytes"] == 4 * MIB + 4


@pytest.mark.slow
def test_the_python_heap_is_recorded_on_request():
    with memory_snapshot(device="cpu", python_heap=True) as recorder:
        before = recorder.take()
        kept, kept_at = (np.ones(MIB, np.uint8), bytes(MIB)), line()
        record = diff(before, recorder.take(), own_code=["tests"])
    # The heap is every thread's, and another file may allocate on a line of the same number.
    [site] = (one for one in record["sites"] if f"test_recording.py:{kept_at}" in one["site"])
    assert site["delta_bytes"] == pytest.approx(sum(map(len, kept)), abs=1000)


def test_a_snapshot_is_written_when_the_block_fails(tmp_path):
    with pytest.raises(KeyError), memory_snapshot(tmp_path / "a.pkl", device="cpu") as recorder:
        kept = torch.ones(12345)
        with pytest.raises(ValueError, match="recorded already"), memory_snapshot():
            pass
        raise KeyError
    root = pickle.loads((tmp_path / "a.pkl").read_bytes())
    assert kept.nbytes in [one["total_size"] for one in root["segments"]]
    with pytest.raises(ValueError, match="has ended"):
        recorder.take()


def test_a_short_trace_says_that_it_lost_its_start():
    with memory_snapshot(device="cpu", max_events=20) as recorder:
        for _ in range(50):
            torch.ones(8)
        taken = recorder.take()
    [gate] = diff(taken, taken, gates=[GrowthGate.parse("", "peak_bytes", "5%")])["gates"]
    assert gate["outcome"] == "refused" and "lost its start" in gate["reason"]


def test_the_engines_accounts(tiny):
    llm = load(tiny(), num_kv_blocks=20, block_size=4)
    llm.generate(random_prompt(9), SamplingParams(max_tokens=1))
    stream = llm.stream(random_prompt(10, seed=1), SamplingParams(max_tokens=5, ignore_eos=True))
    next(stream)
    llm._engine.core.scheduler.kv.pool.allocate()
    stats = llm.memory_stats()
    states = [stats[f"{name}_blocks"] for name in ("owned", "cached", "orphaned", "free")]
    assert states == [3, 2, 1, 14]
    # Two layers of keys and values, for 3 heads of 8 float32 features and 4 tokens.
    assert stats["kv_cache_bytes"] == 20 * 2 * 2 * 3 * 8 * 4 * 4
    with memory_snapshot(device="cpu") as recorder:
        taken = recorder.take()
    record = diff(taken, taken)
    assert any(engine.items() <= stats.items() for engine in record["after"]["engines"])
    assert "KV block(s) are held by no live request" in record["warnings"][-1]


WORKLOAD = ["--input-len", "20", "--output-len", "4", "--num-prompts", "3", "--num-kv-blocks", "64"]
PLANTED = """\
import torch
from minivllm.runtime import sampler
kept, sample = [], sampler.sample
def leaky(*arguments):
    kept.append({})
    return sample(*arguments)
sampler.sample = leaky
"""


def planted(folder, leak):
    (folder / "sitecustomize.py").write_text(PLANTED.format(leak))
    return {"PYTHONPATH": ":".join([str(folder), *sys.path])}


@pytest.mark.slow
def test_a_planted_leak_is_named_and_clean_runs_pass(tiny, tmp_path):
    files = [tmp_path / name for name in ("a.pkl", "b.pkl", "leaky.pkl")]
    for file, extra in zip(files, [{}, {}, planted(tmp_path, "torch.ones(1000)")], strict=True):
        spawn("profile", *small(tiny()), *WORKLOAD, "--snapshot", file, **extra)
    gates = ["--max-growth", "0", "--max-peak-growth", "0"]
    assert record_of("memdiff", *files[:2], *gates)["outcome"] == "passed"
    record = record_of("memdiff", *files[1:], *gates, status=1)
    [(site, size)] = changes(record).items()
    assert site.endswith("sitecustomize.py:5 leaky") and size == 4 * 4000
    assert record["after"]["engines"][0]["total_blocks"] == 64

    root = pickle.loads(files[0].read_bytes())
    assert "total_reserved" in _memory_viz.segsum(root)  # PyTorch's own tools read it.
    assert "cudaMalloc" in _memory_viz.trace(root)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("leak", "expected"),
    [("None", ("passed", [])), ("bytearray(36000)", ("failed", [5]))],
    ids=["clean", "bytes"],
)
def test_the_leak_check_sees_python_objects(tiny, tmp_path, leak, expected):
    """In a process of its own, since the check also sees what other tests left in this one."""
    flags = [*small(tiny()), *WORKLOAD, "--leak-check", "--max-growth", "64KiB"]
    record = record_of("profile", *flags, run=spawn, status=None, **planted(tmp_path, leak))
    found = record["leak_check"]
    steady = [site["line"] for site in found["sites"] if site["steady"]]
    assert (found["outcome"], steady) == expected


@pytest.mark.slow
def test_the_leak_check_fails_the_command(tiny, tmp_path):
    extra = planted(tmp_path, "torch.ones(9000)")
    run = spawn("profile", *small(tiny()), *WORKLOAD, "--leak-check", status=1, **extra)
    assert "sitecustomize.py:5 leaky grew most (+281.2 KiB)" in run.stdout


def test_a_program_that_holds_no_tensor_passes_a_gate(tmp_path):
    path = tmp_path / "s.pkl"
    with memory_snapshot(device="cpu") as recorder:
        snapshot = recorder.take() | {"segments": [], "device_traces": []}
    snapshot["minivllm"] |= {"has_trace": False}
    path.write_bytes(pickle.dumps(snapshot))
    assert record_of("memdiff", path, path, "--max-growth", "1MiB")["outcome"] == "passed"


def test_a_peak_with_no_trace_is_never_a_pass(tmp_path):
    files = saved(tmp_path, snapshot(block(8)), snapshot(block(8)))
    run = minivllm("memdiff", *files, "--max-growth", "1", "--max-peak-growth", "1GiB", status=2)
    assert "has no trace" in run.stdout and "Passed" not in run.stdout


def test_memdiff_loads_no_torch_and_its_reports_keep_text_as_text(tmp_path):
    files = saved(tmp_path, snapshot(), snapshot(block(8, 'm.py:1:<b x="\x1b[2J">|')))
    record, page = tmp_path / "diff.json", tmp_path / "diff.html"
    run = spawn("memdiff", *files, "--output-json", record, PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    slow = {"torch", "transformers", "numpy", "pandas", "scipy", "ruamel.yaml"}
    assert "typer" in imported and not imported & slow and "\x1b" not in run.stdout
    minivllm("report", record, "-o", page)
    assert "&lt;b x=&#34;\\x1b[2J" in page.read_text() and "<b " not in page.read_text()
    assert "&gt;\\|" in minivllm("report", record, "--format", "markdown").stdout


@pytest.mark.service
def test_a_workers_short_trace_says_that_it_lost_its_start(tiny):
    llm = load(tiny(), "reference", pipeline_parallel_size=2, threads=1)
    with llm, memory_snapshot(device="cpu", max_events=20) as recorder:
        llm.generate(random_prompt(9), SamplingParams(max_tokens=2))
        taken = recorder.take()
    [gate] = diff(taken, taken, gates=ANY_PEAK)["gates"]
    assert gate["outcome"] == "refused" and "lost its start" in gate["reason"]
