"""Quantised matmuls and 8-bit caches on each back end, against arithmetic done here."""

import math
from dataclasses import replace

import pytest
import torch

from minivllm.core.step import Span
from minivllm.runtime.inputs import InputBuffer
from minivllm_kernels.operands import QKV
from minivllm_kernels.quantised import (
    FP8,
    Quantised,
    concat_rows,
    round_to_nearest,
    sequential_groups,
)
from minivllm_kernels.reference import ReferenceBackend
from minivllm_kernels.shapes import Heads

# Inputs, and the group of each: one group, whole groups, a short last one, and activation order.
GROUPINGS = {
    "rows": sequential_groups(100, None),
    "32": sequential_groups(96, 32),
    "128 and a rest": sequential_groups(192, 128),
    "shuffled": sequential_groups(72, 24)[
        torch.randperm(72, generator=torch.Generator().manual_seed(0))
    ],
}


def random_matrix(format, outputs, g_idx):
    """Quantised weights over their whole range, and the floats that they stand for."""
    shape, groups = (outputs, len(g_idx)), (outputs, int(g_idx.max()) + 1)
    top = 16 if format == "int4" else 256
    qweight, zeros = (torch.randint(top, size, dtype=torch.uint8) for size in (shape, groups))
    scales = (torch.randn(groups) / top).half().float()
    values = qweight.float() - zeros[:, g_idx]
    if format == "fp8":
        qweight[qweight % 128 == 127] = 1  # Those two are NaN.
        values, zeros = qweight.view(FP8).float(), zeros * 0
    return Quantised(format, qweight, scales, zeros, g_idx), values * scales[:, g_idx]


def assert_near(actual, expected, tolerance=2e-5):
    atol = tolerance * expected.abs().max()
    torch.testing.assert_close(actual.float().cpu(), expected, atol=atol, rtol=0)


@pytest.mark.parametrize("grouping", GROUPINGS)
@pytest.mark.parametrize("format", ["int8", "int4", "fp8"])
def test_matmuls_dequantise_exactly(ops, format, grouping):
    matrix, weight = random_matrix(format, 70, GROUPINGS[grouping])
    bias, x, residual = torch.randn(70), torch.randn(19, weight.shape[1]), torch.randn(19, 70)
    if ops.arithmetic == "bfloat16" and (format, grouping) == ("fp8", "rows"):
        x = x.bfloat16().float()  # This matmul rounds its inputs, and these need no rounding.
    expected, device = x @ weight.T + bias, ops.device
    for backend in (ops, ReferenceBackend(device, 1)):
        linear, gated = (
            backend.pack_quantised(matrix, bias, torch.float32, g) for g in (False, True)
        )
        assert_near(backend.project(x[:1].to(device), linear), expected[:1])
        added = backend.project(x.to(device), linear, residual.to(device, copy=True))
        assert_near(added, expected + residual)
        activated = torch.nn.functional.silu(expected[:, :35]) * expected[:, 35:]
        assert_near(backend.project_activate(x.to(device), gated, "silu"), activated)


@pytest.mark.parametrize("format", ["int8", "int4", "fp8"])
def test_a_quantised_embedding(ops, format):
    matrix, weight = random_matrix(format, 70, sequential_groups(100, 32))
    ids = torch.tensor([0, 69, 16, 31, 32], dtype=torch.int32, device=ops.device)
    table = ops.pack_quantised(matrix, None, torch.float32)
    assert_near(ops.embed(ids, table, ops.embed(ids, table)), 2 * weight[ids.cpu()])
    assert table.nbytes < weight.nbytes * (0.36 if format == "int4" else 0.55)


@pytest.mark.parametrize("grouping", GROUPINGS)
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_int8_matmuls_are_exact_on_inputs_that_need_no_rounding(integer_ops, format, grouping):
    matrix, weight = random_matrix(format, 70, GROUPINGS[grouping])
    # Whichever inputs share a block, its largest is 127 steps. So is the worst case for overflow.
    x = torch.randint(-127, 128, (19, weight.shape[1])).float()
    x[:, ::2], x[0], x[1] = 127, 127, -127
    x *= torch.rand(19, 1)
    linear = integer_ops.pack_quantised(matrix, None, torch.float32)
    result = integer_ops.project(x, linear)
    assert_near(result, x @ weight.T)
    for rows in range(1, 9):
        assert integer_ops.project(x[-rows:], linear).equal(result[-rows:])


@pytest.mark.parametrize(("inputs", "group"), [(64, None), (576, None), (320, 128)])
def test_rotated_matrices_follow_hadamards_definition(integer_ops, inputs, group):
    flips = [(i // 8 & i % 8).bit_count() for i in range(64)]
    ones = [[(i & j).bit_count() + flips[i] + flips[j] for i in range(64)] for j in range(64)]
    hadamard = torch.block_diag(*[(-1.0) ** torch.tensor(ones)] * (inputs // 64))
    matrix, stored = random_matrix("int8", 70, sequential_groups(inputs, group))
    matrix, weight = replace(matrix, rotated=True), stored @ hadamard
    assert_near(matrix.dequantize(), weight)

    whole = torch.randint(-127, 128, (19, inputs)).float()
    whole[:, ::2], whole[0], whole[1] = 127, 127, -127
    x = whole @ hadamard  # Rotated, it needs no rounding.
    linear = integer_ops.pack_quantised(matrix, None, torch.float32)
    result = integer_ops.project(x, linear)
    assert_near(result, x @ weight.T)
    for rows in range(1, 9):
        assert integer_ops.project(x[-rows:], linear).equal(result[-rows:])
    x[0, -1], x[1, 0] = math.nan, math.inf
    assert not integer_ops.project(x[:2], linear).isfinite().any()

    ids = torch.tensor([0, 69, 16, 31, 32], dtype=torch.int32)
    embedded = integer_ops.embed(ids, linear, integer_ops.embed(ids, linear), scale=2)
    assert_near(embedded, 3 * weight[ids])


@pytest.mark.parametrize(
    ("inputs", "group", "rotates"),
    [(256, None, True), (256, 64, True), (256, 32, False), (224, None, False)],
)
def test_rotation_halves_the_error_of_outliers_where_blocks_fit(
    integer_ops, inputs, group, rotates
):
    weight, x = torch.randn(64, inputs), torch.randn(32, inputs)
    weight[:, 3::64] *= 30
    x[:, 5::64] *= 30
    rotated, plain = (
        integer_ops.project(x, integer_ops.pack(matrix, None, torch.float32)).dist(x @ weight.T)
        for matrix in (
            integer_ops.quantise(weight, "int8", group),
            round_to_nearest(weight, "int8", group),
        )
    )
    assert rotated < plain / 2 if rotates else rotated == plain


def test_rotation_does_not_gather_the_mean_of_positive_inputs(integer_ops):
    weight, x = torch.randn(128, 512), torch.randn(32, 512) + 3
    linear = integer_ops.pack(integer_ops.quantise(weight, "int8", None), None, torch.float32)
    exact = x @ weight.T
    assert integer_ops.project(x, linear).dist(exact) < 0.013 * exact.norm()  # 0.019 if it does.


def test_a_rotated_matrix_is_refused_where_inputs_would_stay_as_they_are(ops):
    weight = torch.randn(32, 64)
    rotated = round_to_nearest(weight, "int8", may_rotate=True)
    with pytest.raises(ValueError, match="rotated matrix"):
        ops.pack(rotated, None, torch.float32)
    with pytest.raises(ValueError, match="not quantised alike"):
        concat_rows([rotated, round_to_nearest(weight, "int8")])


def test_an_outlier_coarsens_only_its_own_block(integer_ops):
    matrix, weight = random_matrix("int8", 32, sequential_groups(256, None))
    matrix.qweight[:, :64], weight[:, :64] = matrix.zeros, 0
    x, linear = torch.randn(3, 256), integer_ops.pack_quantised(matrix, None, torch.float32)
    x[:, 5] = 1000
    assert_near(integer_ops.project(x, linear), x @ weight.T, 0.02)
    x[0, 70], x[1, 70], x[2] = math.nan, math.inf, 0
    result = integer_ops.project(x, linear)
    assert not result[:2].isfinite().any() and not result[2].any()


@pytest.mark.parametrize(("dtype", "top"), [(torch.int8, 127), (FP8, 448)], ids=["int8", "fp8"])
@pytest.mark.parametrize(("heads", "block_size"), [(Heads(6, 2, 64), 16), (Heads(2, 1, 22), 5)])
def test_an_8_bit_cache_scales_keys_above_448(ops, dtype, top, heads, block_size):
    tokens, width, device = 37, (heads.query + 2 * heads.kv) * heads.size, ops.device
    signs = torch.randint(2, (tokens, 32)) * 2.0 - 1  # The norm leaves these as they are.
    weight = (
        torch.randint(-99, 99, (width, 32))
        * torch.tensor([1 / 1024, 8, 1 / 64]).repeat_interleave(
            torch.tensor([heads.query, heads.kv, heads.kv]) * heads.size
        )[:, None]
    )
    qkv = QKV(
        ops.pack_norm(torch.ones(32), None, 1e-20), ops.pack_linear(weight, None), None, None, None
    )
    for backend in (ops, ReferenceBackend(device, 1)):
        if backend is not ops:
            qkv = replace(qkv, linear=backend.pack_linear(weight, None))
        [cache] = backend.allocate_cache(1, 9, block_size, heads, dtype)
        cache.blocks.view(torch.uint8).fill_(255)  # NaN, as a scale.
        inputs, attended = InputBuffer(device, block_size, 64, 1, 9), []
        for start, end in ((0, 36), (36, 37)):
            batch = inputs.load(
                [Span(0, start, (0,) * (end - start), ((7, 2, 5, 0, 8, 1, 3, 6),))]
            )[0]
            queries = backend.norm_qkv(signs[start:end].to(device), qkv, cache, batch)
            attended.append(backend.attention(queries, cache, batch, 1e-4))

        by_head = (signs @ weight.T).view(tokens, -1, heads.size).transpose(0, 1)
        queries, entries = by_head[: heads.query], by_head[heads.query :]
        assert entries[0].abs().max() > 4000
        scales = entries.abs().amax(-1, keepdim=True) / top
        stored = (
            (entries / scales).to(FP8).float() if top == 448 else (entries / scales).round()
        ) * scales
        expected = torch.nn.functional.scaled_dot_product_attention(
            queries, *stored.chunk(2), is_causal=True, scale=1e-4, enable_gqa=True
        )
        assert_near(torch.cat(attended), expected.transpose(0, 1).flatten(1), 1e-4)
