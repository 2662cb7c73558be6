"""Recurrent layers: a causal convolution, and the gated delta rule.

A program keeps a slice of one sequence's state in registers, and goes through its tokens in order.
It writes the slice to the pool wherever a token has a slot.
"""

import triton
import triton.language as tl

from minivllm_kernels import reference_recurrent
from minivllm_kernels.gpu.pointwise import activate

L2_EPS = tl.constexpr(reference_recurrent.L2_EPS)
_TABLES = ["query_starts", "context_lens", "table_starts", "slots", "block_ids"]


@triton.jit
def _locate(pages, table, offsets, mask, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr):
    """Pointers to these floats of the layer's state whose pages `table` lists."""
    blocks = tl.load(table + offsets // PAGE, mask, other=0).to(tl.int64)
    return pages + blocks * PAGE_STRIDE + offsets % PAGE


@triton.jit
def _load_state(
    pages, table, offsets, mask, has_state, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr
):
    """A new sequence starts from zeros, and so does padding."""
    state = tl.zeros(mask.shape, tl.float32)
    if has_state:
        state = tl.load(_locate(pages, table, offsets, mask, PAGE, PAGE_STRIDE), mask, other=0.0)
    tl.debug_barrier()  # A state may be saved in place, over what another thread has yet to read.
    return state


@triton.jit(do_not_specialize=["first_page"], do_not_specialize_on_alignment=_TABLES)
def causal_conv_kernel(
    x,  # [tokens, CHANNELS], whose rows are X_STRIDE apart
    weight,  # [TAPS, CHANNELS]
    bias,  # [CHANNELS], or None
    out,  # [tokens, CHANNELS]
    pages,  # A state starts with the last inputs: [TAPS - 1, CHANNELS].
    first_page,
    query_starts,
    context_lens,
    table_starts,
    slots,
    block_ids,
    PAGE: tl.constexpr,  # Floats in a page.
    PAGE_STRIDE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,  # TAPS, padded.
    COLUMNS: tl.constexpr,  # Channels in a tile.
):
    """Grid: (sequences, tiles of channels).

    The inputs are in a ring buffer: each token replaces the oldest row, and the taps move round.
    """
    seq = tl.program_id(0)
    start, end = tl.load(query_starts + seq), tl.load(query_starts + seq + 1)
    rows = tl.arange(0, ROWS)[:, None]
    channels = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    in_bounds = channels < CHANNELS
    mask = (rows < TAPS) & in_bounds  # [ROWS, COLUMNS]
    tables = block_ids + first_page
    source = tables + tl.load(table_starts + seq)
    has_state = tl.load(context_lens + seq) > end - start
    offsets = rows * CHANNELS + channels
    is_stored = mask & (rows < TAPS - 1)
    inputs = _load_state(pages, source, offsets, is_stored, has_state, PAGE, PAGE_STRIDE)

    for step in range(end - start):
        token = (start + step).to(tl.int64)
        taps = (rows + TAPS - step % TAPS) % TAPS
        newest = tl.load(x + token * X_STRIDE + channels, in_bounds, other=0.0).to(tl.float32)
        inputs = tl.where(taps == TAPS - 1, newest, inputs)
        weights = tl.load(weight + taps * CHANNELS + channels, mask, other=0.0)
        total = tl.sum(inputs * weights, 0, keep_dims=True)
        if bias is not None:
            total += tl.load(bias + channels, in_bounds, other=0.0)
        tl.store(out + token * CHANNELS + channels, activate(total, ACTIVATION), in_bounds)
        slot = tl.load(slots + token)
        if slot >= 0:
            kept = mask & (taps > 0)
            places = (taps - 1) * CHANNELS + channels
            tl.store(_locate(pages, tables + slot, places, kept, PAGE, PAGE_STRIDE), inputs, kept)


@triton.jit
def _unit(pointers, mask):
    x = tl.load(pointers, mask, other=0.0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 0, keep_dims=True) + L2_EPS)


@triton.jit(do_not_specialize=["first_page"], do_not_specialize_on_alignment=_TABLES)
def gated_delta_rule_kernel(
    qkv,  # [tokens, queries + keys + values]
    gates,  # [tokens, b or a, VALUE_HEADS]
    rates,
    biases,
    out,  # [tokens, VALUE_HEADS, VALUE_SIZE]
    pages,  # From STATE_OFFSET on, a state is [VALUE_HEADS, KEY_SIZE, VALUE_SIZE].
    first_page,
    query_starts,
    context_lens,
    table_starts,
    slots,
    block_ids,
    PAGE: tl.constexpr,  # Floats in a page.
    PAGE_STRIDE: tl.constexpr,
    STATE_OFFSET: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    ROWS: tl.constexpr,  # KEY_SIZE, padded.
    COLUMNS: tl.constexpr,  # Features of a value in a tile. A state's columns never mix.
):
    """Grid: (sequences, value heads, tiles of columns)."""
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_SIZE
    VALUE_WIDTH: tl.constexpr = VALUE_HEADS * VALUE_SIZE
    seq, head = tl.program_id(0), tl.program_id(1)
    start, end = tl.load(query_starts + seq), tl.load(query_starts + seq + 1)
    rows = tl.arange(0, ROWS)[:, None]
    columns = (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    row_mask, column_mask = rows < KEY_SIZE, columns < VALUE_SIZE
    mask = row_mask & column_mask  # [ROWS, COLUMNS]
    tables = block_ids + first_page
    source = tables + tl.load(table_starts + seq)
    has_state = tl.load(context_lens + seq) > end - start
    offsets = STATE_OFFSET + (head * KEY_SIZE + rows) * VALUE_SIZE + columns
    state = _load_state(pages, source, offsets, mask, has_state, PAGE, PAGE_STRIDE)

    key_features = head // (VALUE_HEADS // KEY_HEADS) * KEY_SIZE + rows
    value_features = head * VALUE_SIZE + columns
    rate, bias = tl.load(rates + head), tl.load(biases + head)
    for step in range(end - start):
        token = (start + step).to(tl.int64)
        row = qkv + token * (2 * KEY_WIDTH + VALUE_WIDTH)
        query = _unit(row + key_features, row_mask) * KEY_SIZE**-0.5
        key = _unit(row + KEY_WIDTH + key_features, row_mask)
        value = tl.load(row + 2 * KEY_WIDTH + value_features, column_mask, other=0.0)
        b_ptr = gates + token * (2 * VALUE_HEADS) + head
        beta = tl.sigmoid(tl.load(b_ptr).to(tl.float32))
        a = tl.load(b_ptr + VALUE_HEADS).to(tl.float32) + bias
        softplus = tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))

        state *= tl.exp(-rate * softplus)
        error = value.to(tl.float32) - tl.sum(key * state, 0, keep_dims=True)
        state += key * (beta * error)
        result = tl.sum(query * state, 0, keep_dims=True)
        tl.store(out + token * VALUE_WIDTH + value_features, result, column_mask)
        slot = tl.load(slots + token)
        if slot >= 0:
            tl.store(_locate(pages, tables + slot, offsets, mask, PAGE, PAGE_STRIDE), state, mask)
