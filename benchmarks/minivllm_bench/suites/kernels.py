"""`bench kernels`: times each fused operation against its unfused form in torch."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch

from minivllm.config.engine_config import EngineConfig
from minivllm.engine.length_history import resolve_block_size
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.weights import DTYPES, dtype_name
from minivllm.profiling.limits import RooflineProbes
from minivllm.profiling.roofline import floor_seconds
from minivllm.records.environment import hardware, versions
from minivllm.records.record import Record, new_record
from minivllm.runtime.graphs import CudaCapture
from minivllm.runtime.memory import on_device
from minivllm.runtime.resolve import choose_precision, open_backend
from minivllm.utils.progress import progress
from minivllm_bench.suites.kernel_cases import Call, KernelCase
from minivllm_bench.suites.mixer_cases import FamilyCaseBuilder
from minivllm_kernels.interface import Backend
from minivllm_kernels.shapes import ceil_div

Timer = Callable[[], float]  # Takes one sample, in seconds.

# In a model, other layers evict an operand from the processor's caches before it is used again.
# So a timer cycles through copies of the operands, up to this many bytes.
COLD_BYTES = 128 << 20
MAX_COPIES = 128
MAX_CPU_FLOPS_PER_PASS = 10**10  # Work that is this heavy gains nothing from a cache.
GPU_PASSES = 10
PAUSE_SECONDS = 0.01  # Lets the threads of the previous timer stop spinning.


@torch.inference_mode()
def run_kernels(config: EngineConfig, token_counts: list[int], num_repeats: int) -> Record:
    block_size = resolve_block_size(config)
    checkpoint = Checkpoint(config.model, config.revision)
    ops = open_backend(config)
    torch.set_num_threads(ops.threads)
    stored_dtype = DTYPES.get(checkpoint.declared_dtype, torch.float32)
    scheme = checkpoint.scheme(config)
    ops, dtype, cache_dtype = choose_precision(config, ops, stored_dtype, scheme)
    builder = FamilyCaseBuilder(checkpoint.spec, ops, dtype, cache_dtype, block_size, scheme)
    with on_device(ops.device), progress("Timing kernels", unit="cases") as report:
        precision = dtype_name(dtype), ops.arithmetic, scheme.format if scheme else None
        group = scheme.group if scheme else None
        limits = RooflineProbes(str(ops.device), ops.threads, *precision, group).limits()
        cases = list(builder.all_cases(token_counts))
        rows = []
        for case in cases:
            rows.append(_time_case(case, ops, dtype, num_repeats, limits))
            report(len(rows), len(cases))
    return new_record(
        "bench.kernels",
        model_id=config.model,
        backend=ops.name,
        setting=f"{ops.name} back end ({ops.describe()})",
        options={
            "revision": checkpoint.commit,
            "dtype": dtype_name(dtype),
            "quantization": scheme.method if scheme else None,
            "kv_cache_dtype": dtype_name(cache_dtype),
            "block_size": block_size,
        },
        versions=versions(),
        hardware=hardware(None if ops.device.type == "cpu" else ops.describe()),
        limits=limits,
        kernels=rows,
    )


def _time_case(
    case: KernelCase, ops: Backend, dtype: torch.dtype, num_repeats: int, limits: Record
) -> Record:
    num_copies = min(ceil_div(COLD_BYTES, case.bytes), MAX_COPIES)
    torch_dtypes = [dtype]
    if ops.device.type == "cpu":
        num_copies = min(num_copies, ceil_div(MAX_CPU_FLOPS_PER_PASS, case.flops))
        # Whether 16 bits help torch depends on the processor, so torch gets the faster type.
        torch_dtypes = list(dict.fromkeys([torch.float32, dtype]))
    builders = [case.fused]
    builders += [partial(case.unfused, torch_dtype) for torch_dtype in torch_dtypes]
    timers = [make_timer([build() for _ in range(num_copies)], ops) for build in builders]
    rounds = [[timer() for timer in timers] for _ in range(num_repeats)]
    samples, *unfused = zip(*rounds, strict=True)
    torch_samples = min(unfused, key=median)
    seconds = median(samples)
    floor, bound_by = floor_seconds(case.flops, case.bytes, limits)
    return {
        "operation": case.operation,
        "shape": case.shape,
        "seconds": seconds,
        "torch_seconds": median(torch_samples),
        "torch_dtype": dtype_name(torch_dtypes[unfused.index(torch_samples)]),
        "speedup": median(torch_samples) / seconds,
        "bytes_per_second": case.bytes / seconds,
        "flops_per_second": case.flops / seconds,
        "share": floor / seconds,
        "bound_by": bound_by,
        "samples": samples,
        "torch_samples": torch_samples,
    }


def make_timer(calls: list[Call], ops: Backend) -> Timer:
    """Times the mean call. A GPU replays a CUDA graph, so that launches are not counted."""

    def call_all() -> Any:
        for call in calls:
            call()

    run_pass = CudaCapture()(call_all) if ops.capabilities.graphs == "cuda" else call_all
    on_cpu = ops.device.type == "cpu"
    wake_device = calls[-1] if on_cpu else run_pass  # A CPU's threads sleep, and a GPU slows down.

    def timer() -> float:
        time.sleep(PAUSE_SECONDS)
        time_call(wake_device, ops.device)
        return time_call(run_pass, ops.device, 1 if on_cpu else GPU_PASSES) / len(calls)

    run_pass()
    return timer


def time_call(call: Call, device: torch.device, num_calls: int = 1) -> float:
    """The mean seconds until the device has finished a call."""
    start = time.perf_counter()
    for _ in range(num_calls):
        call()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return (time.perf_counter() - start) / num_calls
