"""The matmuls that the vendor's library lacks: with quantised weights, and grouped by expert."""

import triton
import triton.language as tl

from minivllm_kernels.gpu.attention import find_sequence
from minivllm_kernels.gpu.quantised import dequantize_blocks, dequantize_tile


@triton.jit(do_not_specialize=["num_tokens"])
def matmul_kernel(
    x,  # [num_tokens, WIDTH]
    weight,  # [EXPERTS * OUTPUTS, WIDTH]
    scales,  # [EXPERTS * OUTPUTS, groups]. For plain weights it is None, as are zeros and FORMAT.
    zeros,
    bias,  # [EXPERTS * OUTPUTS], or None
    starts,  # [EXPERTS + 1] offsets into the rows of `x`, or None for one matrix.
    out,  # [num_tokens, OUTPUTS]
    num_tokens,
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    GROUP: tl.constexpr,  # Inputs that share a scale.
    BLOCK_BYTES: tl.constexpr,  # None unless FORMAT is one of ggml's block types.
    RUN: tl.constexpr,  # The tile's K.
    ADD: tl.constexpr,  # Whether to add to `out`.
    TOKENS: tl.constexpr,  # The tile's M. All its rows go through one expert.
    OUTPUT_TILE: tl.constexpr,  # The tile's N.
):
    """Grid: (tiles of tokens, tiles of outputs)."""
    outputs = (tl.program_id(1) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)).to(tl.int64)
    row_mask = outputs < OUTPUTS
    if starts is None:
        first_token = tl.program_id(0) * TOKENS
        end_token = num_tokens
        rows = outputs  # Of the weight.
    else:  # Experts divide the tokens as sequences do in attention.
        zero = tl.program_id(0) * 0  # The search needs run-time bounds, not constants.
        expert, first_tile = find_sequence(starts, tl.program_id(0), zero, zero + EXPERTS, TOKENS)
        first_token = tl.load(starts + expert) + (tl.program_id(0) - first_tile) * TOKENS
        end_token = tl.load(starts + expert + 1)
        rows = expert.to(tl.int64) * OUTPUTS + outputs
    if first_token >= end_token:
        return

    tokens = (first_token + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    acc = tl.zeros([TOKENS, OUTPUT_TILE], tl.float32)
    for start in range(0, WIDTH, RUN):
        k = start + tl.arange(0, RUN)[None, :]
        inputs = tl.load(x + tokens * WIDTH + k, (tokens < end_token) & (k < WIDTH), other=0.0)
        if FORMAT is None:
            weight_ptrs = weight + rows[:, None] * WIDTH + k  # [OUTPUT_TILE, RUN]
            w = tl.load(weight_ptrs, row_mask[:, None] & (k < WIDTH), other=0.0)
        elif BLOCK_BYTES is not None:
            in_bounds = tl.where(row_mask, rows, 0)[:, None]
            w = dequantize_blocks(weight, in_bounds, start, FORMAT, WIDTH, BLOCK_BYTES)
        else:
            n, n_mask = rows[:, None], row_mask[:, None]
            w = dequantize_tile(weight, scales, zeros, n, n_mask, start, FORMAT, WIDTH, GROUP, RUN)
        acc = tl.dot(inputs, tl.trans(w.to(inputs.dtype)), acc, input_precision="ieee")
    if bias is not None:
        acc += tl.load(bias + rows, row_mask, other=0.0).to(tl.float32)[None, :]
    out_ptrs = out + tokens * OUTPUTS + outputs[None, :]
    out_mask = (tokens < end_token) & row_mask[None, :]
    if ADD:
        acc += tl.load(out_ptrs, out_mask, other=0.0).to(tl.float32)
    tl.store(out_ptrs, acc, out_mask)
