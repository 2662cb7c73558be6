"""Adds a trace up by phase and by operation, for each stage: prefill steps and decode steps."""

import timeit
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minivllm.profiling.intervals import OPERATIONS, PHASES, IntervalLog
from minivllm.profiling.roofline import Limits, WorkModel, achieved
from minivllm.profiling.tracer import EngineTrace

_SAMPLE = PHASES.index("sample")
_TIMES = ("added", "scheduled", "first_token", "ended")
_NO_RATES = dict.fromkeys(("flops_per_second", "bytes_per_second", "share", "bound_by"))


def summarise(trace: EngineTrace, work: WorkModel, limits: Limits) -> dict[str, Any]:
    has_drafts = PHASES.index("draft") in trace.phases.label
    phase_names = [name for name in PHASES if has_drafts or name != "draft"]
    stages = {}
    for stage in ("prefill", "decode"):
        if steps := [i for i, step in enumerate(trace.steps) if step.load.phase == stage]:
            stages[stage] = _stage(trace, steps, phase_names, work, limits)
    phases = {name: sum(stage["phases"][name] for stage in stages.values()) for name in phase_names}

    def since_start(time: float | None) -> float | None:
        return None if time is None else round(float(time) - trace.start, 6)

    wall = trace.end - trace.start
    idle = _idle_seconds(trace)
    overhead = _timer_seconds(trace)
    starts, ends = trace.step_windows()
    return {
        "wall_seconds": wall,
        "idle_seconds": idle,
        "other_seconds": max(0.0, wall - idle - sum(phases.values())),
        "phases": phases,
        "stages": stages,
        "kernel_source": trace.kernel_source,
        "overhead": {"seconds": overhead, "share": overhead / wall, "method": "timers"},
        "steps": {
            "start": [since_start(time) for time in starts],
            "end": [since_start(time) for time in ends],
            "stage": [step.load.phase for step in trace.steps],
            "tokens": [step.load.tokens for step in trace.steps],
            "batch_size": [step.batch_size for step in trace.steps],
            "kv_usage": [round(step.kv_usage, 6) for step in trace.steps],
        },
        "requests": [
            {key: since_start(value) if key in _TIMES else value for key, value in request.items()}
            for request in map(asdict, trace.requests)
        ],
    }


def _stage(
    trace: EngineTrace, steps: list[int], phase_names: list[str], work: WorkModel, limits: Limits
) -> dict[str, Any]:
    label, start, end = trace.phases
    in_stage = np.isin(trace.step_at(start), steps)
    totals = np.bincount(label[in_stage], (end - start)[in_stage], minlength=len(PHASES))
    phases = {name: float(totals[PHASES.index(name)]) for name in phase_names}
    seconds = sum(phases.values())
    rows = list(_operation_rows(trace, steps, seconds, work, limits))
    between_kernels = phases["forward"] + phases["sample"] - sum(row["seconds"] for row in rows)
    between_kernels = max(0.0, between_kernels)
    host_sampling = phases["sample"] - _kernel_seconds(trace, in_stage & (label == _SAMPLE))
    return {
        "steps": len(steps),
        "tokens": sum(trace.steps[step].load.tokens for step in steps),
        "seconds": seconds,
        "phases": phases,
        "kernels": rows,
        "between_kernels_seconds": between_kernels if rows else None,
        "host_sampling_seconds": min(max(0.0, host_sampling), between_kernels) if rows else None,
    }


def _kernel_seconds(trace: EngineTrace, is_chosen: NDArray[np.bool_]) -> float:
    """The time of the kernels that the chosen phases launched."""
    kernels = trace.kernels
    chosen = np.isin(trace.phases.index_at(kernels.launched), np.flatnonzero(is_chosen))
    return float((kernels.end - kernels.start)[chosen].sum())


def _operation_rows(
    trace: EngineTrace, steps: list[int], stage_seconds: float, work: WorkModel, limits: Limits
) -> Iterator[dict[str, Any]]:
    kernels = trace.kernels
    durations = kernels.end - kernels.start
    step_of_kernel = trace.step_at(kernels.launched)
    in_stage = np.isin(step_of_kernel, steps)
    work_by_step = {step: work.by_operation(trace.steps[step].load) for step in steps}
    for index, operation in enumerate(OPERATIONS):
        selected = in_stage & (trace.attribution.operation == index)
        seconds = float(durations[selected].sum())
        if not seconds:
            continue
        # Only steps in which the operation was timed count, or a lost kernel would look fast.
        timed_steps = [work_by_step[step] for step in np.unique(step_of_kernel[selected])]
        works = [step_work[operation] for step_work in timed_steps if operation in step_work]
        rates = achieved(works, seconds, limits) if works else _NO_RATES
        by_name = np.bincount(kernels.name[selected], durations[selected]).tolist()
        yield {
            "operation": operation,
            **rates,
            "calls": int(trace.attribution.starts_call[selected].sum()),
            "seconds": seconds,
            "share": seconds / stage_seconds,
            "share_of_limit": rates["share"],
            "runs_as": {kernels.names[i]: time for i, time in enumerate(by_name) if time},
        }


def _idle_seconds(trace: EngineTrace) -> float:
    """The time with no request in the engine and no phase running."""
    busy = [(request.added, request.ended or trace.end) for request in trace.requests]
    busy += zip(trace.phases.start.tolist(), trace.phases.end.tolist(), strict=True)
    idle = 0.0
    busy_until = trace.start
    for start, end in [*sorted(busy), (trace.end, trace.end)]:
        idle += max(0.0, start - busy_until)
        busy_until = max(busy_until, end)
    return idle


def _timer_seconds(trace: EngineTrace) -> float:
    """The profiler's overhead: the number of timers, times the cost of one."""
    log = IntervalLog(PHASES)

    def empty_phase() -> None:
        with log.measure("forward"):
            pass

    phase_cost = min(timeit.repeat(empty_phase, number=200)) / 200
    call_cost = min(timeit.repeat(log.timed("forward", int), number=200)) / 200
    num_calls = len(trace.operations.start) + len(trace.kernels.start)
    return phase_cost * len(trace.phases.start) + call_cost * num_calls
