"""The checks that load torch and run kernels. They run in a worker, since they may crash.

Whatever needs torch is imported inside a method, so that a broken install becomes a finding.
"""

import logging
import os

from minivllm.config.engine_config import EngineConfig
from minivllm.core.policies import POLICIES, Policy
from minivllm.model.families import FAMILIES
from minivllm.records.record import Record
from minivllm.utils import entry_points
from minivllm_bench.diagnostics.doctor.findings import Finding, from_error, warning
from minivllm_bench.harness.worker_process import MinivllmHandler


class EngineChecks(MinivllmHandler):
    _process: tuple[int, int] | None = None

    def process(self, options: Record) -> None:
        """Runs first, since the other checks load more than an engine does."""
        from minivllm_bench.diagnostics.doctor.peak import process_bytes

        self._process = process_bytes(EngineConfig.load(**options))

    def libraries(self) -> Record:
        logging.getLogger("minivllm.kernels").setLevel(logging.ERROR)  # `backend` reports these.
        import torch
        from transformers import AutoTokenizer  # noqa: F401  A broken install fails here.

        gpus = []
        for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
            gpu = torch.cuda.get_device_properties(index)
            version = f"{gpu.major}.{gpu.minor}"
            gpus.append({"name": gpu.name, "memory_bytes": gpu.total_memory, "capability": version})
        runtimes = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip}
        runtime = next((f"{name} {version}" for name, version in runtimes.items() if version), None)
        return {"gpu_runtime": runtime, "gpus": gpus}

    def extensions(self) -> list[Record]:
        from minivllm_kernels.choose import BUILT_IN
        from minivllm_kernels.interface import Backend

        return [
            *entry_points.check_group("backends", BUILT_IN, Backend),
            *entry_points.check_group("families", FAMILIES),
            *entry_points.check_group("policies", POLICIES, Policy),
        ]

    def backend(self, options: Record) -> tuple[Record, list[Finding]]:
        from minivllm.runtime.resolve import open_backend
        from minivllm_kernels.choose import preferred_backend, why_unavailable

        self._config = config = EngineConfig.load(**options)
        self._ops = ops = open_backend(config)
        findings = []
        fastest = preferred_backend(ops.device)
        if config.backend != "auto":
            why = "it was asked for"
        elif obstacle := why_unavailable(fastest, ops.device):
            why = f"the {fastest} back end cannot run"
            findings.append(from_error(obstacle))
        elif config.compile and ops.name != fastest:
            why = f"--compile cannot use the {fastest} back end"
        elif config.device != "auto":
            why = f"it is the fastest on {ops.device}, which was asked for"
        elif ops.device.type == "cpu":
            why = "torch sees no GPU, and it is the fastest on a CPU"
        else:
            why = "torch sees a GPU, and it is the fastest on a GPU"
        kernels = ops.describe()
        isa = os.environ.get("MINIVLLM_CPU_ISA")
        if isa and isa in kernels:  # A back end with no instruction sets ignores the variable.
            what = f"MINIVLLM_CPU_ISA forces the {isa} kernels."
            findings.append(warning(what, "Unset it to use the fastest."))
        facts = {"name": ops.name, "device": str(ops.device), "kernels": kernels, "why": why}
        return facts, findings

    def kernels(self) -> list[Record]:
        from minivllm_bench.diagnostics.doctor.kernel_checks import check_kernels

        return check_kernels(self._ops, self._report)

    def fit(self) -> tuple[Record, list[Finding]]:
        from minivllm_bench.diagnostics.doctor.fit import check_fit

        return check_fit(self._config, self._ops, self._process)
