"""How well requests fill the KV blocks that they hold."""

from minivllm.core.engine import EngineCore
from minivllm.core.observer import Observer
from minivllm.core.request import Event, Request
from minivllm.core.step import NULL_BLOCK, StepPlan

TIMELINE_POINTS = 200


class KvMeter(Observer):
    """Averages over time and over cache groups. A token counts once its KV is computed.

    The blocks of a request's recurrent state count as full.
    """

    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._start = self._last_time = core.clock()
        self._token_seconds = 0.0
        self._slot_seconds = 0.0
        self._table_seconds = 0.0
        self._state_slot_seconds = 0.0
        self._pool_usage: list[tuple[float, float]] = []
        self.last_plan = StepPlan(())

    def on_add(self, request: Request) -> None:
        if not self._core.scheduler.running:  # The engine was idle until now.
            self._last_time = self._core.clock()

    def on_step(self, plan: StepPlan, events: list[Event]) -> None:
        kv = self._core.scheduler.kv
        now = self._core.clock()
        seconds = now - self._last_time
        num_blocks = len(plan.spans) * kv.blocks_per_state
        num_tokens = num_blocks * kv.block_size
        self._state_slot_seconds += seconds * num_tokens
        for group, window in enumerate(kv.windows):
            for span in plan.spans:
                table = span.block_tables[group]
                num_freed = table.count(NULL_BLOCK) if window else 0
                num_tokens += span.start + len(span.tokens) - num_freed * kv.block_size
                num_blocks += len(table) - num_freed
        self._token_seconds += seconds * num_tokens
        self._slot_seconds += seconds * num_blocks * kv.block_size
        self._table_seconds += seconds * len(plan.spans) * len(kv.windows)
        self._pool_usage.append((now - self._start, kv.pool.usage))
        self._last_time = now
        self.last_plan = plan

    @property
    def use(self) -> float | None:
        """The share of the slots in running requests' blocks that hold a token."""
        return self._token_seconds / self._slot_seconds if self._slot_seconds else None

    def use_if_reserved(self, max_len: int) -> float | None:
        """The same share, had each request reserved `max_len` slots."""
        reserved = self._table_seconds * max_len + self._state_slot_seconds
        return self._token_seconds / reserved if reserved else None

    def timeline(self) -> list[tuple[float, float]]:
        """Seconds, and the share of the pool that is held."""
        stride = len(self._pool_usage) // TIMELINE_POINTS + 1
        return [(round(when, 4), round(usage, 5)) for when, usage in self._pool_usage[::stride]]
