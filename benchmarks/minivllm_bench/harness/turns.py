"""A run that pauses between steps, so that two engines can take turns on the same cores."""

import os
import time
from collections.abc import Generator
from typing import Any

from minivllm.core.observer import Observer
from minivllm.core.request import Event
from minivllm.core.step import StepPlan
from minivllm_bench.driver import processes

# How far a run has come: the positions that it has computed, and then its steps. Engines with
# other options take other steps, but they all compute the same positions in the end.
Position = tuple[int, int]


class TurnClock:
    """`time.perf_counter`, less the time for which this engine has waited for its turn."""

    def __init__(self) -> None:
        self._waited = 0.0
        self._paused_at: float | None = None
        # Both clocks at each pause and resumption, to convert a profiler's times.
        self.real = [time.perf_counter()]
        self.own = [self.real[0]]

    def __call__(self) -> float:
        return (self._paused_at or time.perf_counter()) - self._waited

    def pause(self) -> None:
        self._paused_at = time.perf_counter()
        self.real.append(self._paused_at)
        self.own.append(self())

    def resume(self) -> None:
        now = time.perf_counter()
        self._waited += now - (self._paused_at or now)
        self._paused_at = None
        self.real.append(now)
        self.own.append(now - self._waited)


class Odometer(Observer):
    def __init__(self) -> None:
        self._ends: dict[int, int] = {}  # By request id.
        self.position: Position = (0, 0)

    def on_step(self, plan: StepPlan, events: list[Event]) -> None:
        computed, num_steps = self.position
        for span in plan.spans:
            before = self._ends.get(span.request_id, 0)
            self._ends[span.request_id] = max(before, span.end)
            computed += max(0, span.end - before)
        self.position = computed, num_steps + 1


class PausedRun:
    def __init__(
        self, steps: Generator[None, None, dict[str, Any]], clock: TurnClock, odometer: Odometer
    ) -> None:
        self._steps = steps
        self._clock = clock
        self._odometer = odometer
        self._result: dict[str, Any] | None = None
        self._core_wait = 0.0

    def take_turn(self, seconds: float, until: Position) -> dict[str, Any]:
        """Steps for at least this long and to at least this position, or to the end of the run."""
        deadline = self._clock() + seconds
        self._core_wait -= processes.core_wait_seconds([os.getpid()])
        self._clock.resume()
        try:
            while self._odometer.position < until or self._clock() < deadline:
                next(self._steps)
        except StopIteration as end:
            self._result = end.value
        processes.wait_for_gpu()
        self._clock.pause()
        self._core_wait += processes.core_wait_seconds([os.getpid()])
        processes.wait_for_own_threads()
        if self._result:
            self._correct_counters(self._result)
        return {"position": self._odometer.position, "result": self._result}

    def _correct_counters(self, result: dict[str, Any]) -> None:
        """Between turns, threads spin and wait to be woken. Neither is part of the run."""
        counters = result["counters"]
        counters.pop("cores_used", None)
        counters.pop("busiest_process_cores", None)
        counters["core_wait_share"] = max(0.0, self._core_wait) / result["duration"]
