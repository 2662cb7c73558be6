"""minivllm as the engine under test.

`bench ab` starts `OwnEngine` in other checkouts, so its name and its JSON calls must not change.
"""

import math
import os
import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from minivllm.config.engine_config import EngineConfig
from minivllm.core.request import Request
from minivllm.core.scheduler import SchedulerStats
from minivllm.engine.create import create_engine
from minivllm.engine.llm_engine import LLMEngine
from minivllm.engine.prompt_state import PromptUpdate
from minivllm.engine.prompts import EncodedPrompt
from minivllm.profiling.roofline import WorkModel
from minivllm.records.environment import versions
from minivllm.sampling_params import SamplingParams
from minivllm_bench.driver.adapter import EngineAdapter
from minivllm_bench.driver.loop import Job, Update
from minivllm_bench.harness.kv_meter import KvMeter
from minivllm_bench.harness.worker_process import MinivllmHandler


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
        self._on_ray = engine.config.distributed_executor_backend == "ray"
        return {
            "options": asdict(engine.config),
            "setting": engine.describe(),
            "kernels": engine.executor.describe(),
            "max_len": engine.factory.max_len,
            "vocab_size": engine.checkpoint.spec.vocab_size,
            "parameters": engine.checkpoint.spec.parameters,
            "versions": versions(),
            "weight_bytes": engine.executor.weight_bytes,
            "prequantised": engine.checkpoint.stored_scheme is not None,
            "folder": str(engine.checkpoint.folder),
        }

    def submit(self, index: int, job: Job) -> None:
        self._target.submit(index, job)

    def step(self) -> list[Update]:
        start = time.perf_counter()
        updates = self._target.step()
        seconds = time.perf_counter() - start
        self.steps.append((*self._work.of(self._meter.last_plan), seconds))
        return updates

    def reset(self) -> None:
        engine = self._engine
        engine.reset()
        engine.hide_stored_kv()
        engine.executor.start_rank_timers()
        engine.core.scheduler.stats = SchedulerStats()
        engine.core.observer = self._meter = KvMeter(engine.core)

    def run(
        self, jobs: Sequence[Any], max_concurrency: int | None, give_up_after: float = math.inf
    ) -> dict[str, Any]:
        run = super().run(jobs, max_concurrency, give_up_after)
        busy_seconds = sum(seconds for *_, seconds in self.steps)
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
