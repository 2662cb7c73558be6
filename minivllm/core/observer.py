"""Hooks in the step loop, for the profiler and the benchmarks."""

from contextlib import AbstractContextManager, nullcontext
from typing import Literal

from minivllm.core.request import Event, Request
from minivllm.core.step import StepPlan

Phase = Literal["draft", "schedule", "prepare", "forward", "sample", "detokenise"]

_NO_OP = nullcontext()


class Observer:
    """The default hooks do nothing."""

    def phase(self, name: Phase) -> AbstractContextManager[object]:
        return _NO_OP

    def on_add(self, request: Request) -> None:
        pass

    def on_abort(self, request: Request) -> None:
        """The request may have finished already."""

    def on_step(self, plan: StepPlan, events: list[Event]) -> None:
        pass


class Observers(Observer):
    """Tells several observers. Only the first times the phases."""

    def __init__(self, *observers: Observer) -> None:
        self._observers = observers

    def phase(self, name: Phase) -> AbstractContextManager[object]:
        return self._observers[0].phase(name)

    def on_add(self, request: Request) -> None:
        for observer in self._observers:
            observer.on_add(request)

    def on_abort(self, request: Request) -> None:
        for observer in self._observers:
            observer.on_abort(request)

    def on_step(self, plan: StepPlan, events: list[Event]) -> None:
        for observer in self._observers:
            observer.on_step(plan, events)
