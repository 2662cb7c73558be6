"""Paged attention over a ragged batch: one kernel for prefill and decode, with online softmax."""

import triton
import triton.language as tl

from minivllm_kernels.gpu.quantised import from_byte

# The running maximum starts here and not at -inf, because -inf minus -inf is NaN.
MIN_SCORE = tl.constexpr(-1e30)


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
    SINGLE: tl.constexpr,  # Decode: every sequence has one query, and so one query block.
    TOKENS: tl.constexpr,  # Tokens in a query block.
    ROWS: tl.constexpr,  # TOKENS * GROUP, padded.
    KEYS: tl.constexpr,  # Keys in a tile.
    FEATURES: tl.constexpr,  # SIZE, padded.
):
    """Grid: (query blocks * KV heads, splits of the context).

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
    tokens = first_token + rows // GROUP  # [ROWS]
    row_mask = (rows < TOKENS * GROUP) & (tokens < end_token)
    heads = (tokens.to(tl.int64) * KV_HEADS + kv_head) * GROUP + rows % GROUP  # [ROWS]
    features = tl.arange(0, FEATURES)[None, :]
    query_mask = row_mask[:, None] & (features < SIZE)  # [ROWS, FEATURES]
    query = tl.load(queries + heads[:, None] * SIZE + features, query_mask, other=0.0)

    to_position = tl.load(context_lens + seq) - end_token  # A token's position, less its index.
    end_key = to_position + tl.minimum(first_token + TOKENS, end_token)
    first_key = tl.maximum(to_position + first_token + 1 - window, 0)
    split_len = tl.cdiv(end_key - first_key, tl.num_programs(1) * KEYS) * KEYS
    start = first_key + tl.program_id(1) * split_len
    stop = tl.minimum(start + split_len, end_key)
    table = block_ids + tl.load(table_starts + seq)

    row_max = tl.full([ROWS], MIN_SCORE, tl.float32)
    row_sum = tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, FEATURES], tl.float32)
    for tile_start in range(start, stop, KEYS):
        positions = tile_start + tl.arange(0, KEYS)
        blocks = tl.load(table + positions // BLOCK_SIZE, positions < stop, other=0).to(tl.int64)
        entry = 2 * kv_head * BLOCK_SIZE + positions % BLOCK_SIZE  # [KEYS], within each block
        key_ptrs = cache + (blocks * BLOCK_STRIDE + SCALES_BYTES + entry * SIZE)[:, None] + features
        key_mask = (positions < stop)[:, None] & (features < SIZE)  # [KEYS, FEATURES]
        keys = tl.load(key_ptrs, key_mask, other=0)
        values = tl.load(key_ptrs + BLOCK_SIZE * SIZE, key_mask, other=0)
        if scales is not None:
            scale_ptrs = (scales + blocks * (BLOCK_STRIDE // 4) + entry)[:, None]
            valid = (positions < stop)[:, None]
            keys = from_byte(keys, FLOAT8) * tl.load(scale_ptrs, valid, other=0.0)
            values = from_byte(values, FLOAT8) * tl.load(scale_ptrs + BLOCK_SIZE, valid, other=0.0)
        keys, values = keys.to(query.dtype), values.to(query.dtype)

        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale_log2  # [ROWS, KEYS]
        distance = (to_position + tokens)[:, None] - positions[None, :]
        # As unsigned, a future key's distance exceeds any window, so this is the causal mask too.
        scores = tl.where(distance.to(tl.uint32) < window.to(tl.uint32), scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs = tl.exp2(scores - new_max[:, None])
        alpha = tl.exp2(row_max - new_max)
        row_sum = row_sum * alpha + tl.sum(probs, 1)
        acc = tl.dot(probs.to(query.dtype), values, acc * alpha[:, None], input_precision="ieee")
        row_max = new_max

    row_sum = tl.where(row_sum == 0, 1.0, row_sum)  # Padding, or a split past the end, saw no key.
    if log_totals is not None:
        heads = heads * tl.num_programs(1) + tl.program_id(1)
        tl.store(log_totals + heads, row_max + tl.log2(row_sum), row_mask)
    tl.store(out + heads[:, None] * SIZE + features, acc / row_sum[:, None], query_mask)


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
    """Grid: (tokens * heads,). Flash-Decoding's reduction: weighs splits by their log-sum-exp."""
    head = tl.program_id(0).to(tl.int64)
    split_mask = tl.arange(0, SPLITS) < num_splits
    splits = head * num_splits + tl.arange(0, SPLITS)
    features = tl.arange(0, FEATURES)
    lse = tl.load(log_totals + splits, split_mask, other=float("-inf"))
    weights = tl.exp2(lse - tl.max(lse))
    mask = split_mask[:, None] & (features < SIZE)[None, :]  # [SPLITS, FEATURES]
    partial = tl.load(partials + splits[:, None] * SIZE + features[None, :], mask, other=0.0)
    merged = tl.sum(partial * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + head * SIZE + features, merged, features < SIZE)
