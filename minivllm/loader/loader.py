"""Builds a decoder: read, stack, quantise and pack, one matrix at a time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from minivllm.errors import InputError
from minivllm.loader.scheme import Scheme
from minivllm.loader.weights import Weights
from minivllm.model.decoder import Decoder, Layer
from minivllm.model.rope import rope_table
from minivllm.model.spec import Matrix, ModelSpec
from minivllm_kernels.interface import QKV, Backend, Linear, Norm, Router
from minivllm_kernels.quantised import Quantised, stack
from minivllm_kernels.shapes import Format

ELSEWHERE = Linear(torch.empty(0), None, 0, 0)  # A table that another stage holds.


@dataclass(frozen=True)
class Loader:
    spec: ModelSpec
    weights: Weights
    ops: Backend
    dtype: torch.dtype
    rounding: Scheme | None = None  # For weights that come plain.

    def load(self, max_len: int, progress: Callable[[int, int], None]) -> Decoder:
        # The largest go first, while there is least in memory beside their passing copies.
        decoder = self.without_layers()
        for layer in self.layers(range(self.spec.num_layers), max_len):
            decoder.layers.append(layer)
            progress(len(decoder.layers), self.spec.num_layers)
        return decoder

    def without_layers(self) -> Decoder:
        spec, names = self.spec, self.spec.names
        embedding = head = self._vocabulary(names.embedding) if spec.embeds else ELSEWHERE
        if not spec.predicts:
            head = ELSEWHERE
        elif not ((tied := self._is_tied()) and spec.embeds):
            head = self._vocabulary(names.embedding if tied else names.head)
        final_norm = self._norm(names.final_norm, spec.hidden_size)
        return Decoder(spec, self.ops, embedding, self._positions(), [], final_norm, head)

    def layers(self, indices: Iterable[int], max_len: int) -> Iterator[Layer]:
        spec, tables = self.spec, dict[int, Tensor]()
        for index in indices:
            rope = spec.layers[index].rope
            if rope and id(rope) not in tables:
                tables[id(rope)] = rope_table(rope, spec.heads.size, max_len).to(self.ops.device)
            yield self.layer(index, tables.get(id(rope)))

    def layer(self, index: int, rope: Tensor | None) -> Layer:
        spec, names, prefix = self.spec, self.spec.names, self.spec.names.layer.format(index)

        def norm(name: str, width: int = spec.hidden_size) -> Norm:
            return self._norm(prefix + name, width)

        linears = {place: self._linear(prefix, matrix) for place, matrix in spec.matrices.items()}
        head_norms = [
            norm(one, spec.heads.size) if spec.qk_norm else None
            for one in (names.query_norm, names.key_norm)
        ]
        return Layer(
            qkv=QKV(norm(names.attention_norm), linears["qkv"], head_norms[0], head_norms[1], rope),
            window=spec.layers[index].cache.window,
            attention_out=linears["attention_out"],
            attention_out_norm=norm(names.attention_out_norm) if names.attention_out_norm else None,
            mlp_norm=norm(names.mlp_norm),
            router=self._router(prefix + names.router),
            mlp_in=linears["mlp_in"],
            mlp_out=linears["mlp_out"],
            mlp_out_norm=norm(names.mlp_out_norm) if names.mlp_out_norm else None,
        )

    def _is_tied(self) -> bool:
        """Like transformers, trusts a stored head that differs over a config that says tied."""
        head, embedding = self.spec.names.head + ".weight", self.spec.names.embedding + ".weight"
        if not (self.spec.tied and self.weights.holds(head)):
            return self.spec.tied
        shape = self.spec.vocab_size, self.spec.hidden_size
        return self._read(head, *shape).equal(self._read(embedding, *shape))

    def _router(self, module: str) -> Router | None:
        """It is never rounded: a small error there picks another expert."""
        if not (experts := self.spec.experts):
            return None
        weight = self._matrix(module, experts.among or experts.count, self.spec.hidden_size)
        return Router(
            self.ops.pack(weight, None, self.dtype),
            experts.chosen,
            experts.normalise,
            experts.first,
        )

    def _linear(self, prefix: str, matrix: Matrix) -> Linear:
        modules = {prefix + name: rows for name, rows in matrix.modules.items()}
        parts = [
            self._matrix(name, rows, matrix.inputs, self.spec.names.transposed)
            for name, rows in modules.items()
        ]
        if rounding := self.rounding:
            parts = [self._rounded(part, rounding.format, rounding.group) for part in parts]
        try:
            weight = stack(parts)
        except ValueError as error:
            raise InputError(f"Cannot load {', '.join(list(modules)[:3])}: {error}.") from None
        bias = None
        if matrix.has_bias:
            bias = torch.cat([self._read(name + ".bias", rows) for name, rows in modules.items()])
        return self.ops.pack(weight, bias, self.dtype, matrix.gated, matrix.experts)

    def _vocabulary(self, module: str) -> Linear:
        weight = self._matrix(module, self.spec.vocab_size, self.spec.hidden_size)
        if self.rounding and (format := self.rounding.table_format):
            weight = self._rounded(weight, format, None)
        return self.ops.pack(weight, None, self.dtype)

    def _positions(self) -> Linear | None:
        spec, skipped = self.spec, self.spec.position_offset
        if spec.rope or not spec.embeds:
            return None
        name = spec.names.position_embedding + ".weight"
        table = self._read(name, skipped + spec.max_positions, spec.hidden_size)
        return self.ops.pack_linear(table[skipped:], None)

    def _matrix(
        self, module: str, outputs: int, inputs: int, transposed: bool = False
    ) -> Tensor | Quantised:
        if quantised := self.weights.quantised(module, outputs, inputs):
            return quantised
        if transposed:
            return self._read(module + ".weight", inputs, outputs).T
        return self._read(module + ".weight", outputs, inputs)

    def _norm(self, name: str, width: int) -> Norm:
        weight = self._read(name + ".weight", width)
        if self.spec.norm_offset:  # In 16 bits, the sum would lose most of a small weight.
            weight = weight.float() + self.spec.norm_offset
        bias = self._read(name + ".bias", width) if self.spec.layer_norm else None
        return self.ops.pack_norm(weight, bias, self.spec.norm_eps)

    def _read(self, name: str, *shape: int) -> Tensor:
        return self.weights.read(name, *shape).to(self.dtype)

    def _rounded(self, weight: Tensor | Quantised, format: Format, group: int | None) -> Quantised:
        return self.ops.quantise(weight, format, group) if isinstance(weight, Tensor) else weight
