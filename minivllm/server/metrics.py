"""What /metrics says. After the prefix, the names are vLLM's where it has them."""

from __future__ import annotations

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from minivllm.core.request import Request
from minivllm.engine.llm_engine import Assembly
from minivllm.outputs import StreamChunk
from minivllm.runtime.memory import process_memory
from minivllm.server.errors import ApiError

PREFIX = "minivllm:"
_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2, 3, 5, 7.5)]


class Metrics:
    """Of one engine."""

    def __init__(self, registry: Registry, parts: Assembly, engine: int) -> None:
        labels = registry.model_name, str(engine)

        def make(kind: Any, name: str, help: str, **options: Any) -> Any:
            return registry.family(kind, name, help, **options).labels(*labels)

        def seconds(name: str, help: str) -> Any:
            return make(Histogram, f"{name}_seconds", help, buckets=_SECONDS)

        self._running = make(Gauge, "num_requests_running", "Sequences that hold KV blocks.")
        self._waiting = make(Gauge, "num_requests_waiting", "Sequences in the queue.")
        self._usage = make(Gauge, "kv_cache_usage_perc", "Share of KV blocks in use, from 0 to 1.")
        self._preemptions = make(Counter, "num_preemptions", "Times a sequence gave up its blocks.")
        self._prompt = make(Counter, "prompt_tokens", "Prompt tokens, cached or not.")
        self._queries = make(Counter, "prefix_cache_queries", "Prompt tokens that were looked up.")
        self._hits = make(Counter, "prefix_cache_hits", "Prompt tokens that were found cached.")
        self._generated = make(Counter, "generation_tokens", "Output tokens.")
        self._first = seconds("time_to_first_token", "From a request's arrival to its first token.")
        self._gap = seconds("inter_token_latency", "Between two steps that gave a sequence tokens.")
        self._whole = seconds("e2e_request_latency", "From a request's arrival to its last token.")
        self._queued = seconds("request_queue_time", "From arrival to a sequence's first step.")
        ended = registry.family(
            Counter, "request_success", "Sequences that ended well.", "finished_reason"
        )
        self._ended = {reason: ended.labels(*labels, reason) for reason in ("stop", "length")}
        self._preempted = 0

        stats, device = parts.memory_stats(), parts.config.device
        make(Gauge, "weight_bytes", "Memory for the weights.").set(stats["weight_bytes"])
        make(Gauge, "kv_cache_bytes", "Size of the KV pool.").set(stats["kv_cache_bytes"])
        gpu = make(Gauge, "gpu_reserved_bytes", "GPU memory that torch holds in this process.")
        gpu.set_function(lambda: process_memory(device)["gpu_reserved_bytes"])

    def observe_engine(self, parts: Assembly) -> None:
        scheduler = parts.engine.scheduler
        self._running.set(len(scheduler.running))
        self._waiting.set(len(scheduler.waiting))
        self._usage.set(1 - scheduler.kv.pool.num_free / scheduler.kv.num_blocks)
        self._preemptions.inc(scheduler.counters.preemptions - self._preempted)
        self._preempted = scheduler.counters.preemptions

    def observe_tokens(
        self, request: Request, chunk: StreamChunk, now: float, arrival: float, last: float | None
    ) -> None:
        self._generated.inc(len(chunk.token_ids))
        if last is not None:
            self._gap.observe(now - last)
        else:
            self._first.observe(now - arrival)
            self._queued.observe((request.scheduled_time or now) - arrival)
            if chunk.sample == 0:  # The others share its prompt.
                self._prompt.inc(request.num_prompt)
                self._queries.inc(request.num_prompt)
                self._hits.inc(request.num_cached)
        if chunk.finish_reason:
            self._whole.observe(now - arrival)
            self._ended[chunk.finish_reason].inc()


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
