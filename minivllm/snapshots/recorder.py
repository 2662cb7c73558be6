"""Records allocations with their stacks, and saves snapshots of them.

It imports torch late, since `minivllm record` also loads it into programs that use none.
"""

from __future__ import annotations

import gc
import os
import pickle
import sys
import threading
import tracemalloc
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, Protocol

from minivllm.errors import InputError
from minivllm.snapshots import holders
from minivllm.snapshots import python_heap as heap
from minivllm.snapshots.holders_search import tracked_instances
from minivllm.snapshots.native import NativeHistory
from minivllm.snapshots.resident import Reading, add_up
from minivllm.snapshots.resident_accounts import account
from minivllm.snapshots.schema import METADATA_KEY, METADATA_VERSION
from minivllm.utils.files import check_writable, write_atomically
from minivllm.utils.options import check, integer

if TYPE_CHECKING:
    from minivllm.core.executor import Executor
    from minivllm.engine.llm_engine import LLMEngine
    from minivllm.runtime.model_runner import ModelRunner

DEFAULT_MAX_EVENTS = 1_000_000

_RECORDING_LOCK = threading.Lock()
# In a worker process, the recording stays open from one of the driver's calls to the next.
_WORKER_RECORDING = ExitStack()
_WORKER_RECORDERS: list[MemoryRecorder] = []


class History(Protocol):
    """Follows the tensors of one kind of device."""

    @property
    def device_type(self) -> str: ...
    @property
    def is_cut(self) -> bool: ...
    def start(self) -> None: ...
    def stop(self) -> None: ...
    def snapshot(self) -> dict[str, Any]: ...


class CudaHistory:
    device_type = "cuda"

    def __init__(self, max_events: int, native_frames: bool) -> None:
        import torch

        self._memory = torch.cuda.memory
        self._max_events = max_events
        self._stacks = "all" if native_frames else "python"
        self.is_cut = False

    def start(self) -> None:
        self._memory._record_memory_history(stacks=self._stacks, max_entries=self._max_events)

    def stop(self) -> None:
        self._memory._record_memory_history(None)

    def snapshot(self) -> dict[str, Any]:
        snapshot = self._memory._snapshot()
        self.is_cut = any(len(trace) >= self._max_events for trace in snapshot["device_traces"])
        return snapshot


class MemoryRecorder:
    """What `memory_snapshot` yields."""

    def __init__(self, history: History, options: dict[str, Any], is_outside: bool = False) -> None:
        """`is_outside` is for `minivllm record`, whose snapshots come at any moment."""
        self._options = options
        self._is_outside = is_outside
        self._recorded_executors = weakref.WeakSet["Executor"]()  # Their workers record too.
        self._history = history
        self._open = False
        self._ended_frames: list[FrameType] = []  # Whose variables `minivllm record` keeps alive.
        self._native = NativeHistory() if options.get("native") else None

    def take(self) -> dict[str, Any]:
        """The snapshot as plain data: PyTorch's keys, and each live engine's `memory_stats`."""
        if not self._open:
            raise InputError("The recording has ended. Take snapshots inside the `with` block.")
        # Garbage is no leak if the program would collect it. `minivllm record` leaves it be.
        if holders.program_collects() and not self._is_outside:
            gc.collect()
        reading = Reading()
        python_segments = heap.python_segments() if self._options["python_heap"] else []
        engines = [engine.memory_stats() for engine in _live_engines()]
        snapshot = self._history.snapshot()
        on_cpu, python_heap = self._history.device_type == "cpu", self._options["python_heap"]
        resident = account(reading, snapshot, on_cpu, self._native, python_heap)
        snapshot["segments"] += python_segments
        held = holders.describe(
            snapshot,
            count_arrays=on_cpu and self._options["arrays"],
            has_arrays=python_heap or self._native is not None,
            arrays=reading.arrays if self._options["arrays"] else None,
            ended_frames=self._ended_frames,
        )
        self._include_workers()
        is_cut = self._history.is_cut
        for rank_snapshot in self._call_workers(_take_on_worker):
            holders.add_rank(held, rank_snapshot[METADATA_KEY], len(snapshot["device_traces"]))
            _add_as_device(snapshot, rank_snapshot)
            is_cut |= rank_snapshot[METADATA_KEY]["trace_is_cut"]
            resident = add_up([resident, rank_snapshot[METADATA_KEY]["resident"]])
        snapshot[METADATA_KEY] = {
            "schema_version": METADATA_VERSION,
            "device": self._history.device_type,
            "trace_is_cut": is_cut,
            "engines": engines,
            "resident": resident,
            **held,
        }
        return snapshot

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a snapshot of this moment, for `minivllm memdiff` or PyTorch's viewer."""
        write_atomically(Path(path), pickle.dumps(self.take(), protocol=4))

    def _include_workers(self) -> None:
        """Workers that start inside the block record from its next snapshot on."""
        if self._is_outside:  # The program may be in the middle of a call to them.
            return
        for engine in _live_engines():
            is_new = engine.executor not in self._recorded_executors
            if is_new and engine.config.has_workers and not engine.executor.failure:
                engine.executor.collective_rpc(_start_on_worker, self._options)
                self._recorded_executors.add(engine.executor)

    def _call_workers(self, function: Callable[[ModelRunner], Any]) -> list[Any]:
        alive = [executor for executor in self._recorded_executors if not executor.failure]
        return [rank for executor in alive for rank in executor.collective_rpc(function, slow=True)]

    @contextmanager
    def _recording(self) -> Iterator[None]:
        lock = (
            threading.Lock() if self._is_outside else _RECORDING_LOCK
        )  # It may record itself too.
        if not lock.acquire(blocking=False):
            raise InputError("Memory is being recorded already. Call that recorder's save().")
        with ExitStack() as cleanup:
            cleanup.callback(lock.release)
            gc.collect()
            self._history.start()
            cleanup.callback(self._history.stop)
            if self._options["python_heap"] and not tracemalloc.is_tracing():
                tracemalloc.start(heap.DEPTH)
                cleanup.callback(tracemalloc.stop)
            if self._native:
                self._native.start()
                cleanup.callback(self._native.stop)
            self._include_workers()
            cleanup.callback(self._call_workers, _stop_on_worker)
            self._open = True
            cleanup.callback(setattr, self, "_open", False)
            yield


def _live_engines() -> list[LLMEngine]:
    engine_type = getattr(sys.modules.get("minivllm.engine.llm_engine"), "LLMEngine", None)
    if engine_type is None:
        return []
    return [obj for obj in tracked_instances(engine_type) if not obj.closed]


def _start_on_worker(runner: ModelRunner, options: dict[str, Any]) -> None:
    recording = memory_snapshot(device=runner.config.device, **options)
    _WORKER_RECORDERS.append(_WORKER_RECORDING.enter_context(recording))
    _WORKER_RECORDING.callback(_WORKER_RECORDERS.clear)


def _take_on_worker(runner: ModelRunner) -> dict[str, Any]:
    return _WORKER_RECORDERS[0].take()


def _stop_on_worker(runner: ModelRunner) -> None:
    _WORKER_RECORDING.close()


def _add_as_device(snapshot: dict[str, Any], rank_snapshot: dict[str, Any]) -> None:
    """Each rank becomes one more device, after those of this process."""
    device = len(snapshot["device_traces"])
    snapshot["segments"] += [segment | {"device": device} for segment in rank_snapshot["segments"]]
    snapshot["device_traces"].append(max(rank_snapshot["device_traces"], key=len, default=[]))


@contextmanager
def memory_snapshot(
    path: str | os.PathLike[str] | None = None,
    *,
    device: str = "auto",
    arrays: bool = False,
    python_heap: bool = False,
    native: bool = False,
    native_frames: bool = True,
    max_events: int = DEFAULT_MAX_EVENTS,
) -> Iterator[MemoryRecorder]:
    """Record any torch code, and write a snapshot to `path` when the block ends or fails.

    `python_heap` adds Python's objects and NumPy's arrays. The trace keeps the last `max_events`.
    `arrays` adds only the arrays, at little cost, by their holders and not by their lines.
    `native` adds what operations and C libraries allocate, and needs memray.
    On a GPU, only `native_frames` name what a backward pass allocates; they are slow to resolve.
    """
    from minivllm.snapshots.cpu import CpuHistory
    from minivllm_kernels.choose import select_device

    max_events = check("max_events", max_events, integer(1))
    on_cpu = select_device(str(device)).type == "cpu"
    history = CpuHistory(max_events) if on_cpu else CudaHistory(max_events, native_frames)
    options = {"python_heap": python_heap, "native_frames": native_frames, "max_events": max_events}
    options |= {"native": native, "arrays": arrays}
    recorder = MemoryRecorder(history, options)
    if path is not None:
        check_writable(Path(path))
    with recorder._recording():
        try:
            yield recorder
        except Exception:  # A snapshot is most wanted after running out of memory.
            if path is not None:
                recorder.save(path)
            raise
        if path is not None:
            recorder.save(path)
