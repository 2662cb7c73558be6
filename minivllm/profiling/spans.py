"""Stretches of host time, kept compactly: a run makes hundreds for each step."""

from array import array
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from time import perf_counter
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from minivllm.core.observer import Phase

PHASES: tuple[str, ...] = get_args(Phase)
OPERATIONS = (
    *("embed", "qkv", "attention", "attention_out", "add_norm", "mlp_in", "mlp_out", "experts"),
    *("take_rows", "logits", "log_softmax", "sample", "other"),
)

Annotate = Callable[[str], AbstractContextManager[object]]


class Intervals(NamedTuple):
    """In order of their starts, none inside another."""

    label: NDArray[np.int64]
    start: NDArray[np.float64]
    end: NDArray[np.float64]

    def holding(self, times: NDArray[np.float64]) -> NDArray[np.intp]:
        """Which interval holds each time; -1 for none."""
        index = np.searchsorted(self.start, times, "right") - 1
        return np.where(times <= np.append(self.end, -np.inf)[index], index, -1)


class SpanLog:
    """`annotate` also shows each span to a GPU's profilers."""

    def __init__(self, labels: tuple[str, ...], annotate: Annotate | None = None) -> None:
        self._labels, self._annotate = labels, annotate
        self._values = array("d")

    def __len__(self) -> int:
        return len(self._values) // 3

    def start_of(self, index: int) -> float:
        return self._values[3 * index + 1]

    @contextmanager
    def span(self, label: str) -> Iterator[None]:
        start = perf_counter()
        try:
            if self._annotate:
                with self._annotate(label):
                    yield
            else:
                yield
        finally:
            self._values.extend((self._labels.index(label), start, perf_counter()))

    def timed(self, label: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function inside a span. It is the hot path, so it avoids a context manager."""
        if self._annotate:
            return self.span(label)(function)
        number, add = float(self._labels.index(label)), self._values.fromlist

        def call(*arguments: Any) -> Any:
            start = perf_counter()
            result = function(*arguments)
            add([number, start, perf_counter()])
            return result

        return call

    def intervals(self) -> Intervals:
        label, start, end = np.array(self._values).reshape(-1, 3).T
        return Intervals(label.astype(np.int64), start, end)
