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
from minivllm_kernels.ggml import BLOCK_TYPES, BlockMatrix
from minivllm_kernels.interface import Backend
from minivllm_kernels.operands import QKV, Batch, KVCache, Linear
from minivllm_kernels.reference import ReferenceBackend
from minivllm_kernels.shapes import Heads, ceil_div

Call = Callable[[], Any]

CONTEXTS = (512, 1024, 2048)
DECODE_BATCH = 16


def fill_cache(blocks: Tensor) -> Tensor:
    """Fills KV blocks with a byte that is a small, normal number in every type, scales included."""
    blocks.view(torch.uint8).fill_(0x34)
    return blocks


@dataclass(frozen=True)
class KernelCase:
    """`fused` and `unfused` each make fresh operands, and return a call that uses them."""

    operation: str
    shape: str
    flops: int
    bytes: int  # The least that must be read and written. The unfused form moves more.
    fused: Callable[[], Call]
    unfused: Callable[[torch.dtype], Call]


@dataclass(frozen=True)
class CaseBuilder:
    spec: ModelSpec
    ops: Backend
    dtype: torch.dtype
    cache_dtype: torch.dtype
    block_size: int
    scheme: Scheme | None

    def all_cases(self, token_counts: list[int]) -> Iterator[KernelCase]:
        if not self.spec.latent:
            yield from map(self._qkv, token_counts)
        for build in (self._project_add, self._add_norm, self._project_activate):
            yield from map(build, token_counts)
        for heads in dict.fromkeys(cache.heads for cache in self.spec.attention_layers.values()):
            for context in CONTEXTS:
                yield self._attention(heads, [context], decode=False)
            for context in CONTEXTS:
                yield self._attention(heads, [context] * DECODE_BATCH, decode=True)
            for context in CONTEXTS:
                mixed_lengths = [context * (i + 1) // DECODE_BATCH for i in range(DECODE_BATCH)]
                yield self._attention(heads, mixed_lengths, decode=True)

    def _qkv(self, num_tokens: int) -> KernelCase:
        spec = self.spec
        heads = spec.heads
        shape = ((heads.query + 2 * heads.kv) * heads.size, spec.hidden_size)

        def fused() -> Call:
            rope = self._random(torch.float32, num_tokens, heads.size) if spec.rope else None
            norm = self.ops.pack_norm(*self._norm_weights(self.dtype))
            qkv = QKV(norm, self._linear(shape), None, None, rope)
            x = self._random(self._activation_dtype, num_tokens, spec.hidden_size)
            return partial(
                self.ops.norm_qkv, x, qkv, *self._paged(heads, [num_tokens], decode=False)
            )

        def unfused(dtype: torch.dtype) -> Call:
            x = self._random(dtype, num_tokens, spec.hidden_size)
            weight = self._random(dtype, *shape)
            norm = self._torch_norm(dtype)
            cos, sin = self._random(dtype, 2, num_tokens, 1, heads.size)
            cache = self._random(dtype, 2, num_tokens, heads.kv, heads.size)

            def run() -> Tensor:
                qkv = F.linear(norm(x), weight).view(num_tokens, -1, heads.size)
                qk = qkv[:, : -heads.kv]
                if spec.rope:
                    low, high = qk.chunk(2, -1)
                    qk = qk * cos + torch.cat([-high, low], -1) * sin
                cache[0] = qk[:, heads.query :]
                cache[1] = qkv[:, -heads.kv :]
                return qk[:, : heads.query]

            return run

        work = self._matmul_work(num_tokens, shape, output_size=shape[0])
        return KernelCase(
            "norm + QKV + RoPE + cache", tokens_label(num_tokens), *work, fused, unfused
        )

    def _project_add(self, num_tokens: int) -> KernelCase:
        shape = (self.spec.hidden_size, self.spec.mlp_size)

        def fused() -> Call:
            residual, x = (self._random(self._activation_dtype, num_tokens, size) for size in shape)
            return partial(self.ops.project, x, self._linear(shape), residual)

        def unfused(dtype: torch.dtype) -> Call:
            residual, x = (self._random(dtype, num_tokens, size) for size in shape)
            weight = self._random(dtype, *shape)
            return lambda: residual.add_(F.linear(x, weight))

        # The residual is both read and written.
        work = self._matmul_work(num_tokens, shape, output_size=2 * shape[0])
        return KernelCase("projection + residual", tokens_label(num_tokens), *work, fused, unfused)

    def _add_norm(self, num_tokens: int) -> KernelCase:
        shape = (num_tokens, self.spec.hidden_size)

        def fused() -> Call:
            residual, update = self._random(self._activation_dtype, 2, *shape)
            norm = self.ops.pack_norm(*self._norm_weights(self.dtype))
            return partial(self.ops.add_norm, residual, update, norm)

        def unfused(dtype: torch.dtype) -> Call:
            residual, update = self._random(dtype, 2, *shape)
            norm = self._torch_norm(dtype)
            return lambda: norm(residual.add_(update))

        flops = 5 * math.prod(shape)
        num_bytes = 4 * math.prod(shape) * self._activation_dtype.itemsize
        return KernelCase(
            "residual + norm", tokens_label(num_tokens), flops, num_bytes, fused, unfused
        )

    def _project_activate(self, num_tokens: int) -> KernelCase:
        spec = self.spec
        shape = (2 * spec.mlp_size if spec.gated else spec.mlp_size, spec.hidden_size)

        def fused() -> Call:
            linear = self._linear(shape, spec.gated)
            x = self._random(self._activation_dtype, num_tokens, spec.hidden_size)
            return partial(self.ops.project_activate, x, linear, spec.activation)

        def unfused(dtype: torch.dtype) -> Call:
            x = self._random(dtype, num_tokens, spec.hidden_size)
            weight = self._random(dtype, *shape)
            linear = Linear(weight, None, spec.hidden_size, spec.mlp_size, spec.gated)
            plain = ReferenceBackend(self.ops.device, self.ops.threads)
            return partial(plain.project_activate, x, linear, spec.activation)

        work = self._matmul_work(num_tokens, shape, output_size=spec.mlp_size)
        return KernelCase(
            "projection + activation", tokens_label(num_tokens), *work, fused, unfused
        )

    def _attention(self, heads: Heads, lengths: list[int], decode: bool) -> KernelCase:
        """torch attends over one contiguous cache, padded to the longest sequence."""
        max_len = max(lengths)
        is_ragged = min(lengths) < max_len
        num_queries = len(lengths) if decode else max_len
        query_size = heads.query * heads.size

        def fused() -> Call:
            queries = self._random(self._activation_dtype, num_queries, query_size)
            cache, batch = self._paged(heads, lengths, decode)
            operands = queries, cache, batch, self.spec.attention_scale
            if not self.spec.names.sinks:
                return partial(self.ops.attention, *operands)
            sinks = self._random(torch.float32, heads.query)
            return partial(self.ops.attention_with_sinks, *operands, None, sinks)

        def unfused(dtype: torch.dtype) -> Call:
            keys, values = self._random(dtype, 2, len(lengths), heads.kv, max_len, heads.size)
            attend = partial(
                F.scaled_dot_product_attention, key=keys, value=keys if heads.is_latent else values
            )
            if not decode:
                queries = self._random(dtype, 1, heads.query, max_len, heads.size)
                return partial(attend, queries, is_causal=True, enable_gqa=True)
            # A group's heads are the rows of one query, so torch reads each key once, as we do.
            queries = self._random(dtype, len(lengths), heads.kv, heads.group, heads.size)
            mask = (torch.arange(max_len) < torch.tensor(lengths)[:, None])[:, None, None]
            mask = mask.to(self.ops.device)
            return partial(attend, queries, attn_mask=mask if is_ragged else None)

        num_scores = sum(lengths) if decode else max_len * (max_len + 1) // 2
        num_bytes = sum(lengths) * heads.planes * heads.size * self.cache_dtype.itemsize
        num_bytes += 2 * num_queries * query_size * self._activation_dtype.itemsize
        operation = "decode attention" if decode else "prefill attention"
        length_range = f"{min(lengths)}–{max_len}" if is_ragged else max_len
        shape = f"{len(lengths)} × {length_range}"
        if self.spec.own_heads:
            shape += f", {heads.kv} KV heads of {heads.size}"
        return KernelCase(operation, shape, 4 * num_scores * query_size, num_bytes, fused, unfused)

    def _matmul_work(
        self, num_tokens: int, shape: tuple[int, int], output_size: int
    ) -> tuple[int, int]:
        """The FLOPs and bytes of a matmul whose weight has this shape, [outputs, inputs]."""
        bits = self.scheme.bits if self.scheme else 8 * self.dtype.itemsize
        weight_bytes = math.prod(shape) * bits // 8
        if type := self._block_type(shape[1]):
            weight_bytes = math.prod(shape) // BLOCK_TYPES[type].size * BLOCK_TYPES[type].nbytes
        activation_bytes = num_tokens * (shape[1] + output_size) * self._activation_dtype.itemsize
        return 2 * num_tokens * math.prod(shape), weight_bytes + activation_bytes

    @property
    def _activation_dtype(self) -> torch.dtype:
        return self.ops.activation_dtype(self.dtype)

    def _random(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.ops.device).uniform_(-0.05, 0.05)

    def _linear(self, shape: tuple[int, int], gated: bool = False) -> Linear:
        weight: Any = self._random(self.dtype, *shape)
        if type := self._block_type(shape[1]):
            row_bytes = shape[1] // BLOCK_TYPES[type].size * BLOCK_TYPES[type].nbytes
            # As scales, these bytes are small and finite.
            data = torch.randint(8, 16, (shape[0], row_bytes), dtype=torch.uint8)
            weight = BlockMatrix(type, data, shape[1])
        elif self.scheme:
            weight = self.ops.quantise(weight, self.scheme.format, self.scheme.group)
        return self.ops.pack(weight, None, self.dtype, gated)

    def _block_type(self, inputs: int) -> str | None:
        """A GGUF file's commonest type that such rows can have."""
        types = self.scheme.block_types if self.scheme else ()
        return next((type for type in types if inputs % BLOCK_TYPES[type].size == 0), None)

    def _norm_weights(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None, float]:
        bias = self._random(dtype, self.spec.hidden_size) if self.spec.layer_norm else None
        return self._random(dtype, self.spec.hidden_size) + 1, bias, self.spec.norm_eps

    def _torch_norm(self, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        weight, bias, eps = self._norm_weights(dtype)
        if bias is None:
            return lambda x: F.rms_norm(x, weight.shape, weight, eps)
        return lambda x: F.layer_norm(x, weight.shape, weight, bias, eps)

    def _paged(self, heads: Heads, lengths: list[int], decode: bool) -> tuple[KVCache, Batch]:
        """A filled cache and a batch on it. Blocks are shuffled, as they are after some use."""
        num_blocks = sum(ceil_div(length, self.block_size) for length in lengths)
        shuffled = iter(random.Random(0).sample(range(num_blocks), num_blocks))
        spans = []
        for length in lengths:
            table = tuple(itertools.islice(shuffled, ceil_div(length, self.block_size)))
            start = length - 1 if decode else 0
            spans.append(Span(0, start, tokens=(0,) * (length - start), block_tables=(table,)))
        [cache] = self.ops.allocate_cache(1, num_blocks, self.block_size, heads, self.cache_dtype)
        fill_cache(cache.blocks)
        return cache, make_batch(self.ops.device, self.block_size, spans)


def tokens_label(count: int) -> str:
    return "1 token" if count == 1 else f"{count} tokens"
