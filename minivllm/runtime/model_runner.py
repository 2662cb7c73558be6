"""Runs a plan on a model in this process."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from minivllm.core.observer import Observer
from minivllm.core.step import Span, StepPlan, StepResult
from minivllm.model.decoder import Decoder
from minivllm.runtime import sampler
from minivllm.runtime.graphs import Capture, Replay
from minivllm.runtime.inputs import InputBuffer
from minivllm.runtime.replayers import Eager, Graphs, Tapes, run_model
from minivllm.runtime.transfers import BlockMover, SwapSpace
from minivllm_kernels.interface import NO_TOKEN, Batch, KVCache

SCORED_ROWS_AT_ONCE = 64  # Logits for a whole prompt would dwarf its KV.
NOT_FINITE = (
    "The model's logits are not finite. Its weights may be damaged; "
    "if float16 overflowed, try --dtype bfloat16 --kv-cache-dtype bfloat16."
)

_HERE = nullcontext()


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Triton and CUDA graphs launch on the current device, not on their arguments'."""
    return torch.cuda.device(device) if device.type == "cuda" else _HERE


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
        self.replayer = Eager()
        self.inputs = inputs
        self._mover = BlockMover(caches, swap)

    @torch.inference_mode()
    def capture_graphs(self, max_seqs: int, capture: Capture) -> None:
        self.replayer = Graphs(self.decoder, self.caches, self.inputs, max_seqs, capture)

    def record_steps(self, max_seqs: int) -> None:
        self.replayer = Tapes(self.decoder, self.caches, self.inputs, max_seqs)

    def describe(self) -> str:
        return self.decoder.ops.describe()

    @property
    def weight_bytes(self) -> int:
        return self.decoder.weight_bytes

    @property
    def block_bytes(self) -> int:
        return sum(cache.blocks[0].nbytes for cache in self.caches)

    @property
    def block_layout(self) -> str:
        """Back ends and instruction sets lay a block out, and round it, in their own ways."""
        ops = self.decoder.ops
        return f"{ops.name} {getattr(ops, 'isa', '')} {ops.arithmetic} {self.block_bytes}"

    def entry_bytes(self) -> tuple[float, float]:
        """Of one weight: in the layers, and in the output head."""
        decoder, spec = self.decoder, self.decoder.spec
        linears = [one for layer in decoder.layers for one in layer.linears.values()]
        in_layers = sum(one.essential_bytes for one in linears) / spec.layer_parameters
        return in_layers, decoder.head.essential_bytes / (spec.vocab_size * spec.hidden_size)

    def read_blocks(self, blocks: list[int]) -> list[bytes]:
        return self._mover.read(blocks)

    def write_blocks(self, blocks: list[int], contents: list[bytes]) -> None:
        self._mover.write(blocks, contents)

    def prepare_replays(self) -> None:
        self.replayer.prepare_all()

    def execute(self, plan: StepPlan) -> StepResult:
        result, spans, phase = StepResult(), plan.spans, self.observer.phase
        with torch.inference_mode(), on_device(self.decoder.ops.device):
            with phase("prepare"):
                if any(plan.transfers):
                    self._mover.apply(plan.transfers)
                if not spans:
                    return result
                replay = self._prepare_replay(spans)
                batch = None if replay else self.inputs.load(spans)
            with phase("forward"):
                logits = replay() if replay else self._forward(batch, spans, result)
            if logits is not None and self.decoder.spec.predicts:
                with phase("sample"):
                    self._sample(logits, spans, result)
        return result

    def logits_of(self, span: Span) -> Tensor:
        """For every token of the span, by the same path as a step's."""
        single = len(span.tokens) == 1
        if replay := self.replayer.prepare_decode(self.decoder, [span]) if single else None:
            return replay()
        return self.replayer.run(
            partial(run_model, self.decoder, self.caches, self.inputs.load([span]))
        )

    def _prepare_replay(self, spans: Sequence[Span]) -> Replay | None:
        """What gives the step's logits, if it only decodes."""
        singles: list[Span] = []
        for span in spans:
            if (
                not span.sampling
                or span.scoring
                or span.pictures
                or len(span.tokens) > 1 + span.draft
            ):
                return None
            singles += span.singles() if span.draft else (span,)
        return self.replayer.prepare_decode(self.decoder, singles)

    def _forward(self, batch: Any, spans: Sequence[Span], result: StepResult) -> Tensor | None:
        """The logits of the rows that are sampled."""
        rows: list[int] = []
        scored, end = [], 0
        for span in spans:
            start, end = end, end + len(span.tokens)
            if span.sampling:
                rows += range(end - 1 - span.draft, end)
            if span.scoring and self.decoder.spec.predicts:
                scored.append((span, slice(start, end)))
        hidden = self._with_pictures(batch, spans) if any(span.pictures for span in spans) else None
        if not scored:
            logits = self.replayer.run(
                partial(run_model, self.decoder, self.caches, batch, rows, hidden)
            )
            return logits if rows else None
        hidden = self.decoder.forward(batch, self.caches, None, hidden)
        for span, own in scored:
            self._score(hidden[own], span, result)
        return self.decoder.logits(self.decoder.ops.take_rows(hidden, rows)) if rows else None

    def _with_pictures(self, batch: Batch, spans: Sequence[Span]) -> Tensor:
        hidden, row = self.decoder.embed(batch), 0
        for span in spans:
            for start, _, embeddings in span.pictures:
                part = embeddings[max(0, span.start - start) : span.end - start]
                first = row + max(0, start - span.start)
                hidden[first : first + len(part)] = torch.from_numpy(part)
            row += len(span.tokens)
        return hidden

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
        """A draft stands for as long as it is what would have been sampled anyway."""
        sampled = [span for span in spans if span.sampling]
        draws = [draw for span in sampled for draw in span.draws()]
        tokens, logprobs = sampler.sample(self.decoder.ops, logits, draws)
        first = 0
        for span in sampled:
            guesses, last = span.tokens[len(span.tokens) - span.draft :], first
            while last - first < span.draft and tokens[last] == guesses[last - first]:
                last += 1
            if tokens[last] == NO_TOKEN:
                result.errors[span.request_id] = NOT_FINITE
            else:
                result.tokens[span.request_id] = tokens[first : last + 1]
                if first in logprobs:
                    result.logprobs[span.request_id] = [logprobs[i] for i in range(first, last + 1)]
            first += span.draft + 1
