"""The work of the C kernels, read from the very jobs that they are given. See csrc/jobs.h.

Bytes are those of each operand, once, without padding or the scales of quantised values.
"""

import ctypes
import struct
from collections.abc import Callable, Iterator
from itertools import pairwise
from types import SimpleNamespace

from minivllm.profiling.roofline import DELTA_RULE_FLOPS, Work, count_pairs
from minivllm_kernels.cpu import jobs
from minivllm_kernels.ggml import BLOCK_TYPES
from minivllm_kernels.operands import NO_SLOT
from minivllm_kernels.shapes import DeltaHeads

Job = SimpleNamespace  # The fields of a struct, by the names that cpu/jobs.py gives them.

FLOAT = 4  # The bytes of an activation.
_BITS = {  # By `enum dtype`.
    **{value: 8 * dtype.itemsize for dtype, value in jobs.DTYPES.items()},
    **{jobs.FORMATS[name]: type.bits for name, type in BLOCK_TYPES.items()},
    jobs.FORMATS["int4"]: 4,
}


def split(program: bytes) -> Iterator[tuple[str, bytes, Job]]:
    """The name, the bytes and the fields of each job."""
    offset = 0
    while offset < len(program):
        (number,) = struct.unpack_from("q", program, offset)
        kernel = jobs.KERNELS[number]
        packed = program[offset : offset + kernel.job.size]
        _, *values = kernel.job.unpack(packed)
        yield kernel.name, packed, Job(**dict(zip(kernel.fields, values, strict=True)))
        offset += kernel.job.size


def work_of(name: str, job: Job) -> Work:
    """Call it before the next job runs, since it reads buffers that a later one may reuse."""
    return WORK[name](job) if name in WORK else (0, 0)


def _bytes(values: int, dtype: int) -> int:
    return values * _BITS[dtype] // 8


def _ints(address: int, length: int) -> list[int]:
    return list((ctypes.c_int32 * length).from_address(address))


def _embed(job: Job) -> Work:
    values = job.rows * job.inputs
    activations = values * FLOAT * (1 + job.accumulate)
    return values * job.accumulate, _bytes(values, job.dtype) + activations


def _matmul(job: Job) -> Work:
    weights = job.inputs * job.outputs * (1 + job.gated)
    matrices = 1
    if job.expert_starts:
        starts = _ints(job.expert_starts, job.num_experts + 1)
        matrices = sum(start < end for start, end in pairwise(starts))
    activations = job.rows * (job.inputs + job.outputs * (1 + job.accumulate + job.is_up))
    return 2 * job.rows * weights, _bytes(matrices * weights, job.dtype) + activations * FLOAT


def _lora(job: Job) -> Work:
    of_rows = list((ctypes.c_float * job.rows).from_address(job.adapters))
    modules = (ctypes.c_int64 * 6 * job.num_modules).from_address(job.modules)
    flops = num_bytes = 0
    for *_, adapter, rank, _, outputs in modules:
        if count := of_rows.count(adapter):
            weights = rank * (job.inputs + outputs)
            flops += 2 * count * weights
            num_bytes += _bytes(weights, job.dtype) + count * (job.inputs + 2 * outputs) * FLOAT
    return flops, num_bytes


def _add_norm(job: Job) -> Work:
    adds, norms = bool(job.update), bool(job.out)
    values = job.rows * job.width
    return values * (adds + 4 * norms), values * FLOAT * (1 + 2 * adds + norms)


def _rope_cache(job: Job) -> Work:
    query_heads = job.rows * job.query_heads
    key_heads = job.rows * job.kv_heads if job.keys_data else 0  # A layer may read another's KV.
    cached = key_heads * job.head_size * (1 if job.is_latent else 2)
    flops = 3 * (query_heads + key_heads) * job.rope_width if job.rope else 0
    return flops, (2 * query_heads * job.head_size + cached) * FLOAT + _bytes(cached, job.dtype)


def _attention(job: Job) -> Work:
    starts = _ints(job.query_starts, job.num_seqs + 1)
    ends = _ints(job.context_lens, job.num_seqs)
    pairs = context = 0
    for (first, last), end in zip(pairwise(starts), ends, strict=True):
        start = max(0, end - (last - first))
        causal_pairs = count_pairs(end, job.window) - count_pairs(start, job.window)
        pairs += causal_pairs if job.causal else (end - start) * end
        context += min(start, job.window - 1) + end - start
    cached = (1 if job.is_latent else 2) * context * job.kv_heads * job.head_size
    width = job.query_heads * job.head_size
    return 4 * pairs * width, _bytes(cached, job.dtype) + 2 * starts[-1] * width * FLOAT


def _rows_and_states(job: Job) -> tuple[int, int]:
    """Of a job that has `struct states`: its rows, and the states read or written."""
    starts = _ints(job.query_starts, job.num_seqs + 1)
    lengths = zip(pairwise(starts), _ints(job.context_lens, job.num_seqs), strict=True)
    num_read = sum(end > last - first for (first, last), end in lengths)
    return starts[-1], num_read + sum(slot != NO_SLOT for slot in _ints(job.slots, starts[-1]))


def _causal_conv(job: Job) -> Work:
    rows, states = _rows_and_states(job)
    values = (2 * rows + job.taps + states * (job.taps - 1)) * job.channels
    return 2 * rows * job.taps * job.channels, values * FLOAT


def _delta_rule(job: Job) -> Work:
    rows, states = _rows_and_states(job)
    heads = DeltaHeads(job.key_heads, job.value_heads, job.key_size, job.value_size)
    floats = heads.key_size * heads.value_width
    activations = rows * (heads.qkv_width + 2 * heads.value_heads + heads.value_width)
    return DELTA_RULE_FLOPS * rows * floats, (states * floats + activations) * FLOAT


def _multiply(job: Job) -> Work:
    heads = job.rows * job.heads
    gates = 1 if job.one_gate_per_head else job.size
    return heads * job.size, heads * (2 * job.size + gates) * FLOAT


def _elementwise(values: int, flops: int, passes: int) -> Work:
    return flops * values, passes * values * FLOAT


def _route(job: Job) -> Work:
    return 3 * job.rows * job.num_experts, job.rows * (job.num_experts + 3 * job.top_k) * FLOAT


def _combine(job: Job) -> Work:
    values = job.rows * job.width
    return 2 * job.top_k * values, (job.top_k + 1) * values * FLOAT


WORK: dict[str, Callable[[Job], Work]] = {
    "embed": _embed,
    "matmul": _matmul,
    "integer_matmul": _matmul,
    "block_matmul": _matmul,
    "int16_matmul": _matmul,
    "lora": _lora,
    "add_norm": _add_norm,
    "rope_cache": _rope_cache,
    "attention": _attention,
    "log_softmax": lambda job: _elementwise(job.rows * job.vocab_size, flops=3, passes=2),
    "sample": lambda job: _elementwise(job.rows * job.vocab_size, flops=1, passes=1),
    "gather": lambda job: _elementwise(job.rows * job.width, flops=0, passes=2),
    "route": _route,
    "combine": _combine,
    "multiply": _multiply,
    "scale": lambda job: _elementwise(job.rows * job.width, flops=1, passes=2),
    "causal_conv": _causal_conv,
    "gated_delta_rule": _delta_rule,
}
