"""Where a profiler listens to the step loop."""

from contextlib import AbstractContextManager, nullcontext
from typing import Literal

from minivllm.core.request import Request
from minivllm.core.step import Event, StepPlan

Phase = Literal["draft", "schedule", "prepare", "forward", "sample", "detokenise"]

_UNWATCHED = nullcontext()


class Observer:
    """Does nothing, a few times a step."""

    def phase(self, name: Phase) -> AbstractContextManager[object]:
        return _UNWATCHED

    def added(self, request: Request) -> None:
        pass

    def aborted(self, request: Request) -> None:
        """It may have ended already."""

    def stepped(self, plan: StepPlan, events: list[Event]) -> None:
        pass
