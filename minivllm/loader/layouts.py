"""The tensors that published checkpoints keep a quantised matrix in, read and written."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from minivllm.errors import InputError
from minivllm.loader.scheme import Scheme
from minivllm_kernels.quantised import FP8, Quantised, Region, even_groups
from minivllm_kernels.shapes import ceil_div

if TYPE_CHECKING:
    from minivllm.loader.weights import StoredWeights

# The nibble, counted from the lowest, that holds each of an AWQ word's columns.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
_AWQ_COLUMNS = [0, 2, 4, 6, 1, 3, 5, 7]
# GPTQ v1 stores each zero point less one. It is taken from whole words, so a 0 borrows.
_ONES = {4: 0x11111111, 8: 0x01010101}


def unpack(words: Tensor, bits: int) -> Tensor:
    """The qweight in each row of int32 words, lowest bits first."""
    qweight = words.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
    qweight = qweight if bits == 8 else torch.stack([qweight & 15, qweight >> 4], -1)
    return qweight.view(len(words), words.shape[1] * 32 // bits)


def pack(qweight: Tensor, bits: int) -> Tensor:
    qweight = F.pad(qweight, (0, -qweight.shape[1] % (32 // bits)))
    joined = qweight if bits == 8 else qweight[:, ::2] | qweight[:, 1::2] << 4
    return joined.flatten().view(torch.int32).view(len(qweight), -1)


def _shuffle(qweight: Tensor, order: list[int]) -> Tensor:
    return qweight.unflatten(1, (-1, 8))[:, :, order].flatten(1)


def _codes_in(words: Tensor, wanted: range, bits: int, order: list[int] | None = None) -> Tensor:
    """Some of each row's qweight, unpacked from only the words that hold them."""
    first, skipped = divmod(wanted.start, 32 // bits)
    qweight = unpack(words[:, first : ceil_div(wanted.stop, 32 // bits)], bits)
    return (_shuffle(qweight, order) if order else qweight)[:, skipped : skipped + len(wanted)]


@dataclass(frozen=True)
class Reader:
    """Of one matrix."""

    files: StoredWeights
    scheme: Scheme
    name: str
    outputs: int
    inputs: int
    region: Region | None = None  # The qweight outside it are not touched.

    def read(self) -> Quantised | None:
        """None if the checkpoint left this one as it was."""
        layout = self.scheme.layout
        if layout == "scaled":
            return self._scaled() if self._holds("weight_scale", "weight_scale_inv") else None
        if layout == "packed":
            return self._packed() if self._holds("weight_packed") else None
        if not self._holds("qweight"):
            return None
        return self._awq() if layout == "awq" else self._gptq()

    def _awq(self) -> Quantised:
        words, columns = self._words("qweight", self.inputs, self.outputs), self._region.columns
        own = words[columns.start : columns.stop]
        qweight = torch.cat([_codes_in(own, rows, 4, _AWQ_NIBBLES).T for rows in self._region.rows])
        zeros = _shuffle(unpack(self._words("qzeros", self._groups, self.outputs), 4), _AWQ_NIBBLES)
        return self._matrix(qweight, self._tensor("scales", self._groups, self.outputs).T, zeros.T)

    def _gptq(self) -> Quantised:
        bits = self.scheme.bits
        words = self._tensor("qweight", self._in_words(self.inputs), self.outputs, of=torch.int32)
        zeros = self._words("qzeros", self._groups, self.outputs)
        zeros = unpack(zeros if self.scheme.layout == "gptq_v2" else zeros + _ONES[bits], bits)
        scales = self._tensor("scales", self._groups, self.outputs)
        return self._matrix(self._codes(words.T), scales.T, zeros.T, "g_idx")

    def _packed(self) -> Quantised:
        bits, scales = self.scheme.bits, self._scales("weight_scale")
        zeros = torch.full(scales.shape, 1 << bits - 1, dtype=torch.uint8)
        if self._holds("weight_zero_point"):
            shape = self._in_words(self.outputs), self._groups
            zeros = unpack(self._tensor("weight_zero_point", *shape, of=torch.int32).T, bits).T
        qweight = self._codes(self._words("weight_packed", self.outputs, self.inputs))
        return self._matrix(qweight, scales, zeros, "weight_g_idx")

    def _codes(self, words: Tensor) -> Tensor:
        """Of our region, from words that hold an output's inputs."""
        rows, columns = self._region
        return torch.cat(
            [_codes_in(words[run.start : run.stop], columns, self.scheme.bits) for run in rows]
        )

    def _own_rows(self, tensor: Tensor) -> Tensor:
        return torch.cat([tensor[run.start : run.stop] for run in self._region.rows])

    @property
    def _region(self) -> Region:
        return self.region or Region([range(self.outputs)], range(self.inputs))

    def _scaled(self) -> Quantised:
        is_float = self.scheme.format == "fp8"
        values = self._tensor(
            "weight", self.outputs, self.inputs, of=FP8 if is_float else torch.int8
        )
        columns = self._region.columns
        qweight = self._own_rows(values.view(torch.uint8)[:, columns.start : columns.stop]) ^ (
            0 if is_float else 128
        )
        if is_float and (qweight & 127 == 127).any():
            raise InputError(f"{self.name}.weight holds NaN. Fetch the checkpoint again.")
        scales = self._scales("weight_scale" if self._holds("weight_scale") else "weight_scale_inv")
        zeros = torch.zeros(scales.shape)
        if not is_float:
            zeros = (
                self._scales("weight_zero_point") if self._holds("weight_zero_point") else zeros
            ) + 128
        return self._matrix(qweight, scales, zeros.byte(), "weight_g_idx")

    def _scales(self, part: str) -> Tensor:
        """For each output and group, from one for the whole matrix, each row or each block."""
        stored, rows = self.files.tensor(f"{self.name}.{part}").float(), self.scheme.block_rows
        if stored.numel() == 1:
            return stored.reshape(1, 1).expand(self.outputs, self._groups)
        if stored.shape != (self.outputs,):
            stored = self._tensor(part, ceil_div(self.outputs, rows), self._groups).float()
        return stored.view(len(stored), -1).repeat_interleave(rows, 0)[: self.outputs]

    def _matrix(self, qweight: Tensor, scales: Tensor, zeros: Tensor, index: str = "") -> Quantised:
        group_of = even_groups(self.inputs, self.scheme.group)
        if self._holds(index):  # Activation order: any input may belong to any group.
            group_of = self._tensor(index, self.inputs).long()
            if not 0 <= group_of.min() <= group_of.max() < self._groups:
                raise InputError(f"{self.name}.{index} names a group that has no scale.")
        columns = self._region.columns
        used, group_of = group_of[columns.start : columns.stop].unique(return_inverse=True)
        scales, zeros = (self._own_rows(one)[:, used] for one in (scales, zeros))
        return Quantised(self.scheme.format, qweight, scales.float(), zeros, group_of)

    @property
    def _groups(self) -> int:
        return ceil_div(self.inputs, self.scheme.group or self.inputs)

    def _in_words(self, qweight: int) -> int:
        return ceil_div(qweight * self.scheme.bits, 32)

    def _holds(self, *parts: str) -> bool:
        return any(self.files.holds(f"{self.name}.{part}") for part in parts)

    def _words(self, part: str, rows: int, qweight: int) -> Tensor:
        return self._tensor(part, rows, self._in_words(qweight), of=torch.int32)

    def _tensor(self, part: str, *shape: int, of: torch.dtype | None = None) -> Tensor:
        tensor = self.files.tensor(f"{self.name}.{part}", shape)
        if of and tensor.dtype != of:
            raise InputError(
                f"{self.name}.{part} is {tensor.dtype}, and quantization_config implies {of}. "
                "Check that config.json belongs to the checkpoint."
            )
        return tensor


def write(matrix: Quantised, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
    """A module's tensors. The `packed` layout is written only for symmetric qweight."""
    bits = scheme.bits
    if scheme.layout == "packed":
        return {
            "weight_packed": pack(matrix.qweight, bits),
            "weight_scale": matrix.scales.to(dtype),
            "weight_shape": torch.tensor(matrix.qweight.shape),
        }
    if scheme.layout == "awq":
        qweight, zeros = (
            pack(_shuffle(one.T, _AWQ_COLUMNS), 4) for one in (matrix.qweight, matrix.zeros)
        )
        return {"qweight": qweight, "qzeros": zeros, "scales": matrix.scales.T.half()}
    return {
        "qweight": pack(matrix.qweight, bits).T,
        "qzeros": pack(matrix.zeros.T, bits) - (0 if scheme.layout == "gptq_v2" else _ONES[bits]),
        "scales": matrix.scales.T.half(),
        "g_idx": matrix.group_of.int(),
    }
