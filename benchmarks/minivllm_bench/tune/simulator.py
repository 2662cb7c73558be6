"""Runs the real scheduler on a virtual clock, which advances by each step's predicted time."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from minivllm.core.engine import EngineCore
from minivllm.core.executor import Executor
from minivllm.core.kv.manager import KVCacheManager
from minivllm.core.request_factory import RequestFactory
from minivllm.core.scheduler import Scheduler
from minivllm.core.step import StepPlan, StepResult
from minivllm_bench.driver.jobs import Job
from minivllm_bench.driver.loop import Clock, Update, drive
from minivllm_bench.harness.kv_meter import KvMeter
from minivllm_bench.own_engine import job_params, job_update
from minivllm_bench.stats.metrics import by_turn, summarise
from minivllm_bench.workloads.options import MAX_LENGTH

_ANY_TOKEN = [0]
_ANY_VOCAB_SIZE = 1 << 62


class VirtualExecutor(Executor):
    """Computes nothing, but advances the clock by the time that the step would take."""

    def __init__(self, step_seconds: Callable[[StepPlan], float]) -> None:
        self._step_seconds = step_seconds
        self._now = 0.0

    def now(self) -> float:
        return self._now

    def sleep(self, seconds: float) -> None:
        self._now += seconds

    def submit(self, plan: StepPlan) -> Callable[[], StepResult]:
        self._now += self._step_seconds(plan)
        result = StepResult({span.request_id: _ANY_TOKEN for span in plan.spans if span.sampling})
        return lambda: result


class CoreTarget:
    """Lets the timing loop drive an `EngineCore`. A request's id is its job's index."""

    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._factory = RequestFactory(core.scheduler.kv, _ANY_VOCAB_SIZE, 2 * MAX_LENGTH)

    def submit(self, index: int, job: Job) -> None:
        self._core.add(self._factory.create(job.prompt, job_params(job)))

    def step(self) -> list[Update]:
        return [
            job_update(event.request.id, event.request, event.time, event.tokens)
            for event in self._core.step()
        ]


def simulate(
    scheduler: Scheduler,
    step_seconds: Callable[[StepPlan], float],
    jobs: Sequence[Job],
    max_concurrency: int | None = None,
    objectives: Mapping[str, float] | None = None,
) -> dict[str, Any]:
    """The metrics that `bench` would report, from the same timing loop and the same formulas."""
    executor = VirtualExecutor(step_seconds)
    core = EngineCore(scheduler, executor, clock=executor.now)
    meter = KvMeter(core)
    core.observer = meter
    clock = Clock(executor.now, executor.sleep)
    timings, duration = drive(CoreTarget(core), jobs, max_concurrency, clock=clock)
    return summarise(timings, duration, objectives) | {
        "preemptions": scheduler.stats.preemptions,
        "peak_kv_usage": scheduler.stats.peak_blocks / scheduler.kv.num_blocks,
        "kv_use": meter.use,
        "kv_timeline": meter.timeline(),
        "by_turn": by_turn(timings) if any(timing.turn for timing in timings) else [],
    }


def scheduling_seconds(num_requests: int = 64, num_steps: int = 200) -> float:
    """The real time that the scheduler and the timing loop take for one request in one step."""
    kv = KVCacheManager(num_blocks=num_requests * num_steps, block_size=16)
    scheduler = Scheduler(kv, max_num_seqs=num_requests, token_budget=num_requests)
    jobs = [Job([index], num_steps) for index in range(num_requests)]
    start = time.perf_counter()
    simulate(scheduler, lambda plan: 1.0, jobs)
    return (time.perf_counter() - start) / (num_requests * num_steps)
