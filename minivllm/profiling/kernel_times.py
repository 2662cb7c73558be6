"""When each kernel ran, by the C kernels' clock, torch.profiler, or the host's clock."""

import json
import tempfile
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.profiler import ProfilerActivity

from minivllm.profiling.intervals import Annotate, Indices, Intervals, Times
from minivllm_kernels.cpu import jobs
from minivllm_kernels.interface import Backend

_ANNOTATION_PREFIX = "minivllm."


class KernelTimes(NamedTuple):
    """In order of launch, on the host's clock. The kernels of a graph share one launch time."""

    names: Sequence[str]
    name: Indices  # Into `names`.
    launched: Times
    start: Times
    end: Times

    @classmethod
    def from_rows(cls, names: Sequence[str], rows: Any) -> Self:
        name, launched, start, end = np.asarray(rows, np.float64).reshape(-1, 4).T
        return cls(names, name.astype(np.int64), launched, start, end)


class KernelTimer:
    """The default, for torch on a CPU, counts each operation as one kernel."""

    source = "the host's clock around each operation"
    annotate: Annotate | None = None

    def start(self) -> None:
        pass

    def synchronize(self) -> None:
        """Waits until the device has run every kernel that was launched."""

    def stop(self) -> None:
        pass

    def kernels(self, phases: Intervals, operations: Intervals) -> KernelTimes:
        _, start, end = operations
        return KernelTimes(["torch"], np.zeros(len(start), np.int64), start, start, end)


class NativeTimer(KernelTimer):
    source = "the C kernels' own clock"

    def __init__(self, ops: Any) -> None:
        self._ops = ops
        self._log = bytearray()

    def start(self) -> None:
        self._ops.log = self._log

    def stop(self) -> None:
        self._ops.log = None

    def kernels(self, phases: Intervals, operations: Intervals) -> KernelTimes:
        return KernelTimes.from_rows(jobs.NAMES, np.frombuffer(self._log))


class CudaTimer(KernelTimer):
    source = "torch.profiler"

    def __init__(self, device: torch.device, device_times: bool) -> None:
        self.annotate = _annotate_for_gpu
        self._device = device
        activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA]
        self._profiler = torch.profiler.profile(activities=activities) if device_times else None

    def start(self) -> None:
        if self._profiler:
            self._profiler.start()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._device)

    def stop(self) -> None:
        if self._profiler:
            self._profiler.stop()

    def kernels(self, phases: Intervals, operations: Intervals) -> KernelTimes:
        if not self._profiler:
            return KernelTimes.from_rows([], [])
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trace.json")
            self._profiler.export_chrome_trace(str(path))
            events = json.loads(path.read_bytes())["traceEvents"]
        return read_device_trace(events, sorted([*phases.start, *operations.start]))


@contextmanager
def _annotate_for_gpu(label: str) -> Iterator[None]:
    with torch.profiler.record_function(_ANNOTATION_PREFIX + label), torch.cuda.nvtx.range(label):
        yield


def read_device_trace(events: list[dict[str, Any]], host_starts: Sequence[float]) -> KernelTimes:
    """Moves the kernels of torch.profiler's trace to the host's clock.

    Each annotated interval has a start on both clocks, and the last before a launch aligns them.
    """
    trace_starts = sorted(
        event["ts"]
        for event in events
        if event.get("cat") == "user_annotation" and event["name"].startswith(_ANNOTATION_PREFIX)
    )
    if len(trace_starts) != len(host_starts):
        return KernelTimes.from_rows([], [])
    launches = {
        event["args"]["correlation"]: event["ts"]
        for event in events
        if event.get("cat") in ("cuda_runtime", "cuda_driver")
    }
    names: dict[str, int] = {}
    rows = []
    for kernel in (event for event in events if event.get("cat") == "kernel"):
        launch = launches.get(kernel["args"]["correlation"])
        index = -1 if launch is None else bisect_right(trace_starts, launch) - 1
        if index >= 0:
            micros = launch, kernel["ts"], kernel["ts"] + kernel["dur"]
            times = [host_starts[index] + (time - trace_starts[index]) / 1e6 for time in micros]
            rows.append((names.setdefault(kernel["name"], len(names)), *times))
    return KernelTimes.from_rows(list(names), sorted(rows, key=lambda row: row[1:3]))


def kernel_timer(ops: Backend, device_times: bool) -> KernelTimer:
    if ops.device.type == "cuda":
        return CudaTimer(ops.device, device_times)
    return NativeTimer(ops) if ops.capabilities.native_timers else KernelTimer()
