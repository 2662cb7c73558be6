import ctypes
import mmap
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

from minivllm import SamplingParams, memory_snapshot
from minivllm.errors import InputError
from minivllm.snapshots import resident
from support.commands import minivllm, record_of, small
from support.models import load, random_prompt
from support.snapshots import block, changes, diff, event, saved, segment, snapshot

MIB = 1 << 20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")


def leak_in_c(size):
    malloc = ctypes.CDLL(None).malloc
    malloc.restype = ctypes.c_void_p
    address = malloc(size)
    ctypes.memset(address, 1, size)
    return ctypes.c_void_p(address)


def growth(before, after):
    """In whole MiB."""
    old, new = (root["minivllm"]["resident"]["parts"] for root in (before, after))
    return {name: round((new[name] - old[name]) / MIB) for name in new}


def with_resident(**parts):
    root = snapshot(block(512, "/app/a.py:1:f"))
    total = sum(parts.values())
    totals = {"total_bytes": total, "peak_bytes": total, "kv_reserved_bytes": 0}
    part = totals | {"untouched_bytes": 0, "parts": parts}
    metadata = {"schema_version": 1, "device": "cpu", "engines": [], "resident": part}
    return root | {"minivllm": metadata}


@on_linux
@pytest.mark.slow
def test_each_kind_of_memory_lands_in_its_part(small_heap, tmp_path):
    (tmp_path / "file").write_bytes(bytes(24 * MIB))
    with memory_snapshot(device="cpu") as recorder, (tmp_path / "file").open("rb") as file:
        before = recorder.take()
        half_touched = torch.empty(128 * MIB, dtype=torch.uint8)
        half_touched[: 64 * MIB] = 1
        # The collector does not track a dict that holds only arrays and bytes.
        held = [{"view": np.ones(40 * MIB, np.uint8)[:1], "text": b"x" * (36 * MIB)}]
        held += [torch.from_numpy(np.ones(48 * MIB, np.uint8))]
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        assert not any(mapped[:: mmap.PAGESIZE])
        leaked = leak_in_c(56 * MIB)
        rss = psutil.Process().memory_info().rss
        after = recorder.take()
    ctypes.CDLL(None).free(leaked)
    grown = growth(before, after)
    expected = {"tensors": 64 + 48, "python": 40 + 36, "files": 24}
    assert {name: grown[name] for name in expected} == pytest.approx(expected, abs=4)
    accounts = after["minivllm"]["resident"]
    assert sum(accounts["parts"].values()) == accounts["total_bytes"]
    assert accounts["total_bytes"] == pytest.approx(rss, abs=8 * MIB)
    assert accounts["untouched_bytes"] >= 60 * MIB


@on_linux
@pytest.mark.slow
def test_only_the_touched_pages_of_the_pool_count(tiny, small_heap):
    llm = load(tiny(), num_kv_blocks=None, kv_cache_memory="512MiB")
    before = resident.measure()
    llm.generate([random_prompt(100)], SamplingParams(max_tokens=1))
    after = resident.measure()
    assert after["kv_reserved_bytes"] == pytest.approx(512 * MIB, rel=0.01)
    # Each of the two layers touches its first blocks, which may be in a huge page or two.
    assert before["parts"]["kv_pool"] == 0 < after["parts"]["kv_pool"] <= 8 * MIB
    assert after["parts"]["kernels"] > 0


@on_linux
@pytest.mark.slow
def test_native_sees_a_leak_in_c_and_an_operations_scratch(small_heap):
    pytest.importorskip("memray")
    values = torch.rand(MIB)
    with memory_snapshot(device="cpu", native=True) as recorder:
        freed_later = leak_in_c(36 * MIB)
        before = recorder.take()
        ctypes.CDLL(None).free(freed_later)
        leaked = leak_in_c(80 * MIB)
        tensor = torch.ones(4 * MIB)
        line = sys._getframe().f_lineno + 1
        values.median()  # It sorts a copy.
        after = recorder.take()
    ctypes.CDLL(None).free(leaked)
    record = diff(before, after)
    assert sorted(changes(record).values())[-2:] == pytest.approx(
        [tensor.nbytes, 44 * MIB], rel=0.01
    )
    assert "leak_in_c" in record["sites"][0]["site"]
    assert growth(before, after)["native"] == pytest.approx(44, abs=2)
    scratch = record["after"]["resident"]["scratch"][0]
    assert f":{line}" in scratch["site"] and scratch["size_bytes"] == values.nbytes


@on_linux
def test_a_thread_that_is_building_a_tuple_is_unharmed(monkeypatch):
    turn = threading.Barrier(2, timeout=60)
    kept = [([], np.ones(77_777, np.uint8))]  # The list keeps the tuple tracked.
    real = resident.heaps.large_objects

    def items():
        yield turn.wait(), turn.wait()

    def after_the_thread(tracked):
        turn.wait()
        built.result()  # CPython raises SystemError if a tuple that it resizes is shared.
        return real([kept])

    monkeypatch.setattr(resident.heaps, "large_objects", after_the_thread)
    with ThreadPoolExecutor() as pool:
        built = pool.submit(tuple, items())
        turn.wait()
        assert [size for _, size in resident.Reading().arrays] == [77_777]


def test_native_without_memray_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "memray", None)
    with pytest.raises(InputError, match=r"minivllm\[native\]"), memory_snapshot(native=True):
        pass


def test_with_no_proc_the_parts_are_not_known(monkeypatch, small_heap):
    monkeypatch.setattr(resident, "_PAGEMAP", "/no/such/file")
    assert resident.measure() is None


def test_the_gate_and_the_advice_for_growth_that_nothing_explains(tmp_path):
    files = saved(tmp_path, with_resident(rest=100 * MIB), with_resident(rest=120 * MIB))
    minivllm("memdiff", *files, "--max-rss-growth", "20%")
    run = minivllm("memdiff", *files, "--max-rss-growth", "19MiB", status=1)
    assert "Resident memory grew by 20" in run.stdout and "--native" in run.stdout + run.stderr

    files = saved(tmp_path, snapshot(block(512)), with_resident(rest=MIB))
    run = minivllm("memdiff", *files, "--max-rss-growth", "1GiB", status=2)
    assert "does not have it" in " ".join(run.stdout.split())


@pytest.mark.parametrize(
    "damage",
    [{"parts": None}, {"parts": {"rest": 2 * MIB}}, {"total_bytes": -1}, {"scratch": [{}]}],
)
def test_damaged_accounts_are_refused(damage):
    root = with_resident(rest=MIB)
    root["minivllm"]["resident"] |= damage
    with pytest.raises(InputError, match="not a usable memory snapshot"):
        diff(root, root)


@pytest.mark.parametrize(("asked", "cause"), [(3000, "fragmentation"), (5000, "live data")])
def test_the_cause_of_running_out_is_judged_at_that_moment(asked, cause):
    """Then, 4096 of 10240 bytes were free in two pieces. A block of 4096 was freed afterwards."""
    free = [block(size, state="inactive") for size in (2048, 6144)]
    trace = [
        {"action": "oom", "size": asked, "device_free": 100, "frames": []},
        event("free_requested", 8192, 4096),
        event("free_completed", 8192, 4096),
    ]
    root = {"segments": [segment(free[0], block(2048), free[1])], "device_traces": [trace]}
    [failure] = diff(root, root)["after"]["out_of_memory"]
    assert (failure["live_bytes"], failure["kept_free_bytes"]) == (6144, 4096)
    assert failure["cause"] == cause


@on_linux
@pytest.mark.slow
def test_a_profile_has_its_peak_and_the_parts(tiny):
    workload = ["--input-len", "8", "--output-len", "2", "--num-prompts", "1"]
    memory = record_of("profile", *small(tiny()), *workload)["memory"]["resident"]
    assert memory["peak_bytes"] >= memory["total_bytes"] == sum(memory["parts"].values())
    assert memory["parts"]["weights"] > 0 and memory["parts"]["kv_pool"] > 0
