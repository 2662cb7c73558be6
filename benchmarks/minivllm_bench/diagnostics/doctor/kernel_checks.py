"""Every operation of a back end against the reference, on the same values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from minivllm.core.step import Span
from minivllm.model.rope import rope_table
from minivllm.model.spec import RopeSpec
from minivllm.runtime.inputs import make_batch
from minivllm_kernels.interface import QKV, Backend, Draw, Linear, Norm, Router
from minivllm_kernels.reference import ReferenceBackend
from minivllm_kernels.shapes import Heads

# Of the largest expected value. The sizes are no multiples of a vector, to reach the edge cases.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 6e-3, torch.bfloat16: 4e-2}
_WIDTH, _VOCAB, _HEADS, _BLOCK_SIZE = 136, 300, Heads(6, 2, 64), 16


class _Side:
    """One back end, given values that are exact in the type under test."""

    def __init__(self, ops: Backend, exact: torch.dtype, stored: torch.dtype) -> None:
        self._ops, self._exact, self._stored = ops, exact, stored
        self._generator = torch.Generator().manual_seed(0)

    def _random(self, *shape: int, scale: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=self._generator) * scale
        return values.to(self._exact).to(self._stored)

    def _x(self, rows: int, width: int = _WIDTH) -> Tensor:
        dtype = self._ops.activation_dtype(self._stored)
        return self._random(rows, width).to(self._ops.device, dtype)

    def _linear(self, outputs: int, gated: bool = False) -> Linear:
        weight = self._random(outputs, _WIDTH, scale=_WIDTH**-0.5)
        return self._ops.pack_linear(weight, self._random(outputs), gated)

    def _norm(self, bias: bool = False) -> Norm:
        return self._ops.pack_norm(
            self._random(_WIDTH), self._random(_WIDTH) if bias else None, 1e-5
        )

    def _logits(self) -> Tensor:
        return self._random(4, _VOCAB, scale=3).to(self._ops.device, torch.float32)

    def embed(self) -> list[Tensor]:
        ids = torch.tensor([0, 33, _VOCAB - 1], dtype=torch.int32, device=self._ops.device)
        return [self._ops.embed(ids, self._ops.pack_linear(self._random(_VOCAB, _WIDTH), None))]

    def project(self) -> list[Tensor]:
        linear = self._linear(75)
        return [self._ops.project(self._x(rows), linear, self._x(rows, 75)) for rows in (1, 19)]

    def project_activate(self) -> list[Tensor]:
        return [
            self._ops.project_activate(self._x(19), self._linear(150, gated=True), "silu"),
            self._ops.project_activate(self._x(1), self._linear(75), "gelu_tanh"),
        ]

    def add_norm(self) -> list[Tensor]:
        return [
            self._ops.add_norm(self._x(5), self._x(5), self._norm(bias)) for bias in (False, True)
        ]

    def norm_qkv(self) -> list[Tensor]:
        return self._two_steps()[::2]

    def attention(self) -> list[Tensor]:
        return self._two_steps()[1::2]

    def _two_steps(self) -> list[Tensor]:
        """Queries and attention for two prompts, and then for a token after each."""
        ops, heads = self._ops, _HEADS
        [cache] = ops.allocate_cache(1, 4, _BLOCK_SIZE, heads, self._stored)
        rope = rope_table(RopeSpec("default", 1e4, {}), heads.size, 64).to(ops.device)
        linear = self._linear((heads.query + 2 * heads.kv) * heads.size)
        qkv = QKV(self._norm(), linear, None, None, rope)
        results = []
        for spans in (
            [Span(0, 0, (0,) * 37, ((3, 0, 2),)), Span(1, 0, (0,) * 5, ((1,),))],
            [Span(0, 37, (0,), ((3, 0, 2),)), Span(1, 5, (0,), ((1,),))],
        ):
            batch = make_batch(ops.device, _BLOCK_SIZE, spans)
            queries = ops.norm_qkv(self._x(len(batch.token_ids)), qkv, cache, batch)
            windows = [
                ops.attention(queries, cache, batch, 1 / heads.size, one) for one in (None, 20)
            ]
            results += [queries, torch.cat(windows)]
        return results

    def experts(self) -> list[Tensor]:
        """Whole logits in the router, so that rounding cannot change who is chosen."""
        ops, x = self._ops, self._x(19)
        x[:, :4] = torch.rand(19, 4, generator=self._generator).argsort().to(x)
        router = Router(ops.pack_linear(torch.eye(4, _WIDTH, dtype=self._stored), None), 2, True)
        first = ops.pack_linear(self._random(4 * 2 * 40, _WIDTH, scale=0.1), None, True, 4)
        second = ops.pack_linear(self._random(4 * _WIDTH, 40, scale=0.1), None, False, 4)
        return [ops.experts(x, router, first, second, "silu")]

    def take_rows(self) -> list[Tensor]:
        return [self._ops.take_rows(self._x(5), [0, 3, 4])]

    def log_softmax(self) -> list[Tensor]:
        return [self._ops.log_softmax(self._logits())]

    def sample(self) -> list[Tensor]:
        draws = [Draw(), Draw(1, 5, 1, 0, 0.4), Draw(0.8, 0, 0.9, 0, 0.7), Draw(1, 0, 1, 0.1, 0.2)]
        tokens = torch.tensor(self._ops.sample(self._logits(), draws))
        return [(tokens[:, None] == torch.arange(_VOCAB)).float()]


CHECKS: tuple[Callable[[_Side], list[Tensor]], ...] = (
    *(_Side.embed, _Side.norm_qkv, _Side.attention, _Side.project, _Side.add_norm),
    *(_Side.project_activate, _Side.experts, _Side.take_rows, _Side.log_softmax, _Side.sample),
)


@torch.inference_mode()
def check_kernels(ops: Backend, dtype: torch.dtype) -> list[dict[str, Any]]:
    reference, rows = ReferenceBackend(torch.device("cpu"), 1), []
    # bfloat16 arithmetic rounds the inputs of bfloat16 matrices, which that tolerance allows for.
    for check in CHECKS:
        row: dict[str, Any] = {"operation": check.__name__, "error": None, "failure": None}
        row |= {"dtype": str(dtype).removeprefix("torch."), "tolerance": TOLERANCE[dtype]}
        try:
            actual = check(_Side(ops, dtype, dtype))
            expected = check(_Side(reference, dtype, torch.float32))
            pairs = zip(actual, expected, strict=True)
            errors = [
                (ours.float().cpu() - due).abs().max() / due.abs().max() for ours, due in pairs
            ]
            error = torch.stack(errors).max()
            if not error.isfinite():
                raise ArithmeticError("the result is not finite")
            row["error"] = float(error)
        except Exception as failure:  # A compiler or a driver can raise nearly anything.
            row["failure"] = f"{type(failure).__name__}: " + " ".join(str(failure).split())[:200]
        rows.append(row | {"passed": row["error"] is not None and row["error"] <= TOLERANCE[dtype]})
    return rows
