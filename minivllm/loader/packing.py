"""Reads, quantises, fuses and packs one matrix or norm at a time."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from minivllm.errors import InputError
from minivllm.loader.scheme import Scheme
from minivllm.loader.weights import Weights
from minivllm.model.layer_spec import Matrix
from minivllm.model.spec import ModelSpec
from minivllm_kernels.ggml import BlockMatrix
from minivllm_kernels.interface import Backend
from minivllm_kernels.operands import Linear, Norm
from minivllm_kernels.quantised import Quantised, concat_rows


@dataclass(frozen=True)
class Packer:
    spec: ModelSpec
    weights: Weights
    ops: Backend
    dtype: torch.dtype
    rounding: Scheme | None = None  # How to quantise, as they load, weights that are not yet.

    def linear(self, prefix: str, matrix: Matrix, may_round: bool = True) -> Linear:
        modules = {prefix + name: rows for name, rows in matrix.modules.items()}
        weights = []
        for module, rows in modules.items():
            weight = self.matrix(module, rows, matrix.inputs, self.spec.names.transposed)
            if may_round and self.rounding and isinstance(weight, Tensor):
                weight = self.ops.quantise(weight, self.rounding.format, self.rounding.group)
            weights.append(weight)
        try:
            fused = concat_rows(weights)
        except InputError as error:
            raise InputError(f"Cannot load {', '.join(list(modules)[:3])}: {error}.") from None
        bias = None
        if matrix.has_bias:
            read = partial(self.read, widest=self.ops.activation_dtype(self.dtype))
            bias = torch.cat([read(name + ".bias", rows) for name, rows in modules.items()])
        return self.ops.pack_for_layer(fused, bias, self.dtype, matrix.gated, matrix.experts)

    def exact_linear(self, module: str, outputs: int, inputs: int, bias: bool = False) -> Linear:
        """A small matrix that is never quantised at load, since its errors would matter most."""
        biases = self.read_small(module + ".bias", outputs) if bias else None
        if quantised := self.weights.quantised(module, outputs, inputs):
            return self.ops.pack(quantised, biases, self.dtype)
        return self.ops.pack_linear(self.read_small(module + ".weight", outputs, inputs), biases)

    def table(self, module: str, rows: int, width: int) -> Linear:
        """Loads an embedding, or the output head, which has the same shape."""
        weight = self.matrix(module, rows, width)
        if self.rounding and self.rounding.embedding_format and isinstance(weight, Tensor):
            weight = self.ops.quantise(weight, self.rounding.embedding_format, None)
        return self.ops.pack(weight, None, self.dtype)

    def matrix(
        self, module: str, outputs: int, inputs: int, transposed: bool = False
    ) -> Tensor | Quantised | BlockMatrix:
        if quantised := self.weights.quantised(module, outputs, inputs):
            return quantised
        if transposed:
            return self.read(module + ".weight", inputs, outputs).T
        return self.read(module + ".weight", outputs, inputs)

    def norm(self, name: str, width: int, eps: float | None = None) -> Norm:
        weight = self.read(name + ".weight", width, widest=torch.float32)
        if self.spec.norm_offset:  # In 16 bits, the sum would lose most of a small weight.
            weight = weight.float() + self.spec.norm_offset
        bias = None
        if self.spec.layer_norm:
            bias = self.read(name + ".bias", width, widest=torch.float32)
        return self.ops.pack_norm(weight, bias, eps or self.spec.norm_eps)

    def floats(self, name: str, *shape: int) -> Tensor:
        """A few numbers that every back end takes as plain float32."""
        return self.weights.read(name, *shape).to(self.ops.device, torch.float32, copy=True)

    def read_small(self, name: str, *shape: int) -> Tensor:
        """Kernels that multiply in bfloat16 take no float32 matrix."""
        widest = None if self.dtype == torch.bfloat16 else self.ops.activation_dtype(self.dtype)
        return self.read(name, *shape, widest=widest)

    def read(self, name: str, *shape: int, widest: torch.dtype | None = None) -> Tensor:
        """GGUF keeps small tensors in float32 beside narrower ones. They take `widest`."""
        tensor = self.weights.read(name, *shape)
        is_wider = tensor.dtype == torch.float32 != self.weights.dtype
        return tensor.to(widest if widest and is_wider else self.dtype)
