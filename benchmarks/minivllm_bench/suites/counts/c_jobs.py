"""The work of the C kernels, read from the very jobs that they are given. See csrc/jobs.h.

Bytes are those of each operand, once, without padding or the scales of quantised values.
"""

import ctypes
import struct
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from minivllm.profiling.roofline import DELTA_RULE_FLOPS, Work, count_pairs
from minivllm_kernels.cpu import jobs
from minivllm_kernels.ggml import BLOCK_TYPES
from minivllm_kernels.operands import NO_SLOT
from minivllm_kernels.shapes import DeltaHeads

Fields = Sequence[int]

FLOAT = 4  # The bytes of an activation.
_BITS = (32, 16, 16, 8, 8, 4, 16, *(type.bits for type in BLOCK_TYPES.values()))  # By `enum dtype`.
_KERNELS = {one.number: one for one in vars(jobs).values() if isinstance(one, jobs.Kernel)}


def split(program: bytes) -> Iterator[tuple[str, bytes, Fields]]:
    """The name, the bytes and the fields of each job."""
    offset = 0
    while offset < len(program):
        (number,) = struct.unpack_from("q", program, offset)
        layout = _KERNELS[number].job
        job = program[offset : offset + layout.size]
        yield jobs.NAMES[number], job, layout.unpack(job)[1:]
        offset += layout.size


def work_of(name: str, fields: Fields) -> Work:
    """Call it before the next job runs, since it reads buffers that a later one may reuse."""
    return WORK[name](fields) if name in WORK else (0, 0)


def _ints(address: int, length: int) -> list[int]:
    return list((ctypes.c_int32 * length).from_address(address))


def _embed(fields: Fields) -> Work:
    _, _, width, _, dtype, *_, rows, accumulate, _ = fields
    values = rows * width
    return values * accumulate, values * _BITS[dtype] // 8 + values * FLOAT * (1 + accumulate)


def _matmul(fields: Fields) -> Work:
    _, _, inputs, outputs, dtype, gated, experts = fields[:7]
    is_up, _, _, expert_starts, rows, _, accumulate = fields[-7:]
    weights = inputs * outputs * (1 + gated)
    matrices = 1
    if expert_starts:
        matrices = sum(start < end for start, end in pairwise(_ints(expert_starts, experts + 1)))
    activations = rows * (inputs + outputs * (1 + accumulate + is_up))
    return 2 * rows * weights, matrices * weights * _BITS[dtype] // 8 + activations * FLOAT


def _lora(fields: Fields) -> Work:
    table, _, adapters, _, num_modules, rows, inputs, _, dtype = fields
    of_rows = list((ctypes.c_float * rows).from_address(adapters))
    flops = num_bytes = 0
    for *_, adapter, rank, _, outputs in (ctypes.c_int64 * 6 * num_modules).from_address(table):
        if count := of_rows.count(adapter):
            weights = rank * (inputs + outputs)
            flops += 2 * count * weights
            num_bytes += weights * _BITS[dtype] // 8 + count * (inputs + 2 * outputs) * FLOAT
    return flops, num_bytes


def _add_norm(fields: Fields) -> Work:
    *_, update, out, rows, width = fields
    adds, norms = bool(update), bool(out)
    return rows * width * (adds + 4 * norms), rows * width * FLOAT * (1 + 2 * adds + norms)


def _rope_cache(fields: Fields) -> Work:
    query_heads, kv_heads, size, dtype, is_latent = fields[4:9]
    has_keys = bool(fields[12])  # A layer that reads another's KV has none.
    rope, *_, rows, _, _, rope_width, _ = fields[-10:]
    queries, keys = rows * query_heads * size, rows * kv_heads * size * has_keys
    cached = keys if is_latent else 2 * keys
    flops = 3 * (queries + keys) // size * rope_width if rope else 0
    return flops, (2 * queries + cached) * FLOAT + cached * _BITS[dtype] // 8


def _attention(fields: Fields) -> Work:
    query_heads, kv_heads, size, dtype, is_latent, _, query_starts, context_lens = fields[4:12]
    num_seqs, window, _ = fields[-3:]
    starts = _ints(query_starts, num_seqs + 1)
    pairs = context = 0
    for (first, last), end in zip(pairwise(starts), _ints(context_lens, num_seqs), strict=True):
        start = max(0, end - (last - first))
        pairs += count_pairs(end, window) - count_pairs(start, window)
        context += min(start, window - 1) + end - start
    kv_bytes = (1 if is_latent else 2) * context * kv_heads * size * _BITS[dtype] // 8
    return 4 * pairs * query_heads * size, kv_bytes + 2 * starts[-1] * query_heads * size * FLOAT


def _rows_and_states(fields: Fields) -> tuple[int, int]:
    """Of a job that starts with `struct states`: its rows, and the states read or written."""
    query_starts, context_lens, _, slots, _, num_seqs = fields[4:10]
    starts = _ints(query_starts, num_seqs + 1)
    lengths = zip(pairwise(starts), _ints(context_lens, num_seqs), strict=True)
    num_read = sum(end > last - first for (first, last), end in lengths)
    return starts[-1], num_read + sum(slot != NO_SLOT for slot in _ints(slots, starts[-1]))


def _causal_conv(fields: Fields) -> Work:
    rows, states = _rows_and_states(fields)
    taps, channels, _ = fields[-3:]
    return 2 * rows * taps * channels, (2 * rows + taps + states * (taps - 1)) * channels * FLOAT


def _delta_rule(fields: Fields) -> Work:
    rows, states = _rows_and_states(fields)
    heads = DeltaHeads(*fields[-5:-1])
    floats = heads.key_size * heads.value_width
    activations = rows * (heads.qkv_width + 2 * heads.value_heads + heads.value_width)
    return DELTA_RULE_FLOPS * rows * floats, (states * floats + activations) * FLOAT


def _multiply(fields: Fields) -> Work:
    rows, heads, size, is_broadcast, _ = fields[-5:]
    return rows * heads * size, rows * heads * (2 * size + (1 if is_broadcast else size)) * FLOAT


def _over_rows(flops: int, passes: int) -> Callable[[Fields], Work]:
    """For a job that ends in its rows and their width. `flops` are those of one value."""

    def work(fields: Fields) -> Work:
        *_, rows, width = fields
        return flops * rows * width, passes * rows * width * FLOAT

    return work


def _route(fields: Fields) -> Work:
    rows, experts, top_k = fields[7:10]
    return 3 * rows * experts, rows * (experts + 3 * top_k) * FLOAT


def _combine(fields: Fields) -> Work:
    *_, rows, top_k, width = fields
    return 2 * rows * top_k * width, rows * (top_k + 1) * width * FLOAT


WORK: dict[str, Callable[[Fields], Work]] = {
    "embed": _embed,
    "matmul": _matmul,
    "integer_matmul": _matmul,
    "block_matmul": _matmul,
    "lora": _lora,
    "add_norm": _add_norm,
    "rope_cache": _rope_cache,
    "attention": _attention,
    "log_softmax": _over_rows(flops=3, passes=2),
    "sample": _over_rows(flops=1, passes=1),
    "gather": _over_rows(flops=0, passes=2),
    "route": _route,
    "combine": _combine,
    "multiply": _multiply,
    "scale": lambda fields: _over_rows(flops=1, passes=2)(fields[:3]),
    "causal_conv": _causal_conv,
    "gated_delta_rule": _delta_rule,
}
