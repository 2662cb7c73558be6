"""minivllm as the subject of a benchmark."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from minivllm.config.engine_config import EngineConfig
from minivllm.core.engine import EngineCore
from minivllm.core.request import Request
from minivllm.core.scheduler import Counters
from minivllm.core.step import Event
from minivllm.engine.llm_engine import assemble
from minivllm.profiling.roofline import WorkModel
from minivllm.records.environment import versions
from minivllm.sampling_params import SamplingParams
from minivllm.utils.logs import configure_logging, explain
from minivllm_bench.driver.adapter import EngineAdapter
from minivllm_bench.driver.loop import Job, Update
from minivllm_bench.harness.kv_meter import KvMeter


class EngineTarget:
    """Drives an EngineCore, real or scripted."""

    def __init__(self, engine: EngineCore) -> None:
        self._engine = engine
        self._open: dict[int, tuple[int, Request]] = {}

    def submit(self, index: int, job: Job) -> None:
        params = SamplingParams(temperature=0, max_tokens=job.output_len, ignore_eos=True)
        request = self._engine.prepare(job.prompt, params)
        self._open[request.id] = index, request
        self._add(request)

    def step(self) -> list[Update]:
        updates = []
        for event in self._events():
            index, request = self._open[event.request_id]
            finished = event.finish_reason is not None
            start = request.scheduled_time, request.num_cached
            updates.append(Update(index, event.time, event.tokens, finished, *start, event.error))
            if finished:
                del self._open[event.request_id]
        return updates

    def _add(self, request: Request) -> None:
        self._engine.add(request)

    def _events(self) -> list[Event]:
        return self._engine.step()


class OwnEngine(EngineAdapter):
    def start(self, options: dict[str, Any]) -> dict[str, Any]:
        configure_logging()
        parts = assemble(EngineConfig.load(**options), with_tokenizer=False)
        self._engine, config = parts.engine, parts.config
        self._target = EngineTarget(self._engine)
        self._parts = parts
        spec = parts.checkpoint.spec
        self._work = WorkModel.of_engine(parts)
        stats = parts.memory_stats()
        self._block_bytes = stats["block_bytes"]
        return {
            "options": asdict(config),
            "setting": parts.backend,
            "kernels": parts.kernels,
            "max_len": self._engine.max_len,
            "vocab_size": spec.vocab_size,
            "parameters": spec.parameters,
            "versions": versions(),
            "weight_bytes": stats["weight_bytes"],
            "prequantised": parts.checkpoint.stored_scheme is not None,
            "folder": str(parts.checkpoint.folder),
        }

    def submit(self, index: int, job: Job) -> None:
        self._target.submit(index, job)
        self._parts.history.add(len(job.prompt), job.output_len)

    def step(self) -> list[Update]:
        start = time.perf_counter()
        updates = self._target.step()
        seconds = time.perf_counter() - start
        self.steps.append((*self._work.of(self._meter.plan), seconds))
        return updates

    def reset(self) -> None:
        self._engine.reset()
        self._parts.forget_shared()
        if self._parts.group:
            self._parts.group.open_accounts()
        self._engine.scheduler.counters = Counters()
        self._engine.observer = self._meter = KvMeter(self._engine)

    def run(
        self, jobs: Sequence[Any], max_concurrency: int | None, give_up_after: float = math.inf
    ) -> dict[str, Any]:
        run = super().run(jobs, max_concurrency, give_up_after)
        if group := self._parts.group:
            run["ranks"] = group.close_accounts(sum(step[-1] for step in self.steps))
            for key in ("peak_memory_bytes", "peak_gpu_memory_bytes"):
                run["counters"][key] = (
                    sum(one[key] or 0 for one in (run["counters"], *run["ranks"])) or None
                )
        return run

    def close(self) -> None:
        self._parts.close()

    def counters(self) -> dict[str, Any]:
        scheduler = self._engine.scheduler
        self._parts.save_history()
        return {
            "preemptions": scheduler.counters.preemptions,
            "peak_kv_bytes": scheduler.counters.peak_blocks * self._block_bytes,
            "peak_kv_usage": scheduler.counters.peak_blocks / scheduler.kv.pool.num_blocks,
            "drafted_tokens": scheduler.counters.drafted if self._engine.speculation else None,
            "draft_acceptance_rate": (
                scheduler.counters.accepted / max(1, scheduler.counters.drafted)
                if self._engine.speculation
                else None
            ),
            "kv_use": self._meter.use,
            "kv_use_if_reserved": self._meter.use_if_reserved(self._engine.limits.max_len),
        }

    def explain(self, error: Exception) -> str:
        return explain(error)
