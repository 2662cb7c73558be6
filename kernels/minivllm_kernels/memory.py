"""Aligned memory for KV pools and packed weights."""

import contextlib
import mmap

import torch
from torch import Tensor

from minivllm_kernels.operands import KVCache
from minivllm_kernels.shapes import BLOCK_ALIGNMENT, Heads


def reserve(size: int, device: torch.device) -> Tensor:
    """Uninitialised, aligned bytes. On a CPU a page takes memory only once it is written."""
    if device.type != "cpu":
        return torch.empty(size, dtype=torch.uint8, device=device)
    try:
        pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"The system refused to reserve {size:,} bytes.") from error
    # Streaming weights through small pages spends much of its time in TLB misses.
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)


def reserve_cache(
    device: torch.device,
    layers: int,
    blocks: int,
    block_size: int,
    heads: Heads,
    dtype: torch.dtype,
) -> list[KVCache]:
    size = layers * blocks * heads.block_bytes(block_size, dtype.itemsize)
    # The C kernels load whole vectors, and the last one may reach past the last block.
    pool = reserve(size + BLOCK_ALIGNMENT, device)[:size].view(dtype).view(layers, blocks, -1)
    return [KVCache(layer, block_size, heads) for layer in pool]


def whole_pool(caches: list[KVCache]) -> Tensor:
    """The layers of `reserve_cache` as one tensor of bytes: [layer, block, byte]."""
    layer = caches[0].blocks.view(torch.uint8)
    return layer.as_strided((len(caches), *layer.shape), (layer.numel(), *layer.stride()))
