"""The one decoder. Model families differ in their spec and weights, never in this code."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from torch import Tensor

from minivllm.model.layer import Layer
from minivllm.model.mixers import Cache
from minivllm.model.spec import ModelSpec
from minivllm_kernels.interface import Backend
from minivllm_kernels.operands import Batch, Linear, Norm


@dataclass(frozen=True)
class PerLayerEmbedding:
    """Gemma 4 gives each layer an input of its own, from a table and from the token's embedding."""

    table: Linear
    projection: Linear
    norm: Norm
    table_scale: float


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    ops: Backend
    embedding: Linear
    position_embedding: Linear | None
    layers: list[Layer]
    final_norm: Norm | None
    head: Linear
    # These two lead from and to an embedding that is narrower than the residual stream.
    project_in: Linear | None = field(default=None, kw_only=True)
    project_out: Linear | None = field(default=None, kw_only=True)
    per_layer_embedding: PerLayerEmbedding | None = field(default=None, kw_only=True)
    type_embedding: Linear | None = field(default=None, kw_only=True)
    embedding_norm: Norm | None = field(default=None, kw_only=True)
    pooler: Linear | None = field(default=None, kw_only=True)

    def forward(
        self,
        batches: Sequence[Batch],
        caches: Sequence[Cache],
        rows: list[int] | None = None,
        embeddings: Tensor | None = None,
    ) -> Tensor:
        """Runs each layer on its batch and its cache, and returns these rows or all.

        Given `embeddings`, it starts from them and overwrites them. The last layers may read
        others' KV and cache nothing. If their batches hold only `rows`, they skip all other rows.
        """
        ops = self.ops
        hidden = self.embed(batches[0]) if embeddings is None else embeddings  # [tokens, hidden]
        own_inputs = self.per_layer_inputs(hidden, batches[0])
        for index, layer in enumerate(self.layers):
            batch = batches[index]
            if rows and index in self.spec.kv_sources and len(batch.positions) == len(rows):
                hidden, own_inputs = self._take_rows(rows, hidden, own_inputs)
                rows = None
            attended = layer.mixer.forward(ops, hidden, caches[index], batch)
            if rows and layer is self.layers[-1]:  # Nothing reads the other rows now.
                hidden, own_inputs = self._take_rows(rows, hidden, own_inputs)
                attended = ops.take_rows(attended, rows)
            hidden = self.after_attention(layer, hidden, attended)
            self.finish_layer(layer, hidden, own_inputs, index)
        return hidden

    def _take_rows(
        self, rows: list[int], hidden: Tensor, own_inputs: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        take_rows = self.ops.take_rows
        return take_rows(hidden, rows), None if own_inputs is None else take_rows(own_inputs, rows)

    def embed(self, batch: Batch) -> Tensor:
        hidden = self.ops.embed(batch.token_ids, self.embedding, scale=self.spec.embedding_scale)
        if self.project_in:
            hidden = self.ops.project(hidden, self.project_in)
        if self.position_embedding:
            self.ops.embed(batch.positions, self.position_embedding, add_to=hidden)
        return hidden

    def embed_with_types(self, batch: Batch, token_types: Tensor) -> Tensor:
        """An encoder also embeds which text of a pair each token is from, and norms the sum."""
        hidden = self.embed(batch)
        if self.type_embedding:
            self.ops.embed(token_types, self.type_embedding, add_to=hidden)
        norm = self.embedding_norm
        return self.ops.add_norm(hidden, None, norm) if norm else hidden

    def per_layer_inputs(self, embeddings: Tensor, batch: Batch) -> Tensor | None:
        """[tokens, layers * size], for a model that has them."""
        ops, weights = self.ops, self.per_layer_embedding
        if weights is None:
            return None
        projected = ops.project(embeddings, weights.projection)
        normed = ops.add_norm(projected.view(-1, self.spec.per_layer_size), None, weights.norm)
        inputs = ops.embed(batch.token_ids, weights.table, scale=weights.table_scale)
        ops.add(inputs, normed.view(inputs.shape))
        return inputs

    def after_attention(self, layer: Layer, hidden: Tensor, attended: Tensor) -> Tensor:
        """Adds the attention's output, and then the MLP's. It is in place, but for post-norms."""
        ops = self.ops
        update = ops.project(attended, layer.attention_out)
        update = self.finish_update(update, layer.attention_out_norm)
        if layer.post_norms:
            hidden = normed = ops.add_norm(hidden, update, layer.post_norms[0])
        elif layer.mlp_norm:
            normed = ops.add_norm(hidden, update, layer.mlp_norm)
        else:
            ops.add(hidden, update)
            normed = hidden
        self._add_mlp(layer, hidden, normed)
        return ops.add_norm(hidden, None, layer.post_norms[1]) if layer.post_norms else hidden

    def _add_mlp(self, layer: Layer, hidden: Tensor, normed: Tensor) -> None:
        ops = self.ops
        if layer.router:
            update = self._mixture(layer, hidden, normed)
        else:
            activated = ops.project_activate(normed, layer.mlp_in, self.spec.activation)
            if not (layer.mlp_out_norm or self.needs_all_reduce or self.spec.residual_scale != 1):
                ops.project(activated, layer.mlp_out, add_to=hidden)  # The matmul does the add.
                return
            update = ops.project(activated, layer.mlp_out)
        ops.add(hidden, self.finish_update(update, layer.mlp_out_norm))

    def _mixture(self, layer: Layer, hidden: Tensor, normed: Tensor) -> Tensor:
        ops, activation = self.ops, self.spec.activation
        assert layer.router
        experts = layer.router, layer.mlp_in, layer.mlp_out, activation
        if norms := layer.expert_norms:
            router_input = ops.add_norm(hidden, None, norms.router)
            update = ops.experts(ops.add_norm(hidden, None, norms.inputs), *experts, router_input)
            update = ops.add_norm(update, None, norms.outputs)
        else:
            update = ops.experts(normed, *experts)
        if shared := layer.shared:
            out = ops.project(
                ops.project_activate(normed, shared.mlp_in, activation), shared.mlp_out
            )
            if shared.gate:
                gate = ops.project(normed, shared.gate)
                out = ops.multiply(out[:, None], gate[:, None], "sigmoid")
            ops.add(update, ops.add_norm(out, None, shared.out_norm) if shared.out_norm else out)
        return update

    def finish_update(self, update: Tensor, norm: Norm | None) -> Tensor:
        """The last step before an update joins the residual stream. A shard all-reduces here."""
        if self.spec.residual_scale != 1:
            self.ops.scale(update, self.spec.residual_scale)
        return self.ops.add_norm(update, None, norm) if norm else update

    def finish_layer(
        self, layer: Layer, hidden: Tensor, own_inputs: Tensor | None, index: int
    ) -> None:
        """Gemma 4's last steps, in place: the layer's own input, and a scale."""
        ops = self.ops
        if layer.per_layer and own_inputs is not None:
            own_input = own_inputs.unflatten(1, (len(self.layers), -1))[:, index, None]
            gates = ops.project(hidden, layer.per_layer.gate)
            gated = ops.multiply(own_input, gates[:, None], self.spec.activation)
            update = ops.project(gated, layer.per_layer.out)
            ops.add(hidden, ops.add_norm(update, None, layer.per_layer.norm))
        if layer.output_scale != 1:
            ops.scale(hidden, layer.output_scale)

    def final_states(self, hidden: Tensor) -> Tensor:
        """What the head or the pooling reads."""
        if self.final_norm:
            hidden = self.ops.add_norm(hidden, None, self.final_norm)
        return self.ops.project(hidden, self.project_out) if self.project_out else hidden

    def scores(self, hidden: Tensor) -> Tensor:
        """A cross-encoder's head, from [pairs, hidden] to [pairs, 1]."""
        assert self.pooler
        pooled = self.ops.project(hidden, self.pooler)
        self.ops.scale(pooled, 1, soft_cap=1)  # This is tanh.
        return self.ops.project(pooled, self.head)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] to float32 [rows, vocabulary]."""
        ops, spec = self.ops, self.spec
        logits = ops.project(self.final_states(hidden), self.head).float()
        if spec.logit_scale != 1 or spec.logit_soft_cap:
            ops.scale(logits, spec.logit_scale, spec.logit_soft_cap)
        return logits

    @property
    def needs_all_reduce(self) -> bool:
        return False

    @property
    def weight_bytes(self) -> int:
        linears = [self.embedding, self.position_embedding, self.head, *self._layer_linears]
        linears += [self.project_in, self.project_out, self.type_embedding, self.pooler]
        if per_layer := self.per_layer_embedding:
            linears += [per_layer.table, per_layer.projection]
        distinct = {id(linear): linear for linear in linears if linear}  # The head may be tied.
        return sum(linear.nbytes for linear in distinct.values())

    @property
    def weight_itemsizes(self) -> tuple[float, float]:
        """Bytes for one weight, with its share of the scales: in the layers, and in the head."""
        layer_bytes = sum(linear.essential_bytes for linear in self._layer_linears)
        head_parameters = self.spec.vocab_size * self.spec.embedding_width
        return layer_bytes / self.spec.layer_parameters, self.head.essential_bytes / head_parameters

    @property
    def _layer_linears(self) -> list[Linear]:
        return [
            linear
            for layer in self.layers
            for linear in (*layer.linears.values(), *layer.unquantised_linears)
        ]

    def as_fields(self) -> dict[str, Any]:
        """The arguments that make a subclass on the same weights."""
        return {field.name: getattr(self, field.name) for field in fields(Decoder)}
