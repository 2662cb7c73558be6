"""The cores and memory that this process may really use, container limits included."""

import ctypes
import math
import os
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def _cgroup_folders(controller: str) -> list[Path]:
    """The folders of this process's cgroup and of its ancestors, any of which may set a limit."""
    folders = [CGROUP, CGROUP / controller]  # The roots of version 2, and of version 1.
    for line in _read(OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = CGROUP / controller if controllers else CGROUP
            own = Path(path.lstrip("/"))
            folders += [root / group for group in (own, *own.parents)]
    return folders


def _read_limits(*files: Path) -> list[int]:
    """The numbers in cgroup files. `max`, -1 and a missing file all mean no limit."""
    return [int(word) for file in files for word in _read(file).split() if word.isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def affinity_cores() -> int | None:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None


def container_cores() -> float | None:
    limits = []
    for folder in _cgroup_folders("cpu"):
        files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        match _read_limits(*(folder / name for name in files)):
            case [quota, period]:
                limits.append(quota / period)
    return min(limits, default=None)


def container_memory() -> int | None:
    # Past memory.high, which is systemd's MemoryHigh, the kernel slows a process to a crawl.
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    limits = _read_limits(
        *(folder / name for folder in _cgroup_folders("memory") for name in names)
    )
    # cgroup v1 writes "no limit" as a huge number.
    return min((limit for limit in limits if limit < 1 << 60), default=None)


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


def trim_heap() -> None:
    """Gives the free pages of glibc's malloc back to the system."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
