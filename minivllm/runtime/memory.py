"""A device's memory: whether the weights fit, and how many KV blocks fit beside them."""

import contextlib
import gc
from pathlib import Path

import psutil
import torch

from minivllm.cache_spec import CacheLayout
from minivllm.config.engine_config import EngineConfig
from minivllm.utils import host
from minivllm.utils.units import format_size
from minivllm_kernels.shapes import ceil_div

DEFAULT_CPU_POOL = 2 << 30
GRAPH_RESERVE = 512 << 20  # Captured graphs and their activations come after the pool.


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Triton and CUDA graphs launch on the current device, not on their arguments'."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return host.available_memory()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def release_memory(device: str) -> None:
    gc.collect()
    if device.startswith("cuda"):
        torch.cuda.empty_cache()


def process_memory(device: str) -> dict[str, int]:
    on_gpu = device.startswith("cuda")
    return {
        "resident_bytes": psutil.Process().memory_info().rss,
        "gpu_allocated_bytes": torch.cuda.memory_allocated(device) if on_gpu else 0,
        "gpu_reserved_bytes": torch.cuda.memory_reserved(device) if on_gpu else 0,
    }


def check_weights_fit(size: int, device: torch.device) -> None:
    free = free_memory(device)
    if size > free:
        raise MemoryError(
            f"The weights need {format_size(size)} and {device} has {format_size(free)} free. "
            "Free some memory, or choose a smaller model, a 16-bit --dtype or --quantization."
        )


def default_pool_bytes(
    config: EngineConfig, device: torch.device, free: int, weight_bytes: int, step_bytes: int
) -> int:
    """`free` is what is left beside the weights, and the largest step takes `step_bytes` of it."""
    if device.type != "cuda":
        return min(DEFAULT_CPU_POOL, free // 2)
    budget = config.gpu_memory_utilization * torch.cuda.mem_get_info(device)[1]
    return int(min(budget - weight_bytes, free)) - step_bytes - GRAPH_RESERVE


def count_blocks(
    config: EngineConfig, device: torch.device, free: int, block_bytes: int, default_bytes: int
) -> int:
    """The value of `num_kv_blocks`, each of which takes `block_bytes`."""
    if config.num_kv_blocks:
        size = config.num_kv_blocks * block_bytes
        flag = "--num-kv-blocks"
    elif config.kv_cache_memory is not None:
        size = config.kv_cache_memory
        flag = "--kv-cache-memory"
    else:
        size = max(0, default_bytes)
        flag = "--gpu-memory-utilization" if device.type == "cuda" else "--kv-cache-memory"
    if size < block_bytes:
        raise MemoryError(
            f"The KV pool gets {format_size(size)} and one block takes {format_size(block_bytes)}. "
            f"Raise {flag}."
        )
    if size > free:
        raise MemoryError(
            f"The KV pool needs {format_size(size)} and {device} has {format_size(free)} free. "
            f"Lower {flag}."
        )
    return size // block_bytes


def check_states_fit(layout: CacheLayout, num_kv_blocks: int) -> None:
    """A request needs room for two states beside its first tokens."""
    needed = 1 + ceil_div(2 * layout.blocks_per_state, len(layout.groups))
    if num_kv_blocks < needed:
        raise MemoryError(
            f"The KV pool has {num_kv_blocks} blocks, and a request's recurrent states need "
            f"{needed}, or {format_size(needed * layout.all_groups_bytes)}. "
            "Raise --kv-cache-memory or --num-kv-blocks."
        )


def reset_peak_memory(device: str) -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # Linux then resets the peak.
    if device.startswith("cuda"):
        torch.cuda.reset_peak_memory_stats(device)


def peak_memory(device: str) -> dict[str, int | None]:
    try:  # On Linux, getrusage would count the process that started this one.
        kibibytes = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
        resident = 1024 * int(kibibytes)
    except (OSError, IndexError):
        resident = psutil.Process().memory_info().rss
    gpu = torch.cuda.max_memory_reserved(device) if device.startswith("cuda") else None
    return {"peak_memory_bytes": resident, "peak_gpu_memory_bytes": gpu}
