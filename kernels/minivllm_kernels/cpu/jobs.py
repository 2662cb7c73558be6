"""The structs of csrc/jobs.h, and the checks that stand between a tensor and a raw pointer."""

from array import array
from struct import Struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minivllm_kernels.ggml import BLOCK_TYPES
from minivllm_kernels.operands import Batch, KVCache, Linear, Norm, StateCache
from minivllm_kernels.quantised import FP8


class Kernel(NamedTuple):
    number: int  # Its value in `enum kernel`.
    job: Struct  # The number, and then the kernel's struct.


NAMES: list[str] = []  # Of the kernels, by number. Profiles show them.


def _kernel(name: str, fields: str) -> Kernel:
    """Declares the next kernel of the enum. A field is a pointer (P), int64 (q) or double (d)."""
    NAMES.append(name)
    return Kernel(len(NAMES) - 1, Struct("q" + fields))


_MATRIX = "2P8qP"
_KV_CACHE = "P8q"
_STRIDED = "P2q"
_STATES = "P3q5Pq"
_NORM = "2Pd"
EMBED = _kernel("embed", _MATRIX + "2P2qd")
MATMUL = _kernel("matmul", _MATRIX + "3q3P3q")
ADD_NORM = _kernel("add_norm", _NORM + "3P2q")
ROPE_CACHE = _kernel("rope_cache", _KV_CACHE + 3 * _STRIDED + 3 * _NORM + "5P5q")
ATTENTION = _kernel("attention", _KV_CACHE + "7P3qd")
LOG_SOFTMAX = _kernel("log_softmax", "3P2q")
SAMPLE = _kernel("sample", "3P2q")
GATHER = _kernel("gather", "3P2q")
INT8_MATMUL = _kernel("integer_matmul", _MATRIX + "3q3P3q")
ROUTE = _kernel("route", "7P8q")
COMBINE = _kernel("combine", "4P3q")
MULTIPLY = _kernel("multiply", 2 * _STRIDED + "P5q")
SCALE = _kernel("scale", "P2q2d")
CAUSAL_CONV = _kernel("causal_conv", _STATES + _STRIDED + "3P3q")
GATED_DELTA_RULE = _kernel("gated_delta_rule", _STATES + "5P5q")
PROBE_BANDWIDTH = _kernel("probe_bandwidth", "2P2q")
PROBE_FLOPS = _kernel("probe_flops", "2P2q")
PROBE_INT8_OPS = _kernel("probe_int8_ops", "2P2q")
CHECK_AMX = _kernel("check_amx", "P")
BLOCK_MATMUL = _kernel("block_matmul", _MATRIX + "3q3P3q")
LORA = _kernel("lora", "4P5q")

NULL = 0
PROBE_ACCUMULATORS = 12
DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3, FP8: 4}
DTYPES[torch.int16] = 16
FORMATS = {"int8": 3, "fp8": 4, "int4": 5}  # These are values of `enum dtype` too.
FORMATS |= {name: value for value, name in enumerate(BLOCK_TYPES, start=7)}
ACTIVATIONS = {None: 0, "silu": 1, "gelu_tanh": 2, "relu": 3, "sigmoid": 4, "swiglu_oai": 5}
ACTIVATIONS["gelu"] = 6


def float_ptr(tensor: Tensor | None, *shape: int) -> int:
    return NULL if tensor is None else _checked_ptr(tensor, torch.float32, shape)


def int_ptr(tensor: Tensor | None, length: int) -> int:
    return NULL if tensor is None else _checked_ptr(tensor, torch.int32, (length,))


def array_ptr(values: "array[Any]") -> int:
    return values.buffer_info()[0]


def _checked_ptr(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    if tensor.dtype is dtype and tensor.shape == shape and tensor.is_cpu and tensor.is_contiguous():
        return tensor.data_ptr()
    raise ValueError(
        f"The kernel needs a contiguous {dtype} tensor of shape {shape} on the CPU, "
        f"not {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}."
    )


def matrix(linear: Linear) -> tuple[int, ...]:
    """The fields of `struct matrix`."""
    quant = linear.packing
    return (
        linear.weight.data_ptr(),
        NULL if linear.bias is None else linear.bias.data_ptr(),
        linear.inputs,
        linear.outputs,
        FORMATS[quant.format] if quant else DTYPES[linear.weight.dtype],
        linear.gated,
        linear.experts,
        quant.group_size if quant else 0,
        quant.width if quant else 0,
        quant.rotated if quant else False,
        int_ptr(quant.perm, quant.width) if quant else NULL,
    )


def kv_cache(cache: KVCache) -> tuple[int, ...]:
    """The fields of `struct kv_cache`."""
    blocks = cache.blocks
    return (
        blocks.data_ptr(),
        blocks.stride(0) * blocks.itemsize,
        cache.heads.scales_bytes(cache.block_size, blocks.itemsize),
        cache.block_size,
        cache.heads.query,
        cache.heads.kv,
        cache.heads.size,
        DTYPES[blocks.dtype],
        cache.heads.is_latent,
    )


def strided(view: Tensor | None, *shape: int) -> tuple[int, ...]:
    """The fields of `struct strided`, for a view of [rows, heads, size]."""
    if view is None:
        return NULL, 0, 0
    if view.shape != shape:
        raise ValueError(f"The kernel needs shape {shape}, not {tuple(view.shape)}.")
    return float_ptr(view[0, 0], shape[2]), view.stride(0), view.stride(1)


def states(cache: StateCache, batch: Batch, rows: int) -> tuple[int, ...]:
    """The fields of `struct states`."""
    num_seqs = batch.context_lens.shape[0]
    return (
        cache.pages.data_ptr(),
        cache.pages.stride(0),
        cache.pages.shape[1],
        cache.first_page,
        int_ptr(batch.query_starts, num_seqs + 1),
        int_ptr(batch.context_lens, num_seqs),
        int_ptr(batch.table_starts, num_seqs),
        int_ptr(batch.slots, rows),
        int_ptr(batch.block_ids, batch.block_ids.shape[0]),
        num_seqs,
    )


def norm(params: Norm | None, width: int) -> tuple[float, ...]:
    """The fields of `struct norm`."""
    if params is None:
        return NULL, NULL, 0.0
    return float_ptr(params.weight, width), float_ptr(params.bias, width), params.eps
