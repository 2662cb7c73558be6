"""Three ways to launch a step's kernels: through Python, from a CUDA graph, or from a tape."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from minivllm.core.step import Span
from minivllm.model.decoder import Decoder
from minivllm.runtime.graphs import Capture, DecodeGraphs, Replay, bucket_sizes
from minivllm.runtime.inputs import InputBuffer
from minivllm_kernels.cpu.graph import CpuGraph
from minivllm_kernels.interface import Batch, KVCache

MOST_TAPED = 256


def run_model(
    decoder: Decoder,
    caches: list[KVCache],
    batch: Batch,
    rows: list[int] | None = None,
    hidden: Tensor | None = None,
) -> Tensor:
    """The logits of these rows, or of all. With no rows, it only writes KV and returns junk."""
    if rows == []:
        return decoder.forward(batch, caches, [0], hidden)
    return decoder.logits(decoder.forward(batch, caches, rows, hidden))


class Eager:
    """`decoder` is an argument throughout, because a profiler swaps it for a timed one."""

    def prepare_decode(self, decoder: Decoder, spans: Sequence[Span]) -> Replay | None:
        """What gives the logits of these sequences of one token, if there is a replay for them."""
        return None

    def run(self, work: Replay) -> Tensor:
        """Any other step."""
        return work()

    def prepare_all(self) -> None:
        """Make now every replay that would otherwise be made when it is first needed."""

    def rehearsals(self, decoder: Decoder, batch_sizes: Iterable[int]) -> Iterator[Replay]:
        """For each kind of replay at these sizes, the same kernels without it, on padding alone."""
        return iter(())


class Graphs(Eager):
    """Each graph keeps its output, so the logits, which are large, stay outside."""

    def __init__(
        self,
        decoder: Decoder,
        caches: list[KVCache],
        inputs: InputBuffer,
        max_seqs: int,
        capture: Capture,
    ) -> None:
        self._caches, self._inputs = caches, inputs
        forward = partial(decoder.forward, caches=caches)
        self._graphs = DecodeGraphs(forward, inputs, bucket_sizes(max_seqs), capture)
        self._graphs.capture_all()

    def prepare_decode(self, decoder: Decoder, spans: Sequence[Span]) -> Replay | None:
        if len(spans) > self._graphs.most:
            return None
        replay = self._graphs.prepare(spans)
        return lambda: decoder.logits(replay())

    def rehearsals(self, decoder: Decoder, batch_sizes: Iterable[int]) -> Iterator[Replay]:
        graphs = self._graphs
        for size in {graphs.size_for(one) for one in batch_sizes if one <= graphs.most}:
            yield partial(decoder.forward, self._inputs.load([], size), self._caches)


class Tapes(Eager):
    """Padding would cost a CPU its time, so each batch size gets a tape when it is first met."""

    def __init__(
        self, decoder: Decoder, caches: list[KVCache], inputs: InputBuffer, max_seqs: int
    ) -> None:
        ops: Any = decoder.ops
        self._caches, self._inputs = caches, inputs
        self._record: Capture = partial(ops.capture, CpuGraph())
        sizes = range(1, min(max_seqs, MOST_TAPED) + 1)
        self._tapes = DecodeGraphs(partial(run_model, decoder, caches), inputs, sizes, self._record)

    def prepare_decode(self, decoder: Decoder, spans: Sequence[Span]) -> Replay | None:
        return self._tapes.prepare(spans) if len(spans) <= self._tapes.most else None

    def run(self, work: Replay) -> Tensor:
        # Even once, a tape is faster: Python between kernels would run from cold caches.
        return self._record(work)()

    def prepare_all(self) -> None:
        self._tapes.capture_all()

    def rehearsals(self, decoder: Decoder, batch_sizes: Iterable[int]) -> Iterator[Replay]:
        for rows in (None, [], [0]):  # A tape's kernels do not depend on its size.
            yield partial(run_model, decoder, self._caches, self._inputs.load([], 1), rows)
