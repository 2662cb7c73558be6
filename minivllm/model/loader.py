"""Builds a decoder: read, stack and pack, one matrix at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from minivllm.model.decoder import Decoder, Layer
from minivllm.model.rope import rope_table
from minivllm.model.spec import ModelSpec
from minivllm.model.weights import Weights
from minivllm_kernels.interface import QKV, Backend, Linear, Norm


@dataclass(frozen=True)
class Loader:
    spec: ModelSpec
    weights: Weights
    ops: Backend
    dtype: torch.dtype

    def load(self, max_len: int, progress: Callable[[int, int], None]) -> Decoder:
        spec, names = self.spec, self.spec.names
        rope = positions = None
        if spec.rope:
            rope = rope_table(spec.rope, spec.heads.size, max_len).to(self.ops.device)
        else:
            positions = self._table(names.position_embedding, spec.max_positions)
        # The largest go first, while there is least in memory beside their passing copies.
        embedding = self._table(names.embedding, spec.vocab_size)
        head = embedding if self._is_tied() else self._table(names.head, spec.vocab_size)
        layers = []
        for index in range(spec.num_layers):
            layers.append(self._layer(names.layer.format(index), rope))
            progress(index + 1, spec.num_layers)
        final_norm = self._norm(names.final_norm, spec.hidden_size)
        return Decoder(spec, self.ops, embedding, positions, layers, final_norm, head)

    def _is_tied(self) -> bool:
        """Like transformers, trusts a stored head that differs over a config that says tied."""
        head, embedding = self.spec.names.head + ".weight", self.spec.names.embedding + ".weight"
        if not (self.spec.tied and self.weights.holds(head)):
            return self.spec.tied
        shape = self.spec.vocab_size, self.spec.hidden_size
        return self._read(head, *shape).equal(self._read(embedding, *shape))

    def _layer(self, prefix: str, rope: Tensor | None) -> Layer:
        spec, names, heads = self.spec, self.spec.names, self.spec.heads
        hidden, attended, kv = spec.hidden_size, heads.query * heads.size, heads.kv * heads.size
        mlp_rows = [spec.mlp_size] * (1 + spec.gated)
        qkv = QKV(
            self._norm(prefix + names.attention_norm, hidden),
            self._linear(prefix, names.qkv, [attended, kv, kv], hidden, spec.qkv_bias),
            self._norm(prefix + names.query_norm, heads.size) if spec.qk_norm else None,
            self._norm(prefix + names.key_norm, heads.size) if spec.qk_norm else None,
            rope,
        )
        return Layer(
            qkv,
            self._linear(prefix, [names.attention_out], [hidden], attended, spec.out_bias),
            self._norm(prefix + names.mlp_norm, hidden),
            self._linear(prefix, names.mlp_in, mlp_rows, hidden, spec.mlp_bias, spec.gated),
            self._linear(prefix, [names.mlp_out], [hidden], spec.mlp_size, spec.mlp_bias),
        )

    def _linear(
        self,
        prefix: str,
        names: Sequence[str],
        outputs: list[int],
        inputs: int,
        has_bias: bool,
        gated: bool = False,
    ) -> Linear:
        if len(names) == 1:  # Stored already stacked.
            outputs = [sum(outputs)]
        parts = [(prefix + name, rows) for name, rows in zip(names, outputs, strict=True)]
        if self.spec.names.transposed:
            matrices = [self._read(name + ".weight", inputs, rows).T for name, rows in parts]
        else:
            matrices = [self._read(name + ".weight", rows, inputs) for name, rows in parts]
        biases = [self._read(name + ".bias", rows) for name, rows in parts if has_bias]
        return self.ops.pack_linear(_stack(matrices), _stack(biases) if biases else None, gated)

    def _table(self, name: str, rows: int) -> Linear:
        return self.ops.pack_linear(self._read(name + ".weight", rows, self.spec.hidden_size), None)

    def _norm(self, name: str, width: int) -> Norm:
        bias = self._read(name + ".bias", width) if self.spec.layer_norm else None
        return self.ops.pack_norm(self._read(name + ".weight", width), bias, self.spec.norm_eps)

    def _read(self, name: str, *shape: int) -> Tensor:
        return self.weights.read(name, *shape).to(self.dtype)


def _stack(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
