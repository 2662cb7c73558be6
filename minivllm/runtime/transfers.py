"""Copies whole blocks: inside the pool for forks, and to and from swap."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from minivllm.core.step import Moves, Transfers
from minivllm.errors import InputError
from minivllm.utils import host
from minivllm.utils.files import cache_folder
from minivllm.utils.units import format_size
from minivllm_kernels.interface import KVCache
from minivllm_kernels.memory import whole_pool

MAX_RUN_BYTES = 32 << 20  # Of the buffer that a run of blocks passes through.
_LOWER = "Lower --swap-space; a bare number is GiB."


class SwapSpace(Protocol):
    """Slots lie end to end, so one call moves a run of them. `data` is [slots, bytes]."""

    def write(self, slot: int, data: Tensor) -> None: ...

    def read(self, slot: int, data: Tensor) -> None: ...


class HostSwap:
    """For a GPU. Copies are queued on its stream, in order with the kernels."""

    def __init__(self, slots: int, block_bytes: int) -> None:
        size = 1 << (slots * block_bytes - 1).bit_length()  # torch pins a power of two.
        if size > (free := host.available_memory()):
            raise MemoryError(
                f"Swap needs {format_size(size)} and the host has {format_size(free)}. {_LOWER}"
            )
        pinned = torch.cuda.is_available()
        self._slots = torch.empty(slots, block_bytes, dtype=torch.uint8, pin_memory=pinned)

    def write(self, slot: int, data: Tensor) -> None:
        self._slots[slot : slot + len(data)].copy_(data, non_blocking=True)

    def read(self, slot: int, data: Tensor) -> None:
        data.copy_(self._slots[slot : slot + len(data)], non_blocking=True)


class FileSwap:
    """For a CPU. The file has no name, so it goes when the process does."""

    def __init__(self, slots: int, block_bytes: int, folder: str | None) -> None:
        self._block_bytes, size = block_bytes, slots * block_bytes
        try:
            place = Path(folder).expanduser() if folder else cache_folder("swap")
            if size > (free := shutil.disk_usage(place).free):
                raise MemoryError(
                    f"Swap needs {format_size(size)} and {place} has {format_size(free)}. {_LOWER}"
                )
            self._file = tempfile.TemporaryFile(dir=place)  # noqa: SIM115
            if hasattr(os, "posix_fallocate"):  # So that a full disk cannot fail a step.
                os.posix_fallocate(self._file.fileno(), 0, size)
        except OSError as error:
            raise InputError(
                f"Cannot make a swap file in {folder or 'the cache folder'}: {error.strerror}. "
                "Choose another --swap-dir."
            ) from error

    def write(self, slot: int, data: Tensor) -> None:
        self._file.seek(slot * self._block_bytes)
        self._file.write(data.numpy().data)

    def read(self, slot: int, data: Tensor) -> None:
        self._file.seek(slot * self._block_bytes)
        if self._file.readinto(data.numpy().data) != data.nbytes:
            raise OSError("the swap file is shorter than what was written to it")


class BlockMover:
    def __init__(self, caches: list[KVCache], swap: SwapSpace | None) -> None:
        self._swap = swap
        pool = whole_pool(caches).transpose(0, 1)  # [block, layer, byte]
        self._device, self._block_bytes = pool.device, pool[0].numel()
        # On a CPU, torch would wake its own thread pool for each copy.
        self._pool: Any = pool.numpy() if pool.is_cpu else pool

    def apply(self, transfers: Transfers) -> None:
        for slot, blocks in self._runs(transfers.stores):
            assert self._swap
            self._swap.write(slot, self._gather(blocks))
        if transfers.copies:
            sources, targets = map(list, zip(*transfers.copies, strict=True))
            self._pool[targets] = self._pool[sources]
        for slot, blocks in self._runs(transfers.loads):
            assert self._swap
            data = torch.empty(
                len(blocks), self._block_bytes, dtype=torch.uint8, device=self._device
            )
            self._swap.read(slot, data)
            shaped = data.view(len(blocks), *self._pool.shape[1:])
            self._pool[blocks] = shaped.numpy() if data.is_cpu else shaped

    def read(self, blocks: list[int]) -> list[bytes]:
        return [self._gather([block]).cpu().numpy().tobytes() for block in blocks]

    def write(self, blocks: list[int], contents: list[bytes]) -> None:
        for block, content in zip(blocks, contents, strict=True):
            data = np.frombuffer(content, np.uint8).reshape(self._pool.shape[1:])
            self._pool[block] = data if self._device.type == "cpu" else torch.tensor(data)

    def _gather(self, blocks: list[int]) -> Tensor:
        return torch.as_tensor(self._pool[blocks].reshape(len(blocks), -1)).contiguous()

    def _runs(self, moves: Moves) -> Iterator[tuple[int, list[int]]]:
        """The first slot and the blocks of each run of neighbouring slots."""
        longest = max(1, MAX_RUN_BYTES // self._block_bytes)
        for _, numbered in groupby(enumerate(moves), lambda pair: pair[1][0] - pair[0]):
            run = [move for _, move in numbered]
            for start in range(0, len(run), longest):
                yield run[start][0], [block for _, block in run[start : start + longest]]
