"""Decode steps replayed from graphs, one for each bucket of batch sizes.

Only `CudaCapture` needs a GPU; buckets and padding are tested on a CPU.
"""

from __future__ import annotations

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
    def __init__(
        self,
        forward: Callable[[Batch], Tensor],
        inputs: InputBuffer,
        max_seqs: int,
        capture: Capture,
    ) -> None:
        self._inputs = inputs
        self._sizes = bucket_sizes(max_seqs)
        self.most = self._sizes[-1]
        # Captured on padding alone, which leaves the cache untouched. The largest goes first,
        # and the others fit in its memory.
        self._replays = {
            size: capture(partial(forward, inputs.load([], padding=size)))
            for size in reversed(self._sizes)
        }

    def covers(self, spans: Sequence[Span]) -> bool:
        return len(spans) <= self.most and all(len(span.tokens) == 1 for span in spans)

    def size_for(self, count: int) -> int:
        return self._sizes[bisect_left(self._sizes, count)]

    def prepare(self, spans: Sequence[Span]) -> Replay:
        size = self.size_for(len(spans))
        self._inputs.load(spans, padding=size - len(spans))
        return lambda: self._replays[size]()[: len(spans)]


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
