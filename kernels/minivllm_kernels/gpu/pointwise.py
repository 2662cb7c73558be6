"""Residual add + norm, and the gated activation: one pass over memory each."""

import triton
import triton.language as tl

from minivllm_kernels import shapes

SWIGLU_ALPHA = tl.constexpr(shapes.SWIGLU_ALPHA)
SWIGLU_LIMIT = tl.constexpr(shapes.SWIGLU_LIMIT)


@triton.jit
def add_norm_kernel(
    hidden,  # [tokens, WIDTH]
    update,  # [tokens, WIDTH], or None
    weight,
    bias,  # None for RMSNorm
    out,
    eps,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Grid: (tokens,). BLOCK covers a whole row."""
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(hidden + offsets, mask, other=0.0)
    if update is not None:
        x += tl.load(update + offsets, mask, other=0.0)
        tl.store(hidden + offsets, x, mask)
    x = x.to(tl.float32)
    if bias is not None:
        x = tl.where(mask, x - tl.sum(x) / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    x *= tl.load(weight + columns, mask).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + columns, mask).to(tl.float32)
    tl.store(out + offsets, x, mask)


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    """Clamping is by `where`, which keeps a NaN."""
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.70710678)
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    elif ACTIVATION == "swiglu_oai":
        x = tl.where(x > SWIGLU_LIMIT, SWIGLU_LIMIT, x)
        x *= tl.sigmoid(x * SWIGLU_ALPHA)
    elif ACTIVATION is not None:
        # SiLU and GELU's tanh form are both x * sigmoid(z), since tanh(u) = 2 sigmoid(2u) - 1.
        x *= tl.sigmoid(x if ACTIVATION == "silu" else 1.59576912 * (x + 0.044715 * x * x * x))
    return x


@triton.jit
def activate_kernel(
    projected,  # [tokens, WIDTH], or [tokens, 2 * WIDTH] if GATED
    out,  # [tokens, WIDTH]
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Grid: (tokens, blocks of columns)."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    gate_ptrs = projected + row * (2 * WIDTH if GATED else WIDTH) + columns
    x = tl.load(gate_ptrs, mask, other=0.0).to(tl.float32)
    x = activate(x, ACTIVATION)
    if GATED:
        up = tl.load(gate_ptrs + WIDTH, mask, other=0.0).to(tl.float32)
        if ACTIVATION == "swiglu_oai":
            up = tl.where(up > SWIGLU_LIMIT, SWIGLU_LIMIT, up)
            up = tl.where(up < -SWIGLU_LIMIT, -SWIGLU_LIMIT, up) + 1
        x *= up
    tl.store(out + row * WIDTH + columns, x, mask)
