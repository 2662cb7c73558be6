"""Batches and thread counts choose among paths in the C kernels. All give a row the same bits."""

import pytest
import torch

from minivllm.core.step import Span
from minivllm.runtime.inputs import InputBuffer
from minivllm_kernels.operands import QKV
from minivllm_kernels.quantised import round_to_nearest
from minivllm_kernels.shapes import Heads, ceil_div

LENGTH = 530  # Three partitions.


@pytest.mark.parametrize("format", ["float16", "bfloat16", "fp8", "int4"])
def test_a_matmuls_row(cpu_ops, format):
    weight, x = torch.randn(300, 105), torch.randn(70, 105)
    if format in ("fp8", "int4"):
        linear = cpu_ops.pack(round_to_nearest(weight, format), None, torch.float32)
    else:
        linear = cpu_ops.pack_linear(weight.to(getattr(torch, format)), None)
    whole = cpu_ops.project(x, linear)
    for rows, cpu_ops.threads in ((1, 1), (1, 16), (2, 2), (9, 3), (17, 1), (33, 5)):
        assert cpu_ops.project(x[-rows:], linear).equal(whole[-rows:]), (rows, cpu_ops.threads)


@pytest.mark.parametrize(
    ("cache_dtype", "window"),
    [(torch.bfloat16, None), (torch.bfloat16, 41), (torch.float16, 300), (torch.int8, None)],
    ids=str,
)
def test_attention_over_several_partitions(cpu_ops, cache_dtype, window):
    heads, width = Heads(3, 1, 24), 8
    hidden, queries = torch.randn(LENGTH, width), torch.randn(LENGTH, 3 * 24)
    weight = torch.randn(5 * 24, width) / 2
    norm = cpu_ops.pack_norm(torch.ones(width), None, 1e-5)
    qkv = QKV(norm, cpu_ops.pack_linear(weight, None), None, None, None)

    def attend(block_size, chunks):
        num_blocks = ceil_div(LENGTH, block_size)
        [cache] = cpu_ops.allocate_cache(1, num_blocks, block_size, heads, cache_dtype)
        inputs = InputBuffer(cpu_ops.device, block_size, LENGTH, 1, num_blocks)
        table = (tuple(reversed(range(num_blocks))),)
        cpu_ops.norm_qkv(hidden, qkv, cache, inputs.load([Span(0, 0, (0,) * LENGTH, table)])[0])
        for start, end in chunks:
            batch = inputs.load([Span(0, start, (0,) * (end - start), table)])[0]
            yield start, end, cpu_ops.attention(queries[start:end], cache, batch, 0.2, window)

    [(_, _, whole)] = attend(16, [(0, LENGTH)])
    normed = torch.nn.functional.rms_norm(hidden, (width,), eps=1e-5)
    keys, values = (normed @ weight.T)[:, 3 * 24 :].chunk(2, 1)
    behind = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    visible = (behind >= 0) & (behind < (window or LENGTH))
    by_head = queries.view(LENGTH, 3, 24).transpose(0, 1)
    scores = (0.2 * by_head @ keys.T).masked_fill(~visible, -torch.inf)
    expected = (scores.softmax(-1) @ values).transpose(0, 1).flatten(1)
    tolerance = 0.004 if cache_dtype == torch.float16 else 0.05
    torch.testing.assert_close(whole, expected, atol=tolerance, rtol=0)

    chunks = [(255, 256), (256, 257), (253, 258), (247, 290), (296, 297), (509, 517), (529, 530)]
    for block_size, cpu_ops.threads in ((16, 1), (7, 4)):
        for start, end, part in attend(block_size, chunks):
            assert part.equal(whole[start:end]), (block_size, start, end)
