"""Norm + QKV projection + RoPE + cache write, in one kernel."""

import triton
import triton.language as tl

from minivllm_kernels.gpu.quantised import to_byte


@triton.jit
def _norm_project(
    rows,  # [TOKENS, 1] pointers into the residual stream
    valid,  # [TOKENS, 1]
    norm_weight,
    norm_bias,
    eps,
    weight,
    outputs,  # [N] rows of the weight
    output_mask,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Returns float32 [TOKENS, N]. The passes find the mean, the variance and the matmul."""
    features = tl.arange(0, DEPTH)
    mean = tl.zeros(valid.shape, tl.float32)
    if norm_bias is not None:
        for start in range(0, WIDTH, DEPTH):
            k = (start + features)[None, :]
            x = tl.load(rows + k, valid & (k < WIDTH), other=0.0).to(tl.float32)
            mean += tl.sum(x, 1, keep_dims=True) / WIDTH
    squares = tl.zeros([valid.shape[0], DEPTH], tl.float32)
    for start in tl.range(0, WIDTH, DEPTH, loop_unroll_factor=8):
        k = (start + features)[None, :]
        x = tl.load(rows + k, valid & (k < WIDTH), other=0.0).to(tl.float32)
        x = tl.where(k < WIDTH, x - mean, 0.0)
        squares += x * x
    rstd = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / WIDTH + eps)

    acc = tl.zeros([valid.shape[0], outputs.shape[0]], tl.float32)
    for start in range(0, WIDTH, DEPTH):
        k = (start + features)[None, :]
        x = tl.load(rows + k, valid & (k < WIDTH), other=0.0).to(tl.float32)
        x = (x - mean) * rstd * tl.load(norm_weight + k, k < WIDTH, other=0.0).to(tl.float32)
        if norm_bias is not None:
            x += tl.load(norm_bias + k, k < WIDTH, other=0.0).to(tl.float32)
        weight_ptrs = weight + outputs[:, None] * WIDTH + k  # [N, DEPTH]
        w = tl.load(weight_ptrs, output_mask[:, None] & (k < WIDTH), other=0.0)
        acc = tl.dot(x.to(w.dtype), tl.trans(w), acc, input_precision="ieee")
    return acc


@triton.jit(do_not_specialize=["num_tokens"], do_not_specialize_on_alignment=["positions", "slots"])
def qkv_kernel(
    source,  # [tokens, WIDTH]: the residual stream, or the QKV projection if `weight` is None.
    norm_weight,
    norm_bias,
    weight,
    bias,
    query_norm,
    key_norm,
    rope,  # [position, SIZE]: the cosines, then the sines.
    positions,
    slots,
    queries,  # [tokens, QUERY_HEADS, SIZE]
    cache,  # [blocks, KV_HEADS, key or value, BLOCK_SIZE, SIZE], after each block's scales
    scales,  # The same pool as float32 if its entries have 8 bits, or else None.
    num_tokens,
    eps,
    WIDTH: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,  # The head size.
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    SCALES_BYTES: tl.constexpr,
    FLOAT8: tl.constexpr,
    TOKENS: tl.constexpr,  # The tile's M.
    PAIRS: tl.constexpr,  # Half the tile's N.
    DEPTH: tl.constexpr,  # The tile's K.
):
    """Grid: (tiles of tokens, Q, K and V heads, tiles of feature pairs).

    RoPE pairs feature i with feature i + SIZE / 2, so a program takes both, as x1 and x2. With
    QK norm or an 8-bit cache, PAIRS must cover the whole head.
    """
    HALF: tl.constexpr = SIZE // 2
    head = tl.program_id(1)
    tokens = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    valid = tokens < num_tokens
    pairs = (tl.program_id(2) * PAIRS + tl.arange(0, PAIRS))[None, :]
    mask = valid & (pairs < HALF)  # [TOKENS, PAIRS]

    if weight is None:
        ptrs = source + tokens * WIDTH + head * SIZE + pairs
        x1 = tl.load(ptrs, mask, other=0.0).to(tl.float32)
        x2 = tl.load(ptrs + HALF, mask, other=0.0).to(tl.float32)
    else:
        interleaved = tl.arange(0, 2 * PAIRS)
        pair = tl.program_id(2) * PAIRS + interleaved // 2
        outputs = head * SIZE + pair + interleaved % 2 * HALF
        rows = source + tokens * WIDTH
        projected = _norm_project(
            rows, valid, norm_weight, norm_bias, eps, weight, outputs, pair < HALF, WIDTH, DEPTH
        )
        if bias is not None:
            projected += tl.load(bias + outputs, pair < HALF, other=0.0).to(tl.float32)[None, :]
        x1, x2 = tl.split(tl.reshape(projected, [TOKENS, PAIRS, 2]))

    if head < QUERY_HEADS + KV_HEADS:
        if query_norm is not None:
            norm_ptrs = (query_norm if head < QUERY_HEADS else key_norm) + pairs
            rstd = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1, keep_dims=True) / SIZE + eps)
            x1 *= rstd * tl.load(norm_ptrs, pairs < HALF, other=0.0).to(tl.float32)
            x2 *= rstd * tl.load(norm_ptrs + HALF, pairs < HALF, other=0.0).to(tl.float32)
        if rope is not None:
            cos_ptrs = rope + tl.load(positions + tokens, valid, other=0) * SIZE + pairs
            cos = tl.load(cos_ptrs, mask, other=0.0)
            sin = tl.load(cos_ptrs + HALF, mask, other=0.0)
            x1, x2 = x1 * cos - x2 * sin, x2 * cos + x1 * sin

    if head < QUERY_HEADS:
        query_ptrs = queries + (tokens * QUERY_HEADS + head) * SIZE + pairs
        tl.store(query_ptrs, x1, mask)
        tl.store(query_ptrs + HALF, x2, mask)
    else:
        # A plane is 2 * KV head for keys, and one more for values.
        plane = (head - QUERY_HEADS) % KV_HEADS * 2 + (head - QUERY_HEADS) // KV_HEADS
        slot = tl.load(slots + tokens, valid, other=-1).to(tl.int64)
        block = slot // BLOCK_SIZE * BLOCK_STRIDE
        entry = plane * BLOCK_SIZE + slot % BLOCK_SIZE
        kv_ptrs = cache + block + SCALES_BYTES + entry * SIZE + pairs
        if scales is None:
            tl.store(kv_ptrs, x1, mask & (slot >= 0))
            tl.store(kv_ptrs + HALF, x2, mask & (slot >= 0))
        else:
            amax = tl.max(tl.maximum(tl.abs(x1), tl.abs(x2)), 1, keep_dims=True)
            kv_scale = tl.maximum(amax, 1e-30) / (448 if FLOAT8 else 127)
            zero_or_nan = tl.sum((x1 + x2) * 0, 1, keep_dims=True)  # NaN unless all are finite.
            tl.store(scales + block // 4 + entry, kv_scale + zero_or_nan, slot >= 0)
            tl.store(kv_ptrs, to_byte(x1 / kv_scale, FLOAT8), mask & (slot >= 0))
            tl.store(kv_ptrs + HALF, to_byte(x2 / kv_scale, FLOAT8), mask & (slot >= 0))
