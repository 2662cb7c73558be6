"""Every operation in plain torch: the definition that the other back ends are tested against."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minivllm_kernels import reference_recurrent
from minivllm_kernels.ggml import BLOCK_TYPES, BlockMatrix
from minivllm_kernels.interface import Backend
from minivllm_kernels.memory import reserve_cache
from minivllm_kernels.operands import (
    NO_TOKEN,
    QKV,
    Batch,
    Conv,
    DeltaRule,
    KVCache,
    Linear,
    Norm,
    QuantState,
    Router,
    RowSampling,
    StateCache,
)
from minivllm_kernels.quantised import (
    Quantised,
    dequantize,
    pack_nibbles,
    unpack_nibbles,
)
from minivllm_kernels.reference_cache import contexts, write_kv
from minivllm_kernels.reference_rope import normalise, rotate
from minivllm_kernels.shapes import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation, Heads, num_outputs

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "sigmoid": F.sigmoid,
}


class ReferenceBackend(Backend):
    """Activations have the weights' type; norms, RoPE and softmax work in float32."""

    name = "reference"

    def describe(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return f"torch on {self.device}"

    def default_dtype(self, checkpoint: torch.dtype) -> torch.dtype:
        # Most CPUs only emulate torch's 16-bit arithmetic.
        return torch.float32 if self.device.type == "cpu" else checkpoint

    def default_cache_dtype(self, weights: torch.dtype) -> torch.dtype:
        return weights

    def pack_linear(
        self, weight: Tensor, bias: Tensor | None, gated: bool = False, experts: int = 1
    ) -> Linear:
        rows, inputs = weight.shape
        bias = None if bias is None else self._copy(bias)
        outputs = num_outputs(rows, gated, experts)
        return Linear(self._copy(weight), bias, inputs, outputs, gated, experts=experts)

    def pack_quantised(
        self,
        matrix: Quantised,
        bias: Tensor | None,
        dtype: torch.dtype,
        gated: bool = False,
        experts: int = 1,
    ) -> Linear:
        matrix.refuse_rotated()
        qweight, group_size, perm = matrix.sort_by_group()
        perm = None if perm is None else self._copy(perm)
        scales, zeros = self._copy(matrix.scales), self._copy(matrix.zeros)
        quant = QuantState(matrix.format, group_size, qweight.shape[1], perm, dtype, scales, zeros)
        if matrix.format == "int4":
            qweight = pack_nibbles(qweight)
        linear = self.pack_linear(qweight, bias, gated, experts)
        return replace(linear, inputs=len(matrix.g_idx), packing=quant)

    def pack_blocks(
        self,
        matrix: BlockMatrix,
        bias: Tensor | None,
        dtype: torch.dtype,
        gated: bool = False,
        experts: int = 1,
    ) -> Linear:
        group_size = BLOCK_TYPES[matrix.type].group_size
        perm = None if matrix.perm is None else self._copy(matrix.perm)
        quant = QuantState(matrix.type, group_size, matrix.inputs, perm, dtype)
        linear = self.pack_linear(matrix.data, bias, gated, experts)
        return replace(linear, inputs=matrix.inputs, packing=quant)

    def pack_norm(self, weight: Tensor, bias: Tensor | None, eps: float) -> Norm:
        return Norm(self._copy(weight), None if bias is None else self._copy(bias), eps)

    def _copy(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, copy=True, memory_format=torch.contiguous_format)

    def allocate_cache(
        self, layers: int, blocks: int, block_size: int, heads: Heads, dtype: torch.dtype
    ) -> list[KVCache]:
        return reserve_cache(self.device, layers, blocks, block_size, heads, dtype)

    def embed(
        self, ids: Tensor, table: Linear, add_to: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        rows = _dense_weight(table, ids)[:, : table.inputs].contiguous()
        rows = rows if scale == 1 else rows * scale
        return rows if add_to is None else add_to.add_(rows)

    def norm_qkv(self, hidden: Tensor, qkv: QKV, cache: KVCache, batch: Batch) -> Tensor:
        queries, kv = self.rotated_qkv(hidden, qkv, cache.heads, batch.positions)
        write_kv(kv, cache, batch)
        return queries

    def rotated_qkv(
        self, hidden: Tensor, qkv: QKV, heads: Heads, positions: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The part of `norm_qkv` that torch.compile can follow."""
        projected = self.project(normalise(hidden, qkv.norm), qkv.linear)
        return rotate(*qkv.split(projected, heads), qkv, heads, positions)

    def rope_cache(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        qkv: QKV,
        cache: KVCache,
        batch: Batch,
    ) -> Tensor:
        queries, kv = rotate(queries, keys, values, qkv, cache.heads, batch.positions)
        write_kv(kv, cache, batch)
        return queries

    def attention(
        self, queries: Tensor, cache: KVCache, batch: Batch, scale: float, window: int | None = None
    ) -> Tensor:
        out = torch.zeros_like(queries)
        for rows, keys, values, visible in contexts(cache, batch, window):
            attended = F.scaled_dot_product_attention(  # [1, heads, queries, size]
                _heads_first(queries[rows].unflatten(1, (-1, cache.heads.size))),
                _heads_first(keys),
                _heads_first(values),
                attn_mask=visible,
                scale=scale,
                enable_gqa=True,
            )
            out[rows] = attended[0].transpose(0, 1).flatten(1)
        return out

    def attention_with_sinks(
        self,
        queries: Tensor,
        cache: KVCache,
        batch: Batch,
        scale: float,
        window: int | None,
        sinks: Tensor,
    ) -> Tensor:
        out = torch.zeros_like(queries)
        heads = cache.heads
        for rows, keys, values, visible in contexts(cache, batch, window):
            by_group = queries[rows].float().unflatten(1, (heads.kv, heads.group, heads.size))
            scores = scale * torch.einsum("qhgd,khd->hgqk", by_group, keys)
            scores = scores.masked_fill(~visible, -torch.inf)
            totals = scores.logsumexp(-1, keepdim=True).logaddexp(sinks.view(heads.kv, -1, 1, 1))
            out[rows] = torch.einsum("hgqk,khd->qhgd", (scores - totals).exp(), values).flatten(1)
        return out

    def causal_conv(self, x: Tensor, conv: Conv, cache: StateCache, batch: Batch) -> Tensor:
        out = reference_recurrent.causal_conv(x, conv, cache, batch)
        return (ACTIVATIONS[conv.activation](out) if conv.activation else out).to(x.dtype)

    def gated_delta_rule(
        self, qkv: Tensor, gates: Tensor, rule: DeltaRule, cache: StateCache, batch: Batch
    ) -> Tensor:
        return reference_recurrent.gated_delta_rule(qkv, gates, rule, cache, batch).to(qkv.dtype)

    def project_heads(self, x: Tensor, linear: Linear) -> Tensor:
        weights = _dense_weight(linear).unflatten(0, (linear.experts, -1))
        return torch.einsum("thi,hoi->tho", x.unflatten(1, (linear.experts, -1)), weights).flatten(
            1
        )

    def project(self, x: Tensor, linear: Linear, add_to: Tensor | None = None) -> Tensor:
        if linear.parts:
            out = torch.cat([self.project(x, part) for part in linear.parts], dim=1)
        else:
            out = F.linear(permute_inputs(x, linear), _dense_weight(linear), linear.bias)
        return out if add_to is None else add_to.add_(out)

    def add_norm(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        return normalise(hidden if update is None else hidden.add_(update), norm)

    def add(self, hidden: Tensor, update: Tensor) -> None:
        hidden.add_(update)

    def multiply(self, x: Tensor, gates: Tensor, activation: Activation | None = None) -> Tensor:
        return (x * (ACTIVATIONS[activation](gates) if activation else gates)).flatten(1)

    def scale(self, x: Tensor, factor: float, soft_cap: float | None = None) -> None:
        if soft_cap:
            x.mul_(factor / soft_cap).tanh_().mul_(soft_cap)
        else:
            x.mul_(factor)

    def project_activate(self, x: Tensor, linear: Linear, activation: Activation) -> Tensor:
        return self.activate(self.project(x, linear), linear, activation)

    def activate(self, projected: Tensor, linear: Linear, activation: Activation) -> Tensor:
        if activation == "swiglu_oai":
            gate, up = projected.clamp(max=SWIGLU_LIMIT).chunk(2, dim=1)
            return gate * (SWIGLU_ALPHA * gate).sigmoid() * (up.clamp(min=-SWIGLU_LIMIT) + 1)
        out = ACTIVATIONS[activation](projected[:, : linear.outputs])
        return out * projected[:, linear.outputs :] if linear.gated else out

    def experts(
        self,
        x: Tensor,
        router: Router,
        first: Linear,
        second: Linear,
        activation: Activation,
        router_input: Tensor | None = None,
    ) -> Tensor:
        """Each token's choice of an expert becomes a row, and the rows are sorted by expert."""
        logits = self.project(x if router_input is None else router_input, router.linear)
        weights, expert_ids = _route(logits.float(), router)  # [tokens, top-k]
        expert_ids = expert_ids.flatten() - router.first
        is_local = (expert_ids >= 0) & (expert_ids < first.experts)
        sorted_ids, order = expert_ids.where(is_local, first.experts).sort()  # The others go last.
        boundaries = torch.arange(first.experts + 1, device=x.device)
        starts = torch.searchsorted(sorted_ids, boundaries, out_int32=True)

        inner = self.grouped_matmul(x[order // router.chosen], first, starts)
        out = self.grouped_matmul(self.activate(inner, first, activation), second, starts)
        out = out[order.argsort()].where(is_local[:, None], 0)  # [tokens * top-k, hidden]
        return (out.unflatten(0, weights.shape) * weights[..., None]).sum(1).to(x.dtype)

    def grouped_matmul(self, x: Tensor, linear: Linear, starts: Tensor) -> Tensor:
        """Rows starts[e] to starts[e + 1] go through expert e. Later rows are undefined."""
        if linear.parts:
            return torch.cat([self.grouped_matmul(x, part, starts) for part in linear.parts], dim=1)
        counts = starts.diff()
        outputs = len(linear.weight) // linear.experts
        [active] = counts.nonzero(as_tuple=True)
        # One batched matmul serves all active experts, each padded to the busiest one's rows.
        offsets = torch.arange(int(counts.max()), device=x.device)
        rows = starts[active, None] + offsets  # [active experts, rows]
        is_real = offsets < counts[active, None]
        inputs = permute_inputs(x, linear)[rows.clamp(max=len(x) - 1)]
        weight_rows = active[:, None] * outputs + torch.arange(outputs, device=x.device)
        weights = _dense_weight(linear, weight_rows.flatten()).unflatten(0, weight_rows.shape)
        out = x.new_zeros(len(x), outputs)
        products = inputs @ weights.mT
        if linear.bias is not None:
            products += linear.bias[weight_rows][:, None]
        out[rows[is_real]] = products[is_real]
        return out

    def take_rows(self, x: Tensor, rows: list[int]) -> Tensor:
        if rows[-1] - rows[0] + 1 == len(rows):
            return x[rows[0] : rows[-1] + 1]
        return x[self._upload(rows, torch.int64)]

    def _upload(self, values: list[Any], dtype: torch.dtype) -> Tensor:
        """Goes through pinned memory: a plain copy would wait for all the GPU's queued work."""
        host = torch.tensor(values, dtype=dtype)
        on_gpu = self.device.type == "cuda"
        return (host.pin_memory() if on_gpu else host).to(self.device, non_blocking=on_gpu)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)

    def sample(self, logits: Tensor, draws: list[RowSampling]) -> list[int]:
        max_logits, tokens = logits.max(-1)
        if any(draw.temperature for draw in draws):
            params = self._upload(draws, torch.float32)
            temperature, top_k, top_p, min_p, uniform = params.T.unsqueeze(-1)  # Each is [rows, 1].
            weights = ((logits - max_logits[:, None]) / temperature).exp()  # The largest is 1.
            if any(draw.top_k or draw.top_p < 1 for draw in draws):
                weights = weights * (weights >= _top_k_top_p_threshold(weights, top_k, top_p))
            weights = weights * (weights >= min_p)
            cdf = weights.cumsum(-1)
            # A parallel cumsum is not quite flat across zeros, so they are excluded explicitly.
            reached = (cdf >= uniform * cdf[:, -1:]) & (weights > 0)
            is_random = (temperature[:, 0] > 0) & reached.any(-1)
            tokens = torch.where(is_random, _first_true(reached), tokens)
        return torch.where(max_logits.isfinite(), tokens, NO_TOKEN).tolist()


def permute_inputs(x: Tensor, linear: Linear) -> Tensor:
    """Reorders and pads the inputs to match a quantised matrix's columns."""
    quant = linear.packing
    if quant and quant.perm is not None:
        return F.pad(x, (0, 1)).index_select(1, quant.perm)
    if quant and quant.width > linear.inputs:
        return F.pad(x, (0, quant.width - linear.inputs))
    return x


def _dense_weight(linear: Linear, rows: Tensor | slice = slice(None)) -> Tensor:
    """Some rows of the matrix as floats. Quantised weights are dequantised anew for each use."""
    weight = linear.weight[rows]
    quant = linear.packing
    if quant is None:
        return weight
    if quant.format in BLOCK_TYPES:
        return BlockMatrix(quant.format, weight, quant.width).dequantize().to(quant.dtype)
    assert quant.scales is not None and quant.zeros is not None
    qweight = unpack_nibbles(weight) if quant.format == "int4" else weight
    qweight = F.pad(qweight, (0, -quant.width % quant.group_size))
    grouped = qweight.unflatten(1, (-1, quant.group_size))  # [rows, groups, group size]
    scales, zeros = quant.scales[rows][..., None], quant.zeros[rows][..., None]
    weight = dequantize(quant.format, grouped, scales, zeros)
    return weight.flatten(1)[:, : quant.width].to(quant.dtype)


def _route(logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    """The weights and the ids of each token's experts."""
    if router.choice_bias is None:
        weights, expert_ids = logits.softmax(-1).topk(router.chosen)
    else:
        scores = logits.sigmoid()
        by_group = (scores + router.choice_bias).unflatten(1, (router.groups, -1))
        best_groups = by_group.topk(2).values.sum(-1).topk(router.chosen_groups).indices
        mask = by_group.new_full(by_group.shape[:2], -torch.inf).scatter(1, best_groups, 0)
        expert_ids = (by_group + mask[..., None]).flatten(1).topk(router.chosen).indices
        weights = scores.gather(1, expert_ids)
    if router.normalise:
        weights = weights / weights.sum(-1, keepdim=True).clamp(min=1e-20)
    return weights if router.scales is None else weights * router.scales[expert_ids], expert_ids


def _heads_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None].float()  # [tokens, heads, size] -> [1, heads, tokens, size]


def _top_k_top_p_threshold(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The smallest weight in each row that survives top-k and then top-p: [rows, 1]."""
    ranked = weights.sort(-1, descending=True).values
    vocab_size = weights.shape[1]
    k = torch.where(top_k > 0, top_k, vocab_size).clamp(max=vocab_size).long()
    kth = ranked.gather(1, k - 1)
    mass = (ranked * (ranked >= kth)).cumsum(-1)
    nucleus_end = ranked.gather(1, _first_true(mass >= top_p * mass[:, -1:])[:, None])
    return torch.where(top_p < 1, nucleus_end, kth)


def _first_true(mask: Tensor) -> Tensor:
    return mask.max(-1).indices
