"""Matrices of 8-bit and 4-bit qweight, as they pass from a file or a quantiser to a back end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minivllm_kernels.errors import InputError
from minivllm_kernels.shapes import Format, round_up

FP8 = torch.float8_e4m3fn
LARGEST = {torch.int8: 127, FP8: 448}
LEAST_PEAK = 1e-30  # Keeps a scale from being zero.
SHORTEST_RUN, LONGEST_RUN = 16, 64  # Of columns that a kernel takes at once.
ROTATED_BLOCK = 64  # Inputs that `rotate` mixes.
_ENTRIES_AT_ONCE = 1 << 20


class Region(NamedTuple):
    """A part of a matrix."""

    rows: Sequence[range]
    columns: range


@dataclass(frozen=True)
class Quantised:
    """A weight is (code - zero) * scale, with those of its input's group."""

    format: Format
    qweight: Tensor  # uint8 [outputs, inputs]. For fp8 they are its bits, and the zeros are 0.
    scales: Tensor  # float32 [outputs, groups]
    zeros: Tensor  # uint8 [outputs, groups]
    group_of: Tensor  # int64 [inputs], on the CPU
    rotated: bool = False  # Then the qweight stand for rotate(matrix) / ROTATED_BLOCK.

    def expand(self) -> Tensor:
        groups = self.group_of.to(self.qweight.device)
        weights = widen(self.format, self.qweight, self.scales[:, groups], self.zeros[:, groups])
        return rotate(weights) if self.rotated else weights

    def rows(self, picks: slice | Tensor) -> Quantised:
        qweight, scales, zeros = self.qweight[picks], self.scales[picks], self.zeros[picks]
        return replace(self, qweight=qweight, scales=scales, zeros=zeros)

    def padded(self, outputs: int) -> Quantised:
        """With rows of zeros up to that many."""
        fields = self.qweight, self.scales, self.zeros
        qweight, scales, zeros = (F.pad(one, (0, 0, 0, outputs - len(one))) for one in fields)
        return replace(self, qweight=qweight, scales=scales, zeros=zeros)

    def refuse_rotated(self) -> None:
        """For a back end that would multiply the qweight by inputs as they come."""
        if self.rotated:
            raise ValueError("Only the cpu back end's int8 arithmetic takes a rotated matrix.")

    def cpu(self) -> Quantised:
        qweight, scales, zeros = self.qweight.cpu(), self.scales.cpu(), self.zeros.cpu()
        return replace(self, qweight=qweight, scales=scales, zeros=zeros)

    def in_groups(self) -> tuple[Tensor, int, Tensor | None]:
        """The qweight with each group's side by side, a group's size, and each column's input.

        The last is None if no column has moved. Padding takes an input past the last, which is 0.
        """
        inputs, groups = len(self.group_of), self.scales.shape[1]
        counts = self.group_of.bincount(minlength=groups)
        size = round_up(int(counts.max()), SHORTEST_RUN)
        if self.group_of.equal(even_groups(inputs, size)):
            return F.pad(self.qweight, (0, -inputs % run_of(size))), size, None
        groups_in_order, order = self.group_of.sort(stable=True)
        place = torch.arange(inputs) - (counts.cumsum(0) - counts)[groups_in_order]
        padded = torch.full((groups * size,), inputs)
        padded[groups_in_order * size + place] = order
        return F.pad(self.qweight, (0, 1))[:, padded], size, padded.int()


def run_of(group: int) -> int:
    return min(LONGEST_RUN, group & -group)


def even_groups(inputs: int, size: int | None) -> Tensor:
    return torch.arange(inputs) // (size or inputs)


def widen(format: Format, qweight: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    return (qweight.view(FP8).float() if format == "fp8" else qweight.float() - zeros) * scales


def rotate(rows: Tensor) -> Tensor:
    """Each block of a row times a Hadamard matrix, which spreads a large value over the block.

    Twice over, it multiplies by ROTATED_BLOCK. So rotate(w) . rotate(x) is w . x times that.
    """
    pair = torch.tensor([[1, 1], [1, -1]], dtype=torch.float64, device=rows.device)
    eight = pair.kron(pair).kron(pair)
    signs = eight.flatten()  # They spread a block's mean, which would else gather in one place.
    hadamard = signs[:, None] * eight.kron(eight) * signs
    # In float64, so that the order of the sums, which threads may change, does not show.
    return (rows.double().reshape(-1, ROTATED_BLOCK) @ hadamard).float().view(rows.shape)


def scale_down(
    values: Tensor, dtype: torch.dtype, scale_type: torch.dtype = torch.float32
) -> tuple[Tensor, Tensor]:
    """int8 or fp8 values, and the scale that takes each row's largest to the type's."""
    wide = values.float()
    scales = wide.abs().amax(-1, keepdim=True).clamp(min=LEAST_PEAK) / LARGEST[dtype]
    scales = scales.to(scale_type).clamp(min=torch.finfo(scale_type).tiny / 1024).float()
    small = (wide / scales).clamp_(-LARGEST[dtype], LARGEST[dtype])
    return (small.round_() if dtype == torch.int8 else small).to(dtype), scales


def round_to_nearest(
    weight: Tensor,
    format: Format,
    group: int | None = None,
    scale_type: torch.dtype = torch.float32,
    may_rotate: bool = False,
) -> Quantised:
    """With no `group`, a row has one scale. int4 spans a group's range; 8 bits are symmetric."""
    inputs, parts = weight.shape[1], []
    group = min(group or inputs, inputs)
    rotated = may_rotate and not (inputs % ROTATED_BLOCK or group % ROTATED_BLOCK)
    for rows in weight.split(max(1, _ENTRIES_AT_ONCE // inputs)):
        wide = rotate(rows) / ROTATED_BLOCK if rotated else rows.float()
        grouped = F.pad(wide, (0, -inputs % group)).unflatten(1, (-1, group))
        if format == "int4":
            low, high = grouped.amin(-1, True).clamp(max=0), grouped.amax(-1, True).clamp(min=0)
            scales = (high - low).clamp(min=LEAST_PEAK) / 15
            zeros = (-low / scales).round()
            qweight = ((grouped / scales).round() + zeros).clamp(0, 15).byte()
        else:
            small, scales = scale_down(grouped, FP8 if format == "fp8" else torch.int8, scale_type)
            zeros = torch.full_like(scales, 0 if format == "fp8" else 128)
            qweight = small.view(torch.uint8) ^ (0 if format == "fp8" else 128)
        parts.append((qweight.flatten(1)[:, :inputs], scales[..., 0], zeros[..., 0].byte()))
    qweight, scales, zeros = map(torch.cat, zip(*parts, strict=True))
    return Quantised(format, qweight, scales, zeros, even_groups(inputs, group), rotated)


def stack(parts: Sequence[Tensor | Quantised]) -> Tensor | Quantised:
    """One matrix with the rows of all."""
    if len(parts) == 1:
        return parts[0]
    if len(plain := [part for part in parts if isinstance(part, Tensor)]) == len(parts):
        return torch.cat(plain)
    packed = [part for part in parts if isinstance(part, Quantised)]
    first = packed[0]
    alike = (one.group_of.equal(first.group_of) and one.rotated == first.rotated for one in packed)
    if plain or not all(alike):
        raise InputError("they are multiplied as one matrix, and are not quantised alike")
    fields = ((part.qweight, part.scales, part.zeros) for part in packed)
    qweight, scales, zeros = map(torch.cat, zip(*fields, strict=True))
    return replace(first, qweight=qweight, scales=scales, zeros=zeros)
