"""The peak memory of a profiled workload, and what it was made of."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from minivllm.engine.llm_engine import LLMEngine
from minivllm.records.record import Record
from minivllm.runtime.memory import peak_memory, reset_peak_memory
from minivllm.runtime.model_runner import ModelRunner
from minivllm.snapshots import resident


class PeakMemory:
    """Covers the engine's workers too. The profiler's probes of the machine are left out."""

    def __init__(self, engine: LLMEngine) -> None:
        self._engine = engine
        self._loading_peak, _ = self._peaks()

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._in_each_process(reset_peak_memory)
        yield
        self._peak, self._gpu_peak = self._peaks()

    def record(self, was_recorded: bool) -> Record:
        memory = resident.add_up(self._in_each_process(_measure))
        if memory:
            memory["peak_bytes"] = max(self._peak, memory["total_bytes"])
        stats = self._engine.memory_stats()
        return {
            "resident": memory,
            "loading_peak_bytes": None if was_recorded else self._loading_peak,
            "gpu_peak_bytes": self._gpu_peak or None,
            "gpu_weight_bytes": stats["weight_bytes"] if self._gpu_peak else 0,
            "gpu_kv_bytes": stats["kv_cache_bytes"] if self._gpu_peak else 0,
        }

    def _peaks(self) -> tuple[int, int]:
        peaks = self._in_each_process(peak_memory)
        on_gpus = sum(peak["peak_gpu_memory_bytes"] or 0 for peak in peaks)
        return sum(peak["peak_memory_bytes"] for peak in peaks), on_gpus

    def _in_each_process(self, function: Callable[[str], Any]) -> list[Any]:
        results = self._engine.executor.collective_rpc(_on_rank, function, slow=True)
        return [*results, function("cpu")] if self._engine.config.has_workers else results


def _on_rank(runner: ModelRunner, function: Callable[[str], Any]) -> Any:
    return function(runner.config.device)


def _measure(device: str) -> resident.Resident | None:
    return resident.measure()
