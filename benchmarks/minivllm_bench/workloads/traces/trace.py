"""Requests as lengths, with their times and shared prefixes where those are known."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Units(NamedTuple):
    """What the user says a trace's numbers mean. What is not given is worked out."""

    tokens_per_id: float | None = None
    seconds_per_tick: float | None = None


@dataclass(frozen=True)
class Trace:
    name: str
    format: str
    input_lens: NDArray[np.int64]
    output_lens: NDArray[np.int64]
    arrivals: NDArray[np.float64] | None = None  # Seconds from the earliest.
    why_no_arrivals: str = "The trace has no times."  # Shown only if a replay needs them.
    time_notes: Sequence[str] = ()  # So are these.
    # Each id stands for `prefix_block` prompt tokens, and equal ids for equal tokens.
    prefix_ids: Sequence[Sequence[int]] | None = None
    prefix_block: float = 0
    prompts: Sequence[list[int]] | None = None  # The real tokens, if the file has text.
    texts: Sequence[str | list[Any] | None] | None = None  # That text, or its messages.
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.input_lens)

    def take(self, rows: NDArray[np.intp]) -> Trace:
        def pick(values: Any) -> Any:
            if isinstance(values, np.ndarray):
                return values[rows]
            return None if values is None else [values[row] for row in rows.tolist()]

        names = ("input_lens", "output_lens", "arrivals", "prefix_ids", "prompts", "texts")
        return replace(self, **{name: pick(getattr(self, name)) for name in names})

    def summary(self) -> dict[str, Any]:
        return {
            "requests": len(self),
            "input_tokens": int(self.input_lens.sum()),
            "output_tokens": int(self.output_lens.sum()),
            "median_input": float(np.median(self.input_lens)),
            "median_output": float(np.median(self.output_lens)),
            "longest_input": int(self.input_lens.max()),
            "longest_output": int(self.output_lens.max()),
            "span_seconds": None if self.arrivals is None else float(np.ptp(self.arrivals)),
        }


def left_out(count: int, what: str, first_place: str) -> str:
    """A note that tells the user of rows that the trace does not have."""
    where = first_place if count == 1 else f"first: {first_place}"
    return f"Left out {count:,} {what} ({where})."
