"""Reads and writes the tensors in which published checkpoints store a quantised matrix.

A dimension marked * is packed into int32 words, lowest bits first.

    awq     qweight [inputs, outputs*], qzeros [groups, outputs*], scales [groups, outputs]
    gptq    qweight [inputs*, outputs], qzeros and scales as for awq, g_idx [inputs]
    packed  weight_packed [outputs, inputs*], weight_scale, weight_zero_point [outputs*, groups]
    scaled  weight [outputs, inputs] in int8 or fp8, weight_scale or weight_scale_inv
    blocks  weight [outputs, blocks, bytes of a block] in uint8. Those bytes tell ggml's types apart
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from minivllm.errors import InputError
from minivllm.loader.scheme import Scheme
from minivllm_kernels.ggml import BLOCK_TYPES, BlockMatrix
from minivllm_kernels.quantised import (
    FP8,
    Quantised,
    Region,
    pack_nibbles,
    sequential_groups,
    unpack_nibbles,
)
from minivllm_kernels.shapes import ceil_div

if TYPE_CHECKING:
    from minivllm.loader.weights import StoredWeights

_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # The column that each nibble of an AWQ word holds.
_AWQ_REVERSE_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
# GPTQ v1 stores each zero point less one. It subtracts from whole words, so a 0 borrows.
_GPTQ_V1_OFFSET = {4: 0x11111111, 8: 0x01010101}


def _pack(qweight: Tensor, bits: int) -> Tensor:
    qweight = F.pad(qweight, (0, -qweight.shape[1] % (32 // bits)))
    packed = qweight if bits == 8 else pack_nibbles(qweight)
    return packed.flatten().view(torch.int32).view(len(qweight), -1)


def _unpack(words: Tensor, bits: int, columns: range, awq: bool = False) -> Tensor:
    """Unpacks some columns to uint8, reading only the words that hold them."""
    pack_factor = 32 // bits
    first_word, skipped = divmod(columns.start, pack_factor)
    words = words[:, first_word : ceil_div(columns.stop, pack_factor)]
    packed = words.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
    qweight = packed if bits == 8 else unpack_nibbles(packed)
    qweight = qweight.view(len(words), words.shape[1] * pack_factor)
    if awq:
        qweight = _reorder(qweight, _AWQ_REVERSE_ORDER)
    return qweight[:, skipped : skipped + len(columns)]


def _reorder(qweight: Tensor, order: list[int]) -> Tensor:
    return qweight.unflatten(1, (-1, 8))[:, :, order].flatten(1)


@dataclass(frozen=True)
class MatrixReader:
    """Reads a region of one module's matrix. The rest of its qweight is never paged in."""

    weights: StoredWeights
    scheme: Scheme
    module: str
    outputs: int
    inputs: int
    region: Region

    def read(self) -> Quantised | BlockMatrix | None:
        """Returns None if the checkpoint left this matrix unquantised."""
        match self.scheme.layout:
            case "awq" if self._has("qweight"):
                return self._read_awq()
            case "gptq" | "gptq_v2" if self._has("qweight"):
                return self._read_gptq()
            case "packed" if self._has("weight_packed"):
                return self._read_packed()
            case "scaled" if self._has("weight_scale") or self._has("weight_scale_inv"):
                return self._read_scaled()
            case "blocks" if self._has("weight"):
                return self._read_blocks()
        return None

    def _read_blocks(self) -> BlockMatrix | None:
        stored = self.weights.tensor(f"{self.module}.weight")
        if stored.dtype != torch.uint8:
            return None
        for type, block in BLOCK_TYPES.items():
            if stored.shape == (self.outputs, self.inputs / block.size, block.nbytes):
                return BlockMatrix(type, stored.flatten(1), self.inputs).take(*self.region)
        raise InputError(
            f"{self.module}.weight has shape {tuple(stored.shape)}, which is not {self.outputs} "
            f"rows of {self.inputs} in blocks. Check that config.json belongs to the checkpoint."
        )

    def _read_awq(self) -> Quantised:
        words = self._words("qweight", self.inputs, self._num_words(self.outputs))[self._columns]
        qweight = torch.cat([_unpack(words, 4, rows, awq=True).T for rows in self.region.rows])
        qzeros = self._words("qzeros", self._num_groups, self._num_words(self.outputs))
        zeros = _unpack(qzeros, 4, range(self.outputs), awq=True)
        scales = self._tensor("scales", self._num_groups, self.outputs)
        return self._assemble(qweight, scales.T, zeros.T, g_idx_name=None)

    def _read_gptq(self) -> Quantised:
        words = self._words("qweight", self._num_words(self.inputs), self.outputs)
        qzeros = self._words("qzeros", self._num_groups, self._num_words(self.outputs))
        if self.scheme.layout == "gptq":
            qzeros = qzeros + _GPTQ_V1_OFFSET[self.scheme.bits]
        zeros = _unpack(qzeros, self.scheme.bits, range(self.outputs))
        scales = self._tensor("scales", self._num_groups, self.outputs)
        return self._assemble(self._unpack_region(words.T), scales.T, zeros.T, "g_idx")

    def _read_packed(self) -> Quantised:
        bits = self.scheme.bits
        scales = self._per_group("weight_scale")
        zeros = torch.full(scales.shape, 2 ** (bits - 1), dtype=torch.uint8)
        if self._has("weight_zero_point"):
            words = self._words(
                "weight_zero_point", self._num_words(self.outputs), self._num_groups
            )
            zeros = _unpack(words.T, bits, range(self.outputs)).T
        words = self._words("weight_packed", self.outputs, self._num_words(self.inputs))
        return self._assemble(self._unpack_region(words), scales, zeros, "weight_g_idx")

    def _read_scaled(self) -> Quantised:
        dtype = FP8 if self.scheme.format == "fp8" else torch.int8
        weight = self._tensor("weight", self.outputs, self.inputs, dtype=dtype)
        qweight = self._region_rows(weight.view(torch.uint8)[:, self._columns])
        if dtype == FP8 and ((qweight & 127) == 127).any():
            raise InputError(f"{self.module}.weight holds NaN. Fetch the checkpoint again.")
        name = "weight_scale" if self._has("weight_scale") else "weight_scale_inv"
        scales = self._per_group(name)
        zeros = torch.zeros(scales.shape)
        if dtype == torch.int8:  # Quantised is unsigned, so weights and zero points gain 128.
            if self._has("weight_zero_point"):
                zeros = self._per_group("weight_zero_point")
            qweight, zeros = qweight ^ 128, zeros + 128
        return self._assemble(qweight, scales, zeros.byte(), "weight_g_idx")

    def _per_group(self, name: str) -> Tensor:
        """Expands a value for the whole tensor, each row or each block to [outputs, groups]."""
        stored = self.weights.tensor(f"{self.module}.{name}").float()
        block_rows = self.scheme.block_rows
        if stored.numel() == 1:
            return stored.reshape(1, 1).expand(self.outputs, self._num_groups)
        if stored.shape != (self.outputs,):  # Read again, to check the shape.
            num_blocks = ceil_div(self.outputs, block_rows)
            stored = self._tensor(name, num_blocks, self._num_groups).float()
        return stored.view(len(stored), -1).repeat_interleave(block_rows, 0)[: self.outputs]

    def _assemble(
        self, qweight: Tensor, scales: Tensor, zeros: Tensor, g_idx_name: str | None
    ) -> Quantised:
        """`qweight` is the region's. `scales` and `zeros` are the whole matrix's."""
        g_idx = sequential_groups(self.inputs, self.scheme.group)
        if g_idx_name and self._has(g_idx_name):  # Activation order: any input, any group.
            g_idx = self._tensor(g_idx_name, self.inputs).long()
            if not 0 <= g_idx.min() <= g_idx.max() < self._num_groups:
                raise InputError(f"{self.module}.{g_idx_name} names a group that has no scale.")
        groups, g_idx = g_idx[self._columns].unique(return_inverse=True)
        scales, zeros = self._region_rows(scales)[:, groups], self._region_rows(zeros)[:, groups]
        return Quantised(self.scheme.format, qweight, scales.float(), zeros, g_idx)

    def _unpack_region(self, words: Tensor) -> Tensor:
        """`words` is [outputs, inputs*]."""
        slices = (words[rows.start : rows.stop] for rows in self.region.rows)
        return torch.cat([_unpack(rows, self.scheme.bits, self.region.columns) for rows in slices])

    def _region_rows(self, tensor: Tensor) -> Tensor:
        return torch.cat([tensor[rows.start : rows.stop] for rows in self.region.rows])

    @property
    def _columns(self) -> slice:
        return slice(self.region.columns.start, self.region.columns.stop)

    @property
    def _num_groups(self) -> int:
        return ceil_div(self.inputs, self.scheme.group or self.inputs)

    def _num_words(self, num_values: int) -> int:
        return ceil_div(num_values * self.scheme.bits, 32)

    def _has(self, name: str) -> bool:
        return self.weights.holds(f"{self.module}.{name}")

    def _words(self, name: str, *shape: int) -> Tensor:
        return self._tensor(name, *shape, dtype=torch.int32)

    def _tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        tensor = self.weights.tensor(f"{self.module}.{name}", shape)
        if dtype and tensor.dtype != dtype:
            raise InputError(
                f"{self.module}.{name} is {tensor.dtype}, and quantization_config implies {dtype}. "
                "Check that config.json belongs to the checkpoint."
            )
        return tensor


def to_tensors(
    matrix: Quantised | BlockMatrix, scheme: Scheme, dtype: torch.dtype
) -> dict[str, Tensor]:
    """A module's tensors, by name. The `packed` layout is written only for symmetric weights."""
    if isinstance(matrix, BlockMatrix):
        return {"weight": matrix.data.unflatten(1, (-1, BLOCK_TYPES[matrix.type].nbytes))}
    if scheme.layout == "packed":
        return {
            "weight_packed": _pack(matrix.qweight, scheme.bits),
            "weight_scale": matrix.scales.to(dtype),
            "weight_shape": torch.tensor(matrix.qweight.shape),
        }
    if scheme.layout == "awq":
        return {
            "qweight": _pack(_reorder(matrix.qweight.T, _AWQ_ORDER), 4),
            "qzeros": _pack(_reorder(matrix.zeros.T, _AWQ_ORDER), 4),
            "scales": matrix.scales.T.half(),
        }
    offset = 0 if scheme.layout == "gptq_v2" else _GPTQ_V1_OFFSET[scheme.bits]
    return {
        "qweight": _pack(matrix.qweight, scheme.bits).T,
        "qzeros": _pack(matrix.zeros.T, scheme.bits) - offset,
        "scales": matrix.scales.T.half(),
        "g_idx": matrix.g_idx.int(),
    }
