"""Builds a decoder: read, stack, quantise and pack, one matrix at a time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from minivllm.model.decoder import Decoder, Layer
from minivllm.model.rope import rope_table
from minivllm.model.scheme import Scheme
from minivllm.model.spec import Matrix, ModelSpec
from minivllm.model.weights import Weights
from minivllm_kernels.interface import QKV, Backend, Linear, Norm
from minivllm_kernels.quantised import Quantised, round_to_nearest, stack
from minivllm_kernels.shapes import Format


@dataclass(frozen=True)
class Loader:
    spec: ModelSpec
    weights: Weights
    ops: Backend
    dtype: torch.dtype
    rounding: Scheme | None = None  # For weights that come plain.

    def load(self, max_len: int, progress: Callable[[int, int], None]) -> Decoder:
        # The largest go first, while there is least in memory beside their passing copies.
        decoder, rope = self.without_layers(), self.rope(max_len)
        for index in range(self.spec.num_layers):
            decoder.layers.append(self.layer(index, rope))
            progress(index + 1, self.spec.num_layers)
        return decoder

    def rope(self, max_len: int) -> Tensor | None:
        spec = self.spec
        return (
            rope_table(spec.rope, spec.heads.size, max_len).to(self.ops.device)
            if spec.rope
            else None
        )

    def without_layers(self) -> Decoder:
        spec, names = self.spec, self.spec.names
        positions = (
            None if spec.rope else self._table(names.position_embedding, spec.max_positions, None)
        )
        format = self.rounding.table_format if self.rounding else None
        embedding = self._table(names.embedding, spec.vocab_size, format)
        head = embedding if self._is_tied() else self._table(names.head, spec.vocab_size, format)
        final_norm = self._norm(names.final_norm, spec.hidden_size)
        return Decoder(spec, self.ops, embedding, positions, [], final_norm, head)

    def _is_tied(self) -> bool:
        """Like transformers, trusts a stored head that differs over a config that says tied."""
        head, embedding = self.spec.names.head + ".weight", self.spec.names.embedding + ".weight"
        if not (self.spec.tied and self.weights.holds(head)):
            return self.spec.tied
        shape = self.spec.vocab_size, self.spec.hidden_size
        return self._read(head, *shape).equal(self._read(embedding, *shape))

    def layer(self, index: int, rope: Tensor | None) -> Layer:
        spec, names, prefix = self.spec, self.spec.names, self.spec.names.layer.format(index)
        linears = {place: self._linear(prefix, matrix) for place, matrix in spec.matrices.items()}
        qkv = QKV(
            self._norm(prefix + names.attention_norm, spec.hidden_size),
            linears["qkv"],
            self._norm(prefix + names.query_norm, spec.heads.size) if spec.qk_norm else None,
            self._norm(prefix + names.key_norm, spec.heads.size) if spec.qk_norm else None,
            rope,
        )
        mlp_norm = self._norm(prefix + names.mlp_norm, spec.hidden_size)
        return Layer(qkv, linears["attention_out"], mlp_norm, linears["mlp_in"], linears["mlp_out"])

    def _linear(self, prefix: str, matrix: Matrix) -> Linear:
        modules = {prefix + name: rows for name, rows in matrix.modules.items()}
        transposed = self.spec.names.transposed
        parts = [
            self._matrix(name, rows, matrix.inputs, transposed) for name, rows in modules.items()
        ]
        try:
            weight = stack(parts)
        except ValueError as error:
            raise ValueError(f"Cannot load {', '.join(modules)}: {error}.") from None
        if self.rounding and isinstance(weight, Tensor):
            weight = round_to_nearest(weight, self.rounding.format, self.rounding.group)
        bias = None
        if matrix.has_bias:
            bias = torch.cat([self._read(name + ".bias", rows) for name, rows in modules.items()])
        return self.ops.pack(weight, bias, self.dtype, matrix.gated)

    def _table(self, name: str, rows: int, format: Format | None) -> Linear:
        weight = self._matrix(name, rows, self.spec.hidden_size, False)
        if format and isinstance(weight, Tensor):
            weight = round_to_nearest(weight, format)
        return self.ops.pack(weight, None, self.dtype)

    def _matrix(
        self, module: str, outputs: int, inputs: int, transposed: bool
    ) -> Tensor | Quantised:
        if quantised := self.weights.quantised(module, outputs, inputs):
            return quantised
        if transposed:
            return self._read(module + ".weight", inputs, outputs).T
        return self._read(module + ".weight", outputs, inputs)

    def _norm(self, name: str, width: int) -> Norm:
        bias = self._read(name + ".bias", width) if self.spec.layer_norm else None
        return self.ops.pack_norm(self._read(name + ".weight", width), bias, self.spec.norm_eps)

    def _read(self, name: str, *shape: int) -> Tensor:
        return self.weights.read(name, *shape).to(self.dtype)
