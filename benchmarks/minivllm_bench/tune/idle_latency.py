"""How long a request takes on an engine that runs nothing else, by the cost model."""

from functools import cache
from typing import Any

from minivllm.core.step import Span, StepPlan
from minivllm.model.spec import ModelSpec
from minivllm_bench.tune.cost_model import CostModel, window_shares

_ANY_SAMPLING: Any = True  # A cost model asks only whether a span samples.


class IdleLatency:
    def __init__(self, costs: CostModel, spec: ModelSpec, block_size: int, budget: int) -> None:
        self._costs = costs
        self._rates = costs.rates(block_size)
        self._budget = budget
        self._windows = window_shares(spec)
        self._chunk_ends = [0.0]  # When each full chunk of a prompt with no hit is done.
        self.ttft = cache(self._ttft)

    def seconds(self, input_len: int, num_cached: int, output_len: int) -> float:
        decode = self._step(input_len + output_len // 2, 1, samples=True)
        return self.ttft(input_len, num_cached) + (output_len - 1) * decode

    def _ttft(self, input_len: int, num_cached: int) -> float:
        last_start = input_len - 1 - (input_len - num_cached - 1) % self._budget
        last = self._step(last_start, input_len - last_start, samples=True)
        return self._chunks_until(last_start) - self._chunks_until(num_cached) + last

    def _chunks_until(self, position: int) -> float:
        """Chunks that start elsewhere are interpolated, so that no prompt needs a loop."""
        ends, budget = self._chunk_ends, self._budget
        index, rest = divmod(position, budget)
        while len(ends) < index + 2:
            ends.append(ends[-1] + self._step((len(ends) - 1) * budget, budget, samples=False))
        return ends[index] + (ends[index + 1] - ends[index]) * rest / budget

    def _step(self, start: int, count: int, samples: bool) -> float:
        span = Span(0, start, (0,) * count, (), _ANY_SAMPLING if samples else None)
        return self._costs.seconds(StepPlan((span,)), self._rates, 0, self._windows)
