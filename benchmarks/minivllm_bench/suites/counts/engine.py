"""Runs a workload on a clock of its own, and counts what the engine does."""

import cProfile
import gc
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from types import CodeType
from typing import Any

from minivllm.core.observer import Observer
from minivllm.core.request import Event
from minivllm.core.scheduler import SchedulerStats
from minivllm.core.step import StepPlan
from minivllm.engine.llm_engine import LLMEngine
from minivllm.errors import GenerationError
from minivllm.records.schemas.counts import KERNEL_COUNTS
from minivllm.runtime.executor import local_runner
from minivllm.utils.progress import ProgressCallback, silent
from minivllm_bench.driver.jobs import Job
from minivllm_bench.driver.loop import Clock, Update, drive
from minivllm_bench.own_engine import EngineTarget, OwnEngine
from minivllm_bench.suites.counts.kernels import KernelCounter
from minivllm_kernels.choose import select_device

# Arrivals and ageing read a clock that only steps and their tokens move.
STEP_SECONDS = 0.01
TOKEN_SECONDS = 0.001
STEPS_BETWEEN_COLLECTIONS = 256


class CountingEngine(OwnEngine):
    def start(self, options: dict[str, Any]) -> dict[str, Any]:
        with suppress(ImportError):  # The C kernels may not be built.
            from minivllm_kernels.cpu import isa

            # On some processors, the engine would choose between two sets by timing them.
            os.environ[isa.VARIABLE] = isa.forced() or isa.usable(threads=1)[0].name
        on_cpu = options.get("backend") == "cpu"
        if not on_cpu and select_device(options.get("device", "auto")).type == "cuda":
            options = options | {"enforce_eager": True}  # A CUDA graph hides its kernels.
        return super().start(options)

    def count(self, jobs: Sequence[Any], max_concurrency: int | None) -> dict[str, Any]:
        gc.freeze()  # Collections then skip all that was imported.
        return count_work(
            self._engine, [Job.from_json(job) for job in jobs], max_concurrency, self._report
        )


def count_work(
    engine: LLMEngine,
    jobs: Sequence[Job],
    max_concurrency: int | None = None,
    report: ProgressCallback = silent,
) -> dict[str, Any]:
    """Runs the jobs twice, since counting kernels adds Python calls.

    The first run also captures the graphs, so the calls are those of a warm engine.
    """
    num_tokens = sum(sum(turn) for job in jobs for turn in job.lengths())
    counter = KernelCounter(local_runner(engine.executor).kv.pool)
    with counter.counting():
        first = _Run(engine, nullcontext())
        counts = first.count(jobs, max_concurrency, lambda done: report(done, 2 * num_tokens))
    profile = cProfile.Profile(subcalls=False)
    second = _Run(engine, profile)
    second.count(jobs, max_concurrency, lambda done: report(num_tokens + done, 2 * num_tokens))

    kernels = counter.by_kernel()
    functions = _calls_by_function(profile)
    return {
        **counts,
        **{key: sum(kernel[key] for kernel in kernels.values()) for key in KERNEL_COUNTS},
        "python_calls": functions.total(),
        "python_calls_per_step": round(functions.total() / counts["steps"], 2),
        "kernels": kernels,
        "functions": dict(sorted(functions.items())),
    }


class _Run(Observer):
    """One run of the workload. `around_engine` is entered for each call to the engine."""

    def __init__(self, engine: LLMEngine, around_engine: AbstractContextManager[object]) -> None:
        self._engine = engine
        self._target = EngineTarget(engine)
        self._around_engine = around_engine
        self._now = 0.0
        self._steps: list[tuple[StepPlan, list[Event]]] = []
        self._most_computed: Counter[int] = Counter()  # The furthest that each request has got.
        self._counts: Counter[str] = Counter()

    def count(
        self, jobs: Sequence[Job], max_concurrency: int | None, report: Callable[[int], None]
    ) -> dict[str, int]:
        self._engine.reset()
        core = self._engine.core
        core.scheduler.stats = stats = SchedulerStats()
        core.observer = self
        core.clock = self._time
        gc.collect()
        gc.disable()  # A collection calls finalisers, at a moment that nothing here decides.
        try:
            timings, _ = drive(self, jobs, max_concurrency, report, Clock(self._time, self._wait))
        finally:
            gc.enable()
        if errors := [timing.error for timing in timings if timing.error]:
            raise GenerationError(f"{len(errors):,} request(s) failed. The first: {errors[0]}")
        return {
            **self._counts,
            "cache_hit_tokens": sum(timing.cached_tokens for timing in timings),
            "preemptions": stats.preemptions,
            "peak_kv_blocks": stats.peak_blocks,
        }

    def submit(self, index: int, job: Job) -> None:
        with self._around_engine:
            self._target.submit(index, job)

    def step(self) -> list[Update]:
        with self._around_engine:
            updates = self._target.step()
        while self._steps:
            self._add_step(*self._steps.pop())
        if self._counts["steps"] % STEPS_BETWEEN_COLLECTIONS == 0:
            gc.collect()
        return updates

    def on_step(self, plan: StepPlan, events: list[Event]) -> None:
        self._steps += [(plan, events)]  # It makes no call, which would count as the engine's.

    def _add_step(self, plan: StepPlan, events: list[Event]) -> None:
        computed = recomputed = 0
        for span in plan.spans:
            reached = self._most_computed[span.request_id]
            computed += len(span.tokens)
            recomputed += max(0, min(reached, span.end) - span.start)
            self._most_computed[span.request_id] = max(reached, span.end - span.num_draft_tokens)
        for event in events:  # Only now is it known which draft tokens were accepted.
            self._most_computed[event.request.id] = len(event.request.tokens) - 1
        self._counts.update(
            steps=1,
            tokens_computed=computed,
            tokens_recomputed=recomputed,
            kv_blocks_copied=sum(map(len, plan.transfers)),
        )
        self._wait(STEP_SECONDS + computed * TOKEN_SECONDS)

    def _time(self) -> float:
        return self._now

    def _wait(self, seconds: float) -> None:
        self._now += seconds


def _calls_by_function(profile: cProfile.Profile) -> Counter[str]:
    calls: Counter[str] = Counter()
    for entry in profile.getstats():
        code = entry.code
        is_ours = isinstance(code, CodeType) and code.co_filename in (__file__, cProfile.__file__)
        if not is_ours and "_lsprof" not in str(code):
            calls[_function_name(code)] += entry.callcount
    return calls


def _function_name(code: CodeType | str) -> str:
    """It has no address, line or path, which would differ between two runs or two checkouts."""
    if isinstance(code, str):  # A function in C.
        return re.sub(r" at 0x\w+", "", code)
    return f"{'/'.join(Path(code.co_filename).parts[-2:])}:{code.co_qualname}"
