"""The probes of the machine's limits, as a worker."""

from typing import Any

from minivllm.profiling.limits import Probes
from minivllm_bench.driver.adapter import RpcHandler


class LimitProbe(RpcHandler):
    """Runs in a worker of its own, so that its buffer is in no engine's peak memory."""

    def start(self, **terms: Any) -> None:
        self._probes = Probes(**terms)

    def limits(self) -> dict[str, Any]:
        return self._probes.limits()

    def pace(self) -> dict[str, float]:
        return self._probes.pace()
