"""minivllm as the engine under test.

`bench ab` starts `OwnEngine` in other checkouts, so its name and its JSON calls must not change.
"""

import math
import os
import time
from collections.abc import Generator, Sequence
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

from minivllm.config.engine_config import EngineConfig
from minivllm.core.observer import Observers
from minivllm.core.request import Request
from minivllm.core.scheduler import SchedulerStats
from minivllm.engine.create import create_engine
from minivllm.engine.llm_engine import LLMEngine
from minivllm.engine.prompt_state import PromptUpdate
from minivllm.engine.prompts import EncodedPrompt
from minivllm.profiling.roofline import StepShape, WorkModel
from minivllm.records.environment import versions
from minivllm.records.git import git_state
from minivllm.sampling_params import SamplingParams
from minivllm_bench.driver.adapter import EngineAdapter
from minivllm_bench.driver.jobs import Job
from minivllm_bench.driver.loop import Clock, Update
from minivllm_bench.harness.kv_meter import KvMeter
from minivllm_bench.harness.turns import Odometer, PausedRun, TurnClock
from minivllm_bench.harness.worker_process import MinivllmHandler

if TYPE_CHECKING:
    from minivllm.profiling.tracer import Tracer


def job_params(job: Job) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=job.output_len, ignore_eos=True)


def job_update(index: int, request: Request, now: float, tokens: list[int]) -> Update:
    finished = request.finish_reason is not None
    return Update(index, now, tokens, finished, request.scheduled_time, request.num_cached_tokens)


class EngineTarget:
    """Lets the timing loop drive an `LLMEngine`."""

    def __init__(self, engine: LLMEngine) -> None:
        self._engine = engine
        self._updates: list[Update] = []

    def submit(self, index: int, job: Job) -> None:
        generation = self._engine.prepare(EncodedPrompt(None, job.prompt), job_params(job))
        self._engine.add_request(generation, partial(self._on_output, index))

    def step(self) -> list[Update]:
        self._updates = []
        self._engine.step()
        return self._updates

    def _on_output(self, index: int, output: PromptUpdate) -> None:
        tokens = output.chunk.token_ids if output.chunk else []
        update = job_update(index, output.request, output.time, tokens)
        self._updates.append(update._replace(error=str(output.error)) if output.error else update)


class OwnEngine(MinivllmHandler, EngineAdapter):
    def start(self, options: dict[str, Any]) -> dict[str, Any]:
        self._engine = engine = create_engine(EngineConfig.load(**options), with_tokenizer=False)
        self._target = EngineTarget(engine)
        self._work = WorkModel.of_engine(engine)
        self._tracer: Tracer | None = None
        self._odometer: Odometer | None = None
        self._turn_clock = TurnClock()
        self._on_ray = engine.config.distributed_executor_backend == "ray"
        return {
            "options": asdict(engine.config),
            "setting": engine.describe(),
            "kernels": engine.executor.describe(),
            "max_len": engine.factory.max_len,
            "vocab_size": engine.checkpoint.spec.vocab_size,
            "parameters": engine.checkpoint.spec.parameters,
            "versions": versions(),
            "git": git_state(),
            "calls": ["take_turn", "start_trace"],  # Those that release 1 lacks.
            "runs_sessions": True,
            "weight_bytes": engine.executor.weight_bytes,
            "prequantised": engine.checkpoint.stored_scheme is not None,
            "folder": str(engine.checkpoint.path),
        }

    def submit(self, index: int, job: Job) -> None:
        self._target.submit(index, job)

    def step(self) -> list[Update]:
        start = time.perf_counter()
        updates = self._target.step()
        seconds = time.perf_counter() - start
        self._shapes.append((StepShape.of(self._meter.last_plan, self._work.spec), seconds))
        return updates

    def reset(self) -> None:
        engine = self._engine
        engine.reset()
        self._shapes: list[tuple[StepShape, float]] = []  # Their work is summed after the run.
        engine.hide_stored_kv()
        engine.executor.start_rank_timers()
        engine.core.scheduler.stats = SchedulerStats()
        engine.core.observer = self._meter = KvMeter(engine.core)
        if self._tracer or self._odometer:
            observers = filter(None, (self._tracer, self._meter, self._odometer))
            engine.core.observer = Observers(*observers)

    def begin_run(self, jobs: Sequence[Any], max_concurrency: int | None) -> None:
        """Starts a run that advances only in `take_turn`, whose last reply has the result."""
        self._engine.core.clock = self._turn_clock
        self.clock = Clock(now=self._turn_clock)
        self._odometer = Odometer()
        steps = self.run_steps(jobs, max_concurrency)
        next(steps)
        self._turn_clock.pause()
        self._paused_run = PausedRun(steps, self._turn_clock, self._odometer)

    def take_turn(self, seconds: float, until: Sequence[int]) -> dict[str, Any]:
        return self._paused_run.take_turn(seconds, (until[0], until[1]))

    def start_trace(self) -> None:
        from minivllm.profiling.tracer import Tracer

        # torch.profiler would slow a GPU's steps, so there only the phases are timed.
        self._tracer = Tracer(self._engine, device_times=False)
        self._tracer.start()
        self._traced_runs: list[tuple[float, list[dict[str, Any]]]] = []

    def stop_trace(self) -> list[dict[str, dict[str, float]]]:
        """The breakdown of each run that has ended since `start_trace`."""
        from minivllm_bench.harness.breakdown import break_down

        tracer, self._tracer = self._tracer, None
        assert tracer
        self._turn_clock.resume()
        tracer.stop()
        return break_down(tracer.trace(), self._turn_clock, self._traced_runs)

    def run_steps(
        self, jobs: Sequence[Any], max_concurrency: int | None, give_up_after: float = math.inf
    ) -> Generator[None, None, dict[str, Any]]:
        run = yield from super().run_steps(jobs, max_concurrency, give_up_after)
        if self._tracer:
            self._traced_runs.append((self.run_start, run["requests"]))
        run["steps"] = [(*self._work.of_shape(shape), seconds) for shape, seconds in self._shapes]
        busy_seconds = sum(seconds for _, seconds in self._shapes)
        run["ranks"] = self._engine.executor.stop_rank_timers(busy_seconds)
        counters = run["counters"]
        gpu_bytes = sum(one["peak_gpu_memory_bytes"] or 0 for one in (counters, *run["ranks"]))
        counters["peak_gpu_memory_bytes"] = gpu_bytes or None
        if self._on_ray:
            counters["peak_memory_bytes"] += sum(rank["peak_memory_bytes"] for rank in run["ranks"])
            for key in ("cores_used", "busiest_process_cores"):
                counters.pop(key, None)
        return run

    def pids(self) -> list[int]:
        """Ray's workers may be on other machines, so they report their own memory."""
        return [os.getpid()] if self._on_ray else super().pids()

    def close(self) -> None:
        self._engine.close()

    def counters(self) -> dict[str, Any]:
        engine = self._engine
        engine.save_history()
        stats = engine.core.scheduler.stats
        acceptance_rate = stats.accepted_tokens / max(1, stats.draft_tokens)
        return {
            "preemptions": stats.preemptions,
            "peak_kv_bytes": stats.peak_blocks * engine.executor.block_bytes,
            "peak_kv_usage": stats.peak_blocks / engine.core.scheduler.kv.num_blocks,
            "drafted_tokens": stats.draft_tokens if engine.core.speculator else None,
            "draft_acceptance_rate": acceptance_rate if engine.core.speculator else None,
            "kv_use": self._meter.use,
            "kv_use_if_reserved": self._meter.use_if_reserved(engine.config.max_model_len),
        }
