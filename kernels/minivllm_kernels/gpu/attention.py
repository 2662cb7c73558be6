"""Paged attention over a ragged batch: one kernel for prompts and for single tokens."""

import triton
import triton.language as tl

from minivllm_kernels.gpu.quantised import from_byte

# Stands for minus infinity where a difference of two must not be NaN.
FLOOR = tl.constexpr(-1e30)


@triton.jit
def find_sequence(query_starts, run, first, past, TOKENS: tl.constexpr):
    """The sequence, of first to past - 1, that owns this run of tokens, and its first run.

    Runs are numbered without a table: each sequence gets enough, and at most one spare.
    """
    origin = tl.load(query_starts + first)
    sequence = first
    while past - sequence > 1:
        middle = (sequence + past) // 2
        if (tl.load(query_starts + middle) - origin) // TOKENS + middle - first <= run:
            sequence = middle
        else:
            past = middle
    return sequence, (tl.load(query_starts + sequence) - origin) // TOKENS + sequence - first


@triton.jit(
    do_not_specialize=["first", "past", "window"],
    do_not_specialize_on_alignment=["query_starts", "context_lens", "table_starts", "block_ids"],
)
def attention_kernel(
    queries,
    cache,
    scales,  # The same pool as float32, if its entries have 8 bits; or None.
    query_starts,
    context_lens,
    table_starts,
    block_ids,
    out,
    log_totals,  # None, unless the context is split: then `out` takes a part for each split.
    first,
    past,
    scale_log2,
    window,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    SCALES_BYTES: tl.constexpr,
    FLOAT8: tl.constexpr,
    SINGLE: tl.constexpr,  # Every sequence has one query, and so one run.
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    FEATURES: tl.constexpr,
):
    """Grid: KV heads and runs of TOKENS tokens, by splits of the context.

    A row is one query head of one token, so the heads of a group share each load of keys.
    """
    kv_head = tl.program_id(0) % KV_HEADS
    # Late runs see the most keys, so they start first.
    run = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
    if SINGLE:
        sequence, first_run = first + run, run
    else:
        sequence, first_run = find_sequence(query_starts, run, first, past, TOKENS)
    end = tl.load(query_starts + sequence + 1)
    first_token = tl.load(query_starts + sequence) + (run - first_run) * TOKENS
    if first_token >= end:
        return

    rows = tl.arange(0, ROWS)
    tokens = first_token + rows // GROUP
    live = (rows < TOKENS * GROUP) & (tokens < end)
    heads = (tokens.to(tl.int64) * KV_HEADS + kv_head) * GROUP + rows % GROUP
    features = tl.arange(0, FEATURES)[None, :]
    mask = live[:, None] & (features < SIZE)
    query = tl.load(queries + heads[:, None] * SIZE + features, mask, other=0.0)

    past_tokens = tl.load(context_lens + sequence) - end  # A token's position, less its index.
    visible = past_tokens + tl.minimum(first_token + TOKENS, end)
    unseen = tl.maximum(past_tokens + first_token + 1 - window, 0)
    share = tl.cdiv(visible - unseen, tl.num_programs(1) * KEYS) * KEYS
    start = unseen + tl.program_id(1) * share
    stop = tl.minimum(start + share, visible)
    table = block_ids + tl.load(table_starts + sequence)

    peak = tl.full([ROWS], FLOOR, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, FEATURES], tl.float32)
    for offset in range(start, stop, KEYS):
        positions = offset + tl.arange(0, KEYS)
        blocks = tl.load(table + positions // BLOCK_SIZE, positions < stop, other=0).to(tl.int64)
        within = 2 * kv_head * BLOCK_SIZE + positions % BLOCK_SIZE
        entries = cache + (blocks * BLOCK_STRIDE + SCALES_BYTES + within * SIZE)[:, None] + features
        written = (positions < stop)[:, None] & (features < SIZE)
        keys = tl.load(entries, written, other=0)
        values = tl.load(entries + BLOCK_SIZE * SIZE, written, other=0)
        if scales is not None:
            at = (scales + blocks * (BLOCK_STRIDE // 4) + within)[:, None]
            seen = (positions < stop)[:, None]
            keys = from_byte(keys, FLOAT8) * tl.load(at, seen, other=0.0)
            values = from_byte(values, FLOAT8) * tl.load(at + BLOCK_SIZE, seen, other=0.0)
        keys, values = keys.to(query.dtype), values.to(query.dtype)

        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale_log2
        behind = (past_tokens + tokens)[:, None] - positions[None, :]
        # As unsigned, a key that lies ahead is past any window.
        scores = tl.where(behind.to(tl.uint32) < window.to(tl.uint32), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(weights, 1)
        mixed = tl.dot(
            weights.to(query.dtype), values, mixed * fade[:, None], input_precision="ieee"
        )
        peak = new_peak

    total = tl.where(total == 0, 1.0, total)  # Padding, or a split past the end, saw no key.
    if log_totals is not None:
        heads = heads * tl.num_programs(1) + tl.program_id(1)
        tl.store(log_totals + heads, peak + tl.log2(total), live)
    tl.store(out + heads[:, None] * SIZE + features, mixed / total[:, None], mask)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    parts,
    log_totals,
    out,
    splits,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    FEATURES: tl.constexpr,
):
    """Grid: one program a token and query head. Weighs each split by its share of the softmax."""
    head = tl.program_id(0).to(tl.int64)
    used = tl.arange(0, SPLITS) < splits
    at = head * splits + tl.arange(0, SPLITS)
    features = tl.arange(0, FEATURES)
    logs = tl.load(log_totals + at, used, other=float("-inf"))
    weights = tl.exp2(logs - tl.max(logs))
    mask = used[:, None] & (features < SIZE)[None, :]
    part = tl.load(parts + at[:, None] * SIZE + features[None, :], mask, other=0.0)
    merged = tl.sum(part * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + head * SIZE + features, merged, features < SIZE)
