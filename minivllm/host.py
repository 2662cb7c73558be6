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


def usable_cores() -> int:
    """Physical cores: a second thread on one core adds no multipliers."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us") + _numbers(
        "cpu/cpu.cfs_period_us"
    )
    if len(quota) == 2:
        cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def available_memory() -> int:
    available = psutil.virtual_memory().available
    for limit in _numbers("memory.max") or _numbers("memory/memory.limit_in_bytes"):
        # The group's own count of use includes file cache, which it would give back.
        available = min(available, max(0, limit - psutil.Process().memory_info().rss))
    return available
