"""The structs of csrc/jobs.h, and the checks that stand between a tensor and a raw pointer."""

from array import array
from struct import Struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minivllm_kernels.interface import KVCache, Linear, Norm
from minivllm_kernels.quantised import FP8


class Kernel(NamedTuple):
    number: int  # In `enum kernel`.
    job: Struct  # The number, and then the kernel's struct.


def _kernel(number: int, fields: str) -> Kernel:
    return Kernel(number, Struct("q" + fields))


_MATRIX, _CACHE, _NORM = "2P8qP", "P7q", "2Pd"
EMBED = _kernel(0, _MATRIX + "2P2qd")
MATMUL = _kernel(1, _MATRIX + "3P3q")
ADD_NORM = _kernel(2, _NORM + "3P2q")
ROPE_CACHE = _kernel(3, _CACHE + 2 * _NORM + "5Pq")
ATTENTION = _kernel(4, _CACHE + "6P2qd")
LOG_SOFTMAX = _kernel(5, "3P2q")
SAMPLE = _kernel(6, "3P2q")
GATHER = _kernel(7, "3P2q")
INTEGER_MATMUL = _kernel(8, _MATRIX + "3P3q")
ROUTE = _kernel(9, "5P6q")
COMBINE = _kernel(10, "4P3q")
STREAM = _kernel(11, "2P2q")
MULTIPLY = _kernel(12, "2P2q")
DOT = _kernel(13, "2P2q")
NAMES = (
    "embed",
    "matmul",
    "add_norm",
    "rope_cache",
    "attention",
    "log_softmax",
    "sample",
    "gather",
    "integer_matmul",
    "route",
    "combine",
)
PROBE_CHAINS = 12  # As in csrc/jobs.h.

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3, FP8: 4}
FORMATS = {"int8": 3, "fp8": 4, "int4": 5}
ACTIVATIONS = {None: 0, "silu": 1, "gelu_tanh": 2, "relu": 3}


def floats(tensor: Tensor | None, *shape: int) -> int:
    """The address of a float32 tensor of this shape; 0 for None."""
    return 0 if tensor is None else _address(tensor, torch.float32, shape)


def ints(tensor: Tensor, length: int) -> int:
    return _address(tensor, torch.int32, (length,))


def address_of(values: "array[Any]") -> int:
    return values.buffer_info()[0]


def _address(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    if tensor.dtype is dtype and tensor.shape == shape and tensor.is_cpu and tensor.is_contiguous():
        return tensor.data_ptr()
    raise ValueError(
        f"The kernel needs a contiguous {dtype} tensor of shape {shape} on the CPU, "
        f"not {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}."
    )


def matrix(linear: Linear) -> tuple[int, ...]:
    bias = 0 if linear.bias is None else linear.bias.data_ptr()
    shape, packing = (linear.weight.data_ptr(), bias, linear.inputs, linear.outputs), linear.packing
    if packing is None:
        return *shape, DTYPES[linear.weight.dtype], linear.gated, linear.experts, 0, 0, 0, 0
    order = 0 if packing.order is None else ints(packing.order, packing.width)
    return (
        *shape,
        FORMATS[packing.format],
        linear.gated,
        linear.experts,
        packing.group,
        packing.width,
        packing.rotated,
        order,
    )


def cache(pool: KVCache) -> tuple[int, ...]:
    blocks, heads = pool.blocks, pool.heads
    sizes = blocks.stride(0) * blocks.itemsize, heads.scales_bytes(pool.block_size, blocks.itemsize)
    shape = pool.block_size, heads.query, heads.kv, heads.size
    return blocks.data_ptr(), *sizes, *shape, DTYPES[blocks.dtype]


def norm(parameters: Norm | None, width: int) -> tuple[float, ...]:
    if parameters is None:
        return 0, 0, 0.0
    return floats(parameters.weight, width), floats(parameters.bias, width), parameters.eps
