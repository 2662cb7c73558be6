"""The cases of `bench kernels` that only some families have."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from minivllm.model.layer_spec import LatentSpec, RecurrentSpec
from minivllm.runtime.inputs import make_state_batch
from minivllm_bench.suites.kernel_cases import (
    DECODE_BATCH,
    Call,
    CaseBuilder,
    KernelCase,
    tokens_label,
)
from minivllm_kernels.operands import QKV, Batch, Conv, DeltaRule, Linear, StateCache
from minivllm_kernels.reference import ACTIVATIONS
from minivllm_kernels.shapes import DeltaHeads, ceil_div


class FamilyCaseBuilder(CaseBuilder):
    def all_cases(self, token_counts: list[int]) -> Iterator[KernelCase]:
        yield from super().all_cases(token_counts)
        spec = self.spec
        has_own_rope = spec.rope and (spec.rope.size or spec.rope.interleaved)
        has_own_norms = spec.value_norm or spec.qk_norm_across_heads
        if has_own_rope or has_own_norms or spec.latent or spec.attention_gates:
            yield from map(self._rope_cache, token_counts)
        if spec.latent:
            yield from map(partial(self._project_heads, spec.latent), token_counts)
        if recurrent := spec.recurrent:
            steps = [*((1, count) for count in token_counts), (DECODE_BATCH, 1)]
            yield from (self._conv(recurrent, *step) for step in steps)
            if delta := recurrent.delta:
                yield from (self._delta_rule(delta, *step) for step in steps)

    def _rope_cache(self, num_tokens: int) -> KernelCase:
        """Its norms are those of single heads."""
        spec, heads = self.spec, self.spec.heads
        size = heads.size
        width = (spec.rope and spec.rope.size) or size
        interleaved = bool(spec.rope and spec.rope.interleaved)
        counts = [heads.query, heads.kv, heads.planes - heads.kv]
        key_norm = spec.latent.kv_rank if spec.latent else size * spec.qk_norm
        norm_widths = [size * spec.qk_norm, key_norm, size * spec.value_norm]

        def fused() -> Call:
            projected = self._random(self._activation_dtype, num_tokens, sum(counts), size)
            queries, keys, values = projected.split(counts, 1)
            q, k, v = (
                self.ops.pack_norm(torch.ones(normed), None, spec.norm_eps) if normed else None
                for normed in norm_widths
            )
            rope = self._random(torch.float32, num_tokens, width)
            qkv = QKV(None, Linear(torch.empty(0), None, 0, 0), q, k, rope, v, interleaved)
            paged = self._paged(heads, [num_tokens], decode=False)
            parts = queries, keys, None if heads.is_latent else values
            return partial(self.ops.rope_cache, *parts, qkv, *paged)

        def unfused(dtype: torch.dtype) -> Call:
            projected, out = self._random(dtype, 2, num_tokens, sum(counts), size)
            cos, sin = self._random(dtype, 2, num_tokens, 1, width)
            weight = self._random(dtype, size)

            def run() -> Tensor:
                out.copy_(projected)
                for part, normed in zip(out.split(counts, 1), norm_widths, strict=True):
                    if normed:
                        part[..., :normed] = F.rms_norm(
                            part[..., :normed], [normed], weight[:normed]
                        )
                turned = out[:, : heads.query + heads.kv, :width]
                low, high = turned.chunk(2, -1)
                return turned.copy_(turned * cos + torch.cat([-high, low], -1) * sin)

            return run

        entries = num_tokens * sum(counts) * size
        work = 3 * entries, 2 * entries * self._activation_dtype.itemsize
        return KernelCase("RoPE + cache", tokens_label(num_tokens), *work, fused, unfused)

    def _project_heads(self, latent: LatentSpec, num_tokens: int) -> KernelCase:
        """The queries absorb each head's W_k."""
        heads, outputs, inputs = self.spec.heads.query, latent.cached_size, latent.query_size

        def fused() -> Call:
            weight = self._random(self.dtype, heads * outputs, inputs)
            x = self._random(self._activation_dtype, num_tokens, heads * inputs)
            return partial(
                self.ops.project_heads, x, self.ops.pack_linear(weight, None, experts=heads)
            )

        def unfused(dtype: torch.dtype) -> Call:
            weight = self._random(dtype, heads, outputs, inputs)
            x = self._random(dtype, num_tokens, heads, inputs)
            return lambda: torch.einsum("thi,hoi->tho", x, weight).flatten(1)

        entries = heads * outputs * inputs
        num_bytes = entries * self.dtype.itemsize
        num_bytes += num_tokens * heads * (inputs + outputs) * self._activation_dtype.itemsize
        work = 2 * num_tokens * entries, num_bytes
        return KernelCase("projection by head", tokens_label(num_tokens), *work, fused, unfused)

    def _conv(self, recurrent: RecurrentSpec, seqs: int, length: int) -> KernelCase:
        taps, channels = recurrent.taps, recurrent.channels
        activation = self.spec.activation if recurrent.delta else None

        def fused() -> Call:
            conv = Conv(self._random(torch.float32, taps, channels), None, activation)
            x = self._random(self._activation_dtype, seqs * length, channels)
            states = self._states(recurrent.conv_floats, seqs, length)
            return partial(self.ops.causal_conv, x, conv, *states)

        def unfused(dtype: torch.dtype) -> Call:
            weight = self._random(dtype, channels, 1, taps)
            x, state = (self._random(dtype, seqs, n, channels) for n in (length, taps - 1))

            def run() -> Tensor:
                inputs = torch.cat([state, x], 1)
                state.copy_(inputs[:, length:])
                out = F.conv1d(inputs.mT, weight, groups=channels)
                return ACTIVATIONS[activation](out) if activation else out

            return run

        entries = seqs * length * channels
        num_bytes = 2 * entries * self._activation_dtype.itemsize
        num_bytes += 4 * (2 * seqs * recurrent.conv_floats + taps * channels)
        work = 2 * taps * entries, num_bytes
        return KernelCase("causal convolution", f"{seqs} × {length}", *work, fused, unfused)

    def _delta_rule(self, shape: DeltaHeads, seqs: int, length: int) -> KernelCase:
        """torch goes token by token too, with all heads and sequences at once."""
        heads, size = shape.value_heads, shape.key_size
        floats = size * shape.value_width
        random = partial(self._random, torch.float32)

        def fused() -> Call:
            rule = DeltaRule(shape, random(heads).abs(), random(heads), state_offset=0)
            qkv, gates = (
                self._random(self._activation_dtype, seqs * length, width)
                for width in (shape.qkv_width, 2 * heads)
            )
            states = self._states(floats, seqs, length)
            return partial(self.ops.gated_delta_rule, qkv, gates, rule, *states)

        def unfused(dtype: torch.dtype) -> Call:
            batch = seqs * heads
            qk = self._random(dtype, 2, length, batch, 1, size)
            values = self._random(dtype, length, batch, 1, shape.value_size)
            b, a = self._random(dtype, 2, length, batch, 1, 1)
            state = self._random(dtype, batch, size, shape.value_size)

            def run() -> Tensor:
                out = []
                gates = b.sigmoid(), (-F.softplus(a)).exp()
                for query, key, value, beta, decay in zip(
                    *F.normalize(qk, dim=-1), values, *gates, strict=True
                ):
                    state.mul_(decay).baddbmm_(key.mT, beta * (value - key @ state))
                    out.append(query @ state)
                return torch.stack(out)

            return run

        entries = seqs * length * (shape.qkv_width + shape.value_width)
        num_bytes = entries * self._activation_dtype.itemsize + 2 * 4 * seqs * floats
        work = 7 * seqs * length * floats, num_bytes
        return KernelCase("gated delta rule", f"{seqs} × {length}", *work, fused, unfused)

    def _states(self, floats: int, seqs: int, length: int) -> tuple[StateCache, Batch]:
        """Pages have the size that the engine gives them."""
        page = self.spec.heads.block_bytes(self.block_size, self.cache_dtype.itemsize) // 4
        pages = self._random(torch.float32, seqs * ceil_div(floats, page), page)
        return StateCache(pages, 0), make_state_batch(pages, [range(1, 1 + length)] * seqs)
