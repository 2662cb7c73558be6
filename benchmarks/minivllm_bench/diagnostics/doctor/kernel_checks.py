"""Runs each operation of a back end and of the reference on the same inputs, and compares."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from minivllm.core.step import Span
from minivllm.loader.weights import dtype_name
from minivllm.model.rope import rope_table
from minivllm.model.spec import RopeSpec
from minivllm.records.record import Record
from minivllm.runtime.inputs import make_batch, make_state_batch
from minivllm.runtime.memory import on_device
from minivllm.utils.progress import ProgressCallback
from minivllm_kernels.ggml import BLOCK_TYPES, BlockMatrix
from minivllm_kernels.interface import Backend
from minivllm_kernels.operands import (
    QKV,
    Batch,
    Conv,
    DeltaRule,
    Linear,
    Norm,
    Router,
    RowSampling,
    StateCache,
)
from minivllm_kernels.quantised import concat_rows
from minivllm_kernels.reference import ReferenceBackend
from minivllm_kernels.shapes import DeltaHeads, Heads, LatentHeads

OPERATIONS = (
    *("embed", "norm_qkv", "attention", "project", "add_norm", "project_activate", "experts"),
    *("rope_cache", "attention_with_sinks", "causal_conv", "gated_delta_rule", "project_heads"),
    *("multiply", "scale", "take_rows", "log_softmax", "sample"),
)
# The largest error, over the largest expected value. bfloat16's allows for rounded inputs.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 6e-3, torch.bfloat16: 4e-2}
# These two are not multiples of a vector's width, so that the kernels' edge cases run.
_WIDTH = 136
_VOCAB = 300
_HEADS = Heads(query=6, kv=2, size=64)
_LATENT_HEADS = LatentHeads(query=5, kv=1, size=80)
_DELTA_HEADS = DeltaHeads(key_heads=1, value_heads=2, key_size=16, value_size=40)
_BLOCK_SIZE = 16


@torch.inference_mode()
def check_kernels(ops: Backend, report: ProgressCallback) -> list[Record]:
    dtypes = list(TOLERANCES)
    if ops.describe() == "interpreted":
        dtypes.remove(torch.bfloat16)  # Triton's interpreter cannot multiply bfloat16.
    rows = []
    with on_device(ops.device):
        for done, dtype in enumerate(dtypes):
            report(done, len(dtypes))
            rows += [_check_operation(ops, operation, dtype) for operation in OPERATIONS]
    return rows


def _check_operation(ops: Backend, operation: str, dtype: torch.dtype) -> Record:
    tolerance = TOLERANCES[dtype]
    row = {"operation": operation, "dtype": dtype_name(dtype), "tolerance": tolerance}
    reference = ReferenceBackend(torch.device("cpu"), threads=1)
    try:
        outputs = getattr(_TestCases(ops, dtype, dtype), operation)()
        expected_outputs = getattr(_TestCases(reference, dtype, torch.float32), operation)()
        errors = [
            (actual.float().cpu() - expected).abs().max() / expected.abs().max()
            for actual, expected in zip(outputs, expected_outputs, strict=True)
        ]
        error = torch.stack(errors).max()
        if not error.isfinite():
            raise ArithmeticError("the result is not finite")
    except Exception as failure:  # A compiler or a driver can raise nearly anything.
        message = f"{type(failure).__name__}: " + " ".join(str(failure).split())[:200]
        return row | {"error": None, "failure": message, "passed": False}
    return row | {"error": float(error), "failure": None, "passed": float(error) <= tolerance}


class _TestCases:
    """A method for each operation. Its inputs are seeded, and exact in the type under test."""

    def __init__(self, ops: Backend, tested_dtype: torch.dtype, dtype: torch.dtype) -> None:
        self._ops = ops
        self._tested_dtype = tested_dtype
        self._dtype = dtype
        self._generator = torch.Generator().manual_seed(0)

    def embed(self) -> list[Tensor]:
        ids = torch.tensor([0, 33, _VOCAB - 1], dtype=torch.int32, device=self._ops.device)
        return [self._ops.embed(ids, self._ops.pack_linear(self._random(_VOCAB, _WIDTH), None))]

    def norm_qkv(self) -> list[Tensor]:
        return [queries for queries, _ in self._prefill_and_decode()]

    def attention(self) -> list[Tensor]:
        return [attended for _, attended in self._prefill_and_decode()]

    def rope_cache(self) -> list[Tensor]:
        """Of a latent, which attention reads back."""
        ops, heads = self._ops, _LATENT_HEADS
        [cache] = ops.allocate_cache(1, 4, _BLOCK_SIZE, heads, self._dtype)
        norm = ops.pack_norm(self._random(64), None, 1e-5)
        qkv = QKV(None, self._linear(heads.size), None, norm, self._rope(16), interleaved=True)
        results = []
        for batch in self._batches():
            x = self._x(len(batch.token_ids), (heads.query + 1) * heads.size)
            by_head = x.unflatten(1, (-1, heads.size))
            queries = ops.rope_cache(by_head[:, :-1], by_head[:, -1:], None, qkv, cache, batch)
            results += [queries, ops.attention(queries, cache, batch, 1 / heads.size)]
        return results

    def attention_with_sinks(self) -> list[Tensor]:
        return [attended for _, attended in self._prefill_and_decode(self._floats(_HEADS.query))]

    def causal_conv(self) -> list[Tensor]:
        conv = Conv(self._floats(4, _WIDTH), self._floats(_WIDTH), "silu")
        return [
            self._ops.causal_conv(self._x(len(batch.slots)), conv, cache, batch)
            for cache, batch in self._state_steps()
        ]

    def gated_delta_rule(self) -> list[Tensor]:
        shape, results = _DELTA_HEADS, []
        rates, biases = self._floats(shape.value_heads), self._floats(shape.value_heads)
        rule = DeltaRule(shape, rates.abs(), biases, state_offset=8)
        for cache, batch in self._state_steps():
            rows = len(batch.slots)
            qkv, gates = self._x(rows, shape.qkv_width), self._x(rows, 2 * shape.value_heads)
            results.append(self._ops.gated_delta_rule(qkv, gates, rule, cache, batch))
        return results

    def project_heads(self) -> list[Tensor]:
        linear = self._ops.pack_linear(self._random(4 * 21, _WIDTH // 4), None, experts=4)
        return [self._ops.project_heads(self._x(rows), linear) for rows in (1, 19)]

    def multiply(self) -> list[Tensor]:
        x, gates = self._x(5).view(5, 4, -1).chunk(2, dim=2)
        return [self._ops.multiply(x, gates, "sigmoid"), self._ops.multiply(x, gates[..., :1])]

    def scale(self) -> list[Tensor]:
        self._ops.scale(logits := self._logits(), 0.5, soft_cap=2)
        return [logits]

    def project(self) -> list[Tensor]:
        linear = self._linear(75)
        plain = [self._ops.project(self._x(rows), linear, self._x(rows, 75)) for rows in (1, 19)]
        return plain + self._project_blocks()

    def _project_blocks(self) -> list[Tensor]:
        """A matrix of GGUF's commonest types, with inputs that are exact in int8."""
        ops, parts = self._ops, []
        if "int8" in ops.capabilities.arithmetic:
            ops = ops.with_arithmetic("int8", self._dtype)
        for type in ("Q8_0", "Q4_K", "Q6_K"):
            shape = 25, 256 // BLOCK_TYPES[type].size * BLOCK_TYPES[type].nbytes
            # As scales, these bytes are small and finite.
            data = torch.randint(8, 32, shape, generator=self._generator, dtype=torch.uint8)
            parts.append(BlockMatrix(type, data, 256))
        linear = ops.pack(concat_rows(parts), None, self._dtype)
        x = self._x(19, 256).sign()
        x[:, 1::2] = 0
        return [ops.project(x[:1], linear), ops.project(x, linear)]

    def add_norm(self) -> list[Tensor]:
        rms_norm = self._ops.add_norm(self._x(5), self._x(5), self._norm())
        return [rms_norm, self._ops.add_norm(self._x(5), self._x(5), self._norm(has_bias=True))]

    def project_activate(self) -> list[Tensor]:
        gated = self._ops.project_activate(self._x(19), self._linear(150, gated=True), "silu")
        clamped = self._ops.project_activate(
            4 * self._x(3), self._linear(150, gated=True), "swiglu_oai"
        )
        return [
            gated,
            clamped,
            self._ops.project_activate(self._x(1), self._linear(75), "gelu_tanh"),
        ]

    def experts(self) -> list[Tensor]:
        pack = self._ops.pack_linear
        # The router's logits are whole numbers, so that rounding cannot change its choice.
        x = self._x(19)
        x[:, :4] = torch.rand(19, 4, generator=self._generator).argsort().to(x)
        router = Router(pack(torch.eye(4, _WIDTH, dtype=self._dtype), None), 2, True)
        mlp_in = pack(self._random(4 * 2 * 40, _WIDTH, scale=0.1), None, gated=True, experts=4)
        mlp_out = pack(self._random(4 * _WIDTH, 40, scale=0.1), self._random(4 * _WIDTH), experts=4)
        return [self._ops.experts(x, router, mlp_in, mlp_out, "silu")]

    def take_rows(self) -> list[Tensor]:
        return [self._ops.take_rows(self._x(5), [0, 3, 4])]

    def log_softmax(self) -> list[Tensor]:
        return [self._ops.log_softmax(self._logits())]

    def sample(self) -> list[Tensor]:
        draws = [
            RowSampling(temperature=0),
            RowSampling(temperature=1, top_k=5, uniform=0.4),
            RowSampling(temperature=0.8, top_p=0.9, uniform=0.7),
            RowSampling(temperature=1, min_p=0.1, uniform=0.2),
        ]
        tokens = torch.tensor(self._ops.sample(self._logits(), draws))
        return [(tokens[:, None] == torch.arange(_VOCAB)).float()]  # One-hot rows.

    def _prefill_and_decode(self, sinks: Tensor | None = None) -> list[tuple[Tensor, Tensor]]:
        """Each step's queries, and its attention without and with a window."""
        ops = self._ops
        [cache] = ops.allocate_cache(1, 4, _BLOCK_SIZE, _HEADS, self._dtype)
        linear = self._linear((_HEADS.query + 2 * _HEADS.kv) * _HEADS.size)
        qkv = QKV(
            self._norm(), linear, query_norm=None, key_norm=None, rope=self._rope(_HEADS.size)
        )
        attend = ops.attention if sinks is None else partial(ops.attention_with_sinks, sinks=sinks)
        results = []
        for batch in self._batches():
            queries = ops.norm_qkv(self._x(len(batch.token_ids)), qkv, cache, batch)
            full = attend(queries, cache, batch, 1 / _HEADS.size, None)
            windowed = attend(queries, cache, batch, 1 / _HEADS.size, 20)
            results.append((queries, torch.cat([full, windowed])))
        return results

    def _batches(self) -> list[Batch]:
        prefill = [Span(0, 0, (0,) * 37, ((3, 0, 2),)), Span(1, 0, (0,) * 5, ((1,),))]
        decode = [Span(span.request_id, span.end, (0,), span.block_tables) for span in prefill]
        return [make_batch(self._ops.device, _BLOCK_SIZE, spans) for spans in (prefill, decode)]

    def _state_steps(self) -> Iterator[tuple[StateCache, Batch]]:
        """A prefill and a decode step of two sequences, whose states straddle pages."""
        pages = self._floats(2 * 5, 300)
        for positions in ([range(6), range(2)], [range(6, 7), range(2, 3)]):
            yield StateCache(pages, 0), make_state_batch(pages, positions)

    def _rope(self, width: int) -> Tensor:
        return rope_table(RopeSpec("default", 1e4, {}), width, 64).to(self._ops.device)

    def _floats(self, *shape: int) -> Tensor:
        return self._random(*shape).to(self._ops.device, torch.float32)

    def _random(self, *shape: int, scale: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=self._generator) * scale
        return values.to(self._tested_dtype).to(self._dtype)

    def _x(self, rows: int, width: int = _WIDTH) -> Tensor:
        dtype = self._ops.activation_dtype(self._dtype)
        return self._random(rows, width).to(self._ops.device, dtype)

    def _linear(self, outputs: int, gated: bool = False) -> Linear:
        weight = self._random(outputs, _WIDTH, scale=_WIDTH**-0.5)
        return self._ops.pack_linear(weight, self._random(outputs), gated)

    def _norm(self, has_bias: bool = False) -> Norm:
        weight = self._random(_WIDTH)
        return self._ops.pack_norm(weight, self._random(_WIDTH) if has_bias else None, 1e-5)

    def _logits(self) -> Tensor:
        return self._random(4, _VOCAB, scale=3).to(self._ops.device, torch.float32)
