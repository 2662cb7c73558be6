"""The CPU's counterpart of a CUDA graph: captured kernel calls, replayed with no Python between."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor


@dataclass
class _Buffer:
    storage: Tensor
    user: Callable[[], Tensor | None] = lambda: None  # A weak reference to the tensor that uses it.


class CpuGraph:
    """The state of a capture, and the memory pool that all captures on it share.

    Captured jobs hold raw addresses, so the pool never frees a buffer. It reuses one as soon as its
    tensor is gone, in this capture or a later one, so an output lasts only until the next replay.
    A view does not keep a buffer from being reused: hold the tensor while any view of it is needed.
    """

    def __init__(self) -> None:
        self.nodes: list[bytes | Callable[[], None]] = []  # Packed jobs, and Python callbacks.
        self.keep_alive: list[object] = []  # The memory that the jobs point into, except inputs.
        self._pool: dict[tuple[int, int], list[_Buffer]] = defaultdict(list)

    def begin_capture(self) -> None:
        self.nodes = []
        self.keep_alive = []

    def end_capture(self, execute: Callable[[bytes], None], output: Tensor) -> Callable[[], Tensor]:
        """Joins neighbouring jobs into one program, so that a replay enters C once for them all."""
        calls: list[Callable[[], None]] = []
        for is_job, neighbours in groupby(self.nodes, lambda node: isinstance(node, bytes)):
            nodes: list[Any] = list(neighbours)
            calls += [partial(execute, b"".join(nodes))] if is_job else nodes
        return partial(_replay, calls, output, self.keep_alive)

    def empty(self, rows: int, width: int) -> Tensor:
        shape = (1 << (rows - 1).bit_length(), width)  # Powers of two let batch sizes share.
        buffers = self._pool[shape]
        buffer = next((buffer for buffer in buffers if buffer.user() is None), None)
        if buffer is None:
            buffer = _Buffer(torch.empty(shape, dtype=torch.float32, device="cpu"))
            buffers.append(buffer)
        tensor = buffer.storage[:rows]
        buffer.user = weakref.ref(tensor)
        self.keep_alive.append(buffer.storage)
        return tensor


def _replay(calls: list[Callable[[], None]], output: Tensor, keep_alive: list[object]) -> Tensor:
    for call in calls:
        call()
    return output
