"""Measures the machine's memory bandwidth and arithmetic rate, in a worker process."""

from typing import Any

from minivllm.profiling.limits import RooflineProbes
from minivllm_bench.harness.worker_process import MinivllmHandler


class LimitProbe(MinivllmHandler):
    """The probe has its own worker, so that its buffer is in no engine's peak memory."""

    def start(self, **options: Any) -> None:
        self._probes = RooflineProbes(**options)

    def limits(self) -> dict[str, Any]:
        return self._probes.limits()

    def current_speed(self) -> dict[str, float]:
        return self._probes.current_speed()
