"""Where one rank's time goes: on steps, and within them on kernels and on waiting for others."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any, Literal

import numpy as np
import torch

from minivllm_kernels.cpu import jobs
from minivllm_kernels.interface import Backend

MAX_TIMELINE_SLICES = 50_000

# A handover is a send or a receive between two pipeline stages.
Activity = Literal["step", "collective", "handover"]


class RankTimer:
    def __init__(self) -> None:
        self.is_waiting = False
        self._ops: Any = None
        self._profiling = False
        self._origin = perf_counter()
        self._seconds: dict[Activity, float] = defaultdict(float)
        self._timeline: list[tuple[Activity, float, float]] = []

    def start(self, ops: Backend, profiling: bool) -> None:
        self._ops = ops
        self._profiling = profiling
        self._origin = perf_counter()
        self._seconds.clear()
        self._timeline = []
        if profiling and ops.capabilities.native_timers:
            self._ops.log = bytearray()

    def stop(self) -> dict[str, Any]:
        times: dict[str, Any] = {"compute_seconds": None, "collective_seconds": None}
        # A GPU only queues its work, so its times are known only if a profile made it wait.
        if self._profiling or self._ops.device.type != "cuda":
            waiting = self._seconds["collective"] + self._seconds["handover"]
            times["compute_seconds"] = self._seconds["step"] - waiting
            times["collective_seconds"] = self._seconds["collective"]
        if self._timeline:
            times["timeline"] = self._timeline
        times["kernel_seconds"] = self._take_kernel_seconds()
        self._profiling = False
        return times

    @contextmanager
    def timed(self, activity: Activity) -> Iterator[None]:
        start = self._now()
        self.is_waiting = activity != "step"
        yield
        end = self._now()
        self.is_waiting = False
        self._seconds[activity] += end - start
        if self._profiling and len(self._timeline) < MAX_TIMELINE_SLICES:
            self._timeline.append((activity, start, end))

    def _now(self) -> float:
        if self._profiling and self._ops.device.type == "cuda":
            torch.cuda.synchronize(self._ops.device)
        return perf_counter() - self._origin

    def _take_kernel_seconds(self) -> dict[str, float]:
        if not (self._profiling and self._ops.capabilities.native_timers):
            return {}
        kernels, _, starts, ends = np.frombuffer(self._ops.log).reshape(-1, 4).T
        self._ops.log = None
        totals = np.bincount(kernels.astype(int), weights=ends - starts)
        return {jobs.NAMES[kernel]: float(total) for kernel, total in enumerate(totals) if total}
