"""Continuous batching: each step lets requests catch up with their tokens, under one budget."""

from dataclasses import dataclass

from minivllm.core.kv.manager import KVManager
from minivllm.core.policies import Policy
from minivllm.core.request import Request
from minivllm.core.spans import next_span
from minivllm.core.step import Event, Span, StepPlan, StepResult
from minivllm.core.waiting import WaitingQueue
from minivllm.outputs import FinishReason


@dataclass
class Counters:
    preemptions: int = 0
    peak_blocks: int = 0
    drafted: int = 0
    accepted: int = 0


@dataclass
class Scheduler:
    """Every request fits the pool alone and one is always left running, so every step advances."""

    kv: KVManager
    max_num_seqs: int
    token_budget: int
    policy: type[Policy] = Policy
    patience: float = 30.0  # Seconds of waiting that make a request overdue.

    def __post_init__(self) -> None:
        self.counters = Counters()
        self.reset()

    def reset(self) -> None:
        self._policy = self.policy()
        self.waiting = WaitingQueue(self._policy, self.patience)
        self.running: dict[int, Request] = {}  # In order of admission.
        self.parked: dict[int, Request] = {}
        self.kv.reset()

    def add(self, request: Request, now: float) -> None:
        for one in (request, *request.forks):
            one.arrival, one.rank = now, self._policy.rank(one)
        self.waiting.add(request)

    def fork(self, parent: Request, child: Request, now: float) -> None:
        """Start the child on the parent's blocks. If it cannot, it waits like any request."""
        child.root_id = parent.root_id
        if parent.blocks and len(self.running) < self.max_num_seqs:
            self.kv.fork(parent, child)
            self._start(child, now)
        else:
            self.waiting.add(child)

    def finish(self, request: Request, reason: FinishReason) -> None:
        """End a request wherever it is. Ending it again only frees the blocks of a parked one."""
        request.finish_reason = request.finish_reason or reason
        for place in (self.running, self.parked):
            if place.pop(request.id, None):
                self.kv.release(request)
        self.waiting.discard(request)
        for child in self._take_forks(request):
            self.waiting.add(child)

    def plan(self, now: float, depth: int = 1) -> StepPlan:
        """With `depth` plans in flight at once, each takes that share of the running requests."""
        for request in [one for one in self.running.values() if len(one.tokens) > one.room]:
            while request.id in self.running and not (request.in_flight or self.kv.grow(request)):
                self._free_some_blocks()

        spans: list[Span] = []
        budget, seats, most = self.token_budget, self.max_num_seqs, -(-len(self.running) // depth)
        for request in self.running.values():
            seats -= 1 + len(request.forks)
            if budget and not request.in_flight and len(spans) < most:
                span = request.in_flight = next_span(request, budget)
                spans.append(span)
                budget -= len(span.tokens)
            request.draft = ()
        while budget and (admitted := self._admit_one(seats, now)):
            seats -= 1 + len(admitted.forks)
            span = admitted.in_flight = next_span(admitted, budget)
            spans.append(span)
            budget -= len(span.tokens)

        self.counters.peak_blocks = max(self.counters.peak_blocks, len(self.kv.pool.references))
        return StepPlan(tuple(spans), self.kv.take_transfers())

    def _free_some_blocks(self) -> None:
        if self.parked:
            self.kv.release(self.parked.popitem()[1])
            return
        victim = self.running.pop(self._policy.victim(self.running.values()).id)
        self.kv.preempt(victim)
        self.waiting.add(victim)
        self.counters.preemptions += 1

    def _admit_one(self, seats: int, now: float) -> Request | None:
        while self.waiting and seats > 0:
            for request in self.waiting.candidates(now):
                # Its forks need seats too, unless they are more than there will ever be.
                if (len(request.forks) < seats or not self.running) and self.kv.admit(request):
                    self.waiting.admit(request, now)
                    self._start(request, now)
                    return request
            if self.running or not self.parked:
                break
            self._free_some_blocks()
        return None

    def _start(self, request: Request, now: float) -> None:
        self.running[request.id] = request
        if request.scheduled_time is None:
            request.scheduled_time, request.num_cached = now, request.num_computed

    def owner(self, span: Span) -> Request | None:
        """None if it was aborted or preempted while the step ran."""
        request = self.running.get(span.request_id)
        return request if request and request.in_flight is span else None

    def commit(self, plan: StepPlan, result: StepResult, now: float) -> list[Event]:
        events = []
        for span in plan.spans:
            if not (request := self.owner(span)):
                continue
            request.in_flight = None
            if error := result.errors.get(request.id):
                self.finish(request, "error")
                events.append(Event(request.id, now, [], [], [], "error", error))
                continue

            request.num_computed += len(span.tokens) - span.draft
            self.kv.publish(request)
            if request.forks and span.sampling:
                for child in self._take_forks(request):
                    self.fork(request, child, now)
            self.kv.trim(request)
            scores = result.prompt_logprobs.get(request.id, ())
            request.num_scored += len(scores)
            tokens = self._accept(request, result.tokens[request.id]) if span.sampling else []
            if tokens or scores:
                logprobs = result.logprobs.get(request.id, ())[: len(tokens)]
                events.append(
                    Event(request.id, now, tokens, logprobs, scores, request.finish_reason, None)
                )
        return events

    def _accept(self, request: Request, tokens: list[int]) -> list[int]:
        """Append tokens up to the one that ends the request."""
        for count, token in enumerate(tokens, 1):
            request.num_computed += count > 1  # The token before it was a guess that stood.
            if reason := request.append(token):
                if request.parks:
                    request.finish_reason = reason
                    self.parked[request.id] = self.running.pop(request.id)
                else:
                    self.finish(request, reason)
                return tokens[:count]
        return tokens

    def _take_forks(self, request: Request) -> list[Request]:
        forks, request.forks = request.forks, []
        return [child for child in forks if child.finish_reason is None]
