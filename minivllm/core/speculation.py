"""Guesses a request's next tokens, so that one step can check several.

A guess stands only if it is the token that would have been sampled, so no output changes.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from minivllm.core.request import Guessing, Request
from minivllm.core.scheduler import Scheduler
from minivllm.core.step import StepPlan, StepResult

MEMORY = 0.85  # The weight that past guesses keep, with each new draft.
FIRST_PAUSE, LONGEST_PAUSE = 16, 256  # Steps without guessing, before trying once again.
LONGEST_MATCH, SHORTEST_MATCH = 4, 2


class Drafter(Protocol):
    cost: float  # Of one guess, in decode steps of the model.

    def propose(self, wanted: Sequence[tuple[Request, int]]) -> list[list[int]]:
        """Up to that many guesses for each request, which has blocks for them."""


class NgramDrafter:
    """Guesses that what followed the last few tokens before will follow them again."""

    cost = 0.0

    def propose(self, wanted: Sequence[tuple[Request, int]]) -> list[list[int]]:
        return [self._continue(request, count) for request, count in wanted]

    def _continue(self, request: Request, count: int) -> list[int]:
        tokens, packed = request.tokens, request.guessing.packed
        packed += array("i", tokens[len(packed) // 4 :]).tobytes()  # Bytes are searched in C.
        for length in range(min(LONGEST_MATCH, len(tokens) - 1), SHORTEST_MATCH - 1, -1):
            ending, limit = packed[-4 * length :], len(packed) - 4
            while (at := packed.rfind(ending, 0, limit)) > 0 and at % 4:
                limit = at + len(ending) - 1
            if at >= 0:
                following = tokens[at // 4 + length :][:count]
                return (following * count)[:count]  # A match near the end is a loop.
        return []


@dataclass
class Speculation:
    drafter: Drafter
    most: int  # Guesses for one request in one step.
    ridge: float  # Tokens that double a step's time. Below it, a step mostly waits for memory.
    rows: int = 256  # Of logits in one step: the most that memory was set aside for.

    def draft(self, scheduler: Scheduler) -> None:
        """Give running requests as many guesses as are likely to pay."""
        batch, kv = len(scheduler.running), scheduler.kv
        if not batch:
            return
        # What a guess costs, over what a token is worth. In a full batch they are nearly equal.
        price = self.drafter.cost + batch / (batch + self.ridge)
        most = min(self.most, min(scheduler.token_budget, self.rows) // batch - 1)
        wanted = []
        for request in filter(_may_guess, scheduler.running.values()):
            room = min(most, request.max_len - len(request.tokens) - 1)
            count = _worthwhile(request.guessing, room, price)
            # No request may be preempted for another's guesses.
            spare = kv.pool.num_free > batch + kv.blocks_for(count)
            if count and (
                len(request.tokens) + count <= request.room or (spare and kv.grow(request, count))
            ):
                wanted.append((request, count))
        for (request, _), guesses in zip(wanted, self.drafter.propose(wanted), strict=True):
            request.draft = guesses

    def learn(self, scheduler: Scheduler, plan: StepPlan, result: StepResult) -> None:
        for span in plan.spans:
            if span.draft and (request := scheduler.owner(span)):
                right, guessing = len(result.tokens.get(request.id, [0])) - 1, request.guessing
                guessing.right = MEMORY * guessing.right + right
                guessing.tried = MEMORY * guessing.tried + min(right + 1, span.draft)
                # A draft model has the KV of all its guesses but the last.
                guessing.computed += min(right, span.draft - 1)
                scheduler.counters.drafted += span.draft
                scheduler.counters.accepted += right


def _may_guess(request: Request) -> bool:
    decoding = request.num_computed == len(request.tokens) - 1
    plain = not (request.guide or request.pictures or request.in_flight)
    return decoding and plain and request.num_output >= max(1, request.params.min_tokens)


def _worthwhile(guessing: Guessing, room: int, price: float) -> int:
    """The nth guess counts only if all before it are right."""
    if room < 1 or price >= 1:
        return 0
    odds = guessing.right / guessing.tried
    if count := sum(odds**place > price for place in range(1, room + 1)):
        guessing.pause = FIRST_PAUSE
        return count
    guessing.idle += 1
    if guessing.idle < guessing.pause:
        return 0
    guessing.idle, guessing.pause = 0, min(2 * max(guessing.pause, FIRST_PAUSE), LONGEST_PAUSE)
    return 1
