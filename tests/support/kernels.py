"""Gives a back end and the reference the same seeded inputs."""

import math

import torch

from minivllm.core.step import Span
from minivllm.model.rope import rope_table
from minivllm.model.spec import RopeSpec
from minivllm.runtime.inputs import InputBuffer
from minivllm_kernels.operands import QKV
from minivllm_kernels.reference import ReferenceBackend
from minivllm_kernels.shapes import ceil_div

REFERENCE = ReferenceBackend(torch.device("cpu"), 1)
ROUNDING = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Side:
    """One back end's view of values that are exact in `dtype`."""

    def __init__(self, ops, dtype):
        self.ops = ops
        self.weights = torch.float32 if ops is REFERENCE else dtype
        self.activations = dtype if ops.name == "triton" else torch.float32
        self._exact = dtype
        self._random = torch.Generator().manual_seed(1)

    def random(self, *shape, scale=1.0):
        return (torch.randn(shape, generator=self._random) * scale).to(self._exact)

    def x(self, *shape):
        return self.random(*shape).to(self.ops.device, self.activations)

    def linear(self, outputs, inputs, bias, gated=False):
        weight = self.random(outputs, inputs, scale=inputs**-0.5).to(self.weights)
        return self.ops.pack_linear(weight, self.vector(outputs) if bias else None, gated)

    def vector(self, width):
        return self.random(width).to(self.weights)

    def norm(self, width, bias=False):
        return self.ops.pack_norm(self.vector(width), self.vector(width) if bias else None, 1e-5)


def compare(ops, dtype, run, rounding=None):
    side = Side(ops, dtype)
    tolerance = ROUNDING[rounding or side.activations]
    for actual, expected in zip(run(side), run(Side(REFERENCE, dtype)), strict=True):
        torch.testing.assert_close(
            actual.float().cpu(), expected, atol=tolerance * expected.abs().max(), rtol=0
        )


def attend(
    side,
    heads,
    block_size,
    steps,
    cache_dtype,
    *,
    style="llama",
    first_block=0,
    padding=0,
    window=None,
):
    """Runs steps of {sequence: new tokens} over shuffled blocks of a pool that is full of NaN."""
    ops, width = side.ops, 300
    lengths = {key: sum(step.get(key, 0) for step in steps) for step in steps for key in step}
    needed = {key: ceil_div(length, block_size) for key, length in lengths.items()}
    total = sum(needed.values()) + 2
    order = (
        torch.randperm(total, generator=torch.Generator().manual_seed(2)) + first_block
    ).tolist()
    tables = {key: tuple(order.pop() for _ in range(count)) for key, count in needed.items()}
    [cache] = ops.allocate_cache(1, first_block + total, block_size, heads, cache_dtype)
    cache.blocks[first_block:] = math.nan

    rope = rope_table(RopeSpec("default", 100.0, {}), heads.size, max(lengths.values()))
    qkv = QKV(
        side.norm(width, bias=style == "gpt2"),
        side.linear((heads.query + 2 * heads.kv) * heads.size, width, bias=style == "gpt2"),
        *(side.norm(heads.size) if style == "qwen3" else None for _ in "qk"),
        None if style == "gpt2" else rope.to(ops.device),
    )
    inputs = InputBuffer(ops.device, block_size, 4096, 128, total)
    done, results = dict.fromkeys(lengths, 0), []
    for step in steps:
        spans = [Span(0, done[key], (0,) * count, (tables[key],)) for key, count in step.items()]
        done |= {key: done[key] + count for key, count in step.items()}
        for span in spans if window else ():  # As if the blocks behind the window had been reused.
            gone = span.block_tables[0][: max(0, span.start + 1 - window) // block_size]
            cache.blocks.view(torch.uint8)[list(gone)] = 255
        batch = inputs.load(spans, padding)[0]
        queries = ops.norm_qkv(side.x(len(batch.positions), width), qkv, cache, batch)
        results += [queries, ops.attention(queries, cache, batch, heads.size**-0.5, window)]
    assert cache.blocks[order].isnan().all(), "a block that no sequence owns was written"
    return results
