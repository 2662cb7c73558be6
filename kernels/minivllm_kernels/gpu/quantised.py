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
