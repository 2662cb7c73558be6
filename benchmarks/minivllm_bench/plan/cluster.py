"""Real schedulers behind the real router, on a virtual clock."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from minivllm.core.policies import Policy
from minivllm.core.request import Event, Request
from minivllm.core.scheduler import Scheduler
from minivllm.core.step import StepPlan, StepResult
from minivllm.sampling_params import SamplingParams
from minivllm.server.router import ReplicaRouter
from minivllm_bench.driver.jobs import Arrivals, Job, Timing

_ANY_TOKEN = [0]
_PARAMS = SamplingParams(temperature=0, ignore_eos=True)


@dataclass
class Replica:
    """Runs a scheduler's steps. A run of decode steps of one batch is scheduled only once.

    Such steps differ only in their context, so each takes a fixed time longer than the last.
    """

    scheduler: Scheduler
    step_seconds: Callable[[StepPlan], float]
    plan: StepPlan | None = None  # The first step of the run that is under way.
    peak_batch: int = 0
    _start: float = 0.0
    _first_seconds: float = 0.0
    _growth: float = 0.0
    _num_steps: int = 0

    @property
    def end(self) -> float:
        return self._time_after(self._num_steps)

    def begin(self, now: float) -> None:
        self.plan = plan = self.scheduler.schedule(now)
        self.peak_batch = max(self.peak_batch, len(plan.spans))
        self._start = now
        self._first_seconds = self.step_seconds(plan)
        self._num_steps = self._num_like_steps(plan)
        if later := self._num_steps - 1:
            for span in plan.spans:
                span.start += later
            self._growth = (self.step_seconds(plan) - self._first_seconds) / later

    def interrupt(self, now: float) -> None:
        """Ends the run with the step that is under way, so that a new request can join."""
        self._num_steps = 1 + bisect_left(range(1, self._num_steps), now, key=self._time_after)

    def finish(self) -> list[Event]:
        """Applies the run, and returns the events of its last step."""
        plan, self.plan = self.plan, None
        assert plan
        scheduler, kv = self.scheduler, self.scheduler.kv
        if skipped := self._num_steps - 1:
            for request in scheduler.running.values():
                request.tokens += _ANY_TOKEN * skipped
                request.num_computed_tokens += skipped
                if len(request.tokens) > request.num_slots:
                    kv.allocate_slots(request)
            scheduler.stats.peak_blocks = max(scheduler.stats.peak_blocks, kv.pool.num_held)
        result = StepResult({span.request_id: _ANY_TOKEN for span in plan.spans})
        return scheduler.update(plan, result, self.end)

    def _time_after(self, steps: int) -> float:
        return self._start + steps * (self._first_seconds + self._growth * (steps - 1) / 2)

    def _num_like_steps(self, plan: StepPlan) -> int:
        """The steps until a request may finish, be admitted or be preempted."""
        scheduler, kv = self.scheduler, self.scheduler.kv
        running = scheduler.running.values()
        windows = [window for window in kv.windows if window]
        if len(plan.spans) != len(running) or any(plan.transfers):
            return 1
        if not all(
            r.num_output > 0 and r.num_computed_tokens + 1 == len(r.tokens) for r in running
        ):
            return 1
        # A window frees blocks, and ageing reorders a queue. Either may let a request in.
        may_admit = scheduler.waiting and len(running) < scheduler.max_num_seqs
        if may_admit and (windows or scheduler.policy_class is not Policy):
            return 1
        limits = [request.max_len - len(request.tokens) for request in running]
        # A step's time stops growing once the context fills a window.
        limits += [w - span.start for w in windows for span in plan.spans if span.start < w - 1]
        if kv.states and kv.states.caches:  # A step that ends a block saves a state.
            limits += [kv.block_size - span.start % kv.block_size for span in plan.spans]
        pool = kv.pool
        # With swap, a block that is evicted is also copied, which takes time.
        spare_blocks = pool.num_free - (pool.num_cached if kv.num_swap_blocks else 0)
        spare_slots = min(request.num_slots - len(request.tokens) for request in running)
        spare_slots += spare_blocks // (len(running) * len(kv.groups)) * kv.block_size
        return min(1 + spare_slots, *limits)


@dataclass
class Cluster:
    replicas: list[Replica]
    router: ReplicaRouter
    shares_prefixes: bool = True  # Otherwise the router is spared hashing the tokens.
    # For each request in a replica, what ends its load on the router.
    _routes: dict[int, ExitStack] = field(default_factory=dict)

    def run(self, jobs: Sequence[Job], max_concurrency: int | None = None) -> list[Timing]:
        """A timing's `token_times` has only those of its first and last tokens."""
        self._arrivals = arrivals = Arrivals(jobs, max_concurrency)
        self._due = [math.inf] * len(self.replicas)  # When each next begins or finishes a run.
        self._agenda = [(math.inf, 0)]  # A heap of those. An interrupted run leaves a stale entry.
        while not arrivals.finished:
            now = arrivals.next_time()
            if now <= self._agenda[0][0]:
                self._submit(*arrivals.take(now), now)
                continue
            now, index = heapq.heappop(self._agenda)
            if now == self._due[index]:
                self._advance(index, now)
        return arrivals.timings

    def _wake(self, index: int, time: float) -> None:
        self._due[index] = time
        heapq.heappush(self._agenda, (time, index))

    def _submit(self, number: int, job: Job, now: float) -> None:
        kv = self.replicas[0].scheduler.kv
        max_len = len(job.prompt) + job.output_len
        if max_len > kv.capacity + 1:
            self._arrivals.timings[number].error = "It does not fit the KV pool."
            self._arrivals.finish(number, now)
            return
        self._routes[number] = route = ExitStack()
        prefix = job.prompt if self.shares_prefixes else ()
        index = route.enter_context(self.router.route(prefix, 1, range(len(self.replicas))))
        replica = self.replicas[index]
        request = Request(number, number, list(job.prompt), len(job.prompt), max_len, _PARAMS)
        replica.scheduler.add(request, now)
        if replica.plan:
            replica.interrupt(now)
        if (time := replica.end if replica.plan else now) != self._due[index]:
            self._wake(index, time)

    def _advance(self, index: int, now: float) -> None:
        replica = self.replicas[index]
        if replica.plan:
            for event in replica.finish():
                if event.finish_reason or event.request.num_output == 1:
                    self._record(index, event)
            self._wake(index, now)  # A turn with no think time arrives before the next step.
        elif replica.scheduler.running or replica.scheduler.waiting:
            replica.begin(now)
            self._wake(index, replica.end)
        else:
            self._due[index] = math.inf

    def _record(self, index: int, event: Event) -> None:
        request = event.request
        timing = self._arrivals.timings[request.id]
        timing.token_times.append(event.time)
        if event.finish_reason:
            timing.cached_tokens = request.num_cached_tokens
            if self.shares_prefixes:
                self.router.remember(index, request.tokens)
            self._routes.pop(request.id).close()
            self._arrivals.add_tokens(request.id, request.tokens[request.num_prompt :])
            self._arrivals.finish(request.id, event.time)
