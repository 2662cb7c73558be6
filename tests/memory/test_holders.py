"""Planted leaks, whose holders are known because the tests planted them."""

import functools
import gc
import sys
import threading
import types
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

from minivllm import memory_snapshot
from minivllm.errors import InputError
from minivllm.snapshots import holders
from minivllm.snapshots.buffers import segment
from minivllm_bench.memdiff.gates import GrowthGate
from support.commands import minivllm, record_of
from support.leaks import LEAKS, START
from support.snapshots import diff, saved

GATE = [GrowthGate.parse("", "allocated_bytes", "16KiB")]

pytestmark = pytest.mark.usefixtures("small_heap")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Snapshots of a program after its first step, and after its fifth."""
    # The search would go through all of pytest and torch, for the tensors of other tests.
    real = holders.namespaces

    def only_the_program(frames):
        return [one._replace(is_ours=one.where != "train.py") for one in real(frames)]

    monkeypatch.setattr(holders, "namespaces", only_the_program)

    def run(code, leak=True, **options):
        module = types.ModuleType("train")
        module.__file__, module.LEAK = str(tmp_path / "train.py"), leak
        Path(module.__file__).write_text(START + code)
        monkeypatch.setitem(sys.modules, "train", module)
        with memory_snapshot(device="cpu", **options) as recorder:
            exec(compile(START + code, module.__file__, "exec"), vars(module))
            module.step(0)
            before = recorder.take()
            for index in range(1, 5):
                module.step(index)
            return before, recorder.take()

    yield run
    gc.enable()
    gc.collect()


@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_fails_the_gate_and_its_holder_is_named(run, name):
    code, chain = LEAKS[name]
    record = diff(*run(code, arrays=True), gates=GATE)
    site = record["sites"][0]
    assert (record["outcome"], site["held_by"]) == ("failed", chain)
    assert record["delta"]["allocated_bytes"] == pytest.approx(4 * 65536, abs=100)
    assert (site["shape"], site["dtype"]) == ([128, 128], "float32")
    assert site["count"] == (10 if name == "loss" else 5)
    assert name == "array" or site["source"] in code


@pytest.mark.slow
@pytest.mark.parametrize("name", LEAKS)
def test_its_clean_version_passes(run, name):
    assert diff(*run(LEAKS[name][0], leak=False, arrays=True), gates=GATE)["outcome"] == "passed"


@pytest.mark.slow
def test_what_the_totals_leave_out_is_still_named(run, tmp_path):
    code = """
log = {}
def step(i):
    kept.append(np.ones(1 << 17))
    log.update((f"{i} {j}", "x" * (1000 + j)) for j in range(100))
"""
    files = saved(tmp_path, *run(code))
    record = record_of("memdiff", *files, "--max-growth", "0")
    arrays, objects = record["uncounted"]
    assert (arrays["held_by"], arrays["delta_bytes"]) == (
        "kept (train.py) → list of 5 → ndarray",
        4 << 20,
    )
    assert (objects["held_by"], objects["delta_count"]) == ("log (train.py) → dict of 500", 400)
    assert objects["delta_bytes"] == pytest.approx(400 * 1100, rel=0.2)
    assert "NumPy arrays grew by 4.0 MiB" in record["warnings"][-1]
    assert "log (train.py) → dict of 500" in minivllm("memdiff", *files).stdout


@pytest.mark.slow
def test_an_array_that_tracemalloc_counts_has_a_line_and_a_holder(run):
    code = "def step(i):\n    kept.append(np.empty(1 << 17))\n"
    record = diff(*run(code, python_heap=True))
    site = record["sites"][0]
    assert (site["line"], site["held_by"]) == (4, "kept (train.py) → list of 5 → ndarray")
    assert record["delta"]["allocated_bytes"] < 5 << 20


def test_a_helper_that_only_allocates_is_not_the_site(run):
    code = """
def make(n):
    return torch.zeros(n)
def make_half(n):
    buffer = make(int(n)).to(torch.float16)
    return buffer.fill_(1)
def compute(n):
    return make(n).cos()
def remember(n):
    kept.append(make(n))
    return kept[-1]
def step(i):
    kept.append(make(1000))
    kept.append(make_half(1000))
    kept.append(compute(100))
    remember(10)
"""
    before, after = run(code)
    expected = ["kept.append(make(1000))", "kept.append(make_half(1000))"]
    expected += ["return make(n).cos()", "kept.append(make(n))"]
    assert [site["source"] for site in diff(before, after)["sites"][:4]] == expected
    del before["minivllm"]  # A snapshot that names no helpers still has the same sites.
    assert min(site["delta_bytes"] for site in diff(before, after)["sites"] if site["line"]) > 0


def test_the_search_runs_none_of_the_programs_code():
    calls = []

    def spy(*arguments, **_):
        calls.append(arguments)

    names = ["__getattribute__", "__repr__", "__hash__", "__eq__", "__len__", "__iter__"]
    methods = dict.fromkeys(names, spy) | dict.fromkeys(["__dict__", "__class__"], property(spy))
    meta = type("Meta", (type,), dict.fromkeys(names, spy))
    odd = dict.fromkeys(["grad", "grad_fn", "base", "shape"], property(spy))
    odd["__torch_function__"] = classmethod(spy)
    tensor = torch.ones(9)
    box = meta("Box", (list,), methods)([0, 1, 2])
    list.append(box, torch.ones(5).as_subclass(type("Odd", (torch.Tensor,), odd)))
    list.append(box, np.ones(5).view(type("Odd", (np.ndarray,), odd)))
    list.append(box, tensor)
    segments = [segment(tensor.data_ptr(), tensor.nbytes, [])]
    del tensor
    calls.clear()
    found = holders.describe({"segments": segments, "device_traces": [[]]})
    [holder] = (one for one in found["holders"] if one["kind"] == "tensors")
    assert holder["steps"][1:] == ["Box", "Tensor"] and not calls


def test_another_threads_locals_are_named_and_not_kept_alive():
    turn, seen = threading.Barrier(2), []

    def work():
        scratch = torch.ones(9)
        seen.extend([segment(scratch.data_ptr(), 36, []), weakref.ref(scratch)])
        turn.wait(), turn.wait()
        del scratch
        seen.append(seen[1]())

    thread = threading.Thread(target=work)
    thread.start()
    turn.wait()
    gc.disable()
    try:
        found = holders.describe({"segments": seen[:1], "device_traces": [[]]})
    finally:
        turn.wait()
        thread.join()
        gc.enable()
    [holder] = (one for one in found["holders"] if one["kind"] == "tensors")
    assert holder["steps"] == ["scratch (work in test_holders.py)", "Tensor"] and seen[2] is None


def test_a_gpus_blocks_are_found_by_address():
    """They are larger than their tensors, share a segment, and old ones have no address."""
    pool = torch.ones(1024, dtype=torch.uint8)
    address = pool.data_ptr()
    sizes = [("inactive", 4096), ("active_allocated", 1536), ("inactive", 512)]
    blocks = [{"state": state, "size": size, "frames": []} for state, size in sizes]
    segments = [{"device": 1, "address": address - 4096, "blocks": blocks}]
    found = holders.describe({"segments": segments, "device_traces": [[], []]})
    [holder] = (one for one in found["holders"] if one["kind"] == "tensors")
    assert (holder["device"], holder["addresses"], holder["bytes"]) == (1, [address], 1536)
    assert holder["steps"][0].startswith("pool ")


def test_the_search_says_when_it_gave_up(run, monkeypatch):
    monkeypatch.setattr(holders, "describe", functools.partial(holders.describe, seconds=0))
    record = diff(*run(LEAKS["view"][0]))
    assert "gave up" in record["warnings"][-1] and "held_by" not in record["sites"][0]


@pytest.mark.parametrize(
    "damage",
    [
        {"holders": 7},
        {"holders": [{"kind": "tensors", "steps": ["a"], "lengths": []}]},
        {"shapes": [{"device": 0, "dtype": "x", "shape": [1], "addresses": [[]]}]},
        {"source": [{"filename": "a.py", "lines": {1: 2}, "helpers": []}]},
    ],
)
def test_damaged_holders_are_refused(damage):
    metadata = {"schema_version": 1, "device": "cpu", "engines": []}
    root = {"segments": [], "minivllm": metadata | damage}
    with pytest.raises(InputError, match="not a usable memory snapshot"):
        diff(root, root)
