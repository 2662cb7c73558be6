"""Requests as lengths, with their times and shared prefixes where those are known."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minivllm.errors import InputError


@dataclass(frozen=True)
class Trace:
    name: str
    format: str
    input_lens: NDArray[np.int64]
    output_lens: NDArray[np.int64]
    arrivals: NDArray[np.float64] | None = None  # Seconds from the earliest.
    no_arrivals: str = "The trace has no times."  # Why they are None. It matters only to a replay.
    # Each id stands for `prefix_block` prompt tokens, and equal ids for equal tokens.
    prefix_ids: Sequence[Sequence[int]] | None = None
    prefix_block: float = 0
    prompts: Sequence[list[int]] | None = None  # The real tokens, if the file has text.
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.input_lens)

    def take(self, rows: NDArray[np.intp]) -> Trace:
        def pick(values: Any) -> Any:
            if isinstance(values, np.ndarray):
                return values[rows]
            return None if values is None else [values[row] for row in rows.tolist()]

        names = ("input_lens", "output_lens", "arrivals", "prefix_ids", "prompts")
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


def left_out(count: int, what: str, first: str) -> str:
    return f"Left out {count:,} {what}" + (f" ({first})." if count == 1 else f" (first: {first}).")


def without_failures(trace: Trace, place: Callable[[int], str]) -> Trace:
    """Logs keep failed requests, as rows with no output. `place` names a row for a message."""
    failed = np.flatnonzero(trace.output_lens == 0)
    if len(failed) == len(trace):
        raise InputError(f"{trace.name} holds no request with any output.")
    for row in np.flatnonzero((trace.input_lens == 0) & (trace.output_lens > 0))[:1]:
        raise InputError(
            f"{trace.name}, {place(row)}: the input length is 0. A prompt needs a token."
        )
    if not len(failed):
        return trace
    note = left_out(len(failed), "failed request(s) with no output tokens", place(failed[0]))
    return replace(trace.take(np.flatnonzero(trace.output_lens)), notes=[*trace.notes, note])
