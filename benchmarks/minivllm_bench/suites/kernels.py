"""Times each fused operation against its unfused form."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from minivllm.config.engine_config import EngineConfig
from minivllm.engine.length_history import resolve_block_size
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.weights import DTYPES, dtype_name
from minivllm.profiling.limits import Probes
from minivllm.profiling.roofline import floor_seconds
from minivllm.records.environment import hardware, versions
from minivllm.records.record import Record, new_record
from minivllm.runtime.graphs import CudaCapture
from minivllm.runtime.memory import on_device
from minivllm.runtime.resolve import choose_precision, open_backend
from minivllm.utils.progress import progress
from minivllm_bench.suites.kernel_cases import Call, Case, Cases
from minivllm_kernels.interface import Backend
from minivllm_kernels.shapes import ceil_div

COLD_BYTES = 128 << 20  # A model's layers take turns, so no operand stays in a cache.
MOST_COPIES = 128
CPU_FLOPS_PER_PASS = 10**10  # Work that is this heavy gains nothing from a cache.
GPU_PASSES = 10
SETTLE_SECONDS = 0.01  # For the other side's threads to stop spinning.


@torch.inference_mode()
def run_kernels(config: EngineConfig, token_counts: list[int], repeats: int) -> Record:
    block_size, checkpoint = resolve_block_size(config), Checkpoint(config.model)
    ops = open_backend(config)
    torch.set_num_threads(ops.threads)
    stored, scheme = DTYPES.get(checkpoint.declared_dtype, torch.float32), checkpoint.scheme(config)
    ops, dtype, cache_dtype = choose_precision(config, ops, stored, scheme)
    on_cpu = ops.device.type == "cpu"
    # torch gets the faster of the two: whether 16 bits help it depends on the processor.
    torch_dtypes = list(dict.fromkeys([torch.float32, dtype])) if on_cpu else [dtype]
    with on_device(ops.device), progress("Timing kernels") as report:
        limits = Probes(str(ops.device), ops.threads, dtype_name(dtype), ops.arithmetic).limits()
        maker = Cases(checkpoint.spec, ops, dtype, cache_dtype, block_size, scheme)
        cases = list(maker.all(token_counts))
        rows = []
        for case in cases:
            rows.append(_time_case(case, ops, torch_dtypes, repeats, limits))
            report(len(rows), len(cases))
    return new_record(
        "bench.kernels",
        model_id=config.model,
        backend=ops.name,
        setting=f"{ops.name} back end ({ops.describe()})",
        options={
            "dtype": dtype_name(dtype),
            "quantization": scheme and scheme.method,
            "kv_cache_dtype": dtype_name(cache_dtype),
            "block_size": block_size,
        },
        versions=versions(),
        hardware=hardware(None if on_cpu else ops.describe()),
        limits=limits,
        kernels=rows,
    )


def _time_case(
    case: Case, ops: Backend, dtypes: list[torch.dtype], repeats: int, limits: dict[str, Any]
) -> dict[str, Any]:
    copies = min(ceil_div(COLD_BYTES, case.bytes), MOST_COPIES)
    if ops.device.type == "cpu":
        copies = min(copies, ceil_div(CPU_FLOPS_PER_PASS, case.flops))
    graphs = ops.capabilities.graphs == "cuda"
    builders: list[Callable[[], Call]] = [
        case.ours,
        *(partial(case.unfused, dtype) for dtype in dtypes),
    ]
    timers = [
        call_timer([build() for _ in range(copies)], ops.device, graphs) for build in builders
    ]
    ours, *others = zip(*([timer() for timer in timers] for _ in range(repeats)), strict=True)
    dtype, theirs = min(zip(dtypes, others, strict=True), key=lambda one: statistics.median(one[1]))
    seconds = statistics.median(ours)
    floor, bound_by = floor_seconds(case.flops, case.bytes, limits)
    return {
        "operation": case.operation,
        "shape": case.shape,
        "seconds": seconds,
        "torch_seconds": statistics.median(theirs),
        "torch_dtype": dtype_name(dtype),
        "speedup": statistics.median(theirs) / seconds,
        "bytes_per_second": case.bytes / seconds,
        "flops_per_second": case.flops / seconds,
        "share": floor / seconds,
        "bound_by": bound_by,
        "samples": ours,
        "torch_samples": theirs,
    }


def call_timer(calls: list[Call], device: torch.device, graphs: bool) -> Callable[[], float]:
    """Gives the seconds for one call. A GPU replays a graph, so that launches are not counted."""

    def one_pass() -> Any:
        for call in calls:
            call()

    run = CudaCapture()(one_pass) if graphs else one_pass
    passes = 1 if device.type == "cpu" else GPU_PASSES

    def seconds() -> float:
        time.sleep(SETTLE_SECONDS)
        (calls[-1] if device.type == "cpu" else run)()  # Wakes the threads, or the clocks.
        wait_for(device)
        start = time.perf_counter()
        for _ in range(passes):
            run()
        wait_for(device)
        return (time.perf_counter() - start) / (passes * len(calls))

    run()
    return seconds


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
