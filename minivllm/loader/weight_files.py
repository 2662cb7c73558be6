"""Reads tensors by key, from a safetensors file or from one that torch.save wrote."""

import math
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.utils.files import refuse_lfs_pointer

_SAFETENSORS_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}

Entries = dict[str, tuple[torch.dtype | None, int]]  # Each tensor's dtype and number of elements.


class SafetensorsFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def entries(self) -> Entries:
        with self._open() as file:
            headers = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            return {
                key: (_SAFETENSORS_DTYPES.get(header.get_dtype()), math.prod(header.get_shape()))
                for key, header in headers.items()
            }

    def tensor(self, key: str) -> Tensor:
        # The file is opened for each tensor, since its pages count as resident while it is mapped.
        with self._open() as file:
            return file.get_tensor(key)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with safe_open(self.path, framework="pt") as file:
                yield file
        except SafetensorError as error:
            raise _damaged(self.path, error) from error


class TorchFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            # With weights_only, the file's pickle can build tensors and nothing else.
            content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            self._tensors = {k: value for k, value in content.items() if isinstance(value, Tensor)}
        except pickle.UnpicklingError as error:
            raise InputError(
                f"{path} is damaged, or holds more than tensors and would run code. "
                "Get the model as safetensors."
            ) from error
        except (RuntimeError, EOFError, OSError, AttributeError, LookupError) as error:
            raise _damaged(path, error) from error

    def entries(self) -> Entries:
        return {key: (tensor.dtype, tensor.numel()) for key, tensor in self._tensors.items()}

    def tensor(self, key: str) -> Tensor:
        return self._tensors[key].detach()


class WeightFile(Protocol):
    path: Path

    def entries(self) -> Entries: ...

    def tensor(self, key: str) -> Tensor: ...


def open_weight_files(checkpoint: Checkpoint) -> list[WeightFile]:
    if checkpoint.gguf:
        from minivllm.loader.gguf.tensors import GgufTensors

        return [GgufTensors(checkpoint.gguf)]
    return [open_weight_file(path) for path in checkpoint.weight_files()]


def open_weight_file(path: Path) -> WeightFile:
    refuse_lfs_pointer(path)
    return TorchFile(path) if path.suffix in (".bin", ".pt") else SafetensorsFile(path)


def _damaged(path: Path, error: Exception) -> InputError:
    cause = str(error).partition(". ")[0][:120]
    return InputError(f"{path} is truncated or damaged ({cause}). Delete it and fetch it again.")
