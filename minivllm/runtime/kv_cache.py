"""One rank's KV memory, and the copies of whole blocks within it and to and from it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import torch

from minivllm.cache_spec import CacheLayout
from minivllm.core.executor import GroupBlocks
from minivllm.core.step import NULL_BLOCK, BlockPairs, BlockTransfers
from minivllm.runtime.swap import SwapSpace
from minivllm_kernels.interface import Backend
from minivllm_kernels.memory import whole_pool
from minivllm_kernels.operands import KVCache, StateCache

MAX_RUN_BYTES = 32 << 20  # Swapped blocks pass through a buffer of at most this size.


class KVMemory:
    """The pool is [part, block, byte], where a part is one layer's share of a block, or a few's.

    Layers of different groups share a part. They never meet, since a block is in one group at a
    time.
    """

    def __init__(
        self,
        ops: Backend,
        layout: CacheLayout,
        num_blocks: int,
        dtype: torch.dtype,
        swap: SwapSpace | None = None,
    ) -> None:
        parts = ops.allocate_cache(
            layout.parts_per_block, num_blocks, layout.block_size, layout.widest_heads, dtype
        )
        self.layout = layout
        self.caches = [
            _layer_cache(layout, layer, parts) for layer in range(len(layout.placements))
        ]
        # The group and part of each piece of a stored value. Several layers may share a part.
        self._stored_parts = list(dict.fromkeys(place[:2] for place in layout.placements))
        self._swap = swap
        self._device = ops.device
        self.pool = whole_pool(parts)
        blocks = self.pool.transpose(0, 1)  # [block, part, byte]
        # On a CPU, torch would wake its own thread pool for each copy, and NumPy does not.
        self._blocks: Any = blocks.numpy() if blocks.is_cpu else blocks

    @property
    def stored_block_bytes(self) -> int:
        return len(self._stored_parts) * self.layout.part_bytes

    def transfer(self, transfers: BlockTransfers) -> None:
        for slot, blocks in self._runs(transfers.swap_out):
            assert self._swap
            self._swap.write(slot, torch.as_tensor(self._blocks[blocks]).contiguous().flatten(1))
        if transfers.copies:
            sources = [source for source, _ in transfers.copies]
            targets = [target for _, target in transfers.copies]
            self._blocks[targets] = self._blocks[sources]
        for slot, blocks in self._runs(transfers.swap_in):
            assert self._swap
            shape = len(blocks), *self._blocks.shape[1:]
            data = torch.empty(shape, dtype=torch.uint8, device=self._device)
            self._swap.read(slot, data.flatten(1))
            self._blocks[blocks] = data.numpy() if data.is_cpu else data

    def read(self, runs: Sequence[GroupBlocks]) -> list[bytes]:
        """Each value has the layers in the model's order, however they are grouped."""
        values = []
        for group_blocks in runs:
            _, blocks, parts = self._locate(group_blocks)
            values.append(torch.as_tensor(self._blocks[blocks, parts]).cpu().numpy().tobytes())
        return values

    def write(self, runs: Sequence[GroupBlocks], values: Sequence[bytes]) -> None:
        for group_blocks, value in zip(runs, values, strict=True):
            layers, blocks, parts = self._locate(group_blocks)
            data = np.frombuffer(value, np.uint8).reshape(len(self._stored_parts), -1)[layers]
            on_cpu = self._device.type == "cpu"
            self._blocks[blocks, parts] = data if on_cpu else torch.tensor(data).to(self._device)

    def _locate(self, group_blocks: GroupBlocks) -> list[list[int]]:
        """The layers that have a block among these, with each one's block and its part of that."""
        places = [
            (layer, group_blocks[group], part)
            for layer, (group, part) in enumerate(self._stored_parts)
            if group_blocks[group] != NULL_BLOCK
        ]
        return [[place[column] for place in places] for column in range(3)]

    def _runs(self, pairs: BlockPairs) -> Iterator[tuple[int, list[int]]]:
        """Each run of consecutive swap slots, which one call copies: its first, and the blocks."""
        max_len = max(1, MAX_RUN_BYTES // self.layout.block_bytes)
        # Along such a run, a slot's number less its index in the list is constant.
        for _, run in groupby(enumerate(pairs), key=lambda item: item[1][0] - item[0]):
            slots, blocks = zip(*(pair for _, pair in run), strict=True)
            for start in range(0, len(slots), max_len):
                yield slots[start], list(blocks[start : start + max_len])


def _layer_cache(layout: CacheLayout, layer: int, parts: list[KVCache]) -> KVCache | StateCache:
    group, index, offset = layout.placements[layer]
    part = parts[index]
    if group == len(layout.groups):
        return StateCache(part.blocks.view(torch.float32), first_page=offset)
    heads = layout.own_heads.get(layer, layout.groups[group].spec.heads)
    own_bytes = part.blocks.view(torch.uint8)[:, offset : offset + layout.layer_bytes(heads)]
    return replace(part, blocks=own_bytes.view(part.blocks.dtype), heads=heads)
