"""The cores and memory that this process may really use, container limits included."""

import math
import os
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def _numbers(name: str) -> list[int]:
    """The positive numbers in a control file. `max`, -1 and a missing file all mean no limit."""
    try:
        return [int(word) for word in (CGROUP / name).read_text().split() if word.isdigit()]
    except OSError:
        return []


def affinity_cores() -> int | None:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None


def container_cores() -> float | None:
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us") + _numbers(
        "cpu/cpu.cfs_period_us"
    )
    return quota[0] / quota[1] if len(quota) == 2 else None


def container_memory() -> int | None:
    limits = _numbers("memory.max") or _numbers("memory/memory.limit_in_bytes")
    # The older kind of group writes "no limit" as a huge number.
    return next((limit for limit in limits if limit < 1 << 60), None)


def usable_cores() -> int:
    """Physical cores: a second thread on one core adds no multipliers."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return min(cores, affinity_cores() or cores, math.ceil(container_cores() or cores))


def available_memory() -> int:
    available = psutil.virtual_memory().available
    if limit := container_memory():
        # The group's own count of use includes file cache, which it would give back.
        available = min(available, max(0, limit - psutil.Process().memory_info().rss))
    return available
