"""Three ways to launch a step's kernels: from Python, from a CUDA graph, or from a CPU graph.

Only `CudaCapture` needs a GPU. Buckets and padding are tested on a CPU.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import partial

import torch
from torch import Tensor

from minivllm.core.step import Span
from minivllm.runtime.inputs import InputBuffer
from minivllm_kernels.operands import Batch

Forward = Callable[[], Tensor]
Capture = Callable[[Forward], Forward]  # Returns a function that replays the same kernels.

MAX_CUDA_GRAPH_BATCH = 512  # Past this, a step's kernels take longer than launching them.
MAX_CPU_GRAPH_BATCH = 256


class Launcher:
    """Eager mode: Python launches every kernel."""

    def prepare_decode(self, spans: Sequence[Span]) -> Forward | None:
        """Loads sequences of one token. Returns the replay that gives their logits, if one does."""
        return None

    def run(self, forward: Forward) -> Tensor:
        """Runs a step that has no graph."""
        return forward()

    def with_adapters(self) -> "Launcher":
        """One for the steps that have LoRA adapters. It captures each graph on first use."""
        return self

    def capture_all(self) -> None:
        """Captures now every graph that would otherwise be captured on first use."""

    def eager_twins(self, batch_sizes: Iterable[int]) -> Iterator[Forward]:
        """For a profiler: eager runs, on padding, of the kernels in the graphs for these sizes."""
        return iter(())


class _DecodeGraphs(Launcher):
    """A graph for each of some batch sizes. A decode step is padded to the next of them."""

    def __init__(
        self,
        forward: Callable[..., Tensor],
        inputs: InputBuffer,
        sizes: Sequence[int],
        capture: Capture,
    ) -> None:
        self._forward = forward
        self._inputs = inputs
        self._sizes = sizes
        self._capture = capture
        self._replays: dict[int, Forward] = {}

    def prepare_decode(self, spans: Sequence[Span]) -> Forward | None:
        if len(spans) > self._sizes[-1]:
            return None
        size = self._padded_size(len(spans))
        replay = self._replay(size)
        self._inputs.fill(spans, padding=size - len(spans))
        return replay if size == len(spans) else lambda: replay()[: len(spans)]

    def with_adapters(self) -> Launcher:
        launcher = copy(self)
        launcher._forward = partial(self._forward, adapted=True)
        launcher._replays = {}
        return launcher

    def capture_all(self) -> None:
        for size in reversed(self._sizes):  # The smaller ones fit in the largest one's memory.
            self._replay(size)

    def _padded_size(self, batch_size: int) -> int:
        return self._sizes[bisect_left(self._sizes, batch_size)]

    def _replay(self, size: int) -> Forward:
        if size not in self._replays:
            # A graph is captured on padding alone, which leaves the KV cache untouched.
            self._replays[size] = self._capture(partial(self._forward, self._padding(size)))
        return self._replays[size]

    def _padding(self, size: int) -> list[Batch]:
        return self._inputs.load([], padding=size)


class CudaGraphs(_DecodeGraphs):
    """Each graph keeps its output. Logits are large, so the head runs outside the graphs."""

    def __init__(
        self,
        hidden_states: Callable[[list[Batch]], Tensor],
        head: Callable[[Tensor], Tensor],
        inputs: InputBuffer,
        capture: Capture,
    ) -> None:
        super().__init__(hidden_states, inputs, bucket_sizes(inputs.max_seqs), capture)
        self._head = head
        with torch.inference_mode():
            self.capture_all()

    def prepare_decode(self, spans: Sequence[Span]) -> Forward | None:
        replay = super().prepare_decode(spans)
        return None if replay is None else lambda: self._head(replay())

    def eager_twins(self, batch_sizes: Iterable[int]) -> Iterator[Forward]:
        sizes = {self._padded_size(size) for size in batch_sizes if size <= self._sizes[-1]}
        for size in sizes:
            yield partial(self._forward, self._padding(size))


class CpuGraphs(_DecodeGraphs):
    """Padding would cost a CPU its time, so each batch size gets a graph on first use."""

    def __init__(
        self, logits: Callable[..., Tensor], inputs: InputBuffer, capture: Capture
    ) -> None:
        sizes = range(1, min(inputs.max_seqs, MAX_CPU_GRAPH_BATCH) + 1)
        super().__init__(logits, inputs, sizes, capture)

    def run(self, forward: Forward) -> Tensor:
        # A graph pays even if it runs once: Python between kernels would run from cold caches.
        return self._capture(forward)()

    def eager_twins(self, batch_sizes: Iterable[int]) -> Iterator[Forward]:
        # The kernels depend on which rows are sampled (all, none or some), and not on the size.
        for rows in (None, [], [0]):
            yield partial(self._forward, self._padding(1), rows)


def bucket_sizes(max_seqs: int) -> list[int]:
    largest = min(max_seqs, MAX_CUDA_GRAPH_BATCH)
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, MAX_CUDA_GRAPH_BATCH, 16)]
    return [size for size in sizes if size < largest] + [largest]


class CudaCapture:
    """Captures graphs that share one memory pool, so an output lasts only until the next replay."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # torch's own belongs to the first device that captured.

    def __call__(self, forward: Forward) -> Forward:
        forward()  # This compiles the kernels, which cannot happen during a capture.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream):
            output = forward()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
