"""Paged attention over a ragged batch: one kernel for prefill and decode, with online softmax."""

import math

import triton
import triton.language as tl

from minivllm_kernels.gpu.quantised import from_byte

# The running maximum starts here and not at -inf, because -inf minus -inf is NaN.
MIN_SCORE = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def find_sequence(query_starts, query_block, first_seq, end_seq, TOKENS: tl.constexpr):
    """Binary search for the sequence of a query block. Also returns that sequence's first block.

    Blocks are numbered without a table: each sequence gets enough, and at most one empty one.
    """
    origin = tl.load(query_starts + first_seq)
    seq = first_seq
    while end_seq - seq > 1:
        middle = (seq + end_seq) // 2
        if (tl.load(query_starts + middle) - origin) // TOKENS + middle - first_seq <= query_block:
            seq = middle
        else:
            end_seq = middle
    return seq, (tl.load(query_starts + seq) - origin) // TOKENS + seq - first_seq


@triton.jit
def _load_tile(rows, features, scale_ptrs, valid, SIZE: tl.constexpr, FLOAT8: tl.constexpr):
    """Some features of a tile's keys or values. 8-bit entries are scaled."""
    tile = tl.load(rows + features, valid & (features < SIZE), other=0)
    if scale_ptrs is not None:
        tile = from_byte(tile, FLOAT8) * tl.load(scale_ptrs, valid, other=0.0)
    return tile


@triton.jit(
    do_not_specialize=["first_seq", "end_seq", "window"],
    do_not_specialize_on_alignment=["query_starts", "context_lens", "table_starts", "block_ids"],
)
def attention_kernel(
    queries,  # [tokens, heads, SIZE]
    cache,  # [blocks, KV_HEADS, key or value, BLOCK_SIZE, SIZE], after each block's scales
    scales,  # The same pool as float32 if its entries have 8 bits, or else None.
    query_starts,
    context_lens,
    table_starts,
    block_ids,
    sinks,  # [heads]: one more score for each softmax, or None.
    out,  # [tokens, heads, splits, SIZE]
    log_totals,  # [tokens, heads, splits] log-sum-exp in base 2, or None if there is one split.
    first_seq,  # The launch covers sequences first_seq to end_seq - 1.
    end_seq,
    scale_log2,  # The softmax scale times log2(e).
    window,
    GROUP: tl.constexpr,  # Query heads for each KV head.
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,  # The head size.
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    SCALES_BYTES: tl.constexpr,
    FLOAT8: tl.constexpr,
    LATENT: tl.constexpr,  # There is one KV head, whose keys are also its values.
    CAUSAL: tl.constexpr,  # If not, a token sees its whole sequence.
    SINGLE: tl.constexpr,  # Decode: every sequence has one query, and so one query block.
    TOKENS: tl.constexpr,  # Tokens in a query block.
    HEADS: tl.constexpr,  # Query heads in a program: GROUP, or as many of them as fit.
    ROWS: tl.constexpr,  # TOKENS * HEADS, padded.
    KEYS: tl.constexpr,  # Keys in a tile.
    FEATURES: tl.constexpr,  # SIZE, padded, unless there is a tail.
    TAIL: tl.constexpr,  # A latent's features after FEATURES: 576 is 512 + 64, and not 1,024.
):
    """Grid: (query blocks * KV heads, splits of the context, slices of a group).

    A row is one query head of one token, so the heads of a group share each load of keys.
    """
    kv_head = tl.program_id(0) % KV_HEADS
    # Late query blocks see the most keys, so they start first.
    query_block = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
    if SINGLE:
        seq = first_seq + query_block
        first_block = query_block
    else:
        seq, first_block = find_sequence(query_starts, query_block, first_seq, end_seq, TOKENS)
    end_token = tl.load(query_starts + seq + 1)
    first_token = tl.load(query_starts + seq) + (query_block - first_block) * TOKENS
    if first_token >= end_token:
        return

    rows = tl.arange(0, ROWS)
    tokens = first_token + rows // HEADS  # [ROWS]
    in_group = rows % HEADS
    if HEADS < GROUP:
        in_group += tl.program_id(2) * HEADS
    row_mask = (rows < TOKENS * HEADS) & (tokens < end_token) & (in_group < GROUP)
    heads = (tokens.to(tl.int64) * KV_HEADS + kv_head) * GROUP + in_group  # [ROWS]
    features = tl.arange(0, FEATURES)[None, :]
    query_mask = row_mask[:, None] & (features < SIZE)  # [ROWS, FEATURES]
    query = tl.load(queries + heads[:, None] * SIZE + features, query_mask, other=0.0)
    if TAIL:
        tail = FEATURES + tl.arange(0, TAIL)[None, :]
        tail_mask = row_mask[:, None] & (tail < SIZE)
        query_tail = tl.load(queries + heads[:, None] * SIZE + tail, tail_mask, other=0.0)
        acc_tail = tl.zeros([ROWS, TAIL], tl.float32)

    to_position = tl.load(context_lens + seq) - end_token  # A token's position, less its index.
    end_key = to_position + (tl.minimum(first_token + TOKENS, end_token) if CAUSAL else end_token)
    first_key = tl.maximum(to_position + first_token + 1 - window, 0)
    split_len = tl.cdiv(end_key - first_key, tl.num_programs(1) * KEYS) * KEYS
    start = first_key + tl.program_id(1) * split_len
    stop = tl.minimum(start + split_len, end_key)
    table = block_ids + tl.load(table_starts + seq)

    row_max = tl.full([ROWS], MIN_SCORE, tl.float32)
    row_sum = tl.zeros([ROWS], tl.float32)
    if sinks is not None:  # The first split starts as if it had seen a key with no value.
        sink = tl.load(sinks + kv_head * GROUP + in_group, row_mask, other=0.0) * LOG2_E
        row_max = tl.where(tl.program_id(1) == 0, sink, row_max)
        row_sum = tl.where(tl.program_id(1) == 0, 1.0, row_sum)
    acc = tl.zeros([ROWS, FEATURES], tl.float32)
    for tile_start in range(start, stop, KEYS):
        positions = tile_start + tl.arange(0, KEYS)
        blocks = tl.load(table + positions // BLOCK_SIZE, positions < stop, other=0).to(tl.int64)
        entry = 2 * kv_head * BLOCK_SIZE + positions % BLOCK_SIZE  # [KEYS], within each block
        key_rows = cache + (blocks * BLOCK_STRIDE + SCALES_BYTES + entry * SIZE)[:, None]
        key_scales, value_scales = None, None
        if scales is not None:
            key_scales = (scales + blocks * (BLOCK_STRIDE // 4) + entry)[:, None]
            value_scales = key_scales + BLOCK_SIZE
        valid = (positions < stop)[:, None]
        keys = _load_tile(key_rows, features, key_scales, valid, SIZE, FLOAT8).to(query.dtype)
        if LATENT:
            values = keys
        else:
            value_rows = key_rows + BLOCK_SIZE * SIZE
            values = _load_tile(value_rows, features, value_scales, valid, SIZE, FLOAT8)
            values = values.to(query.dtype)

        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")  # [ROWS, KEYS]
        if TAIL:
            key_tail = _load_tile(key_rows, tail, key_scales, valid, SIZE, FLOAT8).to(query.dtype)
            scores = tl.dot(query_tail, tl.trans(key_tail), scores, input_precision="ieee")
        scores *= scale_log2
        if CAUSAL:
            distance = (to_position + tokens)[:, None] - positions[None, :]
        else:  # Every token sees what the last one does.
            distance = end_key - 1 - positions[None, :]
        # As unsigned, a future key's distance exceeds any window, so this is the causal mask too.
        scores = tl.where(distance.to(tl.uint32) < window.to(tl.uint32), scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs = tl.exp2(scores - new_max[:, None])
        alpha = tl.exp2(row_max - new_max)
        row_sum = row_sum * alpha + tl.sum(probs, 1)
        probs = probs.to(query.dtype)
        acc = tl.dot(probs, values, acc * alpha[:, None], input_precision="ieee")
        if TAIL:
            acc_tail = tl.dot(probs, key_tail, acc_tail * alpha[:, None], input_precision="ieee")
        row_max = new_max

    row_sum = tl.where(row_sum == 0, 1.0, row_sum)  # Padding, or a split past the end, saw no key.
    if log_totals is not None:
        heads = heads * tl.num_programs(1) + tl.program_id(1)
        tl.store(log_totals + heads, row_max + tl.log2(row_sum), row_mask)
    tl.store(out + heads[:, None] * SIZE + features, acc / row_sum[:, None], query_mask)
    if TAIL:
        tl.store(out + heads[:, None] * SIZE + tail, acc_tail / row_sum[:, None], tail_mask)


@triton.jit(do_not_specialize=["num_splits"])
def merge_kernel(
    partials,  # [tokens * heads, num_splits, SIZE]
    log_totals,  # [tokens * heads, num_splits]
    out,  # [tokens * heads, SIZE]
    num_splits,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    FEATURES: tl.constexpr,
):
    """Grid: (tokens * heads, tiles of features). Weighs the splits, as in Flash-Decoding."""
    head = tl.program_id(0).to(tl.int64)
    split_mask = tl.arange(0, SPLITS) < num_splits
    splits = head * num_splits + tl.arange(0, SPLITS)
    features = tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)
    lse = tl.load(log_totals + splits, split_mask, other=float("-inf"))
    weights = tl.exp2(lse - tl.max(lse))
    mask = split_mask[:, None] & (features < SIZE)[None, :]  # [SPLITS, FEATURES]
    partial = tl.load(partials + splits[:, None] * SIZE + features[None, :], mask, other=0.0)
    merged = tl.sum(partial * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + head * SIZE + features, merged, features < SIZE)
