"""The checks that load torch and run kernels. They run in a worker, which may crash."""

import logging
import os
from typing import Any

from minivllm.config.engine_config import EngineConfig
from minivllm.core.policies import POLICIES, Policy
from minivllm.model.families import FAMILIES
from minivllm.utils import entry_points
from minivllm.utils.logs import configure_logging, explain
from minivllm_bench.diagnostics.doctor.findings import Finding, from_error, warning
from minivllm_bench.driver.adapter import RpcHandler


class EngineChecks(RpcHandler):
    def libraries(self) -> dict[str, Any]:
        configure_logging()
        logging.getLogger("minivllm.kernels").setLevel(logging.ERROR)  # It becomes a finding.
        import torch
        from transformers import AutoTokenizer  # noqa: F401  A broken install fails here.

        cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        return {
            "gpu_runtime": (torch.version.cuda and f"CUDA {torch.version.cuda}")
            or (torch.version.hip and f"ROCm {torch.version.hip}"),
            "gpus": [
                {
                    "name": card.name,
                    "memory_bytes": card.total_memory,
                    "capability": f"{card.major}.{card.minor}",
                }
                for card in (cards if torch.cuda.is_available() else ())
            ],
        }

    def extensions(self) -> list[dict[str, Any]]:
        from minivllm_kernels.choose import BUILT_IN
        from minivllm_kernels.interface import Backend

        return entry_points.survey(
            {
                "backends": (Backend, {"auto", *BUILT_IN}),
                "families": (None, FAMILIES),
                "policies": (Policy, POLICIES),
            }
        )

    def backend(self, options: dict[str, Any]) -> tuple[dict[str, Any], list[Finding]]:
        from minivllm.runtime.resolve import open_backend
        from minivllm_kernels.choose import obstacle_to, tuned_for

        self._config = config = EngineConfig.load(**options)
        self._ops = ops = open_backend(config)
        tuned, found = tuned_for(ops.device), []
        obstacle = obstacle_to(tuned, ops.device)
        if config.backend != "auto":
            why = "it was asked for"
        elif obstacle:
            why = f"the {tuned} back end cannot run"
            found.append(from_error(obstacle))
        elif config.device != "auto":
            why = f"it is the fastest on {ops.device}, which was asked for"
        else:
            why = f"torch sees {'no' if ops.device.type == 'cpu' else 'a'} GPU, and it is the "
            why += f"fastest on a {'CPU' if ops.device.type == 'cpu' else 'GPU'}"
        if hasattr(ops, "isa") and (forced := os.environ.get("MINIVLLM_CPU_ISA")):
            found.append(
                warning(
                    f"MINIVLLM_CPU_ISA forces the {forced} kernels.", "Unset it for the fastest."
                )
            )
        chosen = {"name": ops.name, "device": str(ops.device), "kernels": ops.describe()}
        return chosen | {"why": why}, found

    def kernels(self) -> list[dict[str, Any]]:
        import torch

        from minivllm.runtime.memory import on_device
        from minivllm_bench.diagnostics.doctor.kernel_checks import TOLERANCE, check_kernels

        dtypes, rows = list(TOLERANCE), []
        if self._ops.describe() == "interpreted":
            dtypes.remove(torch.bfloat16)  # Triton's interpreter cannot multiply it.
        with on_device(self._ops.device):
            for done, dtype in enumerate(dtypes):
                self._report(done, len(dtypes))
                rows += check_kernels(self._ops, dtype)
        return rows

    def fit(self) -> tuple[dict[str, Any], list[Finding]]:
        from minivllm_bench.diagnostics.doctor.fit import check_fit

        return check_fit(self._config, self._ops)

    def explain(self, error: Exception) -> str:
        return explain(error)
