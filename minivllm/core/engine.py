"""The step loop: schedule, execute, update."""

import time
from collections import deque
from collections.abc import Callable

from minivllm.core.executor import Executor
from minivllm.core.kv.connector import KVConnector
from minivllm.core.observer import Observer
from minivllm.core.request import Event, Request
from minivllm.core.scheduler import Scheduler
from minivllm.core.speculation import Speculator
from minivllm.core.step import StepPlan, StepResult


class EngineCore:
    """Works on token ids alone. The executor and the clock are given, so both can be simulated."""

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.scheduler = scheduler
        self.executor = executor
        self.clock = clock
        self.observer = Observer()
        self.speculator: Speculator | None = None
        self.connector: KVConnector | None = None
        self._in_flight: deque[tuple[StepPlan, Callable[[], StepResult]]] = deque()

    @property
    def idle(self) -> bool:
        return not (self._has_work or (self.connector and self.connector.fetches))

    @property
    def _has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._in_flight)

    def add(self, request: Request) -> None:
        request.arrival = self.clock()
        if not (self.connector and self.connector.start_fetch(request)):
            self.scheduler.add(request, request.arrival)
        for sample in (request, *request.forks):
            self.observer.on_add(sample)

    def fork(self, parent: Request, child: Request) -> None:
        """Adds a beam that continues a retained one, and takes its place in the queue."""
        child.arrival = parent.arrival
        child.rank = parent.rank
        self.scheduler.fork(parent, child, self.clock())
        self.observer.on_add(child)

    def abort(self, request: Request) -> None:
        if self.connector:
            self.connector.fetches.pop(request.id, None)
        self.scheduler.finish(request, "abort")
        self.observer.on_abort(request)

    def step(self) -> list[Event]:
        """Fills the executor's pipeline with plans, and waits for the oldest."""
        if self.connector and self.connector.fetches:
            for request in self.connector.finish_fetches(may_wait=not self._has_work):
                self.scheduler.add(request, request.arrival)
        while len(self._in_flight) < self.executor.depth and (plan := self._schedule()):
            self._in_flight.append((plan, self.executor.submit(plan)))
        if not self._in_flight:
            return []

        plan, wait_for_result = self._in_flight.popleft()
        result = wait_for_result()
        with self.observer.phase("schedule"):
            if self.speculator:
                self.speculator.count_accepted(self.scheduler, plan, result)
            if self.connector:
                self._upload_blocks(self.connector, plan, result)
            events = self.scheduler.update(plan, result, self.clock())
        self.observer.on_step(plan, events)
        return events

    def reset(self) -> None:
        """Drops every request and every cached prefix, whatever state they are in."""
        self.scheduler.reset()
        self._in_flight.clear()
        if self.connector:
            self.connector.fetches.clear()

    def close(self) -> None:
        self.reset()
        if self.connector:
            self.connector.store.close()
        self.connector = None
        self.speculator = None  # It may hold a draft model.
        self.executor.close()

    def _schedule(self) -> StepPlan | None:
        if self.speculator:
            with self.observer.phase("draft"):
                self.speculator.propose(self.scheduler)
        with self.observer.phase("schedule"):
            plan = self.scheduler.schedule(self.clock(), self.executor.depth)
        return plan if plan.spans or any(plan.transfers) else None

    def _upload_blocks(self, connector: KVConnector, plan: StepPlan, result: StepResult) -> None:
        for span in plan.spans:
            request = self.scheduler.request_of(span)
            if request and request.id not in result.errors:
                connector.upload(request, span)
