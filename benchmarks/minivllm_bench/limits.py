"""Measures this machine's memory bandwidth and arithmetic rate, as the best of several tries."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch

from minivllm.model.weights import DTYPES
from minivllm.runtime.memory import free_memory
from minivllm_bench.subject import Service
from minivllm_kernels.choose import fastest_backend
from minivllm_kernels.interface import Backend
from minivllm_kernels.memory import reserve

STREAM_BYTES = 1 << 30  # Far past any cache.
SECONDS_EACH = 0.4


def measure_limits(device: str, threads: int, dtype: str) -> dict[str, Any]:
    """With the device's fastest kernels, whichever back end is being judged."""
    ops = fastest_backend(torch.device(device), threads)
    size = min(STREAM_BYTES * (1 if device == "cpu" else 4), free_memory(ops.device) // 4)
    data = reserve(size >> 20 << 20, ops.device).view(torch.float32).fill_(1)
    stream, multiply, method = _probes(ops, data, DTYPES[dtype])
    return {
        "bytes_per_second": _best_rate(stream),
        "flops_per_second": _best_rate(multiply),
        "method": method,
    }


def _probes(
    ops: Backend, data: torch.Tensor, dtype: torch.dtype
) -> tuple[Callable[[], int], Callable[[], int], str]:
    """Functions that do some work, wait for it, and return how much it was."""
    if ops.name == "cpu":
        native: Any = ops
        method = f"streaming reads and float32 multiply-adds ({ops.describe()})"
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


def _best_rate(work: Callable[[], int]) -> float:
    rates: list[float] = []
    end = time.perf_counter() + SECONDS_EACH
    while len(rates) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        rates.append(work() / (time.perf_counter() - start))
    return max(rates)


class LimitProbe(Service):
    """Runs in a worker of its own, so that its buffer is in no engine's peak memory."""

    measure = staticmethod(measure_limits)
