"""Divides this process's cores among ranks, so that each computes beside its own memory.

Linux puts a page on the node of the core that first writes to it. A process that is bound from
its start therefore has its weights and its KV pool on its own node.
"""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

T = TypeVar("T")
Core = frozenset[int]  # The logical CPUs of one physical core.

SYSTEM = Path("/sys/devices/system")
OWN_MAPS = Path("/proc/self/numa_maps")

logger = logging.getLogger(__name__)


class Binding(NamedTuple):
    nodes: Sequence[int]
    cores: Sequence[Core]

    @property
    def cpus(self) -> set[int]:
        return set().union(*self.cores)


def cores_by_node() -> dict[int, list[Core]]:
    """The cores in this process's affinity mask. A node that has none of them is left out."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    nodes = {}
    for folder in SYSTEM.glob("node/node[0-9]*"):
        if cpus := _read_cpus(folder / "cpulist") & allowed:
            cores = {_siblings(cpu) & cpus for cpu in cpus}
            nodes[int(folder.name.removeprefix("node"))] = sorted(cores, key=min)
    return dict(sorted(nodes.items()))


def divide(num_ranks: int) -> list[Binding]:
    """A binding for each rank, or none with one node. Neighbouring ranks share a node."""
    nodes = cores_by_node()
    if len(nodes) < 2:
        return []
    if num_ranks < len(nodes):  # With only one node each, the others would be idle.
        groups = _split(list(nodes), num_ranks)
        return [Binding(group, [core for n in group for core in nodes[n]]) for group in groups]
    # The slowest rank sets the pace, so each goes where its share of cores would be largest.
    counts = Counter[int]()
    for _ in range(num_ranks):
        counts[max(nodes, key=lambda node: len(nodes[node]) / (counts[node] + 1))] += 1
    return [Binding([n], share) for n, cores in nodes.items() for share in _split(cores, counts[n])]


@contextmanager
def bound_to(cpus: set[int]) -> Iterator[None]:
    """Binds the calling thread alone. A process that it starts meanwhile inherits the binding."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def inherited_memory_policy() -> str | None:
    """A policy that overrules local allocation, such as that of `numactl --interleave`."""
    try:
        with OWN_MAPS.open(errors="replace") as maps:
            policy = maps.readline().split()[1]
    except (OSError, IndexError):
        return None
    return None if policy in ("default", "local") else policy


def hint_at_ranks() -> None:
    """For a model that runs in this one process."""
    if (count := len(cores_by_node())) > 1:
        logger.info(
            "This process spans %d NUMA nodes, and memory on another node is slower. "
            "Try a rank on each: --tensor-parallel-size %d, or --data-parallel-size %d to serve.",
            *[count] * 3,
        )


def _split(items: list[T], count: int) -> list[list[T]]:
    """Even runs. Where there are too few items, several runs get the same one."""
    starts = [len(items) * index // count for index in range(count)]
    ends = [*starts[1:], len(items)]
    return [items[start : max(end, start + 1)] for start, end in zip(starts, ends, strict=False)]


def _siblings(cpu: int) -> Core:
    return _read_cpus(SYSTEM / f"cpu/cpu{cpu}/topology/thread_siblings_list") | {cpu}


def _read_cpus(path: Path) -> frozenset[int]:
    """A list such as `0-3,8`. It is empty for a node of memory alone, and a sandbox may hide it."""
    try:
        spans = [span.split("-") for span in path.read_text().split(",")]
        return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))
    except (OSError, ValueError):
        return frozenset()
