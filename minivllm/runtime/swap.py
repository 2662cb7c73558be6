"""Where swapped blocks are kept: host memory for a GPU, and a file for a CPU."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from minivllm.errors import InputError
from minivllm.utils import host
from minivllm.utils.files import cache_folder
from minivllm.utils.units import format_size


class SwapSpace(Protocol):
    """Slots lie end to end, so one call copies a run of them. `data` is [slots, bytes]."""

    def write(self, slot: int, data: Tensor) -> None: ...

    def read(self, slot: int, data: Tensor) -> None: ...


class HostSwap:
    """Copies are queued on the GPU's stream, in order with the kernels."""

    def __init__(self, num_slots: int, block_bytes: int) -> None:
        size = 1 << (num_slots * block_bytes - 1).bit_length()  # torch pins a power of two.
        _check_fits(size, host.available_memory(), "the host")
        pinned = torch.cuda.is_available()
        self._slots = torch.empty(num_slots, block_bytes, dtype=torch.uint8, pin_memory=pinned)

    def write(self, slot: int, data: Tensor) -> None:
        self._slots[slot : slot + len(data)].copy_(data, non_blocking=True)

    def read(self, slot: int, data: Tensor) -> None:
        data.copy_(self._slots[slot : slot + len(data)], non_blocking=True)


class FileSwap:
    """The file has no name, so it goes when the process does."""

    def __init__(self, num_slots: int, block_bytes: int, swap_dir: str | None) -> None:
        self._block_bytes = block_bytes
        size = num_slots * block_bytes
        try:
            folder = Path(swap_dir).expanduser() if swap_dir else cache_folder("swap")
            _check_fits(size, shutil.disk_usage(folder).free, str(folder))
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            if hasattr(os, "posix_fallocate"):  # A full disk must not fail a later step.
                os.posix_fallocate(self._file.fileno(), 0, size)
        except OSError as error:
            raise InputError(
                f"Cannot make a swap file in {swap_dir or 'the cache folder'}: {error.strerror}. "
                "Choose another --swap-dir."
            ) from error

    def write(self, slot: int, data: Tensor) -> None:
        self._file.seek(slot * self._block_bytes)
        self._file.write(data.numpy().data)

    def read(self, slot: int, data: Tensor) -> None:
        self._file.seek(slot * self._block_bytes)
        if self._file.readinto(data.numpy().data) != data.nbytes:
            raise OSError("the swap file is shorter than what was written to it")


def _check_fits(size: int, free: int, place: str) -> None:
    if size > free:
        raise MemoryError(
            f"Swap needs {format_size(size)} and {place} has {format_size(free)}. "
            "Lower --swap-space; a bare number is GiB."
        )
