"""Evidence that the machine was busy, throttled or hot during a measurement."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from minivllm.utils import host

MAX_OTHER_LOAD = 0.05  # As a share of the cores that we may use.
MAX_THROTTLED_SHARE = 0.01
MIN_SECONDS = 0.5  # The kernel counts CPU time in ticks, which says nothing of shorter runs.


@contextlib.contextmanager
def watch(pid: int) -> Iterator[dict[str, float]]:
    """Yields a dict, which gets the rise in each of the machine's counters when the block ends."""
    rise: dict[str, float] = {}
    before = _counters(pid)
    yield rise
    rise |= {name: value - before[name] for name, value in _counters(pid).items() if name in before}


def _counters(pid: int) -> dict[str, float]:
    cores = psutil.cpu_times(percpu=True)
    if hasattr(os, "sched_getaffinity"):
        cores = [cores[index] for index in os.sched_getaffinity(0) if index < len(cores)] or cores
    worker = psutil.Process(pid)
    our_processes = {psutil.Process(), worker, *worker.children(recursive=True)}
    # The first four times are user and system time, of a process and of its ended children.
    our_seconds = sum(sum(process.cpu_times()[:4]) for process in our_processes)
    busy_seconds = sum(core.user + core.nice + core.system for core in cores)
    counters = {
        "seconds": time.monotonic(),
        "core_seconds": time.monotonic() * len(cores),
        "other_cpu_seconds": busy_seconds - our_seconds,
        "stolen_seconds": sum(getattr(core, "steal", 0) for core in cores),
    }
    with contextlib.suppress(OSError, KeyError, ValueError):
        stat = dict(line.split() for line in (host.CGROUP / "cpu.stat").read_text().splitlines())
        counters["throttled_seconds"] = int(stat["throttled_usec"]) / 1e6
    with contextlib.suppress(OSError, ValueError):
        files = list(Path("/sys/devices/system/cpu").glob("cpu*/thermal_throttle/*_throttle_count"))
        if files:
            counters["thermal_events"] = sum(int(file.read_text()) for file in files)
    return counters


def warnings_for(*rises: Mapping[str, float]) -> list[str]:
    """Each argument is what one `watch` yielded."""
    counters: Counter[str] = Counter()
    for rise in rises:
        counters.update(rise)
    warnings = []
    if counters["seconds"] >= MIN_SECONDS:
        load = counters["other_cpu_seconds"] / counters["core_seconds"]
        if load > MAX_OTHER_LOAD:
            warnings.append(
                f"Other processes used {load:.0%} of the cores' time. Stop them and run again."
            )
        stolen = counters["stolen_seconds"] / counters["core_seconds"]
        if stolen > MAX_OTHER_LOAD:
            warnings.append(f"The hypervisor gave {stolen:.0%} of the cores' time to other guests.")
        paused = counters["throttled_seconds"]
        if paused / counters["seconds"] > MAX_THROTTLED_SHARE:
            warnings.append(
                f"The container's CPU quota paused us for {paused:.1f} s. Lower --threads."
            )
    if num_events := counters["thermal_events"]:
        warnings.append(f"The processor was throttled for heat {num_events:.0f} times.")
    return warnings
