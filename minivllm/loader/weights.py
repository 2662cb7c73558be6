"""Where tensors come from: a checkpoint's files, or a random generator."""

from collections import Counter
from typing import Protocol

import torch
from torch import Tensor

from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.layouts import Reader
from minivllm.loader.weight_files import WeightFile, open_weight_file
from minivllm_kernels.quantised import FP8, Quantised, Region

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
CACHE_DTYPES = DTYPES | {"int8": torch.int8, "fp8": FP8}


class Weights(Protocol):
    dtype: torch.dtype  # The type that most parameters are stored in.

    def holds(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> Tensor: ...

    def quantised(
        self, module: str, outputs: int, inputs: int, region: Region | None = None
    ) -> Quantised | None:
        """None for a matrix that is stored plain."""


def dtype_name(dtype: torch.dtype) -> str:
    return next(name for name, one in CACHE_DTYPES.items() if one == dtype)


class StoredWeights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._places: dict[str, tuple[WeightFile, str]] = {}
        parameters: Counter[torch.dtype | None] = Counter()
        for file in map(open_weight_file, checkpoint.weight_files()):
            for key, (dtype, count) in file.entries().items():
                self._places[checkpoint.spec.names.without_root(key)] = file, key
                parameters[dtype] += count
        self.dtype = max(DTYPES.values(), key=parameters.__getitem__)
        self._folder, self._scheme = checkpoint.folder, checkpoint.stored_scheme

    def holds(self, name: str) -> bool:
        return name in self._places

    def keys(self) -> dict[str, str]:
        """Each name, and the key that it has in the files."""
        return {name: key for name, (_, key) in self._places.items()}

    def read(self, name: str, *shape: int) -> Tensor:
        tensor = self.tensor(name, shape)
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise InputError(
                f"{name} in {self._folder} is {tensor.dtype}, with no scales that config.json's "
                "quantization_config accounts for. Use the original."
            )
        return tensor

    def quantised(
        self, module: str, outputs: int, inputs: int, region: Region | None = None
    ) -> Quantised | None:
        return (
            Reader(self, self._scheme, module, outputs, inputs, region).read()
            if self._scheme
            else None
        )

    def tensor(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        if name not in self._places:
            if any(key.endswith("experts.gate_up_proj") for key in self._places):
                raise InputError(
                    f"The checkpoint in {self._folder} has each layer's experts in one tensor. "
                    "Save it again with transformers' default, save_original_format=True."
                )
            raise InputError(
                f"The checkpoint in {self._folder} lacks the weight {name}. "
                "Check that config.json belongs to it."
            )
        file, key = self._places[name]
        tensor = file.tensor(key)
        if shape is not None and tensor.shape != shape:
            raise InputError(
                f"{key} in {file.path} has shape {tuple(tensor.shape)}; "
                f"config.json implies {shape}. Check that the two belong together."
            )
        return tensor


class DummyWeights:
    """Random, and scaled so that activations stay finite: zeros would run unrealistically fast."""

    def __init__(self, dtype: torch.dtype, seed: int, device: torch.device) -> None:
        self.dtype = dtype
        self._generator = torch.Generator(device).manual_seed(seed % 2**64)

    def holds(self, name: str) -> bool:
        return False

    def quantised(
        self, module: str, outputs: int, inputs: int, region: Region | None = None
    ) -> Quantised | None:
        return None

    def read(self, name: str, *shape: int) -> Tensor:
        tensor = torch.empty(shape, dtype=self.dtype, device=self._generator.device)
        if len(shape) == 1 and name.endswith(".weight"):
            return tensor.fill_(1)
        return tensor.uniform_(-0.03, 0.03, generator=self._generator)
