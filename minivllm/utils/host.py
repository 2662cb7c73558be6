"""The cores and memory that this process may really use, container limits included."""

import math
import os
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def _read_limits(name: str) -> list[int]:
    """The numbers in a cgroup file. `max`, -1 and a missing file all mean no limit."""
    try:
        return [int(word) for word in (CGROUP / name).read_text().split() if word.isdigit()]
    except OSError:
        return []


def affinity_cores() -> int | None:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None


def container_cores() -> float | None:
    v1 = _read_limits("cpu/cpu.cfs_quota_us") + _read_limits("cpu/cpu.cfs_period_us")
    match _read_limits("cpu.max") or v1:
        case [quota, period]:
            return quota / period
    return None


def container_memory() -> int | None:
    limits = _read_limits("memory.max") or _read_limits("memory/memory.limit_in_bytes")
    # cgroup v1 writes "no limit" as a huge number.
    return next((limit for limit in limits if limit < 1 << 60), None)


def usable_cores() -> int:
    """Physical cores: hyperthreads share a core's arithmetic units."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return min(cores, affinity_cores() or cores, math.ceil(container_cores() or cores))


def available_memory() -> int:
    available = psutil.virtual_memory().available
    if limit := container_memory():
        # The cgroup's usage counter includes the page cache, which can be reclaimed, so use RSS.
        available = min(available, max(0, limit - psutil.Process().memory_info().rss))
    return available
