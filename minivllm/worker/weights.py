"""Serves a shard's weights under the names and shapes of its own spec."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from minivllm.loader.weights import Weights
from minivllm.model.shard import Shard
from minivllm.worker.slices import slices
from minivllm_kernels.ggml import BlockMatrix
from minivllm_kernels.quantised import Quantised, Region


class ShardWeights:
    """Files are mapped, not read, so only the pages of a slice are ever touched."""

    def __init__(self, whole: Weights, shard: Shard) -> None:
        self.dtype = whole.dtype
        self._whole = whole
        self._shard = shard
        self._slices = dict(slices(shard))
        prefix = shard.whole.names.layer
        self._layer_prefixes = {
            prefix.format(local): prefix.format(layer) for local, layer in enumerate(shard.layers)
        }

    def holds(self, name: str) -> bool:
        return self._whole.holds(self._checkpoint_name(name))

    def read(self, name: str, *shape: int) -> Tensor:
        if vector := self._slices.get(name):
            whole = self._whole.read(vector.module, vector.shape[0], *shape[1:])
            return _take_rows(whole, vector.rows)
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
