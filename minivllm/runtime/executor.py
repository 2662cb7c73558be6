"""Runs a plan on a model in this process."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from minivllm.core.observer import Observer
from minivllm.core.step import Span, StepPlan, StepResult
from minivllm.model.decoder import Decoder
from minivllm.runtime import sampler
from minivllm.runtime.graphs import Capture, DecodeGraphs, Replay
from minivllm.runtime.inputs import InputBuffer
from minivllm.runtime.transfers import BlockMover, SwapSpace
from minivllm_kernels.interface import NO_TOKEN, KVCache

SCORED_ROWS_AT_ONCE = 64  # Logits for a whole prompt would dwarf its KV.
NOT_FINITE = (
    "The model's logits are not finite. Its weights may be damaged; "
    "if float16 overflowed, try --dtype bfloat16 --kv-cache-dtype bfloat16."
)


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Triton and CUDA graphs launch on the current device, not on their arguments'."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


class LocalExecutor:
    def __init__(
        self,
        decoder: Decoder,
        caches: list[KVCache],
        inputs: InputBuffer,
        swap: SwapSpace | None = None,
    ) -> None:
        self.decoder = decoder
        self.caches = caches
        self.observer = Observer()
        self._inputs = inputs
        self._mover = BlockMover(caches, swap)
        self._graphs: DecodeGraphs | None = None

    @torch.inference_mode()
    def capture_graphs(self, max_seqs: int, capture: Capture) -> None:
        forward = partial(self.decoder.forward, caches=self.caches)
        self._graphs = DecodeGraphs(forward, self._inputs, max_seqs, capture)

    def rehearsals(self, batch_sizes: Iterable[int]) -> Iterator[Replay]:
        """For each graph that serves these sizes, the same work without it, on padding alone."""
        graphs = self._graphs
        for size in (
            {graphs.size_for(one) for one in batch_sizes if one <= graphs.most} if graphs else ()
        ):
            yield partial(self.decoder.forward, self._inputs.load([], padding=size), self.caches)

    @torch.inference_mode()
    def execute(self, plan: StepPlan) -> StepResult:
        result, spans, phase = StepResult(), plan.spans, self.observer.phase
        with on_device(self.decoder.ops.device):
            with phase("prepare"):
                if any(plan.transfers):
                    self._mover.apply(plan.transfers)
                forward = self._prepare(spans)
                ends = list(accumulate(len(span.tokens) for span in spans))
                rows = [end - 1 for span, end in zip(spans, ends, strict=True) if span.sampling]
            with phase("forward"):
                hidden = forward()
                for span, end in zip(spans, ends, strict=True):
                    if span.scoring:
                        self._score(hidden[end - len(span.tokens) : end], span, result)
                logits = self.decoder.logits(sampler.take_rows(hidden, rows)) if rows else None
            if logits is not None:
                with phase("sample"):
                    self._sample(logits, spans, result)
        return result

    def _prepare(self, spans: Sequence[Span]) -> Replay:
        if self._graphs and self._graphs.covers(spans):
            return self._graphs.prepare(spans)
        return partial(self.decoder.forward, self._inputs.load(spans), self.caches)

    def _score(self, hidden: Tensor, span: Span, result: StepResult) -> None:
        scoring = span.scoring
        assert scoring
        scores = result.prompt_logprobs[span.request_id] = []
        for done in range(0, len(scoring.targets), SCORED_ROWS_AT_ONCE):
            targets = scoring.targets[done : done + SCORED_ROWS_AT_ONCE]
            logits = self.decoder.logits(hidden[scoring.first + done :][: len(targets)])
            logprobs = self.decoder.ops.log_softmax(logits)
            scores += sampler.rank(logprobs, targets, scoring.num_likeliest)
        if any(math.isnan(one.logprob) for entry in scores for one in entry.values()):
            result.errors[span.request_id] = NOT_FINITE

    def _sample(self, logits: Tensor, spans: Sequence[Span], result: StepResult) -> None:
        requests = [(span.sampling, span.end) for span in spans if span.sampling]
        tokens, logprobs = sampler.sample(self.decoder.ops, logits, requests)
        for row, request_id in enumerate(span.request_id for span in spans if span.sampling):
            if tokens[row] == NO_TOKEN:
                result.errors[request_id] = NOT_FINITE
                continue
            result.tokens[request_id] = [tokens[row]]
            if row in logprobs:
                result.logprobs[request_id] = [logprobs[row]]
