"""ggml's block types on each back end, against the weights that the gguf package decodes."""

import math
from itertools import product

import gguf
import pytest
import torch
import torch.nn.functional as F

from minivllm_kernels.cpu.backend import CpuBackend
from minivllm_kernels.errors import InputError
from minivllm_kernels.ggml import BLOCK_TYPES, BlockMatrix
from minivllm_kernels.operands import Router
from minivllm_kernels.quantised import concat_rows
from support.kernels import REFERENCE

# Where a block's float16 factors lie, in ggml-common.h.
HALVES = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}


def random_matrix(type, outputs, inputs):
    """Any bytes but for the scales. The first two rows have the least and the greatest codes."""
    if type == "F16":
        weight = (torch.randn(outputs, inputs) / 8).half().float()
        return weight, weight
    kind = gguf.GGMLQuantizationType[type]
    size, nbytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = torch.randint(256, (outputs, inputs // size, nbytes), dtype=torch.uint8)
    blocks[0], blocks[1] = (128, 127) if type == "Q8_0" else (0, 255)
    if type == "Q6_K":
        blocks[0, :, 192:208] = 128
    if type == "MXFP4":
        blocks[..., 0] = torch.randint(120, 124, blocks.shape[:2])
    else:
        for at in HALVES.get(type, (0,)):
            factors = torch.randn(outputs, inputs // size, 1) / 2 ** BLOCK_TYPES[type].bits / size
            blocks[..., at : at + 2] = factors.half().view(torch.uint8)
    data = blocks.flatten(1)
    return BlockMatrix(type, data, inputs), torch.tensor(gguf.dequantize(data.numpy(), kind))


def fused(types, rows, inputs):
    matrices, weights = zip(*map(random_matrix, types, rows, [inputs] * len(rows)), strict=True)
    return concat_rows(matrices), torch.cat(weights)


def width_for(type):
    return 96 if BLOCK_TYPES[type].size == 32 else 512


def assert_near(actual, expected, tolerance=2e-5):
    atol = tolerance * expected.abs().max()
    torch.testing.assert_close(actual.float().cpu(), expected, atol=atol, rtol=0)


@pytest.mark.parametrize("type", BLOCK_TYPES)
def test_weights_and_shards_equal_the_gguf_packages(type):
    matrix, weight = random_matrix(type, 9, 768)
    assert matrix.dequantize().equal(weight)
    shard = matrix.take([range(1, 3), range(7, 9)], range(256, 768))
    assert shard.dequantize().equal(weight[[1, 2, 7, 8], 256:])
    assert matrix.padded(11).dequantize().equal(F.pad(weight, (0, 0, 0, 2)))
    with pytest.raises(InputError, match="fewer tensor-parallel ranks"):
        matrix.take([range(9)], range(48))


@pytest.mark.slow
def test_mxfp4_from_safetensors_follows_transformers():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (1, 6, 3, 16), dtype=torch.uint8)
    scales = torch.randint(100, 140, (1, 6, 3), dtype=torch.uint8)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[0].T
    assert BlockMatrix.from_mxfp4(blocks[0], scales[0]).dequantize().equal(expected)


def test_matmuls_and_embeddings_dequantise_exactly(ops):
    for type in BLOCK_TYPES:
        matrix, weight = random_matrix(type, 38, width_for(type))
        bias, x, residual = torch.randn(38), torch.randn(3, matrix.inputs), torch.randn(3, 38)
        ids = torch.tensor([0, 37, 17], dtype=torch.int32, device=ops.device)
        linear = ops.pack(matrix, bias, torch.float32)
        added = ops.project(x.to(ops.device), linear, residual.to(ops.device, copy=True))
        assert_near(added, x @ weight.T + bias + residual)
        assert ops.embed(ids, linear).cpu().equal(weight[ids.cpu()]), type


def test_int8_matmuls_are_exact_on_inputs_that_need_no_rounding(integer_ops):
    for type in BLOCK_TYPES:
        matrix, weight = random_matrix(type, 38, width_for(type))
        # Every group's largest is 127 steps. The first two rows are the worst cases for overflow.
        x = torch.randint(-127, 128, (11, matrix.inputs)).float()
        x[:, ::16], x[0], x[1] = 127, 127, -127
        if type == "Q8_0":  # So is the largest sum of two neighbours.
            x[:, 1::2] = (x[:, ::2] + x[:, 1::2]).clamp(-127, 127) - x[:, ::2]
        x *= torch.rand(11, matrix.inputs // 32).repeat_interleave(32, 1)
        linear = integer_ops.pack(matrix, None, torch.float32)
        result = integer_ops.project(x, linear)
        assert_near(result, x @ weight.T)
        for rows in (1, 2, 3, 7, 8):
            assert integer_ops.project(x[:rows], linear).equal(result[:rows]), type
        x[0, -1], x[1, 0], x[2] = math.nan, math.inf, 0
        result = integer_ops.project(x[:3], linear)
        assert not result[:2].isfinite().any() and not result[2].any()


def test_8_bit_products_do_not_saturate(integer_ops):
    matrix, weight = random_matrix("Q8_0", 2, 32)
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 32)
    linear = integer_ops.pack(matrix, None, torch.float32)
    assert_near(integer_ops.project(x, linear), x @ weight.T, 0.01)


def check_fused_matrices(ops, tolerance):
    x, bias, residual = torch.randn(5, 256), torch.randn(42), torch.randn(5, 42)
    matrix, weight = fused(["Q4_K", "Q4_K", "Q6_K", "F16"], [18, 5, 9, 10], 256)
    linear = ops.pack(matrix, bias, torch.float32)
    for rows in (1, 5):
        added = ops.project(x[:rows].to(ops.device), linear, residual[:rows].clone().to(ops.device))
        assert_near(added, (x @ weight.T + bias + residual)[:rows], tolerance)

    for types in (["Q5_0", "Q5_0"], ["Q5_K", "Q8_0"], ["Q4_0", "F16"]):
        matrix, weight = fused(types, [21, 21], 256)
        gate, up = (x @ weight.T + bias).chunk(2, 1)
        linear = ops.pack(matrix, bias, torch.float32, gated=True)
        activated = ops.project_activate(x.to(ops.device), linear, "silu")
        assert_near(activated, F.silu(gate) * up, tolerance)

    x[:, :3] = torch.rand(5, 3).argsort()  # Rounding cannot change the router's choice.
    for types in (["MXFP4", "MXFP4"], ["Q4_K", "Q5_1"]):
        first, second = fused(types * 3, [32] * 6, 256), random_matrix("MXFP4", 3 * 256, 32)
        results = []
        for index, backend in enumerate((ops, REFERENCE)):
            router = Router(backend.pack_linear(torch.eye(3, 256), None), 2, True)
            mlp_in = backend.pack(first[index], None, torch.float32, gated=True, experts=3)
            mlp_out = backend.pack(second[index], None, torch.float32, experts=3)
            results.append(backend.experts(x.to(backend.device), router, mlp_in, mlp_out, "silu"))
        assert_near(*results, tolerance)


def test_fused_matrices_may_mix_types(ops):
    check_fused_matrices(ops, 2e-5)


def test_fused_matrices_may_mix_types_on_the_reference():
    torch.manual_seed(0)
    check_fused_matrices(REFERENCE, 2e-5)


def test_fused_matrices_may_mix_types_with_int8_inputs(integer_ops):
    check_fused_matrices(integer_ops, 0.03)


def test_a_lone_tokens_experts_give_the_same_bits_as_in_a_batch(integer_ops):
    ops, x = integer_ops, torch.randn(6, 96)
    router = Router(ops.pack_linear(torch.randn(8, 96), None), 2, True)
    mlp_in = ops.pack(random_matrix("MXFP4", 8 * 128, 96)[0], None, torch.float32, True, 8)
    mlp_out = ops.pack(random_matrix("Q5_1", 8 * 96, 64)[0], None, torch.float32, experts=8)
    batch = ops.experts(x, router, mlp_in, mlp_out, "silu")
    for row in (0, 5):
        assert ops.experts(x[row : row + 1], router, mlp_in, mlp_out, "silu")[0].equal(batch[row])


def test_packing_keeps_each_types_width():
    for type, ops in product(BLOCK_TYPES, [REFERENCE, CpuBackend(torch.device("cpu"), 1)]):
        matrix, _ = fused([type, "Q6_K"], [64, 32], 256)
        stored = sum(part.data.nbytes for part in getattr(matrix, "parts", [matrix]))
        assert stored <= ops.pack(matrix, None, torch.float32).nbytes <= 1.06 * stored


def test_experts_that_differ_in_type_are_refused():
    matrix, _ = fused(["Q4_0", "Q8_0"], [8, 8], 32)
    with pytest.raises(InputError, match="experts differ in type"):
        REFERENCE.pack(matrix, None, torch.float32, experts=2)
