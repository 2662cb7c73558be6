"""Adds a recording up: by phase, by operation, and against the machine's limits."""

import timeit
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minivllm.profiling.recorder import Recording
from minivllm.profiling.roofline import WorkModel, floor_seconds
from minivllm.profiling.spans import OPERATIONS, PHASES, SpanLog

STAGES = ("prefill", "decode")


def step_windows(run: Recording) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Each step's start and end. A step lasts to the end of its last phase."""
    firsts = np.array([step.first_phase for step in run.steps], np.int64)
    lasts = np.append(firsts, len(run.phases.end))[1:] - 1
    return run.phases.start[firsts], run.phases.end[lasts]


def summarise(run: Recording, work: WorkModel, limits: Mapping[str, Any]) -> dict[str, Any]:
    wall, idle = run.end - run.start, _idle_seconds(run)
    starts, ends = step_windows(run)
    stage_of_step = np.array([STAGES.index(step.load.phase) for step in run.steps], np.int64)

    def stage_at(times: NDArray[np.float64]) -> NDArray[np.int64]:
        stages = np.append(stage_of_step, -1)[np.searchsorted(starts, times, "right") - 1]
        return np.where(times <= run.end, stages, -1)

    of_phase, of_kernel = stage_at(run.phases.start), stage_at(run.kernels.launched)
    stages = {
        name: _stage(run, name, of_phase == index, of_kernel == index, work, limits)
        for index, name in enumerate(STAGES)
        if index in stage_of_step
    }
    phases = {name: sum(one["phases"][name] for one in stages.values()) for name in _used(run)}
    overhead = _timer_seconds(run)
    return {
        "wall_seconds": wall,
        "idle_seconds": idle,
        "other_seconds": max(0.0, wall - idle - sum(phases.values())),
        "phases": phases,
        "stages": stages,
        "kernel_source": run.kernel_source,
        "overhead": {"seconds": overhead, "share": overhead / wall, "method": "timers"},
        "steps": {
            "start": np.round(starts - run.start, 6).tolist(),
            "end": np.round(ends - run.start, 6).tolist(),
            "stage": [step.load.phase for step in run.steps],
            "tokens": [step.load.tokens for step in run.steps],
            "batch_size": [step.batch_size for step in run.steps],
            "kv_usage": [round(step.kv_usage, 6) for step in run.steps],
        },
        "requests": [
            {
                name: round(value - run.start, 6) if isinstance(value, float) else value
                for name, value in asdict(lane).items()
            }
            for lane in run.lanes
        ],
    }


def _used(run: Recording) -> list[str]:
    drafted = PHASES.index("draft") in run.phases.label
    return [name for name in PHASES if drafted or name != "draft"]


def _stage(
    run: Recording,
    name: str,
    own_phases: NDArray[np.bool_],
    own_kernels: NDArray[np.bool_],
    work: WorkModel,
    limits: Mapping[str, Any],
) -> dict[str, Any]:
    loads = [step.load for step in run.steps if step.load.phase == name]
    lengths = (run.phases.end - run.phases.start)[own_phases]
    totals = np.bincount(run.phases.label[own_phases], lengths, len(PHASES))
    phases = {phase: float(totals[PHASES.index(phase)]) for phase in _used(run)}
    works = [work.by_operation(step.load) if step.load.phase == name else {} for step in run.steps]
    step_of = np.searchsorted(step_windows(run)[0], run.kernels.launched, "right") - 1
    durations, rows = run.kernels.end - run.kernels.start, []
    for index, operation in enumerate(OPERATIONS):
        own = own_kernels & (run.attribution.operation == index)
        if seconds := float(durations[own].sum()):
            # Only steps in which it was timed count, or a lost kernel would pass for a fast one.
            done = [works[step].get(operation) for step in np.unique(step_of[own])]
            times = np.bincount(run.kernels.name[own], durations[own]).tolist()
            by_name = zip(run.kernels.names, times, strict=False)
            rows.append(
                {
                    "operation": operation,
                    "calls": int(run.attribution.opens_call[own].sum()),
                    "seconds": seconds,
                    "share": seconds / sum(phases.values()),
                    **_rates(done, seconds, limits),
                    "runs_as": {name: time for name, time in by_name if time},
                }
            )
    outside = phases["forward"] + phases["sample"] - sum(row["seconds"] for row in rows)
    return {
        "steps": len(loads),
        "tokens": sum(load.tokens for load in loads),
        "seconds": sum(phases.values()),
        "phases": phases,
        "kernels": rows,
        "between_kernels_seconds": max(0.0, outside) if rows else None,
    }


def _rates(
    works: list[tuple[int, int] | None], seconds: float, limits: Mapping[str, Any]
) -> dict[str, Any]:
    known = [one for one in works if one]
    floors = {"arithmetic": 0.0, "bandwidth": 0.0}
    for one in known:
        floor, resource = floor_seconds(*one, limits)
        floors[resource] += floor
    rates = {
        "flops_per_second": sum(flops for flops, _ in known) / seconds,
        "bytes_per_second": sum(size for _, size in known) / seconds,
        "share_of_limit": sum(floors.values()) / seconds,
        "bound_by": max(floors, key=floors.__getitem__),
    }
    return rates if known else dict.fromkeys(rates)


def _idle_seconds(run: Recording) -> float:
    """Time with no request in the engine and no phase running."""
    busy = [(lane.added, lane.ended or run.end) for lane in run.lanes]
    busy += zip(run.phases.start.tolist(), run.phases.end.tolist(), strict=True)
    idle, reached = 0.0, run.start
    for start, end in [*sorted(busy), (run.end, run.end)]:
        idle += max(0.0, start - reached)
        reached = max(reached, end)
    return idle


def _timer_seconds(run: Recording) -> float:
    """What the run's timers cost, from their count and the price of one."""
    log = SpanLog(PHASES)

    def phase() -> None:
        with log.span(PHASES[0]):
            pass

    phase_cost, call_cost = (
        min(timeit.repeat(one, number=200, repeat=5)) / 200
        for one in (phase, log.timed(PHASES[0], int))
    )
    calls = len(run.operations.start) + len(run.kernels.start)
    return phase_cost * len(run.phases.start) + call_cost * calls
