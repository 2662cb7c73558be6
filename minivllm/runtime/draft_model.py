"""A small model that guesses for a large one."""

from collections.abc import Sequence
from dataclasses import dataclass

from minivllm.core.request import Request
from minivllm.core.step import Executor, Sampling, Span, StepPlan
from minivllm.sampling_params import SamplingParams


@dataclass
class DraftModel:
    """Its pool has the same block ids as the large model's, so it needs no allocator.

    It computes a request's KV only when asked to guess, and so costs nothing while it is not.
    """

    executor: Executor
    cost: float
    token_budget: int
    max_len: int
    vocab_size: int  # The smaller of the two.

    def propose(self, wanted: Sequence[tuple[Request, int]]) -> list[list[int]]:
        drafts: dict[int, list[int]] = {request.id: [] for request, _ in wanted}
        able = [(request, count) for request, count in wanted if self._catch_up(request, count)]
        while able:
            spans = (self._next_span(request, drafts[request.id]) for request, _ in able)
            found, going_on = self.executor.execute(StepPlan(tuple(spans))).tokens, []
            for request, count in able:
                request.guessing.computed = len(request.tokens)
                [guess] = found.get(request.id, [self.vocab_size])
                if guess < self.vocab_size:
                    drafts[request.id].append(guess)
                    if len(drafts[request.id]) < count:
                        going_on.append((request, count))
            able = going_on
        return list(drafts.values())

    def _catch_up(self, request: Request, count: int) -> bool:
        """Computes all but the last two tokens, which share the first guess's step."""
        tokens, state = request.tokens, request.guessing
        if len(tokens) + count > self.max_len or max(tokens[state.computed :]) >= self.vocab_size:
            return False
        while state.computed < len(tokens) - 2:
            chunk = tuple(
                tokens[state.computed : min(state.computed + self.token_budget, len(tokens) - 1)]
            )
            self.executor.execute(StepPlan((Span(0, state.computed, chunk, request.blocks),)))
            state.computed += len(chunk)
        return True

    def _next_span(self, request: Request, guesses: list[int]) -> Span:
        state, params = request.guessing, request.params
        if state.sampling is None:
            # The same seed gives both models the same random number, so they agree more often.
            filters = {
                name: getattr(params, name) for name in ("temperature", "top_k", "top_p", "min_p")
            }
            state.sampling = Sampling(SamplingParams(**filters), request.seed, frozenset(), (), ())
        if guesses:
            start, tokens = len(request.tokens) + len(guesses) - 1, guesses[-1:]
        else:
            start, tokens = state.computed, request.tokens[state.computed :]
        return Span(request.id, start, tuple(tokens), request.blocks, state.sampling)
