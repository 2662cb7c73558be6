"""What /metrics says. After the prefix, the names are vLLM's where it has them."""

from __future__ import annotations

import time
from operator import sub
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from minivllm.core.request import Request
from minivllm.core.scheduler import Scheduler
from minivllm.engine.llm_engine import LLMEngine
from minivllm.engine.prompt_state import PromptUpdate
from minivllm.runtime.memory import process_memory
from minivllm.server.errors import ApiError

PREFIX = "minivllm:"
_BUCKETS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2, 3, 5, 7.5)]


class EngineMetrics:
    def __init__(self, registry: Registry, engine: LLMEngine, replica: int) -> None:
        labels = registry.model_name, str(replica)

        def make(kind: Any, name: str, help: str, **options: Any) -> Any:
            return registry.family(kind, name, help, **options).labels(*labels)

        def seconds(name: str, help: str) -> Any:
            return make(Histogram, f"{name}_seconds", help, buckets=_BUCKETS)

        self._running = make(Gauge, "num_requests_running", "Sequences that hold KV blocks.")
        self._waiting = make(Gauge, "num_requests_waiting", "Sequences in the queue.")
        self._usage = make(Gauge, "kv_cache_usage_perc", "Share of KV blocks in use, from 0 to 1.")
        self._state_usage = make(
            Gauge, "state_usage_perc", "Share of KV blocks that requests' recurrent states use."
        )
        self._preemptions = make(Counter, "num_preemptions", "Times a sequence gave up its blocks.")
        self._prompt = make(Counter, "prompt_tokens", "Prompt tokens, cached or not.")
        self._queries = make(Counter, "prefix_cache_queries", "Prompt tokens that were looked up.")
        self._hits = make(Counter, "prefix_cache_hits", "Prompt tokens that were found cached.")
        self._generated = make(Counter, "generation_tokens", "Output tokens.")
        self._ttft = seconds("time_to_first_token", "From a request's arrival to its first token.")
        self._itl = seconds("inter_token_latency", "Between two steps that gave a sequence tokens.")
        self._e2e = seconds("e2e_request_latency", "From a request's arrival to its last token.")
        self._queued = seconds("request_queue_time", "From arrival to a sequence's first step.")
        ended = registry.family(
            Counter, "request_success", "Sequences that ended well.", "finished_reason"
        )
        self._ended = {reason: ended.labels(*labels, reason) for reason in ("stop", "length")}
        self._preemptions_seen = 0
        self._replica = replica
        self._counts_logged = self._counts()

        stats = engine.memory_stats()
        make(Gauge, "weight_bytes", "Memory for the weights.").set(stats["weight_bytes"])
        make(Gauge, "kv_cache_bytes", "Size of the KV pool.").set(stats["kv_cache_bytes"])
        gpu = make(Gauge, "gpu_reserved_bytes", "GPU memory that torch holds in this process.")
        gpu.set_function(lambda: process_memory(engine.config.device)["gpu_reserved_bytes"])

    def throughput_line(self) -> str | None:
        """The rates since the last call, in vLLM's manner. None if the engine did nothing."""
        before, self._counts_logged = self._counts_logged, self._counts()
        seconds, prompt, cached, generated = map(sub, self._counts_logged, before)
        if not (prompt or generated or _value(self._running)):
            return None
        states = _value(self._state_usage)
        return (
            f"Engine {self._replica}: {prompt / seconds:,.1f} prompt tok/s "
            f"({cached / max(prompt, 1):.0%} cached), {generated / seconds:,.1f} output tok/s, "
            f"{_value(self._running):.0f} running, {_value(self._waiting):.0f} waiting, "
            f"{_value(self._usage):.1%} of the KV pool in use"
        ) + (f" ({states:.1%} for recurrent states)" if states else "")

    def _counts(self) -> list[float]:
        return [time.monotonic(), *map(_value, (self._prompt, self._hits, self._generated))]

    def observe_scheduler(self, scheduler: Scheduler) -> None:
        self._running.set(len(scheduler.running))
        self._waiting.set(len(scheduler.waiting))
        self._usage.set(scheduler.kv.pool.usage)
        if states := scheduler.kv.states:
            live = [*scheduler.running.values(), *scheduler.retained.values()]
            self._state_usage.set(states.num_held_blocks(live) / scheduler.kv.num_blocks)
        self._preemptions.inc(scheduler.stats.preemptions - self._preemptions_seen)
        self._preemptions_seen = scheduler.stats.preemptions

    def observe_tokens(
        self, output: PromptUpdate, arrival: float, previous_time: float | None
    ) -> None:
        request, chunk, now = output.request, output.chunk, output.time
        assert chunk
        self._generated.inc(len(chunk.token_ids))
        if previous_time is not None:
            self._itl.observe(now - previous_time)
        else:
            self._ttft.observe(now - arrival)
            self._queued.observe((request.scheduled_time or now) - arrival)
            if chunk.sample == 0:  # The other samples share its prompt.
                self._count_prompt(request)
        if chunk.finish_reason:
            self._e2e.observe(now - arrival)
            self._ended[chunk.finish_reason].inc()

    def observe_pooled(self, output: PromptUpdate, arrival: float) -> None:
        self._queued.observe((output.request.scheduled_time or output.time) - arrival)
        self._count_prompt(output.request)
        self._e2e.observe(output.time - arrival)
        self._ended["stop"].inc()

    def _count_prompt(self, request: Request) -> None:
        self._prompt.inc(request.num_prompt)
        self._queries.inc(request.num_prompt)
        self._hits.inc(request.num_cached_tokens)


def _value(metric: Any) -> float:
    return metric.collect()[0].samples[0].value


class Registry(CollectorRegistry):
    def __init__(self, model_name: str) -> None:
        super().__init__()
        self.model_name = model_name
        self._families: dict[str, Any] = {}
        ProcessCollector(registry=self)
        help = "Requests that were refused or failed, by HTTP status. 499 is a client that left."
        self._errors = Counter(
            PREFIX + "request_errors", help, ["model_name", "status"], registry=self
        )
        for status in (400, 401, 404, 413, 429, 499, 500, 503):  # A rate needs a first sample.
            self._errors.labels(model_name, status)

    def family(self, kind: Any, name: str, help: str, *labels: str, **options: Any) -> Any:
        if name not in self._families:
            names = ["model_name", "engine", *labels]
            self._families[name] = kind(PREFIX + name, help, names, registry=self, **options)
        return self._families[name]

    def count_error(self, error: ApiError) -> None:
        self._errors.labels(self.model_name, error.status).inc()
