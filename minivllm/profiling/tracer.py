"""Observes an engine, and keeps the times of its steps, requests, operations and kernels."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch

from minivllm.core.observer import Observer, Phase
from minivllm.core.request import Event, Request
from minivllm.core.step import StepPlan
from minivllm.engine.llm_engine import LLMEngine
from minivllm.errors import InputError
from minivllm.profiling.attribution import Attribution, attribute
from minivllm.profiling.intervals import OPERATIONS, PHASES, Indices, IntervalLog, Intervals, Times
from minivllm.profiling.kernel_times import KernelTimer, KernelTimes, kernel_timer
from minivllm.profiling.roofline import StepShape
from minivllm.profiling.timed_ops import TimedOps
from minivllm.runtime.executor import local_runner
from minivllm.runtime.memory import on_device
from minivllm.runtime.model_runner import ModelRunner


class StepStats(NamedTuple):
    start: float
    load: StepShape
    batch_size: int
    num_waiting: int
    kv_usage: float


@dataclass
class TracedRequest:
    """A time is None if the profile or the request ended before it."""

    id: int
    input_len: int
    added: float
    scheduled: float | None = None
    first_token: float | None = None
    ended: float | None = None
    output_len: int = 0


@dataclass(frozen=True)
class EngineTrace:
    start: float
    end: float
    steps: list[StepStats]
    requests: list[TracedRequest]
    phases: Intervals
    operations: Intervals
    kernels: KernelTimes
    attribution: Attribution
    kernel_source: str
    ranks: list[dict[str, Any]]  # A row for each worker process.
    rank_timelines: list[list[tuple[str, float, float]]]  # In seconds from the start.

    def step_windows(self) -> tuple[Times, Times]:
        """Each step's start and end. A step lasts to the end of its last phase."""
        starts = np.array([step.start for step in self.steps])
        last_phases = np.searchsorted(self.phases.start, np.append(starts, np.inf)[1:]) - 1
        return starts, self.phases.end[last_phases]

    def step_at(self, times: Times) -> Indices:
        """The index of the step that was the last to start at each time, or -1 outside the run."""
        index = np.searchsorted([step.start for step in self.steps], times, "right") - 1
        return np.where(times <= self.end, index, -1)


class Tracer(Observer):
    def __init__(self, engine: LLMEngine, device_times: bool) -> None:
        self._core = engine.core
        self._spec = engine.checkpoint.spec
        # A model in this process is timed from here. Workers time themselves.
        self._runner = None if engine.config.has_workers else local_runner(engine.executor)
        self._timer = KernelTimer()
        if self._runner:
            self._timer = kernel_timer(self._runner.decoder.ops, device_times)
        self._phases = IntervalLog(PHASES, self._timer.annotate)
        self._operations = IntervalLog(OPERATIONS, self._timer.annotate)
        self._steps: list[StepStats] = []
        self._requests: dict[int, TracedRequest] = {}
        self._ranks: list[dict[str, Any]] = []
        self._eager_runs: list[tuple[float, float]] = []
        self._step_start: float | None = None
        self._kv_usage = 0.0

    def start(self) -> None:
        if isinstance(self._core.observer, Tracer):
            raise InputError("This engine is being profiled already.")
        self._timer.start()
        self._previous_observer = self._core.observer
        self._core.observer = self._core.executor.observer = self
        if self._runner:
            self._decoder = self._runner.decoder
            timed_ops: Any = TimedOps(self._decoder, self._operations)
            self._runner.decoder = replace(self._decoder, ops=timed_ops)
        self._core.executor.start_rank_timers(profiling=True)
        self._start = perf_counter()

    def stop(self) -> None:
        self._end = perf_counter()
        executor = self._core.executor
        try:
            if self._runner:
                self._run_graphs_eagerly(self._runner)
            if not executor.failure:
                _, starts, ends = self._phases.intervals()
                self._ranks = executor.stop_rank_timers(busy_seconds=float((ends - starts).sum()))
        finally:
            self._core.observer = executor.observer = self._previous_observer
            if self._runner:
                self._runner.decoder = self._decoder
            self._timer.stop()

    def _run_graphs_eagerly(self, runner: ModelRunner) -> None:
        """From these runs, `attribute` learns the operation of each kernel in a graph."""
        sizes = {step.load.tokens for step in self._steps if step.load.phase == "decode"}
        with torch.inference_mode(), on_device(runner.decoder.ops.device):
            launchers = runner.launcher, runner.lora_launcher
            for run in (run for one in launchers for run in one.eager_twins(sizes)):
                start = perf_counter()
                run()
                self._timer.synchronize()
                self._eager_runs.append((start, perf_counter()))

    def trace(self) -> EngineTrace:
        phases = self._phases.intervals()
        operations = self._operations.intervals()
        kernels = self._timer.kernels(phases, operations)
        rank_timelines = [rank.pop("timeline", []) for rank in self._ranks]
        return EngineTrace(
            start=self._start,
            end=self._end,
            steps=self._steps,
            requests=list(self._requests.values()),
            phases=phases,
            operations=operations,
            kernels=kernels,
            attribution=attribute(kernels, operations, self._eager_runs),
            kernel_source=self._timer.source,
            ranks=self._ranks,
            rank_timelines=rank_timelines,
        )

    def phase(self, name: Phase) -> AbstractContextManager[object]:
        if name in ("draft", "schedule") and self._step_start is None:
            self._step_start = perf_counter()
        return self._forward() if name == "forward" else self._phases.measure(name)

    @contextmanager
    def _forward(self) -> Iterator[None]:
        self._kv_usage = self._core.scheduler.kv.pool.usage
        with self._phases.measure("forward"):
            yield
            self._timer.synchronize()  # Otherwise a GPU's time would be counted as sampling.

    def on_add(self, request: Request) -> None:
        self._requests[request.id] = TracedRequest(request.id, request.num_prompt, perf_counter())

    def on_abort(self, request: Request) -> None:
        if times := self._requests.get(request.id):
            times.ended = times.ended or perf_counter()

    def on_step(self, plan: StepPlan, events: list[Event]) -> None:
        start = self._step_start or self._start
        self._step_start = None
        load = StepShape.of(plan, self._spec)
        num_waiting = len(self._core.scheduler.waiting)
        self._steps.append(StepStats(start, load, len(plan.spans), num_waiting, self._kv_usage))
        for span in plan.spans:
            request_id = span.request_id
            if request_id not in self._requests:  # The request was added before the profile began.
                self._requests[request_id] = TracedRequest(request_id, span.end, added=self._start)
            times = self._requests[request_id]
            times.scheduled = times.scheduled or start
        for event in events:
            times = self._requests[event.request.id]
            if event.tokens:
                times.output_len += len(event.tokens)
                times.first_token = times.first_token or event.time
            if event.finish_reason:
                times.ended = event.time
