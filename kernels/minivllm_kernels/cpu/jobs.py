"""The structs of csrc/jobs.h, and the checks that stand between a tensor and a raw pointer."""

from array import array
from struct import Struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minivllm_kernels.ggml import BLOCK_TYPES
from minivllm_kernels.operands import Batch, KVCache, Linear, Norm, StateCache
from minivllm_kernels.quantised import FP8
from minivllm_kernels.shapes import holds_integers

Fields = dict[str, str]  # By name, the code that `struct` packs each with.


class Kernel(NamedTuple):
    number: int  # Its value in `enum kernel`.
    name: str  # Profiles show it.
    job: Struct  # The number, and then the kernel's struct.
    fields: tuple[str, ...]  # The struct's names, with those of nested structs in their place.


KERNELS: list[Kernel] = []  # By number.


def _kernel(name: str, *parts: Fields) -> Kernel:
    """Declares the next kernel of the enum."""
    fields = {field: code for part in parts for field, code in part.items()}
    job = Struct("q" + "".join(fields.values()))
    KERNELS.append(Kernel(len(KERNELS), name, job, tuple(fields)))
    return KERNELS[-1]


def _fields(pointers: str = "", ints: str = "", doubles: str = "") -> Fields:
    by_code = {"P": pointers, "q": ints, "d": doubles}
    return {name: code for code, names in by_code.items() for name in names.split()}


def _strided(name: str) -> Fields:
    return _fields(f"{name}_data", f"{name}_row_stride {name}_head_stride")


def _norm(name: str) -> Fields:
    return _fields(f"{name}_weight {name}_bias", doubles=f"{name}_eps")


_MATRIX = (
    _fields("weight bias", "inputs outputs dtype gated num_experts group_size width rotated"),
    _fields("perm"),
)
_KV_CACHE = (
    _fields("blocks", "block_bytes scales_bytes block_size"),
    _fields(ints="query_heads kv_heads head_size dtype is_latent"),
)
_STATES = (
    _fields("pages", "page_stride page_floats first_page"),
    _fields("query_starts context_lens table_starts slots block_ids", "num_seqs"),
)
_MATMUL = (
    *_MATRIX,
    _fields(ints="out_width first_column is_up"),
    _fields("x out expert_starts", "rows activation accumulate"),
)
_LOGITS = _fields("logits sampling out", "rows vocab_size")
_PROBE = _fields("data sums", "tasks steps")

EMBED = _kernel("embed", *_MATRIX, _fields("ids out", "rows accumulate", "scale"))
MATMUL = _kernel("matmul", *_MATMUL)
ADD_NORM = _kernel("add_norm", _norm("norm"), _fields("hidden update out", "rows width"))
ROPE_CACHE = _kernel(
    "rope_cache",
    *_KV_CACHE,
    *map(_strided, ("queries", "keys", "values")),
    *map(_norm, ("query_norm", "key_norm", "value_norm")),
    _fields("rope query_scales positions slots out"),
    _fields(ints="rows query_norm_width key_norm_width rope_width interleaved"),
)
ATTENTION = _kernel(
    "attention",
    *_KV_CACHE,
    _fields("queries query_starts context_lens table_starts block_ids sinks out"),
    _fields(ints="num_seqs window causal", doubles="scale"),
)
LOG_SOFTMAX = _kernel("log_softmax", _LOGITS)
SAMPLE = _kernel("sample", _LOGITS)
GATHER = _kernel("gather", _fields("x indices out", "rows width"))
INT8_MATMUL = _kernel("integer_matmul", *_MATMUL)
ROUTE = _kernel(
    "route",
    _fields("logits weights sorted_rows sorted_tokens expert_starts choice_bias scales"),
    _fields(ints="rows num_experts top_k renormalise first_local num_local num_groups top_groups"),
)
COMBINE = _kernel("combine", _fields("expert_out weights sorted_rows out", "rows top_k width"))
MULTIPLY = _kernel(
    "multiply",
    *map(_strided, ("x", "gates")),
    _fields("out", "rows heads size one_gate_per_head activation"),
)
SCALE = _kernel("scale", _fields("x", "rows width", "factor soft_cap"))
CAUSAL_CONV = _kernel(
    "causal_conv", *_STATES, _strided("x"), _fields("weight bias out", "taps channels activation")
)
GATED_DELTA_RULE = _kernel(
    "gated_delta_rule",
    *_STATES,
    _fields("qkv gates rates biases out", "key_heads value_heads key_size value_size state_offset"),
)
PROBE_BANDWIDTH = _kernel("probe_bandwidth", _PROBE)
PROBE_FLOPS = _kernel("probe_flops", _PROBE)
PROBE_INT8_OPS = _kernel("probe_int8_ops", _PROBE)
CHECK_AMX = _kernel("check_amx", _fields("results"))
BLOCK_MATMUL = _kernel("block_matmul", *_MATMUL)
LORA = _kernel("lora", _fields("modules x adapters out", "num_modules rows inputs out_width dtype"))
INT16_MATMUL = _kernel("int16_matmul", *_MATMUL)
NAMES = [kernel.name for kernel in KERNELS]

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


def matmul_kernel(linear: Linear, int8_inputs: bool) -> Kernel:
    if linear.weight.dtype == torch.int16:
        return INT16_MATMUL
    format = linear.packing.format if linear.packing else None
    if not (int8_inputs and holds_integers(format)):
        return MATMUL
    return BLOCK_MATMUL if format in BLOCK_TYPES else INT8_MATMUL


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
