"""The heads' norms, RoPE and the cache write, for the layers that `qkv_kernel` does not suit."""

import triton
import triton.language as tl

from minivllm_kernels.gpu.quantised import to_byte


@triton.jit
def _norm_factors(weights, features, mask, rstd, NORM_WIDTH: tl.constexpr):
    weight = tl.load(weights + features, mask & (features < NORM_WIDTH), other=0.0)
    return tl.where(features < NORM_WIDTH, rstd * weight.to(tl.float32), 1.0)


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def rope_cache_kernel(
    source,  # [tokens, HEADS, SIZE]: a view of the queries, the keys or the values.
    norm,  # This, `rope` and `query_scales` may be None.
    rope,  # [position, ROPE_WIDTH]: the cosines, then the sines.
    positions,
    query_scales,  # [position]
    slots,  # None for queries.
    out,  # [tokens, HEADS, SIZE] for queries, or else the cache, as in `qkv_kernel`.
    scales,  # The same pool as float32 if its entries have 8 bits, or else None.
    eps,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    NORM_WIDTH: tl.constexpr,  # The first features of a head, or those of all heads.
    ROPE_START: tl.constexpr,
    ROPE_WIDTH: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PLANE: tl.constexpr,  # 1 for values, and 0 for keys.
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,  # The head size.
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    SCALES_BYTES: tl.constexpr,
    FLOAT8: tl.constexpr,
    ROWS: tl.constexpr,  # Heads in a tile. With a norm across heads, it must cover them all.
    FEATURES: tl.constexpr,  # SIZE, padded.
):
    """Grid: (tokens, tiles of heads). Each feature also loads the one that RoPE turns it with."""
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token)
    heads = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None]
    features = tl.arange(0, FEATURES)[None, :]
    mask = (heads < HEADS) & (features < SIZE)  # [ROWS, FEATURES]
    rows = source + token * TOKEN_STRIDE + heads * HEAD_STRIDE
    x = tl.load(rows + features, mask, other=0.0).to(tl.float32)

    if norm is not None:
        squares = tl.sum(tl.where(features < NORM_WIDTH, x * x, 0.0), 1, keep_dims=True)
        if NORM_WIDTH > SIZE:
            squares = tl.sum(squares, 0, keep_dims=True)
        rstd = tl.rsqrt(squares / NORM_WIDTH + eps)
        weights = norm + heads * (SIZE if NORM_WIDTH > SIZE else 0)
        x *= _norm_factors(weights, features, mask, rstd, NORM_WIDTH)
    if rope is not None:
        HALF: tl.constexpr = ROPE_WIDTH // 2
        STEP: tl.constexpr = 1 if INTERLEAVED else HALF  # From the first of a pair to the second.
        index = features - ROPE_START
        turns = (index >= 0) & (index < ROPE_WIDTH)
        is_first = index // STEP % 2 == 0
        partners = tl.where(is_first, features + STEP, features - STEP)
        partner = tl.load(rows + partners, mask & turns, other=0.0).to(tl.float32)
        if norm is not None:
            partner *= _norm_factors(weights, partners, mask & turns, rstd, NORM_WIDTH)
        cos_ptrs = rope + position * ROPE_WIDTH + (index // 2 if INTERLEAVED else index % HALF)
        cos = tl.load(cos_ptrs, turns, other=1.0)
        sin = tl.load(cos_ptrs + HALF, turns, other=0.0)
        x = x * cos + partner * tl.where(is_first, -sin, sin)
    if query_scales is not None:
        x *= tl.load(query_scales + position)

    if slots is None:
        tl.store(out + (token * HEADS + heads) * SIZE + features, x, mask)
    elif tl.load(slots + token) >= 0:
        slot = tl.load(slots + token).to(tl.int64)
        block = slot // BLOCK_SIZE * BLOCK_STRIDE
        entry = (2 * heads + PLANE) * BLOCK_SIZE + slot % BLOCK_SIZE  # [ROWS, 1]
        entry_ptrs = out + block + SCALES_BYTES + entry * SIZE + features
        if scales is None:
            tl.store(entry_ptrs, x, mask)
        else:
            amax = tl.max(tl.abs(x), 1, keep_dims=True)
            kv_scale = tl.maximum(amax, 1e-30) / (448 if FLOAT8 else 127)
            zero_or_nan = tl.sum(x * 0, 1, keep_dims=True)  # NaN unless all are finite.
            tl.store(scales + block // 4 + entry, kv_scale + zero_or_nan, heads < HEADS)
            tl.store(entry_ptrs, to_byte(x / kv_scale, FLOAT8), mask)
