"""Where one rank's time goes: on steps, and within them on waiting for other ranks."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any, Literal

import torch

MOST_SLICES = 50_000

Activity = Literal["step", "collective", "handover"]


class RankClock:
    def __init__(self) -> None:
        self.is_waiting = False
        self.start(torch.device("cpu"), profiling=False)

    def start(self, device: torch.device, profiling: bool) -> None:
        self._device, self._profiling, self._origin = device, profiling, perf_counter()
        self._seconds: dict[Activity, float] = defaultdict(float)
        self._timeline: list[tuple[Activity, float, float]] = []

    def stop(self) -> dict[str, Any]:
        """A GPU only queues its work, so its times are known only if a profile made it wait."""
        known, self._profiling = self._profiling or self._device.type != "cuda", False
        step, collective = self._seconds["step"], self._seconds["collective"]
        return {
            "compute_seconds": step - collective - self._seconds["handover"] if known else None,
            "collective_seconds": collective if known else None,
            **({"timeline": self._timeline} if self._timeline else {}),
        }

    @contextmanager
    def timed(self, activity: Activity) -> Iterator[None]:
        start, self.is_waiting = self._now(), activity != "step"
        yield
        end, self.is_waiting = self._now(), False
        self._seconds[activity] += end - start
        if self._profiling and len(self._timeline) < MOST_SLICES:
            self._timeline.append((activity, start, end))

    def _now(self) -> float:
        if self._profiling and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return perf_counter() - self._origin
