"""The half of a layer that looks at earlier tokens: attention of two kinds, or a recurrence.

Each takes the residual stream, updates its cache, and returns the input of the output projection.
A tensor that is viewed keeps a name, since a CPU graph reuses a buffer that only views point to.
"""

from dataclasses import dataclass

from torch import Tensor

from minivllm_kernels.interface import Backend
from minivllm_kernels.operands import QKV, Batch, Conv, DeltaRule, KVCache, Linear, Norm, StateCache

Cache = KVCache | StateCache


@dataclass(frozen=True)
class Attention:
    qkv: QKV
    scale: float
    window: int | None
    sinks: Tensor | None = None

    @property
    def linears(self) -> dict[str, Linear]:
        return {"qkv": self.qkv.linear}

    def forward(self, ops: Backend, hidden: Tensor, cache: Cache, batch: Batch) -> Tensor:
        assert isinstance(cache, KVCache)
        qkv, heads = self.qkv, cache.heads
        if not qkv.has_gates:
            queries = ops.norm_qkv(hidden, qkv, cache, batch)  # It writes keys and values.
            return self._attend(ops, queries, cache, batch)
        assert qkv.norm
        projected = ops.project(ops.add_norm(hidden, None, qkv.norm), qkv.linear)
        queries = ops.rope_cache(*qkv.split(projected, heads), qkv, cache, batch)
        attended = self._attend(ops, queries, cache, batch)
        return ops.multiply(by_head(attended, heads.size), qkv.gates(projected, heads), "sigmoid")

    def _attend(self, ops: Backend, queries: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        if self.sinks is None:
            return ops.attention(queries, cache, batch, self.scale, self.window)
        return ops.attention_with_sinks(queries, cache, batch, self.scale, self.window, self.sinks)


@dataclass(frozen=True)
class LatentAttention:
    """A head's keys are W_k times the latent, so q . k is (q W_k) . latent. The queries absorb W_k,
    all heads attend to the latent itself, and W_v comes afterwards."""

    qkv: QKV  # Its matrix gives the latent.
    scale: float
    window: int | None
    query_down: Linear | None
    query_norm: Norm | None
    query: Linear
    key_up: Linear  # W_k transposed, for each head. It passes RoPE's features through.
    value_up: Linear

    @property
    def linears(self) -> dict[str, Linear]:
        down = {"query_down": self.query_down} if self.query_down else {}
        return down | {"query": self.query, "qkv": self.qkv.linear}

    def forward(self, ops: Backend, hidden: Tensor, cache: Cache, batch: Batch) -> Tensor:
        assert isinstance(cache, KVCache) and self.qkv.norm
        normed = source = ops.add_norm(hidden, None, self.qkv.norm)
        if self.query_down and self.query_norm:
            source = ops.add_norm(ops.project(normed, self.query_down), None, self.query_norm)
        absorbed = ops.project_heads(ops.project(source, self.query), self.key_up)
        latent = ops.project(normed, self.qkv.linear)
        by_heads = by_head(absorbed, cache.heads.size), latent[:, None], None
        queries = ops.rope_cache(*by_heads, self.qkv, cache, batch)
        attended = ops.attention(queries, cache, batch, self.scale, self.window)
        return ops.project_heads(attended, self.value_up)


@dataclass(frozen=True)
class GatedDeltaNet:
    norm: Norm
    linear: Linear  # Its outputs are the queries, keys and values, and then the output's gates.
    gates: Linear
    conv: Conv
    rule: DeltaRule
    head_norm: Norm

    @property
    def linears(self) -> dict[str, Linear]:
        return {"recurrent_in": self.linear}

    def forward(self, ops: Backend, hidden: Tensor, cache: Cache, batch: Batch) -> Tensor:
        assert isinstance(cache, StateCache)
        shape = self.rule.shape
        normed = ops.add_norm(hidden, None, self.norm)
        projected = ops.project(normed, self.linear)
        qkv = ops.causal_conv(projected[:, : shape.qkv_width], self.conv, cache, batch)
        out = ops.gated_delta_rule(qkv, ops.project(normed, self.gates), self.rule, cache, batch)
        out = ops.add_norm(out.view(-1, shape.value_size), None, self.head_norm)
        out_gates = projected[:, None, shape.qkv_width :]
        return ops.multiply(out.view(out_gates.shape), out_gates, "silu")


@dataclass(frozen=True)
class ShortConv:
    norm: Norm
    linear: Linear
    conv: Conv

    @property
    def linears(self) -> dict[str, Linear]:
        return {"recurrent_in": self.linear}

    def forward(self, ops: Backend, hidden: Tensor, cache: Cache, batch: Batch) -> Tensor:
        assert isinstance(cache, StateCache)
        projected = ops.project(ops.add_norm(hidden, None, self.norm), self.linear)
        in_gates, out_gates, x = projected[:, None].chunk(3, dim=2)
        convolved = ops.causal_conv(ops.multiply(x, in_gates), self.conv, cache, batch)
        return ops.multiply(convolved[:, None], out_gates)


Mixer = Attention | LatentAttention | GatedDeltaNet | ShortConv


def by_head(x: Tensor, size: int) -> Tensor:
    return x.unflatten(1, (-1, size))
