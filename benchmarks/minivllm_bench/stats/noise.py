"""Evidence that something other than the engine shaped a result."""

import contextlib
import os
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil

from minivllm.utils import host

MAX_DURATION_SPREAD = 0.05  # A spread is the standard deviation over the mean.
MAX_LATENCY_SPREAD = 0.1
MAX_DRIFT = 0.05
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
    our_processes = [psutil.Process(), worker, *worker.children(recursive=True)]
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


def warnings_for(repeats: Sequence[dict[str, Any]]) -> list[str]:
    counters: Counter[str] = Counter()
    for repeat in repeats:
        counters.update(repeat["machine"])
    metrics = [repeat["metrics"] for repeat in repeats]
    return _timing_warnings(metrics) + _machine_warnings(counters)


def _timing_warnings(repeats: Sequence[dict[str, Any]]) -> list[str]:
    if len(repeats) < 2:
        return []
    durations = [metrics["duration"] for metrics in repeats]
    listed = ", ".join(f"{duration:.3g}" for duration in durations[:10])
    if len(durations) > 10:
        listed += ", …"

    warnings = []
    spread = _spread(durations)
    if spread > MAX_DURATION_SPREAD:
        warnings.append(f"Noisy: repeats spread by {spread:.0%} ({listed} s). Add repeats.")
    else:  # When arrivals set the duration, noise shows only in the latencies.
        for latency in ("ttft", "tpot"):
            means = [metrics.get(f"mean_{latency}_ms") or 0 for metrics in repeats]
            if all(means) and _spread(means) > MAX_LATENCY_SPREAD:
                warnings.append(
                    f"Noisy: mean {latency.upper()} spread by {_spread(means):.0%} "
                    f"({min(means):.3g} to {max(means):.3g} ms). Add repeats."
                )
    drift = _drift(durations)
    if abs(drift) > MAX_DRIFT:
        warnings.append(
            f"Drift: the time of a repeat moved by {drift:+.0%} ({listed} s). "
            "The machine was heating, warming up or changing load."
        )
    return warnings


def _machine_warnings(counters: Counter[str]) -> list[str]:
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


def _spread(values: Sequence[float]) -> float:
    return statistics.stdev(values) / statistics.mean(values)


def _drift(durations: Sequence[float]) -> float:
    """The relative change from first to last, or 0 if there is scatter rather than a trend."""
    if len(durations) < 3 or len(set(durations)) == 1:
        return 0
    order = range(len(durations))
    monotonic = len({later > earlier for earlier, later in pairwise(durations)}) == 1
    correlated = len(durations) >= 6 and abs(statistics.correlation(order, durations)) >= 0.8
    if not (monotonic or correlated):
        return 0
    slope = statistics.linear_regression(order, durations).slope
    return slope * (len(durations) - 1) / statistics.mean(durations)
