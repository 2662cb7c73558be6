"""The peak memory of a profiled workload, and what it was made of."""

from minivllm.engine.llm_engine import LLMEngine
from minivllm.records.record import Record
from minivllm.runtime.memory import peak_memory, reset_peak_memory
from minivllm.runtime.model_runner import ModelRunner
from minivllm.snapshots import resident


class PeakMemory:
    """Covers the engine's workers too. The peak counts from when this is made."""

    def __init__(self, engine: LLMEngine) -> None:
        self._engine = engine
        self._earlier_peak = sum(engine.executor.collective_rpc(_restart_peak))
        if engine.config.has_workers:
            self._earlier_peak += _restart_peak(None)

    def record(self, was_recorded: bool) -> Record:
        ranks = self._engine.executor.collective_rpc(_measure, slow=True)
        processes = [process for process, _ in ranks]
        if self._engine.config.has_workers:
            processes.append(resident.measure())
        gpu_peak = sum(peak for _, peak in ranks)
        stats = self._engine.memory_stats()
        return {
            "resident": resident.add_up(processes),
            "loading_peak_bytes": None if was_recorded else self._earlier_peak,
            "gpu_peak_bytes": gpu_peak or None,
            "gpu_weight_bytes": stats["weight_bytes"] if gpu_peak else 0,
            "gpu_kv_bytes": stats["kv_cache_bytes"] if gpu_peak else 0,
        }


def _restart_peak(runner: ModelRunner | None) -> int:
    device = runner.config.device if runner else "cpu"
    peak = peak_memory(device)["peak_memory_bytes"]
    reset_peak_memory(device)
    return peak or 0


def _measure(runner: ModelRunner) -> tuple[resident.Resident | None, int]:
    return resident.measure(), peak_memory(runner.config.device)["peak_gpu_memory_bytes"] or 0
