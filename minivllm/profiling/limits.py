"""Measures the roofline's two limits: this machine's memory bandwidth and arithmetic rate."""

import time
from collections.abc import Callable
from functools import partial
from statistics import harmonic_mean
from typing import Any

import torch

from minivllm.loader.weights import DTYPES, dtype_name
from minivllm.runtime.memory import free_memory
from minivllm_kernels.choose import fastest_backend
from minivllm_kernels.memory import reserve

# A buffer of this size overflows the caches, and takes less memory than a small model's engine.
CPU_STREAM_MIB = 512
GPU_STREAM_MIB = 4096
PEAK_SECONDS = 0.4
SAMPLE_SECONDS = 0.03
INTEGER_METHODS = ("int8", "int4", "awq", "gptq", "mixed", "gguf")


class RooflineProbes:
    """Microbenchmarks on the fastest unit for the weights, whether or not the engine uses it."""

    def __init__(
        self,
        device: str,
        threads: int,
        dtype: str,
        arithmetic: str,
        quantization: str | None,
        group_size: int | None = None,
    ) -> None:
        ops: Any = fastest_backend(torch.device(device), threads)
        self._idle_unit = ""
        if ops.capabilities.native_timers:
            from minivllm_kernels.cpu.units import fastest_unit, idle_unit

            are_integers = arithmetic == "int8" or quantization in INTEGER_METHODS
            ops = ops.with_arithmetic(arithmetic, DTYPES[dtype])
            self._idle_unit = idle_unit(ops, DTYPES[dtype], are_integers, group_size)
            ops = fastest_unit(ops, DTYPES[dtype], are_integers)
        on_cpu = ops.device.type == "cpu"
        free_mib = free_memory(ops.device) >> 20
        mib = min(CPU_STREAM_MIB if on_cpu else GPU_STREAM_MIB, free_mib // 4)
        data = reserve(mib << 20, ops.device).view(torch.float32).fill_(1)

        if ops.capabilities.native_timers:
            stream = partial(ops.probe_bandwidth, data)
            multiply = ops.probe_flops
            self._method = f"streaming reads and {ops.arithmetic} multiply-adds ({ops.describe()})"
        else:
            if on_cpu:
                torch.set_num_threads(threads)
                matrix = torch.randn(1024, 1024, device=ops.device, dtype=torch.float32)
            else:
                matrix = torch.randn(8192, 8192, device=ops.device, dtype=DTYPES[dtype])
            stream = partial(_repeat, data.sum, data.nbytes, on_cpu)
            multiply = partial(_repeat, lambda: matrix @ matrix, 2 * len(matrix) ** 3, on_cpu)
            self._method = f"torch's sum and {dtype_name(matrix.dtype)} matmul"
        self._probes = {"bytes_per_second": stream, "flops_per_second": multiply}

    def limits(self) -> dict[str, Any]:
        peaks = {name: max(_rates(probe, PEAK_SECONDS)) for name, probe in self._probes.items()}
        return peaks | {"method": self._method, "idle_unit": self._idle_unit}

    def current_speed(self) -> dict[str, float]:
        """The machine's speed at this moment, under whatever else is running."""
        probes = self._probes.items()
        return {name: harmonic_mean(_rates(probe, SAMPLE_SECONDS)) for name, probe in probes}


def _repeat(operation: Callable[[], torch.Tensor], work: int, on_cpu: bool) -> int:
    """A GPU runs the operation several times, to hide the cost of waiting for it."""
    num_passes = 1 if on_cpu else 4
    last_values = [operation().view(-1)[-1] for _ in range(num_passes)]
    last_values[-1].item()  # Reading a value waits for the device.
    return num_passes * work


def _rates(probe: Callable[[], int], seconds: float) -> list[float]:
    """A probe does some work, waits for it, and returns its bytes or FLOPs."""
    rates: list[float] = []
    end = time.perf_counter() + seconds
    while len(rates) < 2 or time.perf_counter() < end:
        start = time.perf_counter()
        rates.append(probe() / (time.perf_counter() - start))
    return rates
