"""When each kernel ran, from whoever knows: our C code, torch.profiler, or the host's clock."""

from __future__ import annotations

import json
import tempfile
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from minivllm.profiling.spans import Annotate, Intervals
from minivllm_kernels.cpu import jobs
from minivllm_kernels.interface import Backend

_PREFIX = "minivllm."


class Kernels(NamedTuple):
    """In order of launch, on the host's clock. The kernels of one graph share their launch."""

    names: Sequence[str]
    name: NDArray[np.int64]
    launched: NDArray[np.float64]
    start: NDArray[np.float64]
    end: NDArray[np.float64]

    @classmethod
    def from_rows(cls, names: Sequence[str], rows: Any) -> Kernels:
        name, *times = np.asarray(rows, np.float64).reshape(-1, 4).T
        return cls(names, name.astype(np.int64), *times)


class KernelTimer:
    """For torch on a CPU, where an operation's own span is all there is to know."""

    source = "the host's clock around each operation"
    annotate: Annotate | None = None

    def start(self) -> None:
        pass

    def wait(self) -> None:
        """Until the device has done all that it was given."""

    def stop(self) -> None:
        pass

    def kernels(self, phases: Intervals, operations: Intervals) -> Kernels:
        _, start, end = operations
        return Kernels(["torch"], np.zeros(len(start), np.int64), start, start, end)


class NativeTimer(KernelTimer):
    source = "the C kernels' own clock"

    def __init__(self, ops: Any) -> None:
        self._ops, self._log = ops, bytearray()

    def start(self) -> None:
        self._ops.log = self._log

    def stop(self) -> None:
        self._ops.log = None

    def kernels(self, phases: Intervals, operations: Intervals) -> Kernels:
        return Kernels.from_rows(jobs.NAMES, np.frombuffer(self._log))


class CudaTimer(KernelTimer):
    source = "torch.profiler"

    def __init__(self, device: torch.device, device_times: bool) -> None:
        self._device, self.annotate = device, self._annotate
        activities = torch.profiler.ProfilerActivity
        self._profiler = (
            torch.profiler.profile(activities=[activities.CPU, activities.CUDA])
            if device_times
            else None
        )

    @contextmanager
    def _annotate(self, label: str) -> Iterator[None]:
        with torch.profiler.record_function(_PREFIX + label):
            torch.cuda.nvtx.range_push(label)
            try:
                yield
            finally:
                torch.cuda.nvtx.range_pop()

    def start(self) -> None:
        if self._profiler:
            self._profiler.start()

    def wait(self) -> None:
        torch.cuda.synchronize(self._device)

    def stop(self) -> None:
        if self._profiler:
            self._profiler.stop()

    def kernels(self, phases: Intervals, operations: Intervals) -> Kernels:
        if not self._profiler:
            return Kernels.from_rows([], [])
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trace.json")
            self._profiler.export_chrome_trace(str(path))
            events = json.loads(path.read_bytes())["traceEvents"]
        return read_device_trace(events, sorted([*phases.start, *operations.start]))


def read_device_trace(events: list[dict[str, Any]], span_starts: Sequence[float]) -> Kernels:
    """Each of our spans is in both clocks, so the last one before a launch ties them together."""
    ranges = sorted(
        event["ts"]
        for event in events
        if event.get("cat") == "user_annotation" and event["name"].startswith(_PREFIX)
    )
    if len(ranges) != len(span_starts):
        return Kernels.from_rows([], [])
    launches = {
        event["args"]["correlation"]: event["ts"]
        for event in events
        if event.get("cat") in ("cuda_runtime", "cuda_driver")
    }
    names: dict[str, int] = {}
    rows = []
    for event in events:
        launch = (
            launches.get(event["args"]["correlation"]) if event.get("cat") == "kernel" else None
        )
        if launch is not None and (index := bisect_right(ranges, launch) - 1) >= 0:
            times = (launch, event["ts"], event["ts"] + event["dur"])
            own = [span_starts[index] + (micros - ranges[index]) / 1e6 for micros in times]
            rows.append((names.setdefault(event["name"], len(names)), *own))
    return Kernels.from_rows(list(names), sorted(rows, key=lambda row: row[1:3]))


def kernel_timer(ops: Backend, device_times: bool) -> KernelTimer:
    if ops.device.type == "cuda":
        return CudaTimer(ops.device, device_times)
    return NativeTimer(ops) if ops.capabilities.native_timers else KernelTimer()
