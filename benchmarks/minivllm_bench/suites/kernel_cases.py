"""Each fused operation of a model's layer, and the plain torch that it replaces."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minivllm.core.step import Span
from minivllm.loader.scheme import Scheme
from minivllm.model.spec import ModelSpec
from minivllm.runtime.inputs import make_batch
from minivllm_kernels.interface import QKV, Backend, Batch, KVCache, Linear
from minivllm_kernels.reference import ACTIVATIONS
from minivllm_kernels.shapes import ceil_div

Call = Callable[[], Any]

CONTEXTS = (512, 1024, 2048)
DECODE_BATCH = 16


def fill_cache(blocks: Tensor) -> Tensor:
    """With bytes that are a small, normal number in every type, scales included."""
    blocks.view(torch.uint8).fill_(0x34)
    return blocks


@dataclass(frozen=True)
class Case:
    """Each builder makes fresh operands, so that copies of a case can outgrow the caches."""

    operation: str
    shape: str
    flops: int
    bytes: int  # The least that must move, which torch's form exceeds.
    ours: Callable[[], Call]
    unfused: Callable[[torch.dtype], Call]


@dataclass(frozen=True)
class Cases:
    spec: ModelSpec
    ops: Backend
    dtype: torch.dtype
    cache_dtype: torch.dtype
    block_size: int
    scheme: Scheme | None

    def all(self, token_counts: list[int]) -> Iterator[Case]:
        for build, tokens in itertools.product(
            (self.qkv, self.project_add, self.add_norm, self.mlp), token_counts
        ):
            yield build(tokens)
        for context in CONTEXTS:
            yield self.attention("prefill attention", [context], decode=False)
        for mixed, context in itertools.product((False, True), CONTEXTS):
            steps = range(1, DECODE_BATCH + 1) if mixed else [DECODE_BATCH] * DECODE_BATCH
            lengths = [context * step // DECODE_BATCH for step in steps]
            yield self.attention("decode attention", lengths, decode=True)

    @property
    def _activations(self) -> torch.dtype:
        return self.ops.activation_dtype(self.dtype)

    def _random(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.ops.device).uniform_(-0.05, 0.05)

    def _linear(self, shape: tuple[int, int], gated: bool = False) -> Linear:
        weight, scheme = self._random(self.dtype, *shape), self.scheme
        rounded = self.ops.quantise(weight, scheme.format, scheme.group) if scheme else weight
        return self.ops.pack(rounded, None, self.dtype, gated)

    def _norm(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None, float]:
        width = self.spec.hidden_size
        bias = self._random(dtype, width) if self.spec.layer_norm else None
        return self._random(dtype, width) + 1, bias, self.spec.norm_eps

    def _torch_norm(self, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        weight, bias, eps = self._norm(dtype)
        if bias is None:
            return lambda x: F.rms_norm(x, weight.shape, weight, eps)
        return lambda x: F.layer_norm(x, weight.shape, weight, bias, eps)

    def _product(
        self, operation: str, tokens: int, shape: tuple[int, int], outputs: int, *builders: Any
    ) -> Case:
        moved = (
            math.prod(shape) * (self.scheme.bits if self.scheme else 8 * self.dtype.itemsize) // 8
            + tokens * (shape[1] + outputs) * self._activations.itemsize
        )
        return Case(
            operation,
            f"{tokens} token{'s' * (tokens > 1)}",
            2 * tokens * math.prod(shape),
            moved,
            *builders,
        )

    def _paged(self, lengths: list[int], decode: bool) -> tuple[KVCache, Batch]:
        """A filled cache with its blocks in no order, as after some use."""
        counts = [ceil_div(length, self.block_size) for length in lengths]
        blocks = iter(random.Random(0).sample(range(sum(counts)), sum(counts)))
        spans = [
            Span(
                0,
                length - 1 if decode else 0,
                (0,) * (1 if decode else length),
                (tuple(itertools.islice(blocks, count)),),
            )
            for length, count in zip(lengths, counts, strict=True)
        ]
        [cache] = self.ops.allocate_cache(
            1, sum(counts), self.block_size, self.spec.heads, self.cache_dtype
        )
        fill_cache(cache.blocks)
        return cache, make_batch(self.ops.device, self.block_size, spans)

    def qkv(self, tokens: int) -> Case:
        spec, heads = self.spec, self.spec.heads
        shape = (heads.query + 2 * heads.kv) * heads.size, spec.hidden_size

        def ours() -> Call:
            rope = self._random(torch.float32, tokens, heads.size) if spec.rope else None
            linear = self._linear(shape)
            qkv = QKV(self.ops.pack_norm(*self._norm(self.dtype)), linear, None, None, rope)
            x = self._random(self._activations, tokens, spec.hidden_size)
            return partial(self.ops.norm_qkv, x, qkv, *self._paged([tokens], decode=False))

        def unfused(dtype: torch.dtype) -> Call:
            x, weight = self._random(dtype, tokens, spec.hidden_size), self._random(dtype, *shape)
            norm, (cos, sin) = (
                self._torch_norm(dtype),
                self._random(dtype, 2, tokens, 1, heads.size),
            )
            cache = self._random(dtype, 2, tokens, heads.kv, heads.size)

            def run() -> Tensor:
                projected = F.linear(norm(x), weight).view(tokens, -1, heads.size)
                rotated = projected[:, : -heads.kv]
                if spec.rope:
                    low, high = rotated.chunk(2, -1)
                    rotated = rotated * cos + torch.cat([-high, low], -1) * sin
                cache[0], cache[1] = rotated[:, heads.query :], projected[:, -heads.kv :]
                return rotated[:, : heads.query]

            return run

        return self._product("norm + QKV + RoPE + cache", tokens, shape, shape[0], ours, unfused)

    def project_add(self, tokens: int) -> Case:
        shape = self.spec.hidden_size, self.spec.mlp_size

        def ours() -> Call:
            hidden, x = (self._random(self._activations, tokens, width) for width in shape)
            return partial(
                self.ops.project,
                x,
                self._linear(shape),
                hidden,
            )

        def unfused(dtype: torch.dtype) -> Call:
            hidden, x = (self._random(dtype, tokens, width) for width in shape)
            weight = self._random(dtype, *shape)
            return lambda: hidden.add_(F.linear(x, weight))

        return self._product("projection + residual", tokens, shape, 2 * shape[0], ours, unfused)

    def add_norm(self, tokens: int) -> Case:
        width = self.spec.hidden_size

        def ours() -> Call:
            hidden, update = self._random(self._activations, 2, tokens, width)
            return partial(
                self.ops.add_norm, hidden, update, self.ops.pack_norm(*self._norm(self.dtype))
            )

        def unfused(dtype: torch.dtype) -> Call:
            (hidden, update), norm = self._random(dtype, 2, tokens, width), self._torch_norm(dtype)
            return lambda: norm(hidden.add_(update))

        moved = 4 * tokens * width * self._activations.itemsize
        return Case(
            "residual + norm",
            f"{tokens} token{'s' * (tokens > 1)}",
            5 * tokens * width,
            moved,
            ours,
            unfused,
        )

    def mlp(self, tokens: int) -> Case:
        spec = self.spec
        shape = (1 + spec.gated) * spec.mlp_size, spec.hidden_size
        activate = ACTIVATIONS[spec.activation]

        def ours() -> Call:
            linear = self._linear(shape, spec.gated)
            x = self._random(self._activations, tokens, spec.hidden_size)
            return partial(self.ops.project_activate, x, linear, spec.activation)

        def unfused(dtype: torch.dtype) -> Call:
            x, weight = self._random(dtype, tokens, spec.hidden_size), self._random(dtype, *shape)

            def run() -> Tensor:
                gate, *up = F.linear(x, weight).split(spec.mlp_size, -1)
                return activate(gate) * up[0] if up else activate(gate)

            return run

        return self._product("projection + activation", tokens, shape, spec.mlp_size, ours, unfused)

    def attention(self, operation: str, lengths: list[int], decode: bool) -> Case:
        """Against torch's attention over one contiguous cache, padded to the longest sequence."""
        heads, count, longest = self.spec.heads, len(lengths), max(lengths)
        tokens, width = count if decode else longest, heads.query * heads.size
        ragged = min(lengths) < longest

        def ours() -> Call:
            queries = self._random(self._activations, tokens, width)
            return partial(
                self.ops.attention,
                queries,
                *self._paged(lengths, decode),
                self.spec.attention_scale,
            )

        def unfused(dtype: torch.dtype) -> Call:
            keys, values = self._random(dtype, 2, count, heads.kv, longest, heads.size)
            attend = partial(F.scaled_dot_product_attention, key=keys, value=values)
            if not decode:
                queries = self._random(dtype, 1, heads.query, longest, heads.size)
                return partial(attend, queries, is_causal=True, enable_gqa=True)
            # A group's heads as the rows of one query: torch then reads each key once, as we do.
            queries = self._random(dtype, count, heads.kv, heads.group, heads.size)
            mask = (torch.arange(longest) < torch.tensor(lengths)[:, None])[:, None, None]
            return partial(attend, queries, attn_mask=mask.to(self.ops.device) if ragged else None)

        pairs = sum(lengths) if decode else longest * (longest + 1) // 2
        moved = 2 * sum(lengths) * heads.kv * heads.size * self.cache_dtype.itemsize
        moved += 2 * tokens * width * self._activations.itemsize
        shape = f"{count} × {f'{min(lengths)}–' * ragged}{longest}"
        return Case(operation, shape, 4 * pairs * width, moved, ours, unfused)
