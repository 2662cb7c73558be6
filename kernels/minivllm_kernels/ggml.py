"""Matrices in ggml's block types, as GGUF files store them.

A row is a run of blocks, and a block is a few groups of weights. Every type decodes as

    weight = scale * sub_scale * (code - zero) + offset * sub_offset

A block has one scale and one offset, and a group has one sub-scale and one sub-offset, which are
small integers. Only the K-quants have more than one group in a block.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minivllm_kernels.errors import InputError


class BlockType(NamedTuple):
    size: int  # Weights in a block.
    nbytes: int  # Of a block.
    bits: int  # Of a code.
    zero: int
    group_size: int = 32
    has_offset: bool = False


BLOCK_TYPES = {
    "Q8_0": BlockType(32, 34, bits=8, zero=128),
    "Q4_0": BlockType(32, 18, bits=4, zero=8),
    "Q4_1": BlockType(32, 20, bits=4, zero=0, has_offset=True),
    "Q5_0": BlockType(32, 22, bits=5, zero=16),
    "Q5_1": BlockType(32, 24, bits=5, zero=0, has_offset=True),
    "Q4_K": BlockType(256, 144, bits=4, zero=0, has_offset=True),
    "Q5_K": BlockType(256, 176, bits=5, zero=0, has_offset=True),
    "Q6_K": BlockType(256, 210, bits=6, zero=32, group_size=16),
    "MXFP4": BlockType(32, 17, bits=4, zero=0),  # Its codes are E2M1 floats, doubled.
}


class Fields(NamedTuple):
    """A matrix's blocks, taken apart. Each tensor is [outputs, blocks, ...]."""

    codes: Tensor  # uint8 [..., weights in a block]
    scales: Tensor  # float16 [..., 1]. MXFP4 has bfloat16.
    offsets: Tensor | None = None  # float16 [..., 1]
    sub_scales: Tensor | None = None  # int8 [..., groups in a block]
    sub_offsets: Tensor | None = None  # Likewise.


@dataclass(frozen=True)
class BlockMatrix:
    type: str  # A key of BLOCK_TYPES.
    data: Tensor  # uint8 [outputs, bytes of a row]
    inputs: int
    perm: Tensor | None = None  # int32 [inputs]: the input that each column takes, if out of order.

    def __post_init__(self) -> None:
        block = BLOCK_TYPES[self.type]
        if self.data.shape[1] * block.size != self.inputs * block.nbytes:
            raise ValueError(f"{self.data.shape[1]} bytes are not {self.inputs} of {self.type}.")

    @staticmethod
    def from_mxfp4(blocks: Tensor, scales: Tensor) -> BlockMatrix:
        """From gpt-oss's safetensors: uint8 [outputs, groups, 16] and E8M0 [outputs, groups]."""
        # They pair neighbours in a byte, and ggml pairs weight i with weight i + 16.
        low, high = torch.stack([blocks & 15, blocks >> 4], -1).flatten(2).chunk(2, -1)
        data = torch.cat([scales[..., None], low | (high << 4)], -1).flatten(1)
        return BlockMatrix("MXFP4", data, 32 * blocks.shape[1])

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> BlockMatrix:
        return replace(self, data=change(self.data))

    def padded(self, outputs: int) -> BlockMatrix:
        """Appends rows of zeros, up to `outputs` rows."""
        return self.map_rows(lambda rows: F.pad(rows, (0, 0, 0, outputs - len(rows))))

    def take(self, rows: Sequence[range], columns: range) -> BlockMatrix:
        """Some rows and columns, such as one rank's shard: `matrix.take(*region)`."""
        block = BLOCK_TYPES[self.type]
        if columns.start % block.size or columns.stop % block.size:
            raise InputError(
                f"Shards of {len(columns)} columns would cut {self.type}'s blocks of {block.size}. "
                "Use fewer tensor-parallel ranks."
            )
        start, stop = (i // block.size * block.nbytes for i in (columns.start, columns.stop))
        pieces = [self.data[span.start : span.stop, start:stop] for span in rows]
        data = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        return BlockMatrix(self.type, data, len(columns))

    def dequantize(self) -> Tensor:
        """Dequantises to float32 [outputs, inputs], with ggml's own roundings."""
        block, fields = BLOCK_TYPES[self.type], self.fields()
        codes = fields.codes.unflatten(2, (-1, block.group_size))
        if self.type == "MXFP4":
            codes = _twice_e2m1(codes)
        weight = (codes.float() - block.zero) * _by_group(fields.scales, fields.sub_scales)
        if fields.offsets is not None:
            weight += _by_group(fields.offsets, fields.sub_offsets)
        return weight.flatten(1)[:, slice(None) if self.perm is None else self.perm.argsort()]

    def fields(self) -> Fields:
        """Follows the structs of ggml-common.h."""
        blocks = self.data.unflatten(1, (-1, BLOCK_TYPES[self.type].nbytes))
        match self.type:
            case "Q8_0":
                scales, codes = blocks.split([2, 32], -1)
                return Fields(codes ^ 128, _half(scales))
            case "MXFP4":
                exponents, codes = blocks.split([1, 16], -1)
                scales = torch.exp2(exponents.double() - 128).bfloat16()
                return Fields(_split_bits(codes, 4), scales)
            case "Q6_K":
                low, high, sub_scales, scales = blocks.split([128, 64, 16, 2], -1)
                codes = _split_bits(low, 4, run=64) | (_split_bits(high, 2, run=32) << 4)
                return Fields(codes, _half(scales), sub_scales=sub_scales.view(torch.int8))
            case "Q4_K" | "Q5_K":
                codes = _split_bits(blocks[..., -128:], 4, run=32)
                if self.type == "Q5_K":
                    codes |= _split_bits(blocks[..., 16:48], 1) << 4
                scales, minima = _half(blocks[..., :2]), _half(blocks[..., 2:4])
                return Fields(codes, scales, -minima, *_six_bit_pairs(blocks[..., 4:16]))
            case _:
                block = BLOCK_TYPES[self.type]
                codes = _split_bits(blocks[..., -16:], 4)
                if block.bits == 5:
                    codes |= _spread_bits(_aligned(blocks[..., -20:-16])) << 4
                offsets = _half(blocks[..., 2:4]) if block.has_offset else None
                return Fields(codes, _half(blocks[..., :2]), offsets)


def _split_bits(packed: Tensor, bits: int, run: int | None = None) -> Tensor:
    """Each run of bytes gives the lowest `bits` of all its bytes, then the next ones, and so on."""
    mask = (2**bits - 1) * 0x01010101  # Whole words go through torch four times as fast.
    words = _aligned(packed).view(torch.int32).unflatten(-1, (-1, (run or packed.shape[-1]) // 4))
    pieces = [(words >> shift) & mask for shift in range(0, 8, bits)]
    return torch.cat(pieces, -1).flatten(-2).view(torch.uint8)


def _spread_bits(packed: Tensor) -> Tensor:
    """A byte for each bit, lowest first. The product repeats a nibble every seven bits."""
    nibbles = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
    return (nibbles.int() * 0x204081 & 0x01010101).view(torch.uint8)


def _six_bit_pairs(packed: Tensor) -> tuple[Tensor, Tensor]:
    """Twelve bytes hold eight sub-scales and eight sub-offsets."""
    scales, offsets, nibbles = packed.chunk(3, -1)
    scales = torch.cat([scales & 63, (nibbles & 15) | (scales >> 6 << 4)], -1)
    offsets = torch.cat([offsets & 63, (nibbles >> 4) | (offsets >> 6 << 4)], -1)
    return scales.view(torch.int8), offsets.view(torch.int8)


def _twice_e2m1(codes: Tensor) -> Tensor:
    """0, 1, 2, 3, 4, 6, 8 and 12, and then their negatives."""
    low = codes.view(torch.int8) & 7
    magnitude = low + (low - 4).clamp(min=0) + 2 * (low == 7)
    return magnitude.where(codes < 8, -magnitude)


def _half(pairs: Tensor) -> Tensor:
    return _aligned(pairs).view(torch.float16)


def _aligned(field: Tensor) -> Tensor:
    return field.clone(memory_format=torch.contiguous_format)


def _by_group(of_block: Tensor, of_group: Tensor | None) -> Tensor:
    return (of_block.float() if of_group is None else of_block.float() * of_group)[..., None]
