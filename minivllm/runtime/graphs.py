"""Decode steps that are replayed, not run through Python: from graphs on a GPU, and tapes on a CPU.

Only `CudaCapture` needs a GPU; buckets and padding are tested on a CPU.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from minivllm.core.step import Span
from minivllm.runtime.inputs import InputBuffer
from minivllm_kernels.interface import Batch

Replay = Callable[[], Tensor]
Capture = Callable[[Replay], Replay]

MAX_GRAPH_BATCH = 512  # Past this, a step's kernels take longer than launching them.


def bucket_sizes(max_seqs: int) -> list[int]:
    largest = min(max_seqs, MAX_GRAPH_BATCH)
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, MAX_GRAPH_BATCH, 16)]
    return [size for size in sizes if size < largest] + [largest]


class DecodeGraphs:
    """Steps in which every sequence has one token, padded to the next of `sizes`."""

    def __init__(
        self,
        forward: Callable[[Batch], Tensor],
        inputs: InputBuffer,
        sizes: Sequence[int],
        capture: Capture,
    ) -> None:
        self._forward, self._inputs, self._capture = forward, inputs, capture
        self._sizes, self.most = sizes, sizes[-1]
        self._replays: dict[int, Replay] = {}

    def capture_all(self) -> None:
        """The largest goes first, and the others fit in its memory."""
        for size in reversed(self._sizes):
            self._replay_for(size)

    def size_for(self, count: int) -> int:
        return self._sizes[bisect_left(self._sizes, count)]

    def prepare(self, spans: Sequence[Span]) -> Replay:
        count, size = len(spans), self.size_for(len(spans))
        replay = self._replay_for(size)
        self._inputs.fill(spans, padding=size - count)
        return replay if count == size else lambda: replay()[:count]

    def _replay_for(self, size: int) -> Replay:
        if size not in self._replays:
            # Captured on padding alone, which leaves the cache untouched.
            padding = self._inputs.load([], padding=size)
            self._replays[size] = self._capture(partial(self._forward, padding))
        return self._replays[size]


class CudaCapture:
    """Captures graphs that share one memory pool, so an output lasts only until the next replay."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # torch's own belongs to the first device that captured.

    def __call__(self, run: Replay) -> Replay:
        run()  # Compiles the kernels, which cannot happen during a capture.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream):
            output = run()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
