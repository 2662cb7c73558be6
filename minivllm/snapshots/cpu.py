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
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

Frames = list[dict[str, Any]]

_ACTIONS = {
    True: ("segment_alloc", "alloc"),
    False: ("free_requested", "free_completed", "segment_free"),
}
EVENTS_PER_TENSOR = sum(map(len, _ACTIONS.values()))
_NO_FRAMES: Frames = []
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    **dict.fromkeys(
        (torch.sparse_csr, torch.sparse_bsr), ("crow_indices", "col_indices", "values")
    ),
    **dict.fromkeys(
        (torch.sparse_csc, torch.sparse_bsc), ("ccol_indices", "row_indices", "values")
    ),
}
_PLUMBING = (__file__, "_dynamo/eval_frame.py", "torch/_compile.py")


@dataclass(slots=True)
class _Block:
    address: int
    size: int
    frames: Frames
    watch: weakref.ref[torch.UntypedStorage]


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
    """Sees the results of each torch operation on this thread, and not its passing buffers.

    Tensors from before, or from other threads, are found by the garbage collector, with no frames.
    """

    supports_higher_order_operators = True

    def __init__(self, max_events: int) -> None:
        super().__init__()
        self._blocks: dict[int, _Block] = {}  # By the id of the storage.
        self._sharers: Counter[tuple[int, int]] = Counter()  # from_numpy can wrap one array twice.
        self._log: deque[tuple[bool, int, int, Frames, int]] = deque(
            maxlen=max(1, 2 * max_events // EVENTS_PER_TENSOR)
        )
        self._stacks: dict[tuple[object, ...], Frames] = {}
        self._frames: dict[tuple[str, int, str], dict[str, Any]] = {}

    def start(self) -> None:
        self._adopt_strays()
        self.__enter__()
        torch.empty(0)  # A first operation imports torch._dynamo, which is not the user's doing.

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
        self._adopt_strays()
        listed, log = list(self._blocks.values()), self._log.copy()
        blocks = {(block.address, block.size): block for block in reversed(listed)}.values()
        events = [
            {"action": action, "addr": address, "size": size, "stream": 0}
            | {"time_us": micros, "frames": frames}
            for made, address, size, frames, micros in log
            for action in _ACTIONS[made]
        ]
        events.append({"action": "snapshot", "addr": 0, "size": 0, "stream": 0, "frames": []})
        segments = [segment(block.address, block.size, block.frames) for block in blocks]
        return {"segments": segments, "device_traces": [events]}

    def _adopt_strays(self) -> None:
        with _disable_current_modes():
            for tensor in _reachable_tensors():
                for storage in _storages(tensor):
                    if self._is_new(storage):
                        self._add(storage, _NO_FRAMES, traced=False)

    def _is_new(self, storage: torch.UntypedStorage) -> bool:
        block = self._blocks.get(id(storage))
        if block and (block.address, block.size) != (storage.data_ptr(), storage.nbytes()):
            self._remove(id(storage))  # It was resized.
            block = None
        return block is None and storage.nbytes() > 0

    def _add(self, storage: torch.UntypedStorage, frames: Frames, traced: bool) -> None:
        # torch keeps a storage's Python object for as long as the storage itself lives.
        key = id(storage)
        watch = weakref.ref(storage, lambda _: self._remove(key))
        self._blocks[key] = block = _Block(storage.data_ptr(), storage.nbytes(), frames, watch)
        self._sharers[block.address, block.size] += 1
        if traced and self._sharers[block.address, block.size] == 1:
            self._note(True, block)

    def _remove(self, key: int) -> None:
        if block := self._blocks.pop(key, None):
            self._sharers[place := (block.address, block.size)] -= 1
            if not self._sharers[place]:
                del self._sharers[place]
                self._note(False, block)

    def _note(self, made: bool, block: _Block) -> None:
        self._log.append((made, block.address, block.size, block.frames, time.time_ns() // 1000))

    def _stack(self, operation: str, frame: FrameType | None) -> Frames:
        calls: list[tuple[CodeType, int]] = []
        while frame:
            calls.append((frame.f_code, frame.f_lineno))
            frame = frame.f_back
        # Code objects from different files can be equal, so the file is a part of the key.
        places = [(code.co_filename, line or 0, code.co_name) for code, line in calls]
        key = (operation, *places)
        if key not in self._stacks:
            shown = [place for place in places if not place[0].endswith(_PLUMBING)]
            self._stacks[key] = [self._frame(*place) for place in [("??", 0, operation), *shown]]
        return self._stacks[key]

    def _frame(self, file: str, line: int, name: str) -> dict[str, Any]:
        frame = {"filename": file, "line": line, "name": name}
        return self._frames.setdefault((file, line, name), frame)


def _reachable_tensors() -> Iterator[object]:
    """Those that Python holds, their gradients, and those that their graphs have saved."""
    nodes, seen = [], set()
    for one in gc.get_objects():
        if issubclass(type(one), torch.Tensor):  # isinstance would wake lazy proxies.
            yield one
            if type(one) in (torch.Tensor, torch.nn.Parameter):
                yield one.grad if one.is_leaf else None
                nodes.append(one.grad_fn)
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += (following for following, _ in node.next_functions)
            # The raw form runs no hook, so a checkpointed tensor is not computed again.
            for name in _saved_names(node.__class__):
                with contextlib.suppress(RuntimeError):  # A backward pass has freed it.
                    saved = getattr(node, name)
                    for one in saved if isinstance(saved, tuple) else (saved,):
                        yield getattr(one, "data", None)


@cache
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _storages(value: object) -> Iterator[torch.UntypedStorage]:
    if not isinstance(value, torch.Tensor):
        return
    try:
        parts = [getattr(value, name)() for name in _SPARSE_PARTS.get(value.layout, ())]
        storages = [part.untyped_storage() for part in parts or [value]]
        on_cpu = [one for one in storages if one.device.type == "cpu" and one.data_ptr()]
    except (RuntimeError, ValueError):  # Fake, wrapper, MKL-DNN and lazy tensors show no storage.
        return
    yield from on_cpu
