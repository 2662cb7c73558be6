"""Labelled intervals of host time. A step makes hundreds, so they are kept in flat arrays."""

from array import array
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from time import perf_counter
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from minivllm.core.observer import Phase

PHASES: tuple[str, ...] = get_args(Phase)
OPERATIONS = (
    *("embed", "qkv", "attention", "attention_out", "add_norm", "mlp_in", "mlp_out", "experts"),
    *("recurrent_in", "causal_conv", "delta_rule", "recurrent_out", "latent_up"),
    *("shared_expert", "per_layer_input", "gating", "scale", "lora"),
    *("take_rows", "logits", "log_softmax", "sample", "other"),
)

Annotate = Callable[[str], AbstractContextManager[object]]
Times = NDArray[np.float64]
Indices = NDArray[np.int64]


class Intervals(NamedTuple):
    """Intervals in order of time. They do not overlap."""

    label: Indices  # Into PHASES or OPERATIONS.
    start: Times
    end: Times

    def index_at(self, times: Times) -> Indices:
        """The index of the interval that contains each time, or -1 if none does."""
        index = np.searchsorted(self.start, times, "right") - 1
        end = np.append(self.end, -np.inf)[index]
        return np.where(times <= end, index, -1)


class IntervalLog:
    """`annotate` also shows each interval to a GPU's profilers."""

    def __init__(self, labels: tuple[str, ...], annotate: Annotate | None = None) -> None:
        self._labels = labels
        self._annotate = annotate
        self._values = array("d")  # Each interval's label, start and end.

    @contextmanager
    def measure(self, label: str) -> Iterator[None]:
        start = perf_counter()
        try:
            with self._annotate(label) if self._annotate else nullcontext():
                yield
        finally:
            self._values.extend((self._labels.index(label), start, perf_counter()))

    def timed(self, label: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function in `measure`, or on a CPU in something that costs less."""
        if self._annotate:
            return self.measure(label)(function)
        label_index = float(self._labels.index(label))
        append = self._values.fromlist

        def call(*args: Any, **kwargs: Any) -> Any:
            start = perf_counter()
            result = function(*args, **kwargs)
            append([label_index, start, perf_counter()])
            return result

        return call

    def intervals(self) -> Intervals:
        label, start, end = np.array(self._values).reshape(-1, 3).T
        return Intervals(label.astype(np.int64), start, end)
