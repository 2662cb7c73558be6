"""Continuous batching: each step lets requests catch up with their tokens, under one budget.

Chunked prefill, prefix caching and decoding all follow from that one rule. Every request fits the
KV pool alone, so the last one running is never preempted, and every step makes progress.
"""

from dataclasses import dataclass

from minivllm.core.kv.manager import KVCacheManager
from minivllm.core.policies import Policy
from minivllm.core.request import Event, Request
from minivllm.core.spans import next_span
from minivllm.core.step import Span, StepPlan, StepResult
from minivllm.core.waiting import WaitingQueue
from minivllm.outputs import FinishReason
from minivllm_kernels.shapes import ceil_div


@dataclass
class SchedulerStats:
    preemptions: int = 0
    peak_blocks: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0


@dataclass
class Scheduler:
    kv: KVCacheManager
    max_num_seqs: int
    token_budget: int
    policy_class: type[Policy] = Policy
    ageing_seconds: float = 30.0

    def __post_init__(self) -> None:
        self.stats = SchedulerStats()
        self.reset()

    def reset(self) -> None:
        self._policy = self.policy_class()
        self.waiting = WaitingQueue(self._policy, self.ageing_seconds)
        self.running: dict[int, Request] = {}  # By id, in order of admission.
        self.retained: dict[int, Request] = {}  # Finished beams, whose blocks forks will share.
        self.kv.reset()

    def add(self, request: Request, now: float) -> None:
        for sample in (request, *request.forks):
            sample.arrival = now
            sample.rank = self._policy.rank(sample)
        self.waiting.add(request)

    def schedule(self, now: float, depth: int = 1) -> StepPlan:
        """Plans one step. With `depth` plans in flight, each takes its share of the requests."""
        self._allocate_or_preempt()
        spans: list[Span] = []
        budget = self.token_budget
        free_seqs = self.max_num_seqs
        max_batch_size = ceil_div(len(self.running), depth)

        # Running requests go first, in order of admission.
        for request in self.running.values():
            free_seqs -= 1 + len(request.forks)
            if budget and not request.in_flight and len(spans) < max_batch_size:
                request.in_flight = next_span(request, budget)
                spans.append(request.in_flight)
                budget -= len(request.in_flight.tokens)
            request.draft_tokens = ()

        # Waiting requests get what is left.
        while budget and (admitted := self._admit_next(free_seqs, budget, now)):
            free_seqs -= 1 + len(admitted.forks)
            admitted.in_flight = next_span(admitted, budget)
            spans.append(admitted.in_flight)
            budget -= len(admitted.in_flight.tokens)

        self.stats.peak_blocks = max(self.stats.peak_blocks, self.kv.pool.num_held)
        return StepPlan(tuple(spans), self.kv.take_transfers())

    def update(self, plan: StepPlan, result: StepResult, now: float) -> list[Event]:
        """Applies a step's result to its requests, and says what happened to each."""
        events = []
        for span in plan.spans:
            request = self.request_of(span)
            if request is None:
                continue
            request.in_flight = None
            if error := result.errors.get(request.id):
                self.finish(request, "error")
                events.append(Event(request, now, [], finish_reason="error", error=error))
                continue

            request.num_computed_tokens += len(span.tokens) - span.num_draft_tokens
            self.kv.cache_full_blocks(request)
            if request.forks and span.reaches_end:  # The prompt is computed, so forks can share it.
                for child in self._take_forks(request):
                    self.fork(request, child, now)
            self.kv.free_behind_windows(request)

            prompt_logprobs = result.prompt_logprobs.get(request.id, ())
            request.num_prompt_logprobs += len(prompt_logprobs)
            tokens = self._append(request, result.tokens[request.id]) if span.reaches_end else []
            if tokens or prompt_logprobs:
                logprobs = result.logprobs.get(request.id, ())[: len(tokens)]
                event = Event(request, now, tokens, logprobs, prompt_logprobs)
                event.finish_reason = request.finish_reason
                event.pooled = result.pooled.get(request.id)
                events.append(event)
        return events

    def request_of(self, span: Span) -> Request | None:
        """The span's request, unless that was aborted or preempted while the step ran."""
        request = self.running.get(span.request_id)
        return request if request and request.in_flight is span else None

    def fork(self, parent: Request, child: Request, now: float) -> None:
        """Starts the child on the parent's blocks. If it cannot, it waits like any request."""
        if len(self.running) < self.max_num_seqs and self.kv.fork(parent, child):
            self._start(child, now)
        else:
            self.waiting.add(child)

    def finish(self, request: Request, reason: FinishReason) -> None:
        """Ends a request wherever it is. A second call only frees any blocks that it retained."""
        request.finish_reason = request.finish_reason or reason
        if self.running.pop(request.id, None) or self.retained.pop(request.id, None):
            self.kv.free(request)
        self.waiting.discard(request)
        for child in self._take_forks(request):
            self.waiting.add(child)

    def _allocate_or_preempt(self) -> None:
        """Gives each running request blocks for its new tokens, preempting others if need be."""
        for request in list(self.running.values()):
            if len(request.tokens) <= request.num_slots or request.in_flight:
                continue
            # The request may be the one that is preempted.
            while request.id in self.running and not self.kv.allocate_slots(request):
                self._reclaim_blocks()

    def _reclaim_blocks(self) -> None:
        """Takes a retained beam's blocks, or else preempts a request, which then waits again."""
        if self.retained:
            _, beam = self.retained.popitem()
            self.kv.free(beam)
            return
        victim = self._policy.victim(self.running.values())
        del self.running[victim.id]
        self.kv.preempt(victim)
        self.waiting.add(victim)
        self.stats.preemptions += 1

    def _admit_next(self, free_seqs: int, budget: int, now: float) -> Request | None:
        while self.waiting and free_seqs > 0:
            for request in self.waiting.candidates(now):
                # A request with more forks than `max_num_seqs` starts once nothing else runs.
                has_room = len(request.forks) < free_seqs or not self.running
                if has_room and request.min_span <= budget and self.kv.admit(request):
                    self.waiting.remove_admitted(request, now)
                    self._start(request, now)
                    return request
            if self.running or not self.retained:
                break
            self._reclaim_blocks()  # Only retained beams hold blocks, and they would never let go.
        return None

    def _start(self, request: Request, now: float) -> None:
        self.running[request.id] = request
        if request.scheduled_time is None:
            request.scheduled_time = now
            request.num_cached_tokens = request.num_computed_tokens

    def _append(self, request: Request, tokens: list[int]) -> list[int]:
        """Appends sampled tokens, and returns those up to the one that ends the request."""
        for count, token in enumerate(tokens, 1):
            if count > 1:  # The previous draft token was accepted, so its KV is valid.
                request.num_computed_tokens += 1
            reason = request.append_output(token)
            if reason is None:
                continue
            if request.retain_blocks:
                request.finish_reason = reason
                self.retained[request.id] = self.running.pop(request.id)
            else:
                self.finish(request, reason)
            return tokens[:count]
        return tokens

    def _take_forks(self, request: Request) -> list[Request]:
        children = [child for child in request.forks if child.finish_reason is None]
        request.forks = []
        return children
