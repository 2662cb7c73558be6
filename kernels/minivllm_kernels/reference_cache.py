"""The layout of a KV block on the reference and triton back ends, and reading and writing it."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from minivllm_kernels.operands import NO_SLOT, Batch, KVCache
from minivllm_kernels.quantised import (
    quantise_absmax,
)
from minivllm_kernels.shapes import NO_WINDOW


class Context(NamedTuple):
    """What one sequence of a step attends to."""

    rows: slice  # The sequence's rows of the step's queries.
    keys: Tensor  # float32 [positions, KV heads, size]
    values: Tensor  # float32 [positions, KV heads, size]
    visible: Tensor  # bool [queries, positions]


def contexts(cache: KVCache, batch: Batch, window: int | None) -> Iterator[Context]:
    """Gathers each sequence's keys and values from its blocks. Padding sequences are left out."""
    query_starts = batch.query_starts.tolist()
    table_starts = batch.table_starts.tolist()
    window = window or NO_WINDOW
    for seq, length in enumerate(batch.context_lens.tolist()):
        if length == 0:
            continue
        rows = slice(query_starts[seq], query_starts[seq + 1])
        first_query = length - (rows.stop - rows.start)
        first_key = max(0, first_query + 1 - window)
        positions = torch.arange(first_key, length, device=cache.blocks.device)
        blocks = batch.block_ids[table_starts[seq] + positions // cache.block_size].long()
        offsets = positions % cache.block_size
        kv = _kv_view(cache)[blocks, offsets].float()  # [positions, KV heads, 2, size]
        if cache.is_quantised:
            kv *= _scales_view(cache)[blocks, offsets]
        distance = batch.positions[rows, None] - positions
        visible = ((distance >= 0) | (not batch.causal)) & (distance < window)
        yield Context(rows, kv[:, :, 0], kv[:, :, -1], visible)


def write_kv(kv: Tensor | None, cache: KVCache, batch: Batch) -> None:
    if kv is None:
        return
    has_slot = batch.slots != NO_SLOT
    kv = kv[has_slot]
    slots = batch.slots[has_slot].long()
    blocks, offsets = slots // cache.block_size, slots % cache.block_size
    if cache.is_quantised:
        kv, scales = quantise_absmax(kv, cache.blocks.dtype)
        _scales_view(cache)[blocks, offsets] = scales
    _kv_view(cache)[blocks, offsets] = kv.to(cache.blocks.dtype)


def _kv_view(cache: KVCache) -> Tensor:
    """The pool as [block, offset, KV head, key or value, size]."""
    scales_bytes = cache.heads.scales_bytes(cache.block_size, cache.blocks.itemsize)
    return _by_offset(cache.blocks[:, scales_bytes:], cache, cache.heads.size)


def _scales_view(cache: KVCache) -> Tensor:
    """An 8-bit pool's scales as [block, offset, KV head, key or value, 1]."""
    return _by_offset(cache.blocks.view(torch.float32), cache, 1)


def _by_offset(blocks: Tensor, cache: KVCache, size: int) -> Tensor:
    """In memory a block is [KV head, key or value, offset, size], here and in Triton."""
    used = blocks[:, : cache.heads.planes * cache.block_size * size]
    return used.unflatten(1, (cache.heads.kv, -1, cache.block_size, size)).permute(0, 3, 1, 2, 4)
