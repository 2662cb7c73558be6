"""A run that pauses between steps, so that two engines can take turns on the same cores."""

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

    def take_turn(self, seconds: float, until: Position) -> dict[str, Any]:
        """Steps for at least this long and to at least this position, or to the end of the run."""
        deadline = self._clock() + seconds
        self._clock.resume()
        try:
            while self._clock() < deadline or self._odometer.position < until:
                next(self._steps)
        except StopIteration as end:
            self._result = end.value
        processes.wait_for_gpu()
        self._clock.pause()
        processes.wait_for_own_threads()
        return {"position": self._odometer.position, "result": self._result}
