"""Between qweight and floats, in registers: for weights, and for 8-bit cache entries."""

import triton
import triton.language as tl


@triton.jit
def from_float8(qweight):
    """e4m3 by its bits, since cards before sm_89 have no such type. It is a float16 over 256."""
    bits = qweight.to(tl.uint16)
    halves = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.uint16)
    return halves.to(tl.float16, bitcast=True).to(tl.float32) * 256


@triton.jit
def to_byte(values, FLOAT8: tl.constexpr):
    """Rounds to nearest. Adding a large power of two leaves a count in a float's lowest bits."""
    if FLOAT8:
        size = tl.abs(values)
        bits = size.to(tl.int32, bitcast=True)
        normal = (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
        qweight = tl.where(size < 0.015625, subnormal, normal) | tl.where(values < 0, 128, 0)
    else:
        qweight = (values + 12582912.0).to(tl.int32, bitcast=True)
    return (qweight & 255).to(tl.uint8)


@triton.jit
def from_byte(qweight, FLOAT8: tl.constexpr):
    return from_float8(qweight) if FLOAT8 else qweight.to(tl.int8, bitcast=True).to(tl.float32)


@triton.jit
def load_weights(
    qweight,
    scales,
    zeros,
    rows,  # int64 [OUTPUT_TILE, 1]
    inside,
    start,
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
):
    """RUN columns, which lie in one group, in float32."""
    group = rows * tl.cdiv(WIDTH, GROUP) + start // GROUP
    if FORMAT == "int4":
        pairs = rows * (WIDTH // 2) + start // 2 + tl.arange(0, RUN // 2)[None, :]
        packed = tl.load(qweight + pairs, inside, other=0)
        small = tl.interleave(packed & 15, packed >> 4)
    else:
        small = tl.load(
            qweight + rows * WIDTH + start + tl.arange(0, RUN)[None, :], inside, other=0
        )
    if FORMAT == "fp8":
        wide = from_float8(small)
    else:
        wide = small.to(tl.float32) - tl.load(zeros + group, inside, other=0).to(tl.float32)
    return wide * tl.load(scales + group, inside, other=0.0)
