"""Products that the vendor's library lacks: with quantised weights, and grouped by expert."""

import triton
import triton.language as tl

from minivllm_kernels.gpu.attention import find_sequence
from minivllm_kernels.gpu.quantised import load_weights


@triton.jit(do_not_specialize=["num_tokens"])
def product_kernel(
    x,
    weight,
    scales,  # These two are None, as FORMAT is, for plain weights.
    zeros,
    bias,  # or None
    starts,  # Each expert's first row of `x`, and the last one's end; or None for one matrix.
    out,
    num_tokens,
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    ADD: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
):
    """Grid: runs of TOKENS rows that share an expert, by runs of OUTPUT_TILE outputs."""
    outputs = (tl.program_id(1) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)).to(tl.int64)
    inside = outputs < OUTPUTS
    if starts is None:
        first, end, rows = tl.program_id(0) * TOKENS, num_tokens, outputs
    else:
        zero = tl.program_id(0) * 0
        expert, first_run = find_sequence(starts, tl.program_id(0), zero, zero + EXPERTS, TOKENS)
        first = tl.load(starts + expert) + (tl.program_id(0) - first_run) * TOKENS
        end, rows = tl.load(starts + expert + 1), expert.to(tl.int64) * OUTPUTS + outputs
    if first >= end:
        return

    tokens = (first + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    total = tl.zeros([TOKENS, OUTPUT_TILE], tl.float32)
    for start in range(0, WIDTH, RUN):
        k = start + tl.arange(0, RUN)[None, :]
        inputs = tl.load(x + tokens * WIDTH + k, (tokens < end) & (k < WIDTH), other=0.0)
        if FORMAT is None:
            weights = tl.load(
                weight + rows[:, None] * WIDTH + k, inside[:, None] & (k < WIDTH), other=0.0
            )
        else:
            weights = load_weights(
                weight,
                scales,
                zeros,
                rows[:, None],
                inside[:, None],
                start,
                FORMAT,
                WIDTH,
                GROUP,
                RUN,
            )
        total = tl.dot(inputs, tl.trans(weights.to(inputs.dtype)), total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + rows, inside, other=0.0).to(tl.float32)[None, :]
    at, mask = out + tokens * OUTPUTS + outputs[None, :], (tokens < end) & inside[None, :]
    if ADD:
        total += tl.load(at, mask, other=0.0).to(tl.float32)
    tl.store(at, total, mask)
