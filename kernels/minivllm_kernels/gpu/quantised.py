"""Conversions in registers, for quantised weights and for the entries of an 8-bit KV cache."""

import triton
import triton.language as tl


@triton.jit
def from_float8(byte):
    """Decodes e4m3 by its bits, since cards before sm_89 lack the type."""
    bits = byte.to(tl.uint16)
    half = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.uint16)
    return half.to(tl.float16, bitcast=True).to(tl.float32) * 256  # The biases differ by 8.


@triton.jit
def to_byte(values, FLOAT8: tl.constexpr):
    """Rounds to e4m3 or int8. Adding a large constant rounds a float into its lowest bits."""
    if FLOAT8:
        magnitude = tl.abs(values)
        bits = magnitude.to(tl.int32, bitcast=True)
        normal = (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20
        subnormal = (magnitude + 2.0**14).to(tl.int32, bitcast=True) & 15
        byte = tl.where(magnitude < 2.0**-6, subnormal, normal) | tl.where(values < 0, 128, 0)
    else:
        byte = (values + 1.5 * 2**23).to(tl.int32, bitcast=True)
    return (byte & 255).to(tl.uint8)


@triton.jit
def from_byte(byte, FLOAT8: tl.constexpr):
    return from_float8(byte) if FLOAT8 else byte.to(tl.int8, bitcast=True).to(tl.float32)


@triton.jit
def dequantize_tile(
    qweight,
    scales,
    zeros,
    rows,  # int64 [N, 1]
    mask,  # [N, 1]
    start,
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Returns float32 [N, BLOCK_K]: the columns from `start` on, which lie in one group."""
    group = rows * tl.cdiv(WIDTH, GROUP) + start // GROUP
    if FORMAT == "int4":
        offsets = rows * (WIDTH // 2) + start // 2 + tl.arange(0, BLOCK_K // 2)[None, :]
        packed = tl.load(qweight + offsets, mask, other=0)
        q = tl.interleave(packed & 15, packed >> 4)
    else:
        q = tl.load(qweight + rows * WIDTH + start + tl.arange(0, BLOCK_K)[None, :], mask, other=0)
    if FORMAT == "fp8":
        unscaled = from_float8(q)
    else:
        unscaled = q.to(tl.float32) - tl.load(zeros + group, mask, other=0).to(tl.float32)
    return unscaled * tl.load(scales + group, mask, other=0.0)


@triton.jit
def dequantize_blocks(
    data,  # The bytes of a BlockMatrix. `BlockMatrix.fields` takes them apart in the same way.
    rows,  # int64 [N, 1]
    start,
    TYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    BYTES: tl.constexpr,  # Of a block.
):
    """Returns float32 [N, 32]: the columns from `start` on."""
    i = tl.arange(0, 32)[None, :]
    if TYPE == "Q4_K" or TYPE == "Q5_K" or TYPE == "Q6_K":
        block = data + (rows * (WIDTH // 256) + start // 256) * BYTES
        run = start % 256 // 32
        if TYPE == "Q6_K":
            codes = _bits(block + run // 4 * 64 + run % 2 * 32 + i, run // 2 % 2 * 4, 4)
            codes |= _bits(block + 128 + run // 4 * 32 + i, run % 4 * 2, 2) << 4
            sub_scales = from_byte(tl.load(block + 192 + 2 * run + i // 16), False)
            weight = _half(block + 208) * sub_scales * (codes - 32)
        else:
            codes = _bits(block + BYTES - 128 + run // 2 * 32 + i, run % 2 * 4, 4)
            if TYPE == "Q5_K":
                codes |= _bits(block + 16 + i, run, 1) << 4
            weight = _half(block) * _six_bits(block, run, 0) * codes
            weight -= _half(block + 2) * _six_bits(block, run, 4)
    else:
        block = data + (rows * (WIDTH // 32) + start // 32) * BYTES
        if TYPE == "Q8_0":
            weight = _half(block) * from_byte(tl.load(block + 2 + i), False)
        else:
            codes = _bits(block + BYTES - 16 + i % 16, i // 16 * 4, 4)
            if TYPE == "Q5_0" or TYPE == "Q5_1":
                codes |= _bits(block + BYTES - 20 + i // 8, i % 8, 1) << 4
            if TYPE == "MXFP4":
                low = codes & 7
                doubled = low + tl.maximum(low - 4, 0) + tl.where(low == 7, 2, 0)
                scale = (_bits(block, 0, 8) << 23).to(tl.float32, bitcast=True) * 0.5
                weight = scale * tl.where(codes < 8, doubled, -doubled)
            elif TYPE == "Q4_1" or TYPE == "Q5_1":
                weight = _half(block) * codes + _half(block + 2)
            else:
                weight = _half(block) * (codes - (8 if TYPE == "Q4_0" else 16))
    return weight


@triton.jit
def _bits(pointer, first, COUNT: tl.constexpr):
    return tl.load(pointer).to(tl.int32) >> first & (1 << COUNT) - 1


@triton.jit
def _half(pointer):
    return tl.load(pointer.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def _six_bits(block, group, AT: tl.constexpr):
    """A group's sub-scale if AT is 0, or its sub-offset if AT is 4."""
    byte = _bits(block + 4 + AT + group % 4, 0, 8)
    return tl.where(group < 4, byte & 63, _bits(block + 12 + group % 4, AT, 4) | byte >> 6 << 4)
