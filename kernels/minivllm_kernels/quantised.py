"""Quantised matrices, as they pass from a checkpoint or a quantiser to a back end."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minivllm_kernels.errors import InputError
from minivllm_kernels.ggml import BlockMatrix
from minivllm_kernels.shapes import Format, round_up

FP8 = torch.float8_e4m3fn
QMAX = {torch.int8: 127, FP8: 448}
MIN_AMAX = 1e-30  # Keeps a scale from being zero.
MIN_BLOCK_K = 16  # A kernel takes a group's columns in blocks of this many,
MAX_BLOCK_K = 64  # or of a larger power of two up to this.
HADAMARD_SIZE = 64
_CHUNK_ENTRIES = 1 << 20  # Bounds the float temporaries of a large matrix.


class Region(NamedTuple):
    """Some rows and columns of a matrix, such as one rank's shard."""

    rows: Sequence[range]
    columns: range


@dataclass(frozen=True)
class Quantised:
    """weight[o, i] = (qweight[o, i] - zeros[o, g]) * scales[o, g], where g = g_idx[i]."""

    format: Format
    qweight: Tensor  # uint8 [outputs, inputs], unpacked. For fp8 it holds the bits.
    scales: Tensor  # float32 [outputs, groups]
    zeros: Tensor  # uint8 [outputs, groups]
    g_idx: Tensor  # int64 [inputs], on the CPU
    rotated: bool = False  # If so, it stores hadamard_rotate(weight) / HADAMARD_SIZE.

    def dequantize(self) -> Tensor:
        """Dequantises to float32 [outputs, inputs]."""
        g_idx = self.g_idx.to(self.qweight.device)
        weight = dequantize(self.format, self.qweight, self.scales[:, g_idx], self.zeros[:, g_idx])
        return hadamard_rotate(weight) if self.rotated else weight

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> Quantised:
        """Applies `change` to each tensor that has a row for every output."""
        return replace(
            self, qweight=change(self.qweight), scales=change(self.scales), zeros=change(self.zeros)
        )

    def padded(self, outputs: int) -> Quantised:
        """Appends rows of zeros, up to `outputs` rows."""
        return self.map_rows(lambda rows: F.pad(rows, (0, 0, 0, outputs - len(rows))))

    def refuse_rotated(self) -> None:
        """Called by a back end that does not rotate its inputs."""
        if self.rotated:
            raise ValueError("Only the cpu back end's int8 arithmetic takes a rotated matrix.")

    def sort_by_group(self) -> tuple[Tensor, int, Tensor | None]:
        """Makes each group's columns contiguous, and pads them to whole blocks.

        Returns the new qweight, the group size, and `perm`: the input that each column takes, or
        None if no column moved. A padding column takes the index past the last input.
        """
        inputs = len(self.g_idx)
        num_groups = self.scales.shape[1]
        counts = self.g_idx.bincount(minlength=num_groups)
        group_size = round_up(int(counts.max()), MIN_BLOCK_K)
        if self.g_idx.equal(sequential_groups(inputs, group_size)):
            return F.pad(self.qweight, (0, -inputs % block_k(group_size))), group_size, None
        sorted_groups, sorted_inputs = self.g_idx.sort(stable=True)
        group_starts = counts.cumsum(0) - counts
        offsets = torch.arange(inputs) - group_starts[sorted_groups]
        perm = torch.full((num_groups * group_size,), inputs)
        perm[sorted_groups * group_size + offsets] = sorted_inputs
        return F.pad(self.qweight, (0, 1))[:, perm], group_size, perm.int()


def block_k(group_size: int) -> int:
    """The columns that a kernel takes at once: a power of two that divides the group."""
    return min(MAX_BLOCK_K, group_size & -group_size)


def sequential_groups(inputs: int, group_size: int | None) -> Tensor:
    """The g_idx of a matrix without activation order."""
    return torch.arange(inputs) // (group_size or inputs)


def dequantize(format: str, qweight: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    return (qweight.view(FP8).float() if format == "fp8" else qweight.float() - zeros) * scales


def pack_nibbles(qweight: Tensor) -> Tensor:
    """Two 4-bit columns to a byte, the even one in the low nibble."""
    return qweight[:, ::2] | (qweight[:, 1::2] << 4)


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def hadamard_rotate(rows: Tensor) -> Tensor:
    """Multiplies each block of a row by a Hadamard matrix, which spreads outliers over the block.

    Rotating twice multiplies by HADAMARD_SIZE, and so does rotating both sides of a dot product.
    """
    h2 = torch.tensor([[1, 1], [1, -1]], dtype=torch.float64, device=rows.device)
    h8 = h2.kron(h2).kron(h2)
    signs = h8.flatten()  # Without these, a block's mean would gather in its first entry.
    h64 = signs[:, None] * h8.kron(h8) * signs
    # float64 hides the order of the sums, which depends on the number of threads.
    return (rows.double().reshape(-1, HADAMARD_SIZE) @ h64).float().view(rows.shape)


def quantise_absmax(
    values: Tensor, dtype: torch.dtype, scale_dtype: torch.dtype = torch.float32
) -> tuple[Tensor, Tensor]:
    """Returns int8 or fp8 values, and float32 scales [..., 1] that are exact in `scale_dtype`."""
    values = values.float()
    scales = values.abs().amax(-1, keepdim=True).clamp(min=MIN_AMAX) / QMAX[dtype]
    scales = scales.to(scale_dtype).clamp(min=torch.finfo(scale_dtype).tiny / 1024).float()
    scaled = (values / scales).clamp_(-QMAX[dtype], QMAX[dtype])
    return (scaled.round_() if dtype == torch.int8 else scaled).to(dtype), scales


def round_to_nearest(
    weight: Tensor,
    format: Format,
    group_size: int | None = None,
    scale_dtype: torch.dtype = torch.float32,
    may_rotate: bool = False,
) -> Quantised:
    """int4 is asymmetric, and 8 bits are symmetric. With no `group_size`, a row has one scale."""
    inputs = weight.shape[1]
    group_size = min(group_size or inputs, inputs)
    rotated = may_rotate and inputs % HADAMARD_SIZE == 0 and group_size % HADAMARD_SIZE == 0
    # Results that were kept in chunks would lie between the freed temporaries, and strand them.
    results: list[Tensor] = []
    step = max(1, _CHUNK_ENTRIES // inputs)
    for start in range(0, len(weight), step):
        rows = weight[start : start + step]
        rows = hadamard_rotate(rows) / HADAMARD_SIZE if rotated else rows.float()
        grouped = F.pad(rows, (0, -inputs % group_size)).unflatten(1, (-1, group_size))
        if format == "int4":
            low = grouped.amin(-1, keepdim=True).clamp(max=0)
            high = grouped.amax(-1, keepdim=True).clamp(min=0)
            scales = (high - low).clamp(min=MIN_AMAX) / 15
            zeros = (-low / scales).round()
            qweight = ((grouped / scales).round() + zeros).clamp(0, 15).byte()
        else:
            dtype, zero = (FP8, 0) if format == "fp8" else (torch.int8, 128)
            signed, scales = quantise_absmax(grouped, dtype, scale_dtype)
            zeros = torch.full_like(scales, zero)
            qweight = signed.view(torch.uint8) ^ zero  # Flipping an int8's sign bit adds 128.
        chunks = qweight.flatten(1)[:, :inputs], scales[..., 0], zeros[..., 0].byte()
        results = results or [chunk.new_empty(len(weight), chunk.shape[1]) for chunk in chunks]
        for result, chunk in zip(results, chunks, strict=True):
            result[start : start + step] = chunk
    qweight, scales, zeros = results
    return Quantised(format, qweight, scales, zeros, sequential_groups(inputs, group_size), rotated)


@dataclass(frozen=True)
class Mixed:
    """A fused matrix whose parts, from the first rows to the last, differ in type."""

    parts: Sequence[Tensor | BlockMatrix]

    def split(self, gated: bool, experts: int) -> Iterator[Tensor | BlockMatrix]:
        """Matrices of one type each, with the same rows of every expert. Gate and up stay apart."""
        count = len(self.parts) // experts
        if gated or experts > 1:
            runs = [self.parts[index::count] for index in range(count)]
        else:
            runs = [list(run) for _, run in groupby(self.parts, _block_type)]
        for matrix in map(concat_rows, runs):
            if not isinstance(matrix, Tensor | BlockMatrix):
                raise InputError("A layer's experts differ in type. Quantise them alike.")
            yield matrix


def _block_type(matrix: Tensor | Quantised | BlockMatrix) -> str | None:
    return matrix.type if isinstance(matrix, BlockMatrix) else None


def concat_rows(
    matrices: Sequence[Tensor | Quantised | BlockMatrix],
) -> Tensor | Quantised | BlockMatrix | Mixed:
    """Fuses matrices that share their input, such as Q, K and V."""
    if len(matrices) == 1:
        return matrices[0]
    plain = [matrix for matrix in matrices if isinstance(matrix, Tensor)]
    quantised = [matrix for matrix in matrices if isinstance(matrix, Quantised)]
    blocks = [matrix for matrix in matrices if isinstance(matrix, BlockMatrix)]
    if len(plain) == len(matrices):
        return torch.cat(plain)
    if not quantised:
        if len(set(map(_block_type, matrices))) > 1:
            return Mixed([matrix for matrix in matrices if not isinstance(matrix, Quantised)])
        return replace(blocks[0], data=torch.cat([matrix.data for matrix in blocks]))
    first = quantised[0]
    alike = all(m.g_idx.equal(first.g_idx) and m.rotated == first.rotated for m in quantised)
    if plain or blocks or not alike:
        raise InputError("they are fused into one matrix, and are not quantised alike")
    fields = ((matrix.qweight, matrix.scales, matrix.zeros) for matrix in quantised)
    qweight, scales, zeros = map(torch.cat, zip(*fields, strict=True))
    return replace(first, qweight=qweight, scales=scales, zeros=zeros)
