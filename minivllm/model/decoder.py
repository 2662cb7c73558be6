"""The one decoder. Families differ in their spec and weights, never in this code."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from minivllm.model.spec import ModelSpec
from minivllm_kernels.interface import QKV, Backend, Batch, KVCache, Linear, Norm


@dataclass(frozen=True)
class Layer:
    qkv: QKV
    attention_out: Linear
    mlp_norm: Norm
    mlp_in: Linear
    mlp_out: Linear

    @property
    def linears(self) -> dict[str, Linear]:
        """By the places that `ModelSpec.matrices` names."""
        rest = {"attention_out": self.attention_out, "mlp_in": self.mlp_in, "mlp_out": self.mlp_out}
        return {"qkv": self.qkv.linear} | rest


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    ops: Backend
    embedding: Linear
    position_embedding: Linear | None
    layers: list[Layer]
    final_norm: Norm
    head: Linear

    @property
    def weight_bytes(self) -> int:
        tables = [self.embedding, self.position_embedding, self.head]
        linears = [*tables, *(one for layer in self.layers for one in layer.linears.values())]
        return sum({id(one): one.nbytes for one in linears if one}.values())

    def forward(self, batch: Batch, caches: list[KVCache], rows: list[int] | None = None) -> Tensor:
        """The residual stream after the last layer, or some rows of it. Writes KV on the way."""
        return self.through_layers(self.embed(batch), batch, caches, rows)

    def embed(self, batch: Batch) -> Tensor:
        hidden = self.ops.embed(batch.token_ids, self.embedding)
        if self.position_embedding:
            self.ops.embed(batch.positions, self.position_embedding, add_to=hidden)
        return hidden

    def through_layers(
        self, hidden: Tensor, batch: Batch, caches: list[KVCache], rows: list[int] | None = None
    ) -> Tensor:
        ops, spec = self.ops, self.spec
        for layer, cache in zip(self.layers, caches, strict=True):
            queries = ops.norm_qkv(hidden, layer.qkv, cache, batch)
            attended = ops.attention(queries, cache, batch, spec.attention_scale)
            if rows is not None and layer is self.layers[-1]:  # Nothing reads the others now.
                hidden, attended = ops.take_rows(hidden, rows), ops.take_rows(attended, rows)
            self.after_attention(layer, hidden, attended)
        return hidden

    def after_attention(self, layer: Layer, hidden: Tensor, attended: Tensor) -> None:
        ops = self.ops
        normed = ops.add_norm(hidden, ops.project(attended, layer.attention_out), layer.mlp_norm)
        activated = ops.project_activate(normed, layer.mlp_in, self.spec.activation)
        ops.project(activated, layer.mlp_out, add_to=hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 logits for some rows of the residual stream."""
        return self.ops.project(self.ops.add_norm(hidden, None, self.final_norm), self.head).float()
