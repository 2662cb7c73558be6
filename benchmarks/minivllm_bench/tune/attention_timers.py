"""Times one layer's attention at any block size, over memory too large for the CPU's caches."""

from functools import partial

import torch

from minivllm.core.step import Span
from minivllm.runtime.inputs import make_batch
from minivllm_bench.suites.kernel_cases import Call, fill_cache
from minivllm_bench.suites.kernels import COLD_BYTES, Timer, make_timer
from minivllm_kernels.interface import Backend
from minivllm_kernels.memory import reserve
from minivllm_kernels.operands import KVCache
from minivllm_kernels.shapes import Heads, ceil_div

CONTEXT = 512
BATCH = 16


def attention_timers(
    ops: Backend, heads: Heads, dtypes: tuple[torch.dtype, torch.dtype], block_sizes: list[int]
) -> dict[tuple[str, int], Timer]:
    """By field of `Attention` and block size. `dtypes` are those of the queries and the cache."""
    query_dtype, dtype = dtypes
    sequence_bytes = heads.block_bytes(CONTEXT + max(block_sizes), dtype.itemsize)
    memory = reserve(max(COLD_BYTES, 2 * BATCH * sequence_bytes), ops.device).view(dtype)
    memory = fill_cache(memory)
    timers = {}
    for size in block_sizes:
        block_len = heads.block_bytes(size, dtype.itemsize) // dtype.itemsize
        num_blocks = len(memory) // block_len - 1
        cache = KVCache(memory[: num_blocks * block_len].view(-1, block_len), size, heads)
        timer = partial(_timer, ops, query_dtype, cache)
        timers["alone", size] = timer(batch_size=1, num_queries=1)
        timers["batched", size] = timer(batch_size=BATCH, num_queries=1)
        timers["pair", size] = timer(batch_size=1, num_queries=CONTEXT)
    return timers


def _timer(
    ops: Backend, dtype: torch.dtype, cache: KVCache, batch_size: int, num_queries: int
) -> Timer:
    """The timer gives the seconds for each pair of a query and a key."""
    width = cache.heads.query * cache.heads.size
    queries = torch.randn(batch_size * num_queries, width, dtype=dtype, device=ops.device)
    table_len = ceil_div(CONTEXT, cache.block_size)
    # The sequences of all calls lie evenly across the cache, and share no block.
    num_calls = min(len(cache.blocks) // (table_len * batch_size), 64 if num_queries == 1 else 3)
    stride = len(cache.blocks) // (num_calls * batch_size)
    calls: list[Call] = []
    for call in range(num_calls):
        spans = []
        for sequence in range(call * batch_size, (call + 1) * batch_size):
            table = tuple(range(sequence * stride, sequence * stride + table_len))
            spans.append(Span(0, CONTEXT - num_queries, (0,) * num_queries, (table,)))
        batch = make_batch(ops.device, cache.block_size, spans)
        calls.append(partial(ops.attention, queries, cache, batch, 1.0))
    timer = make_timer(calls, ops)
    num_pairs = batch_size * sum(range(CONTEXT - num_queries + 1, CONTEXT + 1))
    return lambda: timer() / num_pairs
