"""Builds a decoder, one layer at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from minivllm.loader.mixers import MixerLoader
from minivllm.loader.packing import Packer
from minivllm.model.decoder import Decoder, PerLayerEmbedding
from minivllm.model.layer import ExpertNorms, Layer, PerLayerGate, SharedExpert
from minivllm.model.layer_spec import ExpertsSpec
from minivllm.model.rope import rope_table
from minivllm.utils.host import trim_heap
from minivllm_kernels.operands import Linear, Norm, Router

# Stands for an embedding or output head that another pipeline stage holds, or none needs.
_ON_OTHER_STAGE = Linear(torch.empty(0), bias=None, inputs=0, outputs=0)


@dataclass(frozen=True)
class Loader(Packer):
    def load(self, max_len: int, progress: Callable[[int, int], None]) -> Decoder:
        # The embedding and head go first: their temporary copies are the largest.
        decoder = self.without_layers()
        for layer in self.layers(range(self.spec.num_layers), max_len):
            decoder.layers.append(layer)
            trim_heap()  # malloc would keep some of each layer's temporary copies for good.
            progress(len(decoder.layers), self.spec.num_layers)
        return decoder

    def without_layers(self) -> Decoder:
        spec, names = self.spec, self.spec.names
        hidden, width = spec.hidden_size, spec.embedding_width
        embedding = self._embedding(names.embedding) if spec.embeds else _ON_OTHER_STAGE
        is_cross_encoder = spec.pooling and spec.pooling.cross_encoder
        if is_cross_encoder:
            head = self.exact_linear(names.head, 1, hidden, bias=True)
        elif spec.pooling or not spec.predicts:
            head = _ON_OTHER_STAGE
        elif self.is_tied():
            head = embedding if spec.embeds else self._embedding(names.embedding)
        else:
            head = self._embedding(names.head)
        is_narrow = width != hidden
        return Decoder(
            spec,
            self.ops,
            embedding,
            self._position_embedding(),
            layers=[],
            final_norm=None if spec.post_norm else self.norm(names.final_norm, hidden),
            head=head,
            project_in=self.exact_linear(names.project_in, hidden, width) if is_narrow else None,
            project_out=self.exact_linear(names.project_out, width, hidden) if is_narrow else None,
            per_layer_embedding=self._per_layer_embedding() if spec.per_layer_size else None,
            type_embedding=self.exact_linear(names.type_embedding, spec.token_types, hidden)
            if spec.token_types
            else None,
            embedding_norm=self.norm(names.embedding_norm, hidden)
            if names.embedding_norm
            else None,
            pooler=self.exact_linear(names.pooler, hidden, hidden, bias=True)
            if is_cross_encoder
            else None,
        )

    def layers(self, indices: Iterable[int], max_len: int) -> Iterator[Layer]:
        tables: dict[int, Tensor] = {}  # Layers with the same RoPE share its table.
        for index in indices:
            rope, heads = self.spec.layers[index].rope, self.spec.layers[index].heads
            if rope and heads and id(rope) not in tables:
                tables[id(rope)] = rope_table(rope, heads.size, max_len).to(self.ops.device)
            yield self.layer(index, tables.get(id(rope)))

    def layer(self, index: int, rope: Tensor | None) -> Layer:
        spec, names = self.spec, self.spec.names
        prefix = names.layer.format(index)
        experts = spec.layers[index].experts
        matrices = spec.layers[index].matrices
        linears = {role: self.linear(prefix, matrix) for role, matrix in matrices.items()}

        def norm(name: str) -> Norm:
            return self.norm(prefix + name, spec.hidden_size)

        per_layer = None
        if spec.per_layer_size:
            gate, out = linears["per_layer_in"], linears["per_layer_out"]
            per_layer = PerLayerGate(gate, out, norm(names.per_layer_out_norm))
        scale = 1.0
        if names.output_scale:
            scale = self.weights.read(prefix + names.output_scale, 1).item()
        return Layer(
            mixer=MixerLoader(self, prefix, linears).load(index, rope),
            attention_out=linears["attention_out"],
            attention_out_norm=norm(names.attention_out_norm) if names.attention_out_norm else None,
            mlp_norm=norm(names.mlp_norm) if names.mlp_norm and not spec.post_norm else None,
            router=self._router(prefix, experts) if experts else None,
            mlp_in=linears["mlp_in"],
            mlp_out=linears["mlp_out"],
            mlp_out_norm=norm(names.mlp_out_norm) if names.mlp_out_norm else None,
            shared=self._shared(prefix, linears) if experts and experts.shared_size else None,
            expert_norms=self._expert_norms(prefix) if experts and names.router_norm else None,
            per_layer=per_layer,
            post_norms=(norm(names.attention_norm), norm(names.mlp_norm))
            if spec.post_norm
            else None,
            output_scale=scale,
        )

    def is_tied(self) -> bool:
        """As in transformers, a stored head that differs overrides a config that says tied."""
        head = self.spec.names.head + ".weight"
        if not (self.spec.tied and self.weights.holds(head)):
            return self.spec.tied
        embedding = self.spec.names.embedding + ".weight"
        shape = (self.spec.vocab_size, self.spec.embedding_width)
        return self.read(head, *shape).equal(self.read(embedding, *shape))

    def _router(self, prefix: str, experts: ExpertsSpec) -> Router:
        """A router is never quantised at load: a small error there picks another expert."""
        names = self.spec.names
        count = experts.among or experts.count
        module = prefix + names.router
        linear = self.exact_linear(module, count, self.spec.hidden_size, experts.router_bias)
        scales = None
        if names.expert_scales:
            scales = self.floats(prefix + names.expert_scales, count)
        elif experts.scale != 1:
            scales = torch.full((count,), experts.scale, device=self.ops.device)
        return Router(
            linear,
            experts.chosen,
            experts.normalise,
            experts.first,
            self.floats(prefix + names.choice_bias, count) if names.choice_bias else None,
            experts.groups,
            experts.chosen_groups,
            scales,
        )

    def _shared(self, prefix: str, linears: Mapping[str, Linear]) -> SharedExpert:
        names, hidden = self.spec.names, self.spec.hidden_size
        return SharedExpert(
            linears["shared_in"],
            linears["shared_out"],
            self.exact_linear(prefix + names.shared_gate, 1, hidden) if names.shared_gate else None,
            self.norm(prefix + names.shared_out_norm, hidden) if names.shared_out_norm else None,
        )

    def _expert_norms(self, prefix: str) -> ExpertNorms:
        names, hidden = self.spec.names, self.spec.hidden_size
        router_weight = self.floats(prefix + names.router_norm, hidden) * hidden**-0.5
        return ExpertNorms(
            self.ops.pack_norm(router_weight, None, self.spec.norm_eps),
            self.norm(prefix + names.experts_norm, hidden),
            self.norm(prefix + names.experts_out_norm, hidden),
        )

    def _embedding(self, module: str) -> Linear:
        return self.table(module, self.spec.vocab_size, self.spec.embedding_width)

    def _position_embedding(self) -> Linear | None:
        spec = self.spec
        if spec.rope or not spec.embeds:
            return None
        name = spec.names.position_embedding + ".weight"
        table = self.read_small(name, spec.position_offset + spec.max_positions, spec.hidden_size)
        return self.ops.pack_linear(table[spec.position_offset :], None)

    def _per_layer_embedding(self) -> PerLayerEmbedding:
        """An input is (norm(projection / sqrt(hidden)) + sqrt(size) * the table's row) / sqrt(2).

        Scaling a norm's input does the same as scaling its epsilon the other way.
        """
        spec, names = self.spec, self.spec.names
        size, hidden = spec.per_layer_size, spec.hidden_size
        weight = self.floats(names.per_layer_norm + ".weight", size) / 2**0.5
        return PerLayerEmbedding(
            self.table(names.per_layer_embedding, spec.vocab_size, spec.num_layers * size),
            self.exact_linear(names.per_layer_projection, spec.num_layers * size, hidden),
            self.ops.pack_norm(weight, None, spec.norm_eps * hidden),
            table_scale=(size / 2) ** 0.5,
        )
