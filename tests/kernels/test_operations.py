"""Each operation of each back end, against the reference in float32 on the same values."""

import math
from dataclasses import replace

import pytest
import torch

from minivllm.core.step import Span
from minivllm.runtime.inputs import InputBuffer
from minivllm_kernels.cpu import isa
from minivllm_kernels.operands import QKV, Router
from minivllm_kernels.shapes import Heads
from support.hosted import Host
from support.kernels import REFERENCE, ROUNDING, Side, attend, compare


@pytest.mark.parametrize("rows", [1, 7, 17, 200])
@pytest.mark.parametrize("bias", [False, True])
def test_project(ops, dtype, rows, bias):
    def run(side):
        x, linear, residual = side.x(rows, 53), side.linear(75, 53, bias), side.x(rows, 75)
        side.ops.project(x, linear, add_to=residual)
        return side.ops.project(x, linear), residual

    compare(ops, dtype, run)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu"])
@pytest.mark.parametrize("gated", [False, True])
def test_project_activate(ops, dtype, activation, gated):
    def run(side):
        linear = side.linear(2 * 1030, 24, bias=True, gated=gated)
        return [side.ops.project_activate(side.x(5, 24) * 4, linear, activation)]

    compare(ops, dtype, run)


@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("width", [3, 70, 576])
def test_add_norm(ops, dtype, layer_norm, width):
    def run(side):
        hidden, norm = side.x(19, width), side.norm(width, layer_norm)
        alone = side.ops.add_norm(hidden, None, norm)
        return alone, side.ops.add_norm(hidden, side.x(19, width), norm), hidden

    compare(ops, dtype, run)


def test_embed(ops, dtype):
    """Against plain indexing, since Triton inherits `embed` and `take_rows` from the reference."""
    side = Side(ops, dtype)
    ids = torch.tensor([0, 74, 31, 32, 16, 0], dtype=torch.int32, device=ops.device)
    weight = side.random(75, 20)
    table = ops.pack_linear(weight, None)
    rows = weight.to(ops.device, side.activations)[ids]
    assert ops.embed(ids, table, scale=4).equal(4 * rows)

    residual = side.x(6, 20)
    expected = residual + rows
    assert ops.embed(ids, table, add_to=residual).equal(expected)
    assert residual.equal(expected)


@pytest.mark.parametrize("rows", [[2], [1, 2, 3], [0, 3, 4]], ids=str)
def test_take_rows(ops, rows):
    x = torch.randn(5, 7, device=ops.device)
    assert ops.take_rows(x, rows).equal(x[rows])


STEPS = [{"a": 70, "b": 1, "c": 19}, {"a": 1, "b": 1, "c": 9}, {"c": 1, "a": 1}]


@pytest.mark.parametrize(
    ("heads", "block_size", "style"),
    [
        (Heads(9, 3, 64), 16, "llama"),
        (Heads(2, 2, 80), 24, "gpt2"),
        (Heads(4, 1, 128), 256, "qwen3"),
        (Heads(7, 1, 6), 1, "qwen3"),
        (Heads(2, 1, 80), 5, "llama"),
    ],
)
def test_norm_qkv_and_attention(ops, dtype, heads, block_size, style):
    compare(
        ops, dtype, lambda side: attend(side, heads, block_size, STEPS, dtype, style=style), dtype
    )


@pytest.mark.parametrize(("window", "block_size"), [(1, 4), (18, 5), (33, 16)])
def test_a_window_reads_nothing_behind_it(ops, dtype, window, block_size):
    steps = [{"a": 50, "b": 1}, {"a": 21, "b": 2}, {"a": 1, "b": 1}]
    compare(
        ops,
        dtype,
        lambda s: attend(s, Heads(2, 1, 16), block_size, steps, dtype, window=window),
        dtype,
    )


@pytest.mark.parametrize(
    ("rows", "held", "normalise"),
    [(1, range(5), True), (150, range(5), False), (9, range(2, 4), True)],
)
def test_experts(ops, dtype, rows, held, normalise):
    side, count, width, inner = Side(ops, dtype), 5, 24, 20
    x = side.x(rows, width)
    x[:, :count] = torch.rand(rows, count).argsort().to(x)  # No ties, in any type.
    x[:, 1] = 9  # One expert gets every row, and more than one task's worth.
    gate, up, down = (
        side.random(count, *shape, scale=0.2).to(side.weights)
        for shape in ((inner, width), (inner, width), (width, inner))
    )
    router = Router(
        ops.pack_linear(torch.eye(count, width, dtype=dtype) / 4, None), 2, normalise, held[0]
    )
    first = ops.pack_linear(torch.cat([gate, up], 1)[held].flatten(0, 1), None, True, len(held))
    second = ops.pack_linear(down[held].flatten(0, 1), None, False, len(held))
    actual = ops.experts(x, router, first, second, "silu").float().cpu()

    expected = torch.zeros(rows, width)
    for row, token in enumerate(x.float().cpu()):
        weights, experts = (token[:count] / 4).softmax(0).topk(2)
        for weight, e in zip(
            weights / (weights.sum() if normalise else 1), experts.tolist(), strict=True
        ):
            activated = torch.nn.functional.silu(gate[e].float() @ token) * (up[e].float() @ token)
            expected[row] += (e in held) * weight * (down[e].float() @ activated)
    torch.testing.assert_close(
        actual, expected, atol=ROUNDING[dtype] * expected.abs().max(), rtol=0
    )


def test_a_cache_of_another_type_than_the_weights(ops, dtype):
    cache_dtype = torch.float16 if dtype == torch.float32 else torch.float32
    rounding = torch.float16 if dtype == torch.float32 else dtype
    compare(ops, dtype, lambda side: attend(side, Heads(2, 1, 16), 8, STEPS, cache_dtype), rounding)


@pytest.mark.parametrize("target_programs", [1, 4])
def test_a_long_context_split_or_not(ops, monkeypatch, target_programs):
    if ops.name == "triton":
        monkeypatch.setattr("minivllm_kernels.gpu.backend.TARGET_PROGRAMS", target_programs)
    steps = [{"a": 300}, {"a": 1}]
    compare(ops, torch.float32, lambda s: attend(s, Heads(2, 1, 16), 16, steps, torch.float32))


def test_three_padded_to_four_leaves_live_slots_alone(ops):
    def run(side):
        steps = [{"a": 5, "b": 1, "c": 2}, {"a": 1, "b": 1, "c": 1}, {"a": 1, "b": 1, "c": 1}]
        results = attend(side, Heads(2, 1, 16), 4, steps, torch.float32, padding=1)
        assert all(result.isfinite().all() for result in results)
        assert not results[-1][3].any()
        return results

    compare(ops, torch.float32, run)


def test_offsets_past_two_to_the_31(ops):
    if isinstance(isa._native, Host):
        pytest.skip("a host would be sent the whole pool")
    heads, block_size = Heads(1, 1, 128), 256
    beyond = 2**31 // (2 * heads.size * block_size) + 1  # The pages before it are never touched.

    def run(side):
        first = 0 if side.ops is REFERENCE else beyond
        return attend(
            side, heads, block_size, [{"a": 20}, {"a": 1}], torch.float16, first_block=first
        )

    compare(ops, torch.float16, run, torch.float16)


@pytest.mark.parametrize("block_size", [1, 3, 24])
def test_blocks_are_aligned(ops, block_size):
    caches = ops.allocate_cache(2, 3, block_size, Heads(1, 1, 6), torch.float16)
    assert {block.data_ptr() % 128 for cache in caches for block in cache.blocks} == {0}


@pytest.mark.parametrize("cache_dtype", [torch.float16, torch.bfloat16])
def test_the_cache_rounds_as_torch_does(ops, cache_dtype):
    """Values are set through the bias; attention over one token gives them back as stored."""
    if ops.name == "triton":
        pytest.skip("Triton converts by itself")
    ties = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 2**-25, 3 * 2**-25]
    edges = [*ties, 0, 65504, 65519, 65520, 1e30, 6.1e-5, 6e-5, 1e-7, 1e-9, math.nan]
    values = torch.cat([torch.tensor(edges), torch.randn(16) * 1e-5, torch.randn(32) * 100])
    values = torch.cat([values, -values])
    size = len(values)
    linear = ops.pack_linear(torch.zeros(3 * size, 4), torch.cat([torch.zeros(2 * size), values]))
    qkv = QKV(ops.pack_norm(torch.ones(4), None, 1), linear, None, None, None)
    [cache] = ops.allocate_cache(1, 1, 1, Heads(1, 1, size), cache_dtype)
    batch = InputBuffer(ops.device, 1, 1, 1, 1).load([Span(0, 0, (0,), ((0,),))])[0]
    stored = ops.attention(ops.norm_qkv(torch.ones(1, 4), qkv, cache, batch), cache, batch, 1)
    torch.testing.assert_close(
        stored[0], values.to(cache_dtype).float(), atol=0, rtol=0, equal_nan=True
    )


def test_c_kernels_refuse_a_tensor_that_does_not_fit(ops):
    if ops.name != "cpu":
        pytest.skip("only C takes raw pointers")
    linear = ops.pack_linear(torch.ones(4, 4), None)
    for x in (torch.ones(2, 5), torch.ones(2, 4).double(), torch.ones(4, 2).T):
        with pytest.raises(ValueError, match=r"contiguous torch\.float32"):
            ops.project(x, linear)
    with pytest.raises(ValueError, match="shape"):
        ops.project(torch.ones(2, 4), replace(linear, outputs=3), add_to=torch.ones(2, 4))
