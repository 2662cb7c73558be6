"""How well requests fill the KV blocks that they hold."""

from minivllm.core.engine import EngineCore
from minivllm.core.observer import Observer
from minivllm.core.step import FREED, Event, StepPlan

TIMELINE_POINTS = 200


class KvMeter(Observer):
    """Averages are over time. A token counts once its KV is computed."""

    def __init__(self, engine: EngineCore) -> None:
        self._engine = engine
        self._start = self._last = engine.clock()
        self._tokens = self._slots = self._requests = 0.0
        self._points: list[tuple[float, float]] = []
        self.plan = StepPlan(())  # The last one.

    def added(self, request: object) -> None:
        if not self._engine.scheduler.running:  # The engine was idle until now.
            self._last = self._engine.clock()

    def stepped(self, plan: StepPlan, events: list[Event]) -> None:
        kv, now = self._engine.scheduler.kv, self._engine.clock()
        seconds, self._last, self.plan = now - self._last, now, plan
        tokens = blocks = 0
        for span in plan.spans:
            freed = span.blocks.count(FREED) if kv.window else 0
            tokens += span.start + len(span.tokens) - freed * kv.block_size
            blocks += len(span.blocks) - freed
        self._tokens += seconds * tokens
        self._slots += seconds * blocks * kv.block_size
        self._requests += seconds * len(plan.spans)
        self._points.append((now - self._start, len(kv.pool.references) / kv.num_blocks))

    @property
    def use(self) -> float | None:
        """The share of the slots in running requests' blocks that hold a token."""
        return self._tokens / self._slots if self._slots else None

    def use_if_reserved(self, max_len: int) -> float | None:
        """The same, had each request reserved `max_len` slots."""
        return self._tokens / (self._requests * max_len) if self._requests else None

    def timeline(self) -> list[tuple[float, float]]:
        """Seconds, and the share of the pool that is held."""
        stride = len(self._points) // TIMELINE_POINTS + 1
        return [(round(when, 4), round(held, 5)) for when, held in self._points[::stride]]
