"""Continuous batching: each step lets requests catch up with their tokens, under one budget."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass

from minivllm.core.block_pool import BlockPool
from minivllm.core.kv_manager import KVManager
from minivllm.core.request import Request
from minivllm.core.step import Event, Sampling, Scoring, Span, StepPlan, StepResult
from minivllm.outputs import FinishReason


@dataclass
class Counters:
    preemptions: int = 0
    peak_blocks: int = 0


class Scheduler:
    """First come, first served.

    Every request fits the pool alone and only younger ones make way for it, so the oldest
    always advances.
    """

    def __init__(self, kv: KVManager, max_num_seqs: int, token_budget: int) -> None:
        self.kv = kv
        self.counters = Counters()
        # Both oldest first, and every running request is older than every waiting one.
        self.running: dict[int, Request] = {}
        self.waiting: OrderedDict[int, Request] = OrderedDict()
        self._max_num_seqs = max_num_seqs
        self._token_budget = token_budget

    def add(self, request: Request) -> None:
        self.waiting[request.id] = request

    def reset(self) -> None:
        self.running.clear()
        self.waiting.clear()
        self.kv.pool = BlockPool(self.kv.pool.num_blocks)

    def finish(self, request: Request, reason: FinishReason) -> None:
        """End a request wherever it is. Ending it again does nothing."""
        if self.running.pop(request.id, None) or self.waiting.pop(request.id, None):
            request.finish_reason = reason
            self.kv.release(request)

    def plan(self, now: float) -> StepPlan:
        spans: list[Span] = []
        budget = self._token_budget
        for request in list(self.running.values()):
            if budget == 0 or request.id not in self.running or not self._make_room(request):
                break
            spans.append(_span(request, budget))
            budget -= len(spans[-1].tokens)

        while self.waiting and budget > 0 and len(self.running) < self._max_num_seqs:
            request = next(iter(self.waiting.values()))
            if not self.kv.admit(request):
                break
            self.running[request.id] = self.waiting.pop(request.id)
            if request.scheduled_time is None:
                request.scheduled_time, request.num_cached = now, request.num_computed
            spans.append(_span(request, budget))
            budget -= len(spans[-1].tokens)

        self.counters.peak_blocks = max(self.counters.peak_blocks, len(self.kv.pool.references))
        return StepPlan(tuple(spans))

    def _make_room(self, request: Request) -> bool:
        """Preempt the youngest until the request can grow. False if that was the request itself."""
        while not self.kv.grow(request):
            _, youngest = self.running.popitem()
            self.kv.release(youngest)
            self.waiting[youngest.id] = youngest
            self.waiting.move_to_end(youngest.id, last=False)
            self.counters.preemptions += 1
            if youngest is request:
                return False
        return True

    def commit(self, plan: StepPlan, result: StepResult, now: float) -> list[Event]:
        events = []
        for span in plan.spans:
            request = self.running.get(span.request_id)
            if request is None:  # Aborted while the step ran.
                continue
            if error := result.errors.get(request.id):
                self.finish(request, "error")
                events.append(Event(request.id, now, [], [], [], "error", error))
                continue

            request.num_computed = span.end
            self.kv.publish(request)
            scores = result.prompt_logprobs.get(request.id, [])
            request.num_scored += len(scores)
            tokens = self._accept(request, result.tokens.get(request.id, []))
            if tokens or scores:
                logprobs = result.logprobs.get(request.id, [])[: len(tokens)]
                events.append(
                    Event(request.id, now, tokens, logprobs, scores, request.finish_reason, None)
                )
        return events

    def _accept(self, request: Request, tokens: list[int]) -> list[int]:
        """Append tokens up to the one that ends the request."""
        for count, token in enumerate(tokens, 1):
            if reason := request.append(token):
                self.finish(request, reason)
                return tokens[:count]
        return tokens


def _span(request: Request, budget: int) -> Span:
    start = request.num_computed
    end = min(len(request.tokens), start + budget)
    return Span(
        request.id,
        start,
        tuple(request.tokens[start:end]),
        tuple(request.blocks),
        _sampling(request) if end == len(request.tokens) else None,
        _scoring(request, start, end) if request.owes_prompt_logprobs else None,
    )


def _sampling(request: Request) -> Sampling:
    params, tokens, split = request.params, request.tokens, request.num_prompt
    repeats = params.repetition_penalty != 1
    counts = repeats or params.presence_penalty or params.frequency_penalty
    return Sampling(
        params,
        request.seed,
        request.stop_ids if request.num_output < params.min_tokens else frozenset(),
        tuple(tokens[:split]) if repeats else (),
        tuple(tokens[split:]) if counts else (),
    )


def _scoring(request: Request, start: int, end: int) -> Scoring | None:
    # After a preemption, the span may repeat positions that were scored before.
    first = request.num_scored
    targets = tuple(request.tokens[first + 1 : min(end + 1, request.num_prompt)])
    return Scoring(first - start, targets, request.params.prompt_logprobs or 0) if targets else None
