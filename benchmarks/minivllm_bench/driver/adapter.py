"""The base classes of what runs inside a worker process. Standard library only."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from typing import Any

from minivllm_bench.driver import processes
from minivllm_bench.driver.jobs import Job, timings_to_json
from minivllm_bench.driver.loop import Clock, Update, busy_seconds, drive_steps, run_to_end

SECONDS_BETWEEN_REPORTS = 0.25
MIN_SECONDS_FOR_CPU_TIME = 0.05  # A running thread's time is added up only every few milliseconds.


class RpcHandler:
    """worker.py builds one of these, and calls its methods for the parent process."""

    def __init__(self, report: Callable[[int, int], None]) -> None:
        self._report = report

    def explain(self, error: Exception) -> str:
        """The one line that the parent shows for a failed call."""
        return f"{type(error).__name__}: " + " ".join(str(error).split())[:300]


class EngineAdapter(RpcHandler, ABC):
    """An engine under test, ours or a peer, as the timing loop sees it."""

    steps: list[tuple[str, int, int, float]]  # Phase, FLOPs, bytes and seconds, where known.
    clock = Clock()
    run_start = 0.0
    tokens_done = 0
    _report_due = 0.0

    @abstractmethod
    def submit(self, index: int, job: Job) -> None: ...

    @abstractmethod
    def step(self) -> list[Update]: ...

    @abstractmethod
    def reset(self) -> None:
        """Forget the last run, so that the next gets no cache hits from it."""

    def counters(self) -> dict[str, Any]:
        """What the engine knows of the last run, beyond its timings."""
        return {}

    def pids(self) -> list[int]:
        """The processes whose CPU time and memory are the engine's."""
        return processes.own_tree()

    def report_tokens(self, done: int) -> None:
        self.tokens_done = done
        if time.monotonic() >= self._report_due:
            self._report(done, self._total_tokens)
            self._report_due = time.monotonic() + SECONDS_BETWEEN_REPORTS

    def run(
        self, jobs: Sequence[Any], max_concurrency: int | None, give_up_after: float = math.inf
    ) -> dict[str, Any]:
        return run_to_end(self.run_steps(jobs, max_concurrency, give_up_after))

    def run_steps(
        self, jobs: Sequence[Any], max_concurrency: int | None, give_up_after: float = math.inf
    ) -> Generator[None, None, dict[str, Any]]:
        """`run`, pausing once it is ready and then between steps."""
        jobs = [Job.from_json(job) for job in jobs]
        self._total_tokens = sum(sum(turn) for job in jobs for turn in job.lengths())
        self.reset()
        pids = self.pids()
        processes.reset_peak_memory(pids)
        if torch := processes.torch_on_gpu():
            torch.cuda.reset_peak_memory_stats()
        self.steps = []
        self.tokens_done = 0
        cpu_before = processes.cpu_nanoseconds(pids)
        wait_before = processes.core_wait_seconds(pids)
        yield
        self.run_start = self.clock.now()
        timings, duration = yield from drive_steps(
            self, jobs, max_concurrency, self.report_tokens, self.clock, give_up_after
        )
        cores = _cores_used(processes.cpu_nanoseconds(pids) - cpu_before, busy_seconds(timings))
        waited = max(0.0, processes.core_wait_seconds(pids) - wait_before)
        cores["core_wait_share"] = waited / (busy_seconds(timings) or math.inf)
        return {
            "duration": duration,
            "requests": timings_to_json(timings),
            "steps": self.steps,
            "counters": _peak_memory(pids) | cores | self.counters(),
        }


def _cores_used(nanoseconds: Counter[int], busy: float) -> dict[str, float]:
    if busy < MIN_SECONDS_FOR_CPU_TIME or not nanoseconds:
        return {}
    return {
        "cores_used": nanoseconds.total() / 1e9 / busy,
        "busiest_process_cores": max(nanoseconds.values()) / 1e9 / busy,
    }


def _peak_memory(pids: Sequence[int]) -> dict[str, int | None]:
    gpu = None
    if torch := processes.torch_on_gpu():
        gpu = max(map(torch.cuda.max_memory_reserved, range(torch.cuda.device_count())))
    return {"peak_memory_bytes": processes.peak_memory(pids), "peak_gpu_memory_bytes": gpu}
