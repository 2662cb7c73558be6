"""A small model that drafts tokens for a large one."""

from collections.abc import Mapping
from dataclasses import dataclass

from minivllm.core.request import Request
from minivllm.core.step import SamplingMetadata, Span, StepPlan
from minivllm.runtime.model_runner import ModelRunner
from minivllm.sampling_params import SamplingParams


@dataclass
class DraftModelProposer:
    """The draft model's pool has the same block ids as the target's, so it needs no allocator.

    It computes a request's KV only when asked to draft, and so costs nothing in between.
    """

    runner: ModelRunner
    cost: float
    vocab_size: int  # The smaller of the two models' sizes.

    def propose(self, counts: Mapping[Request, int]) -> dict[Request, list[int]]:
        active = [request for request, count in counts.items() if self._can_draft(request, count)]
        drafts: dict[Request, list[int]] = {request: [] for request in active}
        for request in active:
            self._catch_up(request)
            request.draft_state.sampling = request.draft_state.sampling or _sampling(request)
        while active:
            spans = tuple(self._next_span(request, drafts[request]) for request in active)
            sampled = self.runner.execute(StepPlan(spans)).tokens
            for request in active.copy():
                request.draft_state.num_computed_tokens = len(request.tokens)
                tokens = [token for token in sampled.get(request.id, ()) if token < self.vocab_size]
                drafts[request] += tokens
                if not tokens or len(drafts[request]) == counts[request]:
                    active.remove(request)
        return drafts

    def _can_draft(self, request: Request, count: int) -> bool:
        new_tokens = request.tokens[request.draft_state.num_computed_tokens :]
        fits = len(request.tokens) + count <= self.runner.config.max_model_len
        return fits and max(new_tokens) < self.vocab_size

    def _catch_up(self, request: Request) -> None:
        """Computes all but the last one or two tokens, which go with the first draft step."""
        state = request.draft_state
        while state.num_computed_tokens < len(request.tokens) - 2:
            start = state.num_computed_tokens
            end = min(start + self.runner.config.max_num_batched_tokens, len(request.tokens) - 1)
            self.runner.execute(StepPlan((_span(request, start, request.tokens[start:end]),)))
            state.num_computed_tokens = end

    def _next_span(self, request: Request, draft: list[int]) -> Span:
        if draft:
            span = _span(request, len(request.tokens) + len(draft) - 1, draft[-1:])
        else:
            start = request.draft_state.num_computed_tokens
            span = _span(request, start, request.tokens[start:])
        span.sampling = request.draft_state.sampling
        if request.grammar and span.sampling:  # A free draft would seldom meet the grammar.
            bitmasks = [request.grammar.bitmask(), *request.grammar.draft_bitmasks(draft)]
            span.sampling = span.sampling._replace(grammar_bitmask=bitmasks[-1])
        return span


def _sampling(request: Request) -> SamplingMetadata:
    """With the request's filters and seed, both models draw the same number and agree more."""
    names = "temperature", "top_k", "top_p", "min_p"
    params = SamplingParams(**{name: getattr(request.params, name) for name in names})
    return SamplingMetadata(params, request.seed)


def _span(request: Request, start: int, tokens: list[int]) -> Span:
    return Span(request.id, start, tuple(tokens), request.block_tables)
