"""Evidence that something other than the engine shaped a result."""

import contextlib
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil

from minivllm.utils import host

SPREAD_LIMIT = 0.05  # Standard deviation over mean.
DRIFT_LIMIT = 0.05
LOAD_LIMIT = 0.05  # Of the cores that we may use.
THROTTLE_LIMIT = 0.01
SHORTEST_SECONDS = 0.5  # The kernel counts CPU time in ticks, which says nothing of shorter runs.


@contextlib.contextmanager
def watch(pid: int) -> Iterator[dict[str, float]]:
    """Fills the dict with how much each of the machine's counters rose meanwhile."""
    rise: dict[str, float] = {}
    before = _counters(pid)
    yield rise
    rise |= {name: value - before[name] for name, value in _counters(pid).items() if name in before}


def _counters(pid: int) -> dict[str, float]:
    cores = psutil.cpu_times(percpu=True)
    if hasattr(os, "sched_getaffinity"):
        cores = [cores[index] for index in os.sched_getaffinity(0) if index < len(cores)] or cores
    process = psutil.Process(pid)
    ours = [psutil.Process(), process, *process.children(recursive=True)]
    busy = sum(core.user + core.nice + core.system for core in cores)
    counters = {
        "seconds": time.monotonic(),
        "core_seconds": time.monotonic() * len(cores),
        "other_cpu_seconds": busy - sum(sum(one.cpu_times()[:4]) for one in ours),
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
    durations = [repeat["metrics"]["duration"] for repeat in repeats]
    listed = ", ".join(f"{one:.3g}" for one in durations[:10]) + ", …" * (len(durations) > 10)
    found = []
    if len(durations) > 1:
        spread = statistics.stdev(durations) / statistics.mean(durations)
        if spread > SPREAD_LIMIT:
            found.append(f"Noisy: repeats spread by {spread:.0%} ({listed} s). Add repeats.")
    # When arrivals set the duration, noise shows only in the latencies.
    for name in ("ttft", "tpot") if len(repeats) > 1 and not found else ():
        means = [repeat["metrics"].get(f"mean_{name}_ms") for repeat in repeats]
        if (
            all(means)
            and (spread := statistics.stdev(means) / statistics.mean(means)) > 2 * SPREAD_LIMIT
        ):
            ends = f"{min(means):.3g} to {max(means):.3g} ms"
            found.append(
                f"Noisy: mean {name.upper()} spread by {spread:.0%} ({ends}). Add repeats."
            )
    if abs(drift := _drift(durations)) > DRIFT_LIMIT:
        found.append(
            f"Drift: the time of a repeat moved by {drift:+.0%} ({listed} s). "
            "The machine was heating, warming up or changing load."
        )

    def total(name: str) -> float:
        return sum(repeat["machine"].get(name, 0) for repeat in repeats)

    if total("seconds") >= SHORTEST_SECONDS:
        if (load := total("other_cpu_seconds") / total("core_seconds")) > LOAD_LIMIT:
            found.append(
                f"Other processes used {load:.0%} of the cores' time. Stop them and run again."
            )
        if (stolen := total("stolen_seconds") / total("core_seconds")) > LOAD_LIMIT:
            found.append(f"The hypervisor gave {stolen:.0%} of the cores' time to other guests.")
        if total("throttled_seconds") / total("seconds") > THROTTLE_LIMIT:
            paused = total("throttled_seconds")
            found.append(
                f"The container's CPU quota paused us for {paused:.1f} s. Lower --threads."
            )
    if events := total("thermal_events"):
        found.append(f"The processor was throttled for heat {events:.0f} times.")
    return found


def _drift(durations: Sequence[float]) -> float:
    """The change from first to last, if there is a trend rather than scatter."""
    if len(durations) < 3:
        return 0
    order = range(len(durations))
    steps = {later > earlier for earlier, later in pairwise(durations)}
    if len(set(durations)) == 1:
        return 0
    if len(steps) > 1 and (
        len(durations) < 6 or abs(statistics.correlation(order, durations)) < 0.8
    ):
        return 0
    slope = statistics.linear_regression(order, durations).slope
    return slope * (len(durations) - 1) / statistics.mean(durations)
