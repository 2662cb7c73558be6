"""Follows CPU tensors as PyTorch's CUDA allocator follows its blocks."""

import contextlib
import gc
import sys
import time
import weakref
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

Frames = list[dict[str, Any]]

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
_HIDDEN_FILES = (__file__, "_dynamo/eval_frame.py", "torch/_compile.py")  # Left out of stacks.


@dataclass(slots=True)
class _Block:
    address: int
    size: int
    frames: Frames
    storage: weakref.ref[torch.UntypedStorage]  # Its callback records the free.


def segment(address: int, size: int, frames: Frames) -> dict[str, Any]:
    """A CPU has no caching allocator, so each block is a whole segment."""
    block = {"address": address, "size": size, "requested_size": size, "frames": frames}
    return {
        "device": 0,
        "address": address,
        **dict.fromkeys(("total_size", "allocated_size", "active_size", "requested_size"), size),
        "stream": 0,
        "segment_type": "large" if size > 1 << 20 else "small",
        "segment_pool_id": (0, 0),
        "is_expandable": False,
        "frames": frames,
        "blocks": [block | {"state": "active_allocated"}],
    }


class CpuHistory(TorchDispatchMode):
    """Sees the results of each torch operation on this thread, but not its scratch buffers.

    Older tensors, and other threads', are found through the garbage collector, with no frames.
    """

    supports_higher_order_operators = True

    def __init__(self, max_events: int) -> None:
        super().__init__()
        self._blocks: dict[int, _Block] = {}  # By the id of the storage.
        # By address and size: from_numpy can wrap one array in two storages.
        self._num_storages: Counter[tuple[int, int]] = Counter()
        # Each entry has actions, address, size, frames and microseconds. A tensor takes two.
        max_entries = max(1, 2 * max_events // len(_ALLOC_ACTIONS + _FREE_ACTIONS))
        self._log: deque[tuple[tuple[str, ...], int, int, Frames, int]] = deque(maxlen=max_entries)
        self._stacks: dict[tuple[object, ...], Frames] = {}
        self._frames: dict[tuple[str, int, str], dict[str, Any]] = {}

    def start(self) -> None:
        self._add_unseen_tensors()
        self.__enter__()
        torch.empty(0)  # Imports torch._dynamo now, or the user's first operation would.

    def stop(self) -> None:
        self.__exit__(None, None, None)
        self._blocks.clear()

    @property
    def is_cut(self) -> bool:
        return len(self._log) == self._log.maxlen

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for tensor in result if isinstance(result, list | tuple) else (result,):
            for storage in _storages(tensor):
                if self._is_new(storage):
                    self._add(storage, self._stack(func.name(), sys._getframe(1)), traced=True)
        return result

    def snapshot(self) -> dict[str, Any]:
        self._add_unseen_tensors()
        # Both are copied, since a tensor may be freed meanwhile. A shared block counts once.
        newest_first = list(self._blocks.values())[::-1]
        log = self._log.copy()
        blocks = {(block.address, block.size): block for block in newest_first}.values()
        events = [
            {"action": action, "addr": address, "size": size, "stream": 0}
            | {"time_us": micros, "frames": frames}
            for actions, address, size, frames, micros in log
            for action in actions
        ]
        events.append({"action": "snapshot", "addr": 0, "size": 0, "stream": 0, "frames": []})
        segments = [segment(block.address, block.size, block.frames) for block in blocks]
        return {"segments": segments, "device_traces": [events]}

    def _add_unseen_tensors(self) -> None:
        with _disable_current_modes():
            for tensor in _reachable_tensors():
                for storage in _storages(tensor):
                    if self._is_new(storage):
                        self._add(storage, [], traced=False)

    def _is_new(self, storage: torch.UntypedStorage) -> bool:
        block = self._blocks.get(id(storage))
        if block and (block.address, block.size) != (storage.data_ptr(), storage.nbytes()):
            self._remove(id(storage))  # It was resized.
            block = None
        return block is None and storage.nbytes() > 0

    def _add(self, storage: torch.UntypedStorage, frames: Frames, traced: bool) -> None:
        # torch keeps a storage's Python object for as long as the storage itself lives.
        key = id(storage)
        reference = weakref.ref(storage, lambda _: self._remove(key))
        block = _Block(storage.data_ptr(), storage.nbytes(), frames, reference)
        self._blocks[key] = block
        self._num_storages[block.address, block.size] += 1
        if traced and self._num_storages[block.address, block.size] == 1:
            self._record(_ALLOC_ACTIONS, block)

    def _remove(self, key: int) -> None:
        if block := self._blocks.pop(key, None):
            self._num_storages[block.address, block.size] -= 1
            if not self._num_storages[block.address, block.size]:
                del self._num_storages[block.address, block.size]
                self._record(_FREE_ACTIONS, block)

    def _record(self, actions: tuple[str, ...], block: _Block) -> None:
        self._log.append((actions, block.address, block.size, block.frames, time.time_ns() // 1000))

    def _stack(self, operation: str, frame: FrameType | None) -> Frames:
        """Equal stacks and frames are shared objects, which keeps the pickle small."""
        calls = [("??", 0, operation)]  # The form of a native frame in a CUDA snapshot.
        while frame:
            calls.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
            frame = frame.f_back
        key = tuple(calls)
        if key not in self._stacks:
            shown = [call for call in calls if not call[0].endswith(_HIDDEN_FILES)]
            self._stacks[key] = [self._frame(*call) for call in shown]
        return self._stacks[key]

    def _frame(self, file: str, line: int, name: str) -> dict[str, Any]:
        frame = {"filename": file, "line": line, "name": name}
        return self._frames.setdefault((file, line, name), frame)


def _reachable_tensors() -> Iterator[object]:
    """Tensors that Python holds, their gradients, and tensors that their autograd graphs saved."""
    nodes = []
    for value in gc.get_objects():
        if issubclass(type(value), torch.Tensor):  # isinstance would wake lazy proxies.
            yield value
            if type(value) in (torch.Tensor, torch.nn.Parameter):
                yield value.grad if value.is_leaf else None
                nodes.append(value.grad_fn)
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += (next_node for next_node, _ in node.next_functions)
            for name in _saved_names(node.__class__):
                with contextlib.suppress(RuntimeError):  # A backward pass has freed the tensor.
                    saved = getattr(node, name)
                    for tensor in saved if isinstance(saved, tuple) else (saved,):
                        yield getattr(tensor, "data", None)


@cache
def _saved_names(node_type: Any) -> list[str]:
    """The raw attributes run no hook, so a checkpointed tensor is not computed again."""
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def _storages(value: object) -> list[torch.UntypedStorage]:
    if not isinstance(value, torch.Tensor):
        return []
    try:
        components = [getattr(value, name)() for name in _SPARSE_COMPONENTS.get(value.layout, ())]
        storages = [tensor.untyped_storage() for tensor in components or [value]]
        on_cpu = [storage for storage in storages if storage.device.type == "cpu"]
        return [storage for storage in on_cpu if storage.data_ptr()]
    except (RuntimeError, ValueError):  # Fake, wrapper, MKL-DNN and lazy tensors show no storage.
        return []
