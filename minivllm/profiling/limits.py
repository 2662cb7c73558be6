"""Measures this machine's memory bandwidth and arithmetic rate."""

import time
from collections.abc import Callable
from statistics import harmonic_mean
from typing import Any

import torch

from minivllm.loader.weights import DTYPES
from minivllm.runtime.memory import free_memory
from minivllm_kernels.choose import fastest_backend
from minivllm_kernels.interface import Backend
from minivllm_kernels.memory import reserve

STREAM_BYTES = 512 << 20  # Past the caches, and less than a small model's engine takes.
LIMIT_SECONDS, PACE_SECONDS = 0.4, 0.03


class Probes:
    """With the device's fastest kernels, whichever back end is being judged."""

    def __init__(self, device: str, threads: int, dtype: str, arithmetic: str) -> None:
        ops = fastest_backend(torch.device(device), threads)
        if ops.capabilities.arithmetic:
            ops = ops.with_arithmetic(arithmetic, DTYPES[dtype])
        size = min(STREAM_BYTES * (1 if device == "cpu" else 8), free_memory(ops.device) // 4)
        data = reserve(size >> 20 << 20, ops.device).view(torch.float32).fill_(1)
        stream, multiply, self._method = _probes(ops, data, DTYPES[dtype])
        self._work = {"bytes_per_second": stream, "flops_per_second": multiply}

    def limits(self) -> dict[str, Any]:
        best = {name: max(_rates(work, LIMIT_SECONDS)) for name, work in self._work.items()}
        return best | {"method": self._method}

    def pace(self) -> dict[str, float]:
        """What the machine gives just now, neighbours and all."""
        return {
            name: harmonic_mean(_rates(work, PACE_SECONDS)) for name, work in self._work.items()
        }


def _probes(
    ops: Backend, data: torch.Tensor, dtype: torch.dtype
) -> tuple[Callable[[], int], Callable[[], int], str]:
    """Functions that do some work, wait for it, and return how much it was."""
    if ops.capabilities.native_timers:
        native: Any = ops
        method = f"streaming reads and {ops.arithmetic} multiply-adds ({ops.describe()})"
        return lambda: native.stream(data), native.multiply, method

    on_cpu = ops.device.type == "cpu"
    if on_cpu:
        torch.set_num_threads(ops.threads)
    side, passes = (1024, 1) if on_cpu else (8192, 4)
    matrix = torch.randn(side, side, device=ops.device, dtype=torch.float32 if on_cpu else dtype)

    def stream() -> int:
        [data.sum() for _ in range(passes)][-1].item()
        return passes * data.nbytes

    def multiply() -> int:
        [(matrix @ matrix)[0, 0] for _ in range(passes)][-1].item()
        return passes * 2 * side**3

    return (
        stream,
        multiply,
        f"torch's sum and {str(matrix.dtype).removeprefix('torch.')} matrix product",
    )


def _rates(work: Callable[[], int], seconds: float) -> list[float]:
    rates: list[float] = []
    end = time.perf_counter() + seconds
    while len(rates) < 2 or time.perf_counter() < end:
        start = time.perf_counter()
        rates.append(work() / (time.perf_counter() - start))
    return rates
