"""Residual + norm, and the gated activation: one pass over memory each."""

import triton
import triton.language as tl


@triton.jit
def add_norm_kernel(
    hidden,
    update,  # or None
    weight,
    bias,  # None for RMSNorm
    out,
    eps,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Grid: one program a token."""
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(hidden + at, inside, other=0.0)
    if update is not None:
        x += tl.load(update + at, inside, other=0.0)
        tl.store(hidden + at, x, inside)
    x = x.to(tl.float32)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    x *= tl.load(weight + columns, inside).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + columns, inside).to(tl.float32)
    tl.store(out + at, x, inside)


@triton.jit
def activate_kernel(
    projected,
    out,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Grid: tokens by runs of BLOCK columns."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = projected + row * (2 * WIDTH if GATED else WIDTH) + columns
    x = tl.load(gate, inside, other=0.0).to(tl.float32)
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    else:  # Both of these are x * sigmoid(z): tanh(u) = 2 sigmoid(2u) - 1.
        x *= tl.sigmoid(x if ACTIVATION == "silu" else 1.59576912 * (x + 0.044715 * x * x * x))
    if GATED:
        x *= tl.load(gate + WIDTH, inside, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, x, inside)
