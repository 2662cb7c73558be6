"""Serves a shard's weights under the names and shapes of its own spec."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minivllm.loader.weights import Weights
from minivllm.model.shard import Shard
from minivllm_kernels.quantised import Quantised, Region


class _Cut(NamedTuple):
    module: str  # In the checkpoint.
    outputs: int  # These two are of the whole matrix.
    inputs: int
    rows: Sequence[range]
    columns: range
    is_summed: bool = False  # Ranks add up their results, so only one may add the bias.
    is_table: bool = False


class ShardWeights:
    """Files are mapped, not read, so only the pages of a slice are ever touched."""

    def __init__(self, whole: Weights, shard: Shard) -> None:
        self.dtype, self._whole, self._shard = whole.dtype, whole, shard
        self._cuts = dict(_cuts(shard))
        prefix = shard.whole.names.layer
        self._prefixes = {
            prefix.format(own): prefix.format(index) for own, index in enumerate(shard.layers)
        }

    def holds(self, name: str) -> bool:
        return self._whole.holds(self._renamed(name))

    def read(self, name: str, *shape: int) -> Tensor:
        module, _, kind = name.rpartition(".")
        if not (cut := self._cuts.get(module)):
            return self._whole.read(self._renamed(name), *shape)
        name = f"{cut.module}.{kind}"
        if kind == "bias":
            bias = _rows(self._whole.read(name, cut.outputs), cut.rows)
            return torch.zeros_like(bias) if cut.is_summed and self._shard.part else bias
        transposed = self._shard.whole.names.transposed and not cut.is_table
        weight = (
            self._whole.read(name, cut.inputs, cut.outputs).T
            if transposed
            else self._whole.read(name, cut.outputs, cut.inputs)
        )
        own = _rows(weight[:, cut.columns.start : cut.columns.stop], cut.rows)
        if transposed:
            return own.T
        return own if len(own) == shape[0] else F.pad(own, (0, 0, 0, shape[0] - len(own)))

    def quantised(
        self, module: str, outputs: int, inputs: int, region: Region | None = None
    ) -> Quantised | None:
        if not (cut := self._cuts.get(module)):
            return self._whole.quantised(self._renamed(module), outputs, inputs)
        matrix = self._whole.quantised(
            cut.module, cut.outputs, cut.inputs, Region(cut.rows, cut.columns)
        )
        return matrix and matrix.padded(outputs)

    def _renamed(self, name: str) -> str:
        own = next((one for one in self._prefixes if name.startswith(one)), None)
        return name if own is None else self._prefixes[own] + name.removeprefix(own)


def _rows(tensor: Tensor, runs: Sequence[range]) -> Tensor:
    parts = [tensor[run.start : run.stop] for run in runs]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _cuts(shard: Shard) -> Iterator[tuple[str, _Cut]]:
    """QKV and the MLP's first matrix are cut by outputs, and the two that follow them by inputs."""
    spec, names = shard.whole, shard.whole.names
    hidden, size = range(spec.hidden_size), spec.heads.size
    tokens = range(*slice(shard.vocabulary.start, shard.vocabulary.stop).indices(spec.vocab_size))
    for table in (names.embedding, names.head):
        yield table, _Cut(table, spec.vocab_size, len(hidden), [tokens], hidden, is_table=True)

    queries, kv = (
        range(one.start * size, one.stop * size) for one in (shard.query_heads, shard.kv_heads)
    )
    attended, cached = spec.heads.query * size, spec.heads.kv * size
    qkv = _stacked(names.qkv, [(attended, queries), (cached, kv), (cached, kv)])
    mlp_in = _stacked(names.mlp_in, [(spec.mlp_size, shard.mlp)] * (1 + spec.gated))
    cuts = [
        _Cut(name, outputs, len(hidden), rows, hidden) for name, outputs, rows in (*qkv, *mlp_in)
    ]
    cuts.append(_Cut(names.attention_out, len(hidden), attended, [hidden], queries, is_summed=True))
    cuts.append(
        _Cut(names.mlp_out, len(hidden), spec.mlp_size, [hidden], shard.mlp, is_summed=True)
    )
    for own_layer, layer in enumerate(shard.layers):
        for own_expert, expert in enumerate(shard.experts):
            for cut in cuts:
                module = names.layer.format(layer) + cut.module.format(expert)
                yield (
                    names.layer.format(own_layer) + cut.module.format(own_expert),
                    cut._replace(module=module),
                )


def _stacked(
    names: Sequence[str], parts: list[tuple[int, range]]
) -> list[tuple[str, int, list[range]]]:
    """Each module, its outputs, and our rows. One module may hold all the parts, end to end."""
    if len(names) == len(parts):
        return [(name, outputs, [rows]) for name, (outputs, rows) in zip(names, parts, strict=True)]
    runs, start = [], 0
    for outputs, rows in parts:
        runs.append(range(start + rows.start, start + rows.stop))
        start += outputs
    return [(names[0], start, runs)]
