"""Ranks on NUMA nodes, from a made-up sysfs tree."""

import logging
import os
from types import SimpleNamespace

import psutil
import pytest

from minivllm import EngineConfig, SamplingParams
from minivllm.distributed import processes
from minivllm.utils import host, numa
from support.models import load

pytestmark = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")

# Two sockets of four cores, numbered as Linux numbers a Xeon's: CPU n + 8 is n's hyperthread.
XEON = {0: "0-3,8-11", 1: "4-7,12-15"}
FOUR = {0: "0-1", 1: "2-3", 2: "4-5", 10: "6-7"}


@pytest.fixture
def machine(tmp_path, monkeypatch, caplog):
    def make(nodes, allowed=None):
        files = {f"node/node{node}/cpulist": cpus for node, cpus in nodes.items()}
        for cpu in range(16) if nodes is XEON else ():
            files[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 8},{cpu % 8 + 8}"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True)
            (tmp_path / name).write_text(f"{text}\n")
        if allowed:
            monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed))
            monkeypatch.setattr(os, "sched_setaffinity", lambda pid, cpus: None)

    monkeypatch.setattr(numa, "SYSTEM", tmp_path)
    monkeypatch.setattr(numa, "OWN_MAPS", tmp_path / "numa_maps")
    monkeypatch.setattr(host, "container_cores", lambda: None)
    caplog.set_level(logging.INFO, "minivllm")
    return make


@pytest.fixture
def started(monkeypatch):
    """The threads and CPUs of the workers that a pool would start."""

    def handle(device, threads, cpus=None):
        return SimpleNamespace(threads=threads, cpus=cpus)

    def start(world_size, replica=0, **options):
        pool = processes.ProcessPool(EngineConfig(device="cpu", **options), world_size, replica)
        return [(worker.threads, worker.cpus) for worker in pool.workers]

    monkeypatch.setattr(processes, "ProcessHandle", handle)
    return start


@pytest.mark.parametrize(
    ("nodes", "allowed", "expected"),
    [
        (XEON, range(16), [{0, 1, 2, 3, 8, 9, 10, 11}, {4, 5, 6, 7, 12, 13, 14, 15}]),
        (XEON, range(16), [{0, 1, 8, 9}, {2, 3, 10, 11}, {4, 5, 12, 13}, {6, 7, 14, 15}]),
        (XEON, range(8), [{0, 1}, {2, 3}, {4, 5, 6, 7}]),
        (XEON, [2, 3, 4, 5, 13], [{2, 3}, {4, 5, 13}]),
        (XEON, range(5), [{0, 1}, {2, 3}]),
        (XEON, [0, 4], [{0}, {0}, {4}, {4}]),
        (FOUR, range(8), [{0, 1}, {2, 3}, {4, 5}, {6, 7}]),
        (FOUR, range(8), [{0, 1, 2, 3}, {4, 5, 6, 7}]),
        ({0: "0,2", 1: "", 2: "1,3"}, range(4), [{0, 2}, {1, 3}]),
    ],
)
def test_cores_are_divided_by_node(machine, nodes, allowed, expected):
    machine(nodes, allowed)
    assert [binding.cpus for binding in numa.divide(len(expected))] == expected


@pytest.mark.parametrize("nodes", [{}, {0: "0-7"}, XEON, {0: "0-1", 1: "?"}])
def test_one_node_binds_nothing_and_says_nothing(machine, started, caplog, nodes):
    machine(nodes, range(4))
    numa.hint_at_ranks()
    assert [cpus for _, cpus in started(2)] == [None, None] and not caplog.text


def test_threads_follow_physical_cores_replicas_and_the_quota(machine, started, monkeypatch):
    machine(XEON, range(16))
    assert started(2, 1, data_parallel_size=2) == [(2, {4, 5, 12, 13}), (2, {6, 7, 14, 15})]
    assert [threads for threads, _ in started(3)] == [2, 2, 4]
    assert [threads for threads, _ in started(2, threads=8)] == [8, 8]
    monkeypatch.setattr(host, "container_cores", lambda: 5.5)
    assert [threads for threads, _ in started(2)] == [3, 3]


def test_what_overrules_the_binding_is_named(machine, started, monkeypatch, caplog):
    def refuse(pid, cpus):
        raise PermissionError(1, "Operation not permitted")

    machine(XEON, range(16))
    assert started(2, threads=9) == [(9, None)] * 2 and "Lower --threads" in caplog.text
    numa.OWN_MAPS.write_text("55d0 default file=/bin/python\n")
    assert started(2)[0][1] and "policy" not in caplog.text
    numa.OWN_MAPS.write_text("55d0 interleave:0-1 file=/bin/python\n")
    assert started(2)[0][1] and "policy interleave:0-1" in caplog.text
    monkeypatch.setattr(os, "sched_setaffinity", refuse)
    assert started(2)[0][1] is None and "Operation not permitted" in caplog.text


@pytest.mark.service
def test_every_thread_of_a_real_worker_is_on_its_node(machine, tiny, caplog):
    allowed = os.sched_getaffinity(0)
    if len(allowed) < 2:
        pytest.skip("needs two cores")
    cpus = sorted(allowed)[:2]
    machine(dict(enumerate(cpus)))
    params = SamplingParams(temperature=0, max_tokens=3)
    expected = load(tiny()).generate("ab", params)[0].outputs
    assert "spans 2 NUMA nodes" in caplog.text
    caplog.clear()
    with load(tiny(), pipeline_parallel_size=2) as llm:
        assert llm.generate("ab", params)[0].outputs == expected and llm.config.threads == 1
        for cpu, worker in zip(cpus, llm._engine.executor.workers, strict=True):
            threads = psutil.Process(worker.pid).threads()
            assert all(os.sched_getaffinity(thread.id) == {cpu} for thread in threads)
    assert all(os.sched_getaffinity(one.id) == allowed for one in psutil.Process().threads())
    assert "Worker 1 is bound to NUMA node 1" in caplog.text and "spans" not in caplog.text
