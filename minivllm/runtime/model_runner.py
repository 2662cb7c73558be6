"""Runs a plan on one rank's model: prepare the inputs, run the layers, sample."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from minivllm.config.resolved import ResolvedConfig
from minivllm.core.executor import RankSummary
from minivllm.core.observer import Observer
from minivllm.core.step import Span, StepPlan, StepResult
from minivllm.loader.adapter import Adapter
from minivllm.loader.weights import DTYPES
from minivllm.model.decoder import Decoder
from minivllm.runtime import pooler, sampler
from minivllm.runtime.graphs import Forward, Launcher
from minivllm.runtime.inputs import InputBuffer
from minivllm.runtime.kv_cache import KVMemory
from minivllm.runtime.lora import Adapters
from minivllm.runtime.memory import on_device, process_memory
from minivllm.utils.logs import explain
from minivllm_kernels.operands import Batch

LOGPROB_ROWS_AT_ONCE = 64  # Logits for a whole prompt would dwarf its KV.


class ModelRunner:
    def __init__(
        self, config: ResolvedConfig, decoder: Decoder, kv: KVMemory, inputs: InputBuffer
    ) -> None:
        self.config = config
        self.decoder = decoder
        self.kv = kv
        self.inputs = inputs
        self._row_inputs = replace(inputs) if decoder.spec.kv_sources else None
        self.launcher = Launcher()
        self.adapters: Adapters | None = None
        self.lora_launcher = Launcher()  # A step with no adapter keeps the base model's kernels.
        self.observer = Observer()

    def execute(self, plan: StepPlan) -> StepResult:
        result = StepResult()
        spans = plan.spans
        with torch.inference_mode(), on_device(self.decoder.ops.device):
            with self.observer.phase("prepare"):
                if any(plan.transfers):
                    self.kv.transfer(plan.transfers)
                if not spans:
                    return result
                adapted = self._fill_adapters(spans)
                replay = self._prepare_replay(spans, adapted)
                batches = [] if replay else self.inputs.load(spans)
            if self.decoder.spec.pooling:
                return self._pool(batches, spans)
            with self.observer.phase("forward"):
                logits = replay() if replay else self._forward(batches, spans, adapted, result)
            if logits is not None and self.decoder.spec.predicts:
                with self.observer.phase("sample"):
                    sampler.sample_spans(self.decoder.ops, logits, spans, result)
        return result

    def hidden_states(
        self,
        batches: list[Batch],
        rows: list[int] | None = None,
        embeddings: Tensor | None = None,
        row_batches: list[Batch] | None = None,
        adapted: bool = False,
    ) -> Tensor:
        """Runs the layers, each on its cache group's batch, and returns these rows or all.

        `row_batches` hold only `rows`, for the layers that read another's KV.
        """
        by_layer = [batches[place.group] for place in self.kv.layout.placements]
        for layer in self.decoder.spec.kv_sources:
            by_layer[layer] = (row_batches or batches)[self.kv.layout.placements[layer].group]
        decoder = self.decoder
        if adapted and self.adapters:
            decoder = self.adapters.apply(decoder, len(batches[0].positions))
        return decoder.forward(by_layer, self.kv.caches, rows, embeddings)

    def logits(
        self,
        batches: list[Batch],
        rows: list[int] | None = None,
        embeddings: Tensor | None = None,
        row_batches: list[Batch] | None = None,
        adapted: bool = False,
    ) -> Tensor:
        if rows == []:  # Nothing is sampled, so the head is skipped. A graph must return a tensor.
            return self.hidden_states(batches, [0], embeddings, row_batches, adapted)
        hidden = self.hidden_states(batches, rows, embeddings, row_batches, adapted)
        return self.decoder.logits(hidden)

    def span_logits(self, span: Span) -> Tensor:
        """The logits of every token of a span, by the same kernels as a step's."""
        with torch.inference_mode(), on_device(self.decoder.ops.device):
            replay = self.launcher.prepare_decode([span]) if len(span.tokens) == 1 else None
            if replay:
                return replay()
            return self.launcher.run(partial(self.logits, self.inputs.load([span])))

    def add_adapter(self, adapter: Adapter) -> None:
        device = self.decoder.ops.device
        adapters = self.adapters or Adapters(torch.zeros(self.inputs.max_tokens, 1, device=device))
        if adapter.digest not in adapters.numbers:
            adapters = adapters.with_adapter(adapter, self.decoder, DTYPES[self.config.dtype])
            self.lora_launcher = self.launcher.with_adapters()  # Earlier graphs lack this one.
            self.adapters = adapters

    def capture_graphs(self) -> None:
        if not self.decoder.spec.pooling:  # It has no decode steps.
            self.launcher.capture_all()

    def process_memory(self) -> dict[str, int]:
        return process_memory(self.config.device)

    def summary(self) -> RankSummary:
        ops = self.decoder.ops
        stored_block_bytes = self.kv.stored_block_bytes
        # Back ends and instruction sets lay a block out, and round it, in their own ways.
        block_format = f"{ops.name} {getattr(ops, 'isa', '')} {ops.arithmetic} {stored_block_bytes}"
        return RankSummary(
            kernels=ops.describe(),
            weight_bytes=self.decoder.weight_bytes,
            weight_itemsizes=self.decoder.weight_itemsizes,
            block_bytes=self.kv.layout.block_bytes,
            stored_block_bytes=stored_block_bytes,
            block_format=block_format,
        )

    def _fill_adapters(self, spans: Sequence[Span]) -> bool:
        """Returns whether the step has any."""
        if not (self.adapters and any(span.adapter for span in spans)):
            return False
        self.adapters.fill(spans)
        return True

    def _prepare_replay(self, spans: Sequence[Span], adapted: bool) -> Forward | None:
        """A captured graph serves a step in which every request decodes."""
        if self.decoder.spec.pooling:
            return None
        singles: list[Span] = []
        for span in spans:
            is_decode = span.sampling and len(span.tokens) == 1 + span.num_draft_tokens
            if not is_decode or span.prompt_logprobs or span.images:
                return None
            if not span.num_draft_tokens:
                singles.append(span)
                continue
            if span.states:  # A recurrent layer must take the tokens in order.
                return None
            # Each draft token becomes a sequence of its own on the same blocks. That gives the
            # same result, since a layer writes all its KV before it reads any.
            for position, token in enumerate(span.tokens, span.start):
                singles.append(Span(span.request_id, position, (token,), span.block_tables))
        return (self.lora_launcher if adapted else self.launcher).prepare_decode(singles)

    def _forward(
        self, batches: list[Batch], spans: Sequence[Span], adapted: bool, result: StepResult
    ) -> Tensor | None:
        """Returns the logits of the sampled rows, and fills in prompt log-probabilities."""
        sampled_rows: list[int] = []
        logprob_rows: list[tuple[Span, slice]] = []
        end = 0
        for span in spans:
            start, end = end, end + len(span.tokens)
            if span.sampling:
                sampled_rows += range(end - 1 - span.num_draft_tokens, end)
            if span.prompt_logprobs and self.decoder.spec.predicts:
                logprob_rows.append((span, slice(start, end)))
        has_images = any(span.images for span in spans)
        embeddings = self._embed_with_images(batches[0], spans) if has_images else None

        if not logprob_rows:
            row_batches = self._load_sampled_rows(spans)
            forward = partial(self.logits, batches, sampled_rows, embeddings, row_batches, adapted)
            logits = self.launcher.run(forward)
            return logits if sampled_rows else None
        hidden = self.hidden_states(batches, None, embeddings, adapted=adapted)
        for span, rows in logprob_rows:
            try:
                self._prompt_logprobs(hidden[rows], span, result)
            except Exception as error:
                if self.config.has_workers:  # The other ranks wait in this rank's collectives.
                    raise
                result.errors[span.request_id] = explain(error)
        if not sampled_rows:
            return None
        return self.decoder.logits(self.decoder.ops.take_rows(hidden, sampled_rows))

    def _pool(self, batches: list[Batch], spans: Sequence[Span]) -> StepResult:
        decoder, pooling = self.decoder, self.decoder.spec.pooling
        assert pooling
        rows = pooler.pooled_rows(pooling, spans)
        token_types = pooler.token_types(spans, decoder.ops.device)

        def forward() -> Tensor:
            embeddings = decoder.embed_with_types(batches[0], token_types)
            hidden = self.hidden_states(batches, rows, embeddings)
            return decoder.scores(hidden) if pooling.cross_encoder else decoder.final_states(hidden)

        result = StepResult()
        with self.observer.phase("forward"):
            outputs = self.launcher.run(forward)
        with self.observer.phase("sample"):
            pooler.pool_spans(pooling, outputs, spans, result)
        return result

    def _load_sampled_rows(self, spans: Sequence[Span]) -> list[Batch] | None:
        """Batches of the tokens whose logits are sampled, or else of one token of padding."""
        if not self._row_inputs:
            return None
        ends = [
            replace(span, start=span.end - count, tokens=span.tokens[-count:])
            for span in spans
            if span.sampling and (count := 1 + span.num_draft_tokens)
        ]
        return self._row_inputs.load(ends, padding=0 if ends else 1)

    def _embed_with_images(self, batch: Batch, spans: Sequence[Span]) -> Tensor:
        embeddings = self.decoder.embed(batch)
        span_row = 0
        for span in spans:
            for image in span.images:
                start = max(span.start, image.start)
                overlap = image.embeddings[start - image.start : span.end - image.start]
                row = span_row + start - span.start
                embeddings[row : row + len(overlap)] = torch.from_numpy(overlap)
            span_row += len(span.tokens)
        return embeddings

    def _prompt_logprobs(self, hidden: Tensor, span: Span, result: StepResult) -> None:
        assert span.prompt_logprobs
        first_row, targets, num_top = span.prompt_logprobs
        entries = result.prompt_logprobs[span.request_id] = []
        for start in range(0, len(targets), LOGPROB_ROWS_AT_ONCE):
            tokens = targets[start : start + LOGPROB_ROWS_AT_ONCE]
            logits = self.decoder.logits(hidden[first_row + start :][: len(tokens)])
            entries += sampler.top_logprobs(self.decoder.ops.log_softmax(logits), tokens, num_top)
        if any(math.isnan(value.logprob) for entry in entries for value in entry.values()):
            result.errors[span.request_id] = sampler.NOT_FINITE
