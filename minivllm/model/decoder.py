"""The one decoder. Model families differ in their spec and weights, never in this code."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from torch import Tensor

from minivllm.model.spec import ModelSpec
from minivllm_kernels.interface import QKV, Backend, Batch, KVCache, Linear, Norm, Router


@dataclass(frozen=True)
class Layer:
    qkv: QKV
    window: int | None
    attention_out: Linear
    attention_out_norm: Norm | None
    mlp_norm: Norm
    router: Router | None  # If it is set, `mlp_in` and `mlp_out` hold every expert's matrices.
    mlp_in: Linear
    mlp_out: Linear
    mlp_out_norm: Norm | None

    @property
    def linears(self) -> dict[str, Linear]:
        """The layer's matrices, under the keys of `ModelSpec.matrices`."""
        return {
            "qkv": self.qkv.linear,
            "attention_out": self.attention_out,
            "mlp_in": self.mlp_in,
            "mlp_out": self.mlp_out,
        }


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    ops: Backend
    embedding: Linear
    position_embedding: Linear | None
    layers: list[Layer]
    final_norm: Norm
    head: Linear

    def forward(
        self,
        batches: Sequence[Batch],
        caches: Sequence[KVCache],
        rows: list[int] | None = None,
        embeddings: Tensor | None = None,
    ) -> Tensor:
        """Runs each layer on its batch and its cache, and returns these rows or all.

        Given `embeddings`, it starts from them and overwrites them.
        """
        ops = self.ops
        hidden = self.embed(batches[0]) if embeddings is None else embeddings  # [tokens, hidden]
        for layer, batch, cache in zip(self.layers, batches, caches, strict=True):
            queries = ops.norm_qkv(hidden, layer.qkv, cache, batch)  # It writes keys and values.
            attended = ops.attention(queries, cache, batch, self.spec.attention_scale, layer.window)
            if rows is not None and layer is self.layers[-1]:  # Nothing reads the other rows now.
                hidden = ops.take_rows(hidden, rows)
                attended = ops.take_rows(attended, rows)
            self.after_attention(layer, hidden, attended)
        return hidden

    def embed(self, batch: Batch) -> Tensor:
        hidden = self.ops.embed(batch.token_ids, self.embedding, scale=self.spec.embedding_scale)
        if self.position_embedding:
            self.ops.embed(batch.positions, self.position_embedding, add_to=hidden)
        return hidden

    def after_attention(self, layer: Layer, hidden: Tensor, attended: Tensor) -> None:
        """Adds the attention's output, and then the MLP's, to `hidden` in place."""
        ops = self.ops
        update = ops.project(attended, layer.attention_out)
        update = self.finish_update(update, layer.attention_out_norm)
        normed = ops.add_norm(hidden, update, layer.mlp_norm)
        activation = self.spec.activation
        if layer.router:
            update = ops.experts(normed, layer.router, layer.mlp_in, layer.mlp_out, activation)
        else:
            activated = ops.project_activate(normed, layer.mlp_in, activation)
            if not (layer.mlp_out_norm or self.needs_all_reduce):
                ops.project(activated, layer.mlp_out, add_to=hidden)  # The matmul does the add.
                return
            update = ops.project(activated, layer.mlp_out)
        ops.add(hidden, self.finish_update(update, layer.mlp_out_norm))

    def finish_update(self, update: Tensor, norm: Norm | None) -> Tensor:
        """The last step before an update joins the residual stream. A shard all-reduces here."""
        return self.ops.add_norm(update, None, norm) if norm else update

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] to float32 [rows, vocabulary]."""
        return self.ops.project(self.ops.add_norm(hidden, None, self.final_norm), self.head).float()

    @property
    def needs_all_reduce(self) -> bool:
        return False

    @property
    def weight_bytes(self) -> int:
        linears = [self.embedding, self.position_embedding, self.head, *self._layer_linears]
        distinct = {id(linear): linear for linear in linears if linear}  # The head may be tied.
        return sum(linear.nbytes for linear in distinct.values())

    @property
    def weight_itemsizes(self) -> tuple[float, float]:
        """Bytes for one weight, with its share of the scales: in the layers, and in the head."""
        layer_bytes = sum(linear.essential_bytes for linear in self._layer_linears)
        head_parameters = self.spec.vocab_size * self.spec.hidden_size
        return layer_bytes / self.spec.layer_parameters, self.head.essential_bytes / head_parameters

    @property
    def _layer_linears(self) -> list[Linear]:
        return [linear for layer in self.layers for linear in layer.linears.values()]

    def as_fields(self) -> dict[str, Any]:
        """The arguments that make a subclass on the same weights."""
        return {field.name: getattr(self, field.name) for field in fields(Decoder)}
