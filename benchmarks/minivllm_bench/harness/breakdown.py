"""Splits a run's duration, mean TTFT and mean TPOT among the phases and kernels of its steps."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from minivllm.profiling.intervals import OPERATIONS, PHASES, Times
from minivllm.profiling.tracer import EngineTrace
from minivllm_bench.harness.turns import TurnClock
from minivllm_bench.stats.causes import Breakdown, part_key

Run = tuple[float, Sequence[dict[str, Any]]]  # Its start on the engine's clock, and its requests.


def break_down(trace: EngineTrace, clock: TurnClock, runs: Sequence[Run]) -> list[Breakdown]:
    """A latency is a stretch of time, and each part gets the share of it in which that part ran."""
    stretches = [list(_stretches(*run)) for run in runs]
    breakdowns: list[Breakdown] = [{} for _ in runs]
    for key, real_starts, real_ends in _parts(trace):
        starts, ends = (np.interp(real, clock.real, clock.own) for real in (real_starts, real_ends))
        # The part's time so far, at each start and end of its intervals.
        after = np.cumsum(ends - starts)
        times = np.column_stack([starts, ends]).ravel()
        totals = np.column_stack([after - (ends - starts), after]).ravel()
        for breakdown, of_run in zip(breakdowns, stretches, strict=True):
            for metric, begin, end, weight in of_run:
                seconds = np.interp(end, times, totals) - np.interp(begin, times, totals)
                breakdown.setdefault(metric, {})[key] = float(np.mean(seconds * weight))
    for breakdown in breakdowns:
        for parts in breakdown.values():
            _take_kernels_out_of_forward(parts)
    return breakdowns


def _stretches(start: float, requests: Sequence[dict[str, Any]]) -> Iterator[tuple[Any, ...]]:
    """Each metric is the mean of (end - begin) * weight."""
    completed = [request for request in requests if not request["error"]]
    if not completed:
        return
    arrival = start + np.array([request["arrival"] for request in completed])
    first = start + np.array([request["token_times"][0] for request in completed])
    last = start + np.array([request["token_times"][-1] for request in completed])
    gaps = np.array([len(request["token_times"]) - 1 for request in completed])
    yield "duration", start, last.max(), 1
    yield "mean_ttft_ms", arrival, first, 1000
    if gaps.any():
        yield "mean_tpot_ms", first[gaps > 0], last[gaps > 0], 1000 / gaps[gaps > 0]


def _parts(trace: EngineTrace) -> Iterator[tuple[str, Times, Times]]:
    """The intervals of each phase, and of each operation in the forward phase."""
    phases, calls, kernels = trace.phases, trace.operations, trace.kernels
    # An operation's time is that of its calls, and of its kernels that a graph replayed.
    replayed = calls.index_at(kernels.launched) < 0
    operation = np.concatenate([calls.label, trace.attribution.operation[replayed]])
    start = np.concatenate([calls.start, kernels.start[replayed]])
    end = np.concatenate([calls.end, kernels.end[replayed]])
    order = np.argsort(start)
    operation, start, end = operation[order], start[order], end[order]
    in_forward = np.append(phases.label, -1)[phases.index_at(start)] == PHASES.index("forward")

    stages = np.array([step.load.phase for step in trace.steps] + [""])
    for stage in ("prefill", "decode"):
        in_stage = stages[trace.step_at(phases.start)] == stage
        for index, phase in enumerate(PHASES):
            if (chosen := in_stage & (phases.label == index)).any():
                yield part_key(stage, phase), phases.start[chosen], phases.end[chosen]
        in_stage = in_forward & (stages[trace.step_at(start)] == stage)
        for index, name in enumerate(OPERATIONS):
            if (chosen := in_stage & (operation == index)).any():
                yield part_key(stage, "forward", name), start[chosen], end[chosen]


def _take_kernels_out_of_forward(parts: dict[str, float]) -> None:
    for stage in ("prefill", "decode"):
        forward = part_key(stage, "forward")
        if forward in parts:
            parts[forward] -= sum(
                time for key, time in parts.items() if key.startswith(forward + "/")
            )
