"""Rows that name their session, put together as its turns."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from minivllm.text.prompt_file import as_number
from minivllm_bench.workloads.traces.trace import Trace


def is_missing(value: Any) -> bool:
    return value is None or not str(value).strip()


def session_numbers(ids: Sequence[Any]) -> list[int]:
    """For each row, the first row of its session. A row with no id is a session of its own."""
    first_rows: dict[str, int] = {}
    return [
        row if is_missing(id) else first_rows.setdefault(str(as_number(str(id).strip())), row)
        for row, id in enumerate(ids)
    ]


def history_left_out(ids: Sequence[Any]) -> list[str]:
    """A note for rows of sessions that are run as requests of their own."""
    count = len(ids) - len(set(session_numbers(ids)))
    return [f"Left out the history of {count:,} turn(s); --turns all sends it."] if count else []


def as_sessions(rows: Trace, ids: Sequence[Any], whole_prompts: bool) -> Trace:
    """Input lengths are each turn's new tokens, or with `whole_prompts` include the history.

    A row that has no time of its own has NaN among the arrivals.
    """
    numbers = np.array(session_numbers(ids))
    order = np.argsort(numbers, kind="stable")
    rows = rows.take(order)
    is_first = np.diff(numbers[order], prepend=-1) != 0
    new_lens = rows.input_lens
    notes = list(rows.notes)
    if whole_prompts:
        added = rows.input_lens - np.roll(rows.input_lens + rows.output_lens, 1)
        if num_short := int((~is_first & (added < 1)).sum()):
            notes.append(
                f"{num_short:,} turn(s) are too short to hold their history, and start a session."
            )
        is_first |= added < 1
        new_lens = np.where(is_first, rows.input_lens, added)
        if rows.prefix_ids:  # A later turn's ids stand for its history.
            pairs = zip(rows.prefix_ids, is_first, strict=True)
            rows = replace(rows, prefix_ids=[blocks if first else [] for blocks, first in pairs])

    first_row = np.flatnonzero(is_first)[np.cumsum(is_first) - 1]
    rows = replace(rows, turns=np.arange(len(rows)) - first_row, notes=notes)
    if rows.think_times is not None:
        rows = replace(rows, think_times=np.where(is_first, 0, rows.think_times))
    if rows.arrivals is not None:
        starts = rows.arrivals[first_row]
        offsets = np.nan_to_num(rows.arrivals - starts).clip(min=0)
        rows = replace(rows, arrivals=starts, offsets=offsets if offsets.any() else None)
    return rows.with_lengths(new_lens, rows.output_lens)
