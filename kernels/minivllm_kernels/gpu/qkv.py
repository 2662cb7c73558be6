"""Norm + QKV projection + RoPE + cache write, in one kernel."""

import triton
import triton.language as tl

from minivllm_kernels.gpu.quantised import to_byte


@triton.jit
def _norm_project(
    rows,  # [TOKENS, 1] pointers into the residual stream
    live,
    norm_weight,
    norm_bias,
    eps,
    weight,
    columns,
    inside,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """The normalised rows times the given rows of the weight, in float32."""
    features = tl.arange(0, DEPTH)
    mean = tl.zeros(live.shape, tl.float32)
    if norm_bias is not None:
        for start in range(0, WIDTH, DEPTH):
            k = (start + features)[None, :]
            x = tl.load(rows + k, live & (k < WIDTH), other=0.0).to(tl.float32)
            mean += tl.sum(x, 1, keep_dims=True) / WIDTH
    squares = tl.zeros([live.shape[0], DEPTH], tl.float32)
    for start in tl.range(0, WIDTH, DEPTH, loop_unroll_factor=8):
        k = (start + features)[None, :]
        x = tl.load(rows + k, live & (k < WIDTH), other=0.0).to(tl.float32)
        x = tl.where(k < WIDTH, x - mean, 0.0)
        squares += x * x
    scale = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / WIDTH + eps)

    total = tl.zeros([live.shape[0], columns.shape[0]], tl.float32)
    for start in range(0, WIDTH, DEPTH):
        k = (start + features)[None, :]
        x = tl.load(rows + k, live & (k < WIDTH), other=0.0).to(tl.float32)
        x = (x - mean) * scale * tl.load(norm_weight + k, k < WIDTH, other=0.0).to(tl.float32)
        if norm_bias is not None:
            x += tl.load(norm_bias + k, k < WIDTH, other=0.0).to(tl.float32)
        w = tl.load(weight + columns[:, None] * WIDTH + k, inside[:, None] & (k < WIDTH), other=0.0)
        total = tl.dot(x.to(w.dtype), tl.trans(w), total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["num_tokens"], do_not_specialize_on_alignment=["positions", "slots"])
def qkv_kernel(
    source,  # The residual stream; or, when `weight` is None, the finished projection.
    norm_weight,
    norm_bias,
    weight,
    bias,
    query_norm,
    key_norm,
    rope,
    positions,
    slots,
    queries,
    cache,
    scales,  # The same pool as float32, if its entries have 8 bits; or None.
    num_tokens,
    eps,
    WIDTH: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    SCALES_BYTES: tl.constexpr,
    FLOAT8: tl.constexpr,
    TOKENS: tl.constexpr,
    PAIRS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Grid: runs of TOKENS tokens, by heads, by runs of PAIRS features.

    RoPE turns feature i with feature i + SIZE / 2, so a program takes both. With a norm or a
    scale on each head, PAIRS must cover the head.
    """
    HALF: tl.constexpr = SIZE // 2
    head = tl.program_id(1)
    tokens = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    live = tokens < num_tokens
    pairs = (tl.program_id(2) * PAIRS + tl.arange(0, PAIRS))[None, :]
    mask = live & (pairs < HALF)

    if weight is None:
        at = source + tokens * WIDTH + head * SIZE + pairs
        low = tl.load(at, mask, other=0.0).to(tl.float32)
        high = tl.load(at + HALF, mask, other=0.0).to(tl.float32)
    else:
        lanes = tl.arange(0, 2 * PAIRS)
        pair = tl.program_id(2) * PAIRS + lanes // 2
        columns = head * SIZE + pair + lanes % 2 * HALF
        rows = source + tokens * WIDTH
        both = _norm_project(
            rows, live, norm_weight, norm_bias, eps, weight, columns, pair < HALF, WIDTH, DEPTH
        )
        if bias is not None:
            both += tl.load(bias + columns, pair < HALF, other=0.0).to(tl.float32)[None, :]
        low, high = tl.split(tl.reshape(both, [TOKENS, PAIRS, 2]))

    if head < QUERY_HEADS + KV_HEADS:
        if query_norm is not None:
            gain = (query_norm if head < QUERY_HEADS else key_norm) + pairs
            scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / SIZE + eps)
            low *= scale * tl.load(gain, pairs < HALF, other=0.0).to(tl.float32)
            high *= scale * tl.load(gain + HALF, pairs < HALF, other=0.0).to(tl.float32)
        if rope is not None:
            angles = rope + tl.load(positions + tokens, live, other=0) * SIZE + pairs
            cos = tl.load(angles, mask, other=0.0)
            sin = tl.load(angles + HALF, mask, other=0.0)
            low, high = low * cos - high * sin, high * cos + low * sin

    if head < QUERY_HEADS:
        query = queries + (tokens * QUERY_HEADS + head) * SIZE + pairs
        tl.store(query, low, mask)
        tl.store(query + HALF, high, mask)
    else:
        # A block is [head, key or value, offset, size].
        plane = (head - QUERY_HEADS) % KV_HEADS * 2 + (head - QUERY_HEADS) // KV_HEADS
        slot = tl.load(slots + tokens, live, other=-1).to(tl.int64)
        block, within = slot // BLOCK_SIZE * BLOCK_STRIDE, plane * BLOCK_SIZE + slot % BLOCK_SIZE
        entry = cache + block + SCALES_BYTES + within * SIZE + pairs
        if scales is None:
            tl.store(entry, low, mask & (slot >= 0))
            tl.store(entry + HALF, high, mask & (slot >= 0))
        else:
            peak = tl.max(tl.maximum(tl.abs(low), tl.abs(high)), 1, keep_dims=True)
            unit = tl.maximum(peak, 1e-30) / (448 if FLOAT8 else 127)
            taint = tl.sum((low + high) * 0, 1, keep_dims=True)  # NaN if any is not finite.
            tl.store(scales + block // 4 + within, unit + taint, slot >= 0)
            tl.store(entry, to_byte(low / unit, FLOAT8), mask & (slot >= 0))
            tl.store(entry + HALF, to_byte(high / unit, FLOAT8), mask & (slot >= 0))
