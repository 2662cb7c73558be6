"""Where tensors come from: a checkpoint's files, or a random generator."""

from collections import Counter
from typing import Any, Protocol

import torch
from torch import Tensor

from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.fused_experts import locate_expert
from minivllm.loader.layouts import MatrixReader
from minivllm.loader.weight_files import WeightFile, open_weight_files
from minivllm_kernels.ggml import BlockMatrix
from minivllm_kernels.quantised import FP8, Quantised, Region

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
CACHE_DTYPES = DTYPES | {"int8": torch.int8, "fp8": FP8}


class Weights(Protocol):
    dtype: torch.dtype  # The type that most parameters are stored in.

    def holds(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> Tensor: ...

    def quantised(
        self, module: str, outputs: int, inputs: int, region: Region | None = None
    ) -> Quantised | BlockMatrix | None:
        """Returns None for a matrix that is not stored quantised."""


def dtype_name(dtype: torch.dtype) -> str:
    return next(name for name in CACHE_DTYPES if CACHE_DTYPES[name] == dtype)


class StoredWeights:
    """A checkpoint's tensors. A tensor's name is its key in the files, less the model's root."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._locations: dict[str, tuple[WeightFile, str]] = {}
        num_params: Counter[torch.dtype | None] = Counter()
        names = checkpoint.spec.names
        self.tower_parameters = 0  # Those for vision or audio, which `spec.parameters` leaves out.
        for file in open_weight_files(checkpoint):
            for key, (dtype, count) in file.entries().items():
                name = names.without_root(key)
                self._locations[name] = file, key
                self.tower_parameters += 0 if names.is_text(name) else count
                num_params[dtype] += count
        self.dtype = max(DTYPES.values(), key=lambda dtype: num_params[dtype])
        self._folder = checkpoint.path
        self._scheme = checkpoint.stored_scheme
        self._gguf = checkpoint.gguf
        self._interleaved = checkpoint.spec.names.interleaved_experts

    def holds(self, name: str) -> bool:
        return name in self._locations

    def keys(self) -> dict[str, str]:
        """Maps each name to its key."""
        return {name: key for name, (_, key) in self._locations.items()}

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
    ) -> Quantised | BlockMatrix | None:
        if not self._scheme:
            return None
        if self._scheme.layout == "gguf":
            file: Any
            file, key = self._locations.get(module + ".weight", (None, ""))
            return file.blocks(key, (outputs, inputs), region) if file else None
        region = region or Region([range(outputs)], range(inputs))
        if self._scheme.layout == "mxfp4":
            return self._mxfp4(module, (outputs, inputs), region)
        return MatrixReader(self, self._scheme, module, outputs, inputs, region).read()

    def tensor(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        if name in self._locations:
            file, key = self._locations[name]
            tensor, source = file.tensor(key), f"{key} in {file.path}"
            if self._gguf and shape is not None and tensor.shape != shape:
                raise self._gguf.misshapen(key, shape)
        elif self._gguf:
            raise self._gguf.lacks(name)
        else:
            tensor, source = self._fused_expert(name), f"{name} in {self._folder}"
        if shape is not None:
            _check_shape(source, tuple(tensor.shape), shape)
        return tensor

    def _fused_expert(self, name: str) -> Tensor:
        module, _, kind = name.rpartition(".")
        expert = locate_expert(module, self._interleaved)
        suffix = {"weight": "", "bias": "_bias"}.get(kind)
        if expert and suffix is not None and self.holds(expert.tensor + suffix):
            return expert.take(self.tensor, suffix)
        if ".experts." in name and any(key.endswith("gate_up_proj") for key in self._locations):
            raise InputError(
                f"The checkpoint in {self._folder} has each layer's experts in one tensor. "
                "Save it again with transformers' default, save_original_format=True."
            )
        raise InputError(
            f"The checkpoint in {self._folder} lacks the weight {name}. "
            "Check that config.json belongs to it."
        )

    def _mxfp4(self, module: str, shape: tuple[int, int], region: Region) -> BlockMatrix | None:
        """Only the experts of such a checkpoint are quantised."""
        expert = locate_expert(module, self._interleaved)
        if not (expert and self.holds(expert.tensor + "_blocks")):
            return None
        blocks, scales = (expert.take(self.tensor, suffix) for suffix in ("_blocks", "_scales"))
        matrix = BlockMatrix.from_mxfp4(blocks, scales)
        _check_shape(f"{module} in {self._folder}", (len(matrix.data), matrix.inputs), shape)
        return matrix.take(*region)


def _check_shape(source: str, stored: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if stored != expected:
        raise InputError(
            f"{source} has shape {stored}; config.json implies {expected}. "
            "Check that the two belong together."
        )


class DummyWeights:
    """Small random weights, which keep activations finite. Zeros would run unrealistically fast."""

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
            return tensor.fill_(1)  # A norm's weight.
        return tensor.uniform_(-0.03, 0.03, generator=self._generator)
