"""Speculative decoding: draft a request's next tokens cheaply, and verify them all in one step.

A draft token is accepted only if the model would have sampled it anyway, so no output changes.
"""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from minivllm.core.request import DraftState, Request
from minivllm.core.scheduler import Scheduler
from minivllm.core.step import StepPlan, StepResult

DECAY = 0.85  # The weight that a request's acceptance history keeps at each draft.
MIN_BACKOFF_STEPS = 16
MAX_BACKOFF_STEPS = 256
NGRAM_SIZES = (4, 3, 2)
TOKEN_BYTES = 4


class Proposer(Protocol):
    cost: float  # The time to draft one token, as a share of the target model's decode step.

    def propose(self, counts: Mapping[Request, int]) -> dict[Request, list[int]]:
        """Up to that many draft tokens for each request, which already has blocks for them."""


class NgramProposer:
    """Prompt lookup: whatever followed the last few tokens before is drafted again."""

    cost = 0.0

    def propose(self, counts: Mapping[Request, int]) -> dict[Request, list[int]]:
        return {request: self._look_up(request, count) for request, count in counts.items()}

    def _look_up(self, request: Request, count: int) -> list[int]:
        # The tokens are mirrored as bytes, since `rfind` searches those in C.
        text = request.draft_state.token_bytes
        text += array("i", request.tokens[len(text) // TOKEN_BYTES :]).tobytes()
        for size in NGRAM_SIZES:
            ngram = text[-TOKEN_BYTES * size :]
            offset = text.rfind(ngram, 0, len(text) - TOKEN_BYTES)
            while offset > 0 and offset % TOKEN_BYTES:  # That match straddles tokens.
                offset = text.rfind(ngram, 0, offset + len(ngram) - 1)
            if offset >= 0:
                start = offset // TOKEN_BYTES + size
                following = request.tokens[start : start + count]
                return (following * count)[:count]  # A match near the end means a loop.
        return []


@dataclass
class Speculator:
    """Decides how many tokens each request drafts."""

    proposer: Proposer
    max_draft_tokens: int  # For one request in one step.
    ridge_point: float  # Tokens that double a step's time. A smaller step waits for memory.
    max_logit_rows: int = 256

    def propose(self, scheduler: Scheduler) -> None:
        """Gives running requests as many draft tokens as are likely to pay."""
        batch_size = len(scheduler.running)
        if not batch_size:
            return
        # A draft token's cost, in sampled tokens. In a large batch it is nearly a whole one.
        cost = self.proposer.cost + batch_size / (batch_size + self.ridge_point)
        rows_per_request = min(scheduler.token_budget, self.max_logit_rows) // batch_size
        counts = {}
        for request in filter(_can_draft, scheduler.running.values()):
            tokens_left = request.max_len - len(request.tokens)
            limit = min(self.max_draft_tokens, rows_per_request - 1, tokens_left - 1)
            count = _draft_length(request.draft_state, limit, cost)
            if count and _reserve_slots(scheduler, request, count):
                counts[request] = count
        for request, tokens in self.proposer.propose(counts).items():
            request.draft_tokens = tokens

    def count_accepted(self, scheduler: Scheduler, plan: StepPlan, result: StepResult) -> None:
        for span in plan.spans:
            request = scheduler.request_of(span)
            if not (span.num_draft_tokens and request and request.id in result.tokens):
                continue
            num_accepted = len(result.tokens[request.id]) - 1  # The last token was sampled.
            num_verified = min(num_accepted + 1, span.num_draft_tokens)
            state = request.draft_state
            state.num_accepted = DECAY * state.num_accepted + num_accepted
            state.num_verified = DECAY * state.num_verified + num_verified
            # A draft model has the KV of all its draft tokens but the last.
            state.num_computed_tokens += min(num_accepted, span.num_draft_tokens - 1)
            scheduler.stats.draft_tokens += span.num_draft_tokens
            scheduler.stats.accepted_tokens += num_accepted


def _can_draft(request: Request) -> bool:
    if request.images or request.in_flight:
        return False
    is_decoding = request.num_computed_tokens == len(request.tokens) - 1
    return is_decoding and request.num_output >= max(1, request.params.min_tokens)


def _reserve_slots(scheduler: Scheduler, request: Request, num_draft_tokens: int) -> bool:
    if len(request.tokens) + num_draft_tokens <= request.num_slots:
        return True
    # A block is left for every request, so that none is preempted for another's draft.
    kv = scheduler.kv
    margin = len(kv.groups) * len(scheduler.running) + kv.blocks_to_draft(num_draft_tokens)
    return kv.pool.num_free > margin and kv.allocate_slots(request, num_draft_tokens)


def _draft_length(state: DraftState, limit: int, cost: float) -> int:
    """The nth draft token pays if the chance that all n are accepted is above its cost."""
    if limit < 1 or cost >= 1:
        return 0
    acceptance_rate = state.num_accepted / state.num_verified
    length = sum(acceptance_rate**n > cost for n in range(1, limit + 1))
    if length:
        state.backoff_steps = MIN_BACKOFF_STEPS
        return length
    # Drafting does not pay now. One token is tried ever more rarely, in case that changes.
    state.idle_steps += 1
    if state.idle_steps < state.backoff_steps:
        return 0
    state.idle_steps = 0
    state.backoff_steps = min(2 * max(state.backoff_steps, MIN_BACKOFF_STEPS), MAX_BACKOFF_STEPS)
    return 1
