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
    sessions: bool = False  # Whether rows are the turns of sessions.


@dataclass(frozen=True)
class Trace:
    """A row is one request. A session's turns are rows that follow one another.

    A later turn's `input_lens` is its whole prompt, and its arrival is its session's.
    Its `prefix_ids`, `prompts` and `texts` are those of its new tokens.
    """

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
    turns: NDArray[np.int64] | None = None  # Each row's place in its session, from 0.
    think_times: NDArray[np.float64] | None = None  # Seconds from the last answer.
    offsets: NDArray[np.float64] | None = None  # The least seconds from the session's arrival.

    def __len__(self) -> int:
        return len(self.input_lens)

    @property
    def first_rows(self) -> NDArray[np.intp]:
        """Where each session starts. A request on its own counts as a session."""
        return np.arange(len(self)) if self.turns is None else np.flatnonzero(self.turns == 0)

    @property
    def num_sessions(self) -> int:
        return len(self.first_rows)

    @property
    def session_sizes(self) -> NDArray[np.intp]:
        return np.diff(self.first_rows, append=len(self))

    @property
    def new_lens(self) -> NDArray[np.int64]:
        """The prompt tokens that are not history."""
        if self.turns is None:
            return self.input_lens
        return self.input_lens - np.roll(self.input_lens + self.output_lens, 1) * (self.turns > 0)

    def for_each_turn(self, by_session: NDArray[Any]) -> NDArray[Any]:
        return np.repeat(by_session, self.session_sizes)

    def with_lengths(self, new_lens: NDArray[np.int64], output_lens: NDArray[np.int64]) -> Trace:
        """Changes the lengths, and with them the histories of later turns."""
        before = np.cumsum(new_lens + output_lens) - new_lens - output_lens
        histories = before - self.for_each_turn(before[self.first_rows])
        return replace(self, input_lens=histories + new_lens, output_lens=output_lens)

    def take_sessions(self, sessions: NDArray[np.intp]) -> Trace:
        sizes = self.session_sizes[sessions]
        shifts = self.first_rows[sessions] - (np.cumsum(sizes) - sizes)
        return self.take(np.arange(sizes.sum()) + np.repeat(shifts, sizes))

    def take(self, rows: NDArray[np.intp]) -> Trace:
        """A turn must come with those before it."""

        def pick(values: Any) -> Any:
            if isinstance(values, np.ndarray):
                return values[rows]
            return None if values is None else [values[row] for row in rows.tolist()]

        names = ("input_lens", "output_lens", "arrivals", "prefix_ids", "prompts", "texts")
        by_turn = ("turns", "think_times", "offsets")
        return replace(self, **{name: pick(getattr(self, name)) for name in names + by_turn})

    def summary(self) -> dict[str, Any]:
        return {
            **({} if self.turns is None else {"sessions": self.num_sessions}),
            "requests": len(self),
            "input_tokens": int(self.input_lens.sum()),
            "output_tokens": int(self.output_lens.sum()),
            "median_input": float(np.median(self.input_lens)),
            "median_output": float(np.median(self.output_lens)),
            "longest_input": int(self.input_lens.max()),
            "longest_output": int(self.output_lens.max()),
            "span_seconds": None if self.arrivals is None else float(np.ptp(self.arrivals)),
        }


def turns_left_out(count: int) -> str:
    return f"Left out {count:,} turn(s) after the first ones; --turns all runs them."


def left_out(count: int, what: str, first_place: str) -> str:
    """A note that tells the user of rows that the trace does not have."""
    where = first_place if count == 1 else f"first: {first_place}"
    return f"Left out {count:,} {what} ({where})."
