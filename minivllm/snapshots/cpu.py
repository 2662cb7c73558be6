"""Follows CPU tensors as PyTorch's CUDA allocator follows its blocks."""

import contextlib
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from minivllm.snapshots.buffers import Block, Buffers, Frames, segment
from minivllm.snapshots.holders_search import tracked_instances
from minivllm.snapshots.stacks import Stacks

# The events that the CUDA allocator would write for a block that is a whole segment.
_ALLOC_ACTIONS = ("segment_alloc", "alloc")
_FREE_ACTIONS = ("free_requested", "free_completed", "segment_free")
_SPARSE_COMPONENTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


class _Storage(NamedTuple):
    address: int
    size: int
    reference: weakref.ref[torch.UntypedStorage]  # Its callback queues the free.


class CpuHistory(TorchDispatchMode):
    """Sees the results of each torch operation on this thread, but not its scratch buffers.

    Any other tensor has no frames. It counts from when an operation reads it, or from when a
    snapshot finds it through the garbage collector.
    """

    device_type = "cpu"
    supports_higher_order_operators = True

    def __init__(
        self, max_events: int, on_error: Callable[[BaseException], None] = lambda error: None
    ) -> None:
        super().__init__()
        self._on_error = on_error
        self._storages: dict[int, _Storage] = {}  # By id.
        self._buffers = Buffers()
        # A storage can die on any thread and between any two lines, so its free waits here.
        self._freed: deque[tuple[int, int]] = deque()  # Its id, and microseconds.
        self._lock = threading.RLock()  # Another thread may take a snapshot.
        # Each entry has actions, a block and microseconds. A tensor takes two.
        max_entries = max(1, 2 * max_events // len(_ALLOC_ACTIONS + _FREE_ACTIONS))
        self._log: deque[tuple[tuple[str, ...], Block, int]] = deque(maxlen=max_entries)
        self._stacks = Stacks()

    def start(self) -> None:
        self._add_unseen_tensors()
        self._log.clear()  # These are older than the trace.
        self.__enter__()
        torch.empty(0)  # Imports torch._dynamo now, or the user's first operation would.

    def stop(self) -> None:
        self.__exit__(None, None, None)
        self._storages.clear()

    @property
    def is_cut(self) -> bool:
        return len(self._log) == self._log.maxlen

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = func(*args, **kwargs or {})
        except RuntimeError as error:
            self._on_error(error)
            raise
        with self._lock:
            for storage in storages_in([result]):
                if self._is_new(storage):
                    self._add(storage, self._stack(func.name(), sys._getframe(1)))
            self._add_without_frames(args)
        return result

    def snapshot(self) -> dict[str, Any]:
        with self._lock:
            for key in list(self._storages):  # No tensor leads to one that was resized to nothing.
                self._remove_if_moved(key)
            self._add_unseen_tensors()
            self._apply_frees()
            blocks = self._buffers.blocks()
            log = self._log.copy()
        events = [
            {"action": action, "addr": address, "size": size, "stream": 0}
            | {"time_us": micros, "frames": frames}
            for actions, (address, size, frames), micros in log
            for action in actions
        ]
        events.append({"action": "snapshot", "addr": 0, "size": 0, "stream": 0, "frames": []})
        return {"segments": [segment(*block) for block in blocks], "device_traces": [events]}

    def _add_unseen_tensors(self) -> None:
        with _disable_current_modes():
            self._add_without_frames(_reachable_tensors())

    def _add_without_frames(self, values: Iterable[object]) -> None:
        for storage in storages_in(values):
            if self._is_new(storage):
                self._add(storage, [])

    def _is_new(self, storage: torch.UntypedStorage) -> bool:
        self._apply_frees()  # This storage may have the id or the address of a dead one.
        self._remove_if_moved(id(storage))
        return id(storage) not in self._storages and storage.nbytes() > 0

    def _add(self, storage: torch.UntypedStorage, frames: Frames) -> None:
        # torch keeps a storage's Python object for as long as the storage itself lives.
        key, address, size = id(storage), storage.data_ptr(), storage.nbytes()
        for buffer in self._buffers.overlapping(address, size):
            self._remove_if_moved(buffer.first_storage)  # Resizing a storage is no operation.
        reference = weakref.ref(storage, lambda _: self._freed.append((key, _microseconds())))
        self._storages[key] = _Storage(address, size, reference)
        for block in self._buffers.add(key, address, size, frames):
            self._log.append((_ALLOC_ACTIONS, block, _microseconds()))

    def _apply_frees(self) -> None:
        while self._freed:
            self._remove(*self._freed.popleft())

    def _remove_if_moved(self, key: int) -> None:
        known = self._storages.get(key)
        storage = known.reference() if known else None
        if known and storage is not None and known[:2] != (storage.data_ptr(), storage.nbytes()):
            self._remove(key, _microseconds())

    def _remove(self, key: int, micros: int) -> None:
        if known := self._storages.pop(key, None):
            for block in self._buffers.remove(known.address):
                self._log.append((_FREE_ACTIONS, block, micros))

    def _stack(self, operation: str, frame: FrameType | None) -> Frames:
        calls = [("??", 0, operation)]  # The form of a native frame in a CUDA snapshot.
        while frame:
            calls.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
            frame = frame.f_back
        return self._stacks[tuple(calls)]


def _microseconds() -> int:
    return time.time_ns() // 1000


def _reachable_tensors() -> Iterator[object]:
    """Tensors that Python holds, their gradients, and tensors that their autograd graphs saved."""
    nodes = []
    for value in tracked_instances(torch.Tensor):
        yield value
        if type(value) in (torch.Tensor, torch.nn.Parameter):
            node, gradient = node_and_gradient(value)
            yield gradient
            nodes.append(node)
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += (next_node for next_node, _ in node.next_functions)
            for name in saved_names(node.__class__):
                with contextlib.suppress(RuntimeError):  # A backward pass has freed the tensor.
                    saved = getattr(node, name)
                    for tensor in saved if isinstance(saved, tuple) else (saved,):
                        yield getattr(tensor, "data", None)


def node_and_gradient(tensor: torch.Tensor) -> tuple[Any, torch.Tensor | None]:
    try:
        node = tensor.grad_fn
    except RuntimeError:  # A view from `no_grad` refuses, once its base has changed in place.
        return None, None
    return node, tensor.grad if node is None else None


@cache
def saved_names(node_type: Any) -> list[str]:
    """The raw attributes run no hook, so a checkpointed tensor is not computed again."""
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def storages_in(values: Iterable[object]) -> Iterator[torch.UntypedStorage]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield from _storages(value)
        elif isinstance(value, list | tuple):
            yield from storages_in(value)


def _storages(value: torch.Tensor) -> list[torch.UntypedStorage]:
    try:
        components = [getattr(value, name)() for name in _SPARSE_COMPONENTS.get(value.layout, ())]
        storages = [tensor.untyped_storage() for tensor in components or [value]]
        on_cpu = [storage for storage in storages if storage.device.type == "cpu"]
        return [storage for storage in on_cpu if storage.data_ptr()]
    except (RuntimeError, ValueError):  # Fake, wrapper, MKL-DNN and lazy tensors show no storage.
        return []
