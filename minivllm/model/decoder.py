"""The one decoder. Families differ in their spec and weights, never in this code."""

from dataclasses import dataclass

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
    router: Router | None  # With one, the MLP's two matrices hold every expert's.
    mlp_in: Linear
    mlp_out: Linear
    mlp_out_norm: Norm | None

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

    @property
    def sums_are_partial(self) -> bool:
        """Whether other ranks hold some of the inputs of what a layer adds to the stream."""
        return False

    def forward(
        self,
        batch: Batch,
        caches: list[KVCache],
        rows: list[int] | None = None,
        hidden: Tensor | None = None,
    ) -> Tensor:
        """The residual stream after the last layer, or some rows of it. Writes KV on the way.

        It starts from `hidden`, which it changes, if that is given.
        """
        ops, scale = self.ops, self.spec.attention_scale
        hidden = self.embed(batch) if hidden is None else hidden
        for layer, cache in zip(self.layers, caches, strict=True):
            queries = ops.norm_qkv(hidden, layer.qkv, cache, batch)
            attended = ops.attention(queries, cache, batch, scale, layer.window)
            if rows is not None and layer is self.layers[-1]:  # Nothing reads the others now.
                hidden, attended = ops.take_rows(hidden, rows), ops.take_rows(attended, rows)
            self.after_attention(layer, hidden, attended)
        return hidden

    def embed(self, batch: Batch) -> Tensor:
        hidden = self.ops.embed(batch.token_ids, self.embedding, scale=self.spec.embedding_scale)
        if self.position_embedding:
            self.ops.embed(batch.positions, self.position_embedding, add_to=hidden)
        return hidden

    def after_attention(self, layer: Layer, hidden: Tensor, attended: Tensor) -> None:
        ops, activation = self.ops, self.spec.activation
        update = self.finish(ops.project(attended, layer.attention_out), layer.attention_out_norm)
        normed = ops.add_norm(hidden, update, layer.mlp_norm)
        if layer.router:
            update = ops.experts(normed, layer.router, layer.mlp_in, layer.mlp_out, activation)
        else:
            activated = ops.project_activate(normed, layer.mlp_in, activation)
            if not (layer.mlp_out_norm or self.sums_are_partial):  # The product can add itself.
                ops.project(activated, layer.mlp_out, add_to=hidden)
                return
            update = ops.project(activated, layer.mlp_out)
        ops.add(hidden, self.finish(update, layer.mlp_out_norm))

    def finish(self, update: Tensor, norm: Norm | None) -> Tensor:
        """What half a layer adds to the residual stream."""
        return self.ops.add_norm(update, None, norm) if norm else update

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 logits for some rows of the residual stream."""
        return self.ops.project(self.ops.add_norm(hidden, None, self.final_norm), self.head).float()
