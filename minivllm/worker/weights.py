"""Serves a shard's weights under the names and shapes of its own spec."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minivllm.loader.weights import Weights
from minivllm.model.shard import Shard
from minivllm_kernels.ggml import BlockMatrix
from minivllm_kernels.quantised import Quantised, Region


class _Slice(NamedTuple):
    """The part of one of the checkpoint's matrices that this rank holds."""

    module: str
    shape: tuple[int, int]  # The whole matrix's [outputs, inputs].
    rows: Sequence[range]
    columns: range
    is_row_parallel: bool = False  # Ranks add up their results, so only one may add the bias.
    is_vocabulary: bool = False


class ShardWeights:
    """Files are mapped, not read, so only the pages of a slice are ever touched."""

    def __init__(self, whole: Weights, shard: Shard) -> None:
        self.dtype = whole.dtype
        self._whole = whole
        self._shard = shard
        self._slices = dict(_slices(shard))
        prefix = shard.whole.names.layer
        self._layer_prefixes = {
            prefix.format(local): prefix.format(layer) for local, layer in enumerate(shard.layers)
        }

    def holds(self, name: str) -> bool:
        return self._whole.holds(self._checkpoint_name(name))

    def read(self, name: str, *shape: int) -> Tensor:
        module, _, suffix = name.rpartition(".")
        part = self._slices.get(module)
        if part is None:
            return self._whole.read(self._checkpoint_name(name), *shape)
        name = f"{part.module}.{suffix}"
        outputs, inputs = part.shape
        columns = slice(part.columns.start, part.columns.stop)
        if suffix == "bias":
            bias = _take_rows(self._whole.read(name, outputs), part.rows)
            adds_bias = not part.is_row_parallel or self._shard.tensor_rank == 0
            return bias if adds_bias else torch.zeros_like(bias)
        if self._shard.whole.names.transposed and not part.is_vocabulary:
            return _take_rows(self._whole.read(name, inputs, outputs).T[:, columns], part.rows).T
        weight = _take_rows(self._whole.read(name, outputs, inputs)[:, columns], part.rows)
        missing_rows = shape[0] - len(weight)
        return F.pad(weight, (0, 0, 0, missing_rows)) if missing_rows else weight

    def quantised(
        self, module: str, outputs: int, inputs: int, region: Region | None = None
    ) -> Quantised | BlockMatrix | None:
        part = self._slices.get(module)
        if part is None:
            return self._whole.quantised(self._checkpoint_name(module), outputs, inputs)
        matrix = self._whole.quantised(part.module, *part.shape, Region(part.rows, part.columns))
        return matrix.padded(outputs) if matrix else None

    def _checkpoint_name(self, name: str) -> str:
        for local_prefix, prefix in self._layer_prefixes.items():
            if name.startswith(local_prefix):
                return prefix + name.removeprefix(local_prefix)
        return name


def _take_rows(tensor: Tensor, ranges: Sequence[range]) -> Tensor:
    pieces = [tensor[rows.start : rows.stop] for rows in ranges]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def _slices(shard: Shard) -> Iterator[tuple[str, _Slice]]:
    """Every matrix of the shard, by the name that the shard's own spec gives it."""
    spec = shard.whole
    tokens = range(spec.vocab_size)[shard.vocabulary.start : shard.vocabulary.stop]
    shape = spec.vocab_size, spec.embedding_width
    for table in (spec.names.embedding, spec.names.head):
        yield table, _Slice(table, shape, [tokens], range(shape[1]), is_vocabulary=True)
    if shard.layout.tensor == 1:  # A pipeline stage holds whole layers.
        return
    for local_layer, layer in enumerate(shard.layers):
        for local_expert, expert in enumerate(shard.experts):
            for part in _layer_slices(shard):
                local_name = spec.names.layer.format(local_layer) + part.module.format(local_expert)
                name = spec.names.layer.format(layer) + part.module.format(expert)
                yield local_name, part._replace(module=name)


def _layer_slices(shard: Shard) -> list[_Slice]:
    """As in Megatron, QKV and `mlp_in` are cut by outputs, and what follows each by inputs."""
    spec = shard.whole
    hidden = spec.hidden_size
    head_size = spec.heads.size
    query_size = spec.heads.query * head_size
    queries = range(shard.query_heads.start * head_size, shard.query_heads.stop * head_size)
    keys = range(shard.kv_heads.start * head_size, shard.kv_heads.stop * head_size)
    qkv = [(query_size, queries), *[(spec.heads.kv * head_size, keys)] * 2]
    mlp_in = [(spec.mlp_size, shard.mlp)] * (2 if spec.gated else 1)
    every_row = [range(hidden)]
    return [
        *_by_outputs(spec.names.qkv, qkv, hidden),
        *_by_outputs(spec.names.mlp_in, mlp_in, hidden),
        _Slice(spec.names.attention_out, (hidden, query_size), every_row, queries, True),
        _Slice(spec.names.mlp_out, (hidden, spec.mlp_size), every_row, shard.mlp, True),
    ]


def _by_outputs(names: Sequence[str], parts: list[tuple[int, range]], inputs: int) -> list[_Slice]:
    """`parts` has each matrix's outputs and our rows of it. One module may stack them all."""
    if len(names) == len(parts):
        return [
            _Slice(name, (outputs, inputs), [rows], range(inputs))
            for name, (outputs, rows) in zip(names, parts, strict=True)
        ]
    ranges = []
    offset = 0
    for outputs, rows in parts:
        ranges.append(range(offset + rows.start, offset + rows.stop))
        offset += outputs
    return [_Slice(names[0], (offset, inputs), ranges, range(inputs))]
