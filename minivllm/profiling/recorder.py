"""Listens to an engine, and keeps what happened when."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, NamedTuple

import torch

from minivllm.core.observer import Observer, Phase
from minivllm.core.request import Event, Request
from minivllm.core.step import StepPlan
from minivllm.engine.llm_engine import LLMEngine
from minivllm.errors import InputError
from minivllm.profiling.attribution import Attribution, attribute
from minivllm.profiling.kernel_times import Kernels, KernelTimer, kernel_timer
from minivllm.profiling.roofline import Load
from minivllm.profiling.spans import OPERATIONS, PHASES, Intervals, SpanLog
from minivllm.profiling.timed_ops import TimedOps
from minivllm.runtime.executor import local_runner
from minivllm.runtime.memory import on_device
from minivllm.runtime.model_runner import ModelRunner


class Step(NamedTuple):
    first_phase: int  # Among all the phases of the run.
    load: Load
    batch_size: int
    waiting: int
    kv_usage: float


@dataclass
class Lane:
    """One request. A time is None if the profile ended, or the request did, before it."""

    id: int
    input_len: int
    added: float
    scheduled: float | None = None
    first_token: float | None = None
    ended: float | None = None
    output_len: int = 0


@dataclass(frozen=True)
class Recording:
    start: float
    end: float
    steps: list[Step]
    lanes: list[Lane]
    phases: Intervals
    operations: Intervals
    kernels: Kernels
    attribution: Attribution
    kernel_source: str
    rank_timelines: list[list[tuple[str, float, float]]]  # In seconds from the start.


class Recorder(Observer):
    def __init__(self, engine: LLMEngine, device_times: bool) -> None:
        self._engine, self._executor = engine.core, engine.executor
        self._spec = engine.checkpoint.spec
        # A model in this process is timed from here. Workers time themselves.
        self._local = None if engine.config.has_workers else local_runner(engine.executor)
        self._timer = (
            kernel_timer(self._local.decoder.ops, device_times) if self._local else KernelTimer()
        )
        self.ranks: list[dict[str, Any]] = []
        self._timelines: list[list[tuple[str, float, float]]] = []
        self._phases = SpanLog(PHASES, self._timer.annotate)
        self._operations = SpanLog(OPERATIONS, self._timer.annotate)
        self._steps: list[Step] = []
        self._lanes: dict[int, Lane] = {}
        self._rehearsals: list[tuple[float, float]] = []
        self._step_start: int | None = None
        self._kv_usage = 0.0

    def start(self) -> None:
        if isinstance(self._engine.observer, Recorder):
            raise InputError("This engine is being profiled already.")
        self._timer.start()
        self._before = self._engine.observer
        self._engine.observer = self._executor.observer = self
        if local := self._local:
            self._decoder = local.decoder
            timed: Any = TimedOps(local.decoder, self._operations)
            local.decoder = replace(local.decoder, ops=timed)
        self._executor.start_rank_timers(profiling=True)
        self._start = perf_counter()

    def stop(self) -> None:
        self._end = perf_counter()
        try:
            if self._local:
                self._rehearse(self._local)
            if not self._executor.failure:
                phases = self._phases.intervals()
                self.ranks = self._executor.stop_rank_timers(
                    float((phases.end - phases.start).sum())
                )
                self._timelines = [rank.pop("timeline", []) for rank in self.ranks]
        finally:
            self._engine.observer = self._executor.observer = self._before
            if self._local:
                self._local.decoder = self._decoder
            self._timer.stop()

    def _rehearse(self, runner: ModelRunner) -> None:
        sizes = {step.load.tokens for step in self._steps if step.load.phase == "decode"}
        with torch.inference_mode(), on_device(runner.decoder.ops.device):
            for rehearse in runner.launcher.eager_twins(sizes):
                start = perf_counter()
                rehearse()
                self._timer.wait()
                self._rehearsals.append((start, perf_counter()))

    def recording(self) -> Recording:
        phases, operations = self._phases.intervals(), self._operations.intervals()
        kernels = self._timer.kernels(phases, operations)
        return Recording(
            start=self._start,
            end=self._end,
            steps=self._steps,
            lanes=list(self._lanes.values()),
            phases=phases,
            operations=operations,
            kernels=kernels,
            attribution=attribute(kernels, operations, self._rehearsals),
            kernel_source=self._timer.source,
            rank_timelines=self._timelines,
        )

    def phase(self, name: Phase) -> AbstractContextManager[object]:
        if name in ("draft", "schedule") and self._step_start is None:
            self._step_start = len(self._phases)
        return self._forward() if name == "forward" else self._phases.span(name)

    @contextmanager
    def _forward(self) -> Iterator[None]:
        pool = self._engine.scheduler.kv.pool
        self._kv_usage = pool.usage
        with self._phases.span("forward"):
            yield
            self._timer.wait()  # Or a GPU's time would be counted as sampling.

    def on_add(self, request: Request) -> None:
        self._lanes[request.id] = Lane(request.id, request.num_prompt, perf_counter())

    def on_abort(self, request: Request) -> None:
        if lane := self._lanes.get(request.id):
            lane.ended = lane.ended or perf_counter()

    def on_step(self, plan: StepPlan, events: list[Event]) -> None:
        waiting = len(self._engine.scheduler.waiting)
        first, self._step_start = self._step_start or 0, None
        self._steps.append(
            Step(first, Load.of(plan, self._spec), len(plan.spans), waiting, self._kv_usage)
        )
        for span in plan.spans:
            lane = self._lanes.get(span.request_id)
            if lane is None:  # It was running before the profile began.
                lane = self._lanes[span.request_id] = Lane(span.request_id, span.end, self._start)
            if lane.scheduled is None:
                lane.scheduled = self._phases.start_of(first)
        for event in events:
            lane = self._lanes[event.request.id]
            if event.tokens:
                lane.output_len += len(event.tokens)
                lane.first_token = lane.first_token or event.time
            if event.finish_reason:
                lane.ended = event.time
