"""Counts each kernel's tasks, since few machines have the cores to time 16 or 64 threads."""

import pytest
import torch

from minivllm.core.step import Span
from minivllm.runtime.inputs import make_batch
from minivllm_kernels.cpu import _native
from minivllm_kernels.cpu.backend import CpuBackend
from minivllm_kernels.operands import QKV, RowSampling
from minivllm_kernels.shapes import Heads

HEADS = Heads(9, 3, 64)  # The default model's, which has few KV heads to share out.


@pytest.fixture(params=[16, 64])
def many(request):
    return CpuBackend(torch.device("cpu"), request.param)


def step(ops, num_seqs, cached, new):
    blocks = (cached + new) // 16
    [cache] = ops.allocate_cache(1, blocks, 16, HEADS, torch.float16)
    spans = [Span(seq, cached, (0,) * new, (tuple(range(blocks)),)) for seq in range(num_seqs)]
    return cache, make_batch(ops.device, 16, spans)


@pytest.mark.parametrize(
    ("num_seqs", "cached", "new", "tasks"),
    [(1, 511, 1, 6), (1, 8191, 1, 96), (16, 511, 1, 96), (1, 0, 512, 192)],
)
def test_attention(many, num_seqs, cached, new, tasks):
    """A decode step has a task for each KV head and 256 positions, and a prompt for 8 tokens."""
    cache, batch = step(many, num_seqs, cached, new)
    many.attention(torch.zeros(num_seqs * new, 576), cache, batch, 1)
    assert _native.last_num_tasks() == tasks


@pytest.mark.parametrize(("rows", "outputs"), [(1, 2048), (16, 2048), (64, 576), (512, 576)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_matmul_has_work_for_every_thread(many, rows, outputs, dtype):
    ops = many.with_arithmetic("auto", dtype)
    ops.project(torch.ones(rows, 32), ops.pack_linear(torch.ones(outputs, 32, dtype=dtype), None))
    most = outputs // 32 * -(-rows // 32)  # The widest panels by the tallest tiles.
    assert _native.last_num_tasks() >= min(many.threads, most)


def test_a_prompts_other_kernels_have_work_for_every_thread(many):
    x, norm = torch.ones(512, 32), many.pack_norm(torch.ones(32), None, 1e-5)
    linear = many.pack_linear(torch.ones(15 * 64, 32), None)
    cache, batch = step(many, 1, 0, 512)
    for kernel in (
        lambda: many.embed(batch.token_ids, linear),
        lambda: many.add_norm(x, None, norm),
        lambda: many.norm_qkv(x, QKV(norm, linear, None, None, None), cache, batch),
        lambda: many.take_rows(x, list(range(512))),
        lambda: many.log_softmax(x),
        lambda: many.sample(x, [RowSampling(temperature=0)] * 512),
    ):
        kernel()
        assert _native.last_num_tasks() >= many.threads
