"""Builds a decoder: reads, quantises, fuses and packs one matrix at a time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from minivllm.errors import InputError
from minivllm.loader.scheme import Scheme
from minivllm.loader.weights import Weights
from minivllm.model.decoder import Decoder, Layer
from minivllm.model.rope import rope_table
from minivllm.model.spec import Matrix, ModelSpec
from minivllm.utils.host import trim_heap
from minivllm_kernels.ggml import BlockMatrix
from minivllm_kernels.interface import QKV, Backend, Linear, Norm, Router
from minivllm_kernels.quantised import Quantised, concat_rows

# Stands for an embedding or output head that another pipeline stage holds.
_ON_OTHER_STAGE = Linear(torch.empty(0), bias=None, inputs=0, outputs=0)


@dataclass(frozen=True)
class Loader:
    spec: ModelSpec
    weights: Weights
    ops: Backend
    dtype: torch.dtype
    rounding: Scheme | None = None  # How to quantise, as they load, weights that are not yet.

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
        embedding = self._embedding(names.embedding) if spec.embeds else _ON_OTHER_STAGE
        if not spec.predicts:
            head = _ON_OTHER_STAGE
        elif self.is_tied():
            head = embedding if spec.embeds else self._embedding(names.embedding)
        else:
            head = self._embedding(names.head)
        final_norm = self._norm(names.final_norm, spec.hidden_size)
        return Decoder(spec, self.ops, embedding, self._position_embedding(), [], final_norm, head)

    def layers(self, indices: Iterable[int], max_len: int) -> Iterator[Layer]:
        spec = self.spec
        tables: dict[int, Tensor] = {}  # Layers with the same RoPE share its table.
        for index in indices:
            rope = spec.layers[index].rope
            if rope and id(rope) not in tables:
                tables[id(rope)] = rope_table(rope, spec.heads.size, max_len).to(self.ops.device)
            yield self.layer(index, tables.get(id(rope)))

    def layer(self, index: int, rope: Tensor | None) -> Layer:
        spec, names = self.spec, self.spec.names
        prefix = names.layer.format(index)

        def norm(name: str, width: int = spec.hidden_size) -> Norm:
            return self._norm(prefix + name, width)

        linears = {name: self._linear(prefix, matrix) for name, matrix in spec.matrices.items()}
        query_norm = norm(names.query_norm, spec.heads.size) if spec.qk_norm else None
        key_norm = norm(names.key_norm, spec.heads.size) if spec.qk_norm else None
        return Layer(
            qkv=QKV(norm(names.attention_norm), linears["qkv"], query_norm, key_norm, rope),
            window=spec.layers[index].cache.window,
            attention_out=linears["attention_out"],
            attention_out_norm=norm(names.attention_out_norm) if names.attention_out_norm else None,
            mlp_norm=norm(names.mlp_norm),
            router=self._router(prefix + names.router),
            mlp_in=linears["mlp_in"],
            mlp_out=linears["mlp_out"],
            mlp_out_norm=norm(names.mlp_out_norm) if names.mlp_out_norm else None,
        )

    def is_tied(self) -> bool:
        """As in transformers, a stored head that differs overrides a config that says tied."""
        head = self.spec.names.head + ".weight"
        if not (self.spec.tied and self.weights.holds(head)):
            return self.spec.tied
        embedding = self.spec.names.embedding + ".weight"
        shape = (self.spec.vocab_size, self.spec.hidden_size)
        return self._read(head, *shape).equal(self._read(embedding, *shape))

    def _router(self, module: str) -> Router | None:
        """A router is never quantised at load: a small error there picks another expert."""
        experts = self.spec.experts
        if not experts:
            return None
        shape = experts.among or experts.count, self.spec.hidden_size
        if quantised := self.weights.quantised(module, *shape):
            linear = self.ops.pack(quantised, None, self.dtype)
        else:
            linear = self.ops.pack_linear(self._read_small(module + ".weight", *shape), None)
        return Router(linear, experts.chosen, experts.normalise, experts.first)

    def _linear(self, prefix: str, matrix: Matrix) -> Linear:
        modules = {prefix + name: rows for name, rows in matrix.modules.items()}
        weights = []
        for module, rows in modules.items():
            weight = self._matrix(module, rows, matrix.inputs, self.spec.names.transposed)
            if self.rounding and isinstance(weight, Tensor):
                weight = self.ops.quantise(weight, self.rounding.format, self.rounding.group)
            weights.append(weight)
        try:
            fused = concat_rows(weights)
        except InputError as error:
            raise InputError(f"Cannot load {', '.join(list(modules)[:3])}: {error}.") from None
        bias = None
        if matrix.has_bias:
            read = partial(self._read, widest=self.ops.activation_dtype(self.dtype))
            bias = torch.cat([read(name + ".bias", rows) for name, rows in modules.items()])
        return self.ops.pack(fused, bias, self.dtype, matrix.gated, matrix.experts)

    def _embedding(self, module: str) -> Linear:
        """Loads the token embedding, or the output head, which has the same shape."""
        weight = self._matrix(module, self.spec.vocab_size, self.spec.hidden_size)
        if self.rounding and self.rounding.embedding_format and isinstance(weight, Tensor):
            weight = self.ops.quantise(weight, self.rounding.embedding_format, None)
        return self.ops.pack(weight, None, self.dtype)

    def _position_embedding(self) -> Linear | None:
        spec = self.spec
        if spec.rope or not spec.embeds:
            return None
        name = spec.names.position_embedding + ".weight"
        table = self._read_small(name, spec.position_offset + spec.max_positions, spec.hidden_size)
        return self.ops.pack_linear(table[spec.position_offset :], None)

    def _matrix(
        self, module: str, outputs: int, inputs: int, transposed: bool = False
    ) -> Tensor | Quantised | BlockMatrix:
        if quantised := self.weights.quantised(module, outputs, inputs):
            return quantised
        if transposed:
            return self._read(module + ".weight", inputs, outputs).T
        return self._read(module + ".weight", outputs, inputs)

    def _norm(self, name: str, width: int) -> Norm:
        weight = self._read(name + ".weight", width, widest=torch.float32)
        if self.spec.norm_offset:  # In 16 bits, the sum would lose most of a small weight.
            weight = weight.float() + self.spec.norm_offset
        bias = None
        if self.spec.layer_norm:
            bias = self._read(name + ".bias", width, widest=torch.float32)
        return self.ops.pack_norm(weight, bias, self.spec.norm_eps)

    def _read_small(self, name: str, *shape: int) -> Tensor:
        """Kernels that multiply in bfloat16 take no float32 matrix."""
        widest = None if self.dtype == torch.bfloat16 else self.ops.activation_dtype(self.dtype)
        return self._read(name, *shape, widest=widest)

    def _read(self, name: str, *shape: int, widest: torch.dtype | None = None) -> Tensor:
        """GGUF keeps small tensors in float32 beside narrower ones. They take `widest`."""
        tensor = self.weights.read(name, *shape)
        is_wider = tensor.dtype == torch.float32 != self.weights.dtype
        return tensor.to(widest if widest and is_wider else self.dtype)
