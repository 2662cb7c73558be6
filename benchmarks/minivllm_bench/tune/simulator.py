"""The real engine, with a cost model for its executor and a clock that only the model moves."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from minivllm.core.engine import EngineCore, ModelLimits
from minivllm.core.kv.manager import KVManager
from minivllm.core.scheduler import Scheduler
from minivllm.core.step import StepPlan, StepResult
from minivllm_bench.driver.loop import Clock, Job, drive
from minivllm_bench.harness.kv_meter import KvMeter
from minivllm_bench.own_engine import EngineTarget
from minivllm_bench.stats.metrics import summarise
from minivllm_bench.workloads.options import MAX_LENGTH

_ANY_TOKEN = [0]


class VirtualExecutor:
    """Computes nothing, and lets the time pass that a step would take."""

    def __init__(self, cost: Callable[[StepPlan], float]) -> None:
        self._cost = cost
        self._now = 0.0

    def now(self) -> float:
        return self._now

    def sleep(self, seconds: float) -> None:
        self._now += seconds

    def execute(self, plan: StepPlan) -> StepResult:
        self._now += self._cost(plan)
        return StepResult({span.request_id: _ANY_TOKEN for span in plan.spans if span.sampling})


def simulate(
    scheduler: Scheduler,
    cost: Callable[[StepPlan], float],
    jobs: Sequence[Job],
    max_concurrency: int | None = None,
    objectives: Mapping[str, float] | None = None,
) -> dict[str, Any]:
    """The metrics that `bench` would report, by the loop and the arithmetic that it uses."""
    executor = VirtualExecutor(cost)
    engine = EngineCore(
        scheduler, executor, ModelLimits(1 << 62, 2 * MAX_LENGTH), clock=executor.now
    )
    engine.observer = meter = KvMeter(engine)
    clock = Clock(executor.now, executor.sleep)
    timings, duration = drive(EngineTarget(engine), jobs, max_concurrency, clock=clock)
    return summarise(timings, duration, objectives) | {
        "preemptions": scheduler.counters.preemptions,
        "peak_kv_usage": scheduler.counters.peak_blocks / scheduler.kv.num_blocks,
        "kv_use": meter.use,
        "kv_timeline": meter.timeline(),
    }


def scheduling_seconds(requests: int = 64, steps: int = 200) -> float:
    """What the scheduler and the benchmark's loop take for one request in one step."""
    scheduler = Scheduler(KVManager(requests * steps, 16, True), requests, requests)
    jobs = [Job([index], steps) for index in range(requests)]
    start = time.perf_counter()
    simulate(scheduler, lambda plan: 1.0, jobs)
    return (time.perf_counter() - start) / (requests * steps)
