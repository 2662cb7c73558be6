"""Every operation in plain torch: the definition that the other back ends are tested against."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minivllm_kernels.interface import (
    NO_SLOT,
    NO_TOKEN,
    QKV,
    Activation,
    Backend,
    Batch,
    Draw,
    KVCache,
    Linear,
    Norm,
    Packing,
    Router,
)
from minivllm_kernels.memory import reserve_cache
from minivllm_kernels.quantised import Quantised, scale_down, widen
from minivllm_kernels.shapes import NO_WINDOW, Heads

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


class ReferenceBackend(Backend):
    """Activations have the weights' type; norms, rotations and softmax work in float32."""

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
        return Linear(
            self._copy(weight), bias, inputs, rows // experts >> gated, gated, None, experts
        )

    def pack_quantised(
        self,
        matrix: Quantised,
        bias: Tensor | None,
        dtype: torch.dtype,
        gated: bool = False,
        experts: int = 1,
    ) -> Linear:
        matrix.refuse_rotated()
        qweight, group, order = matrix.in_groups()
        scaling = self._copy(matrix.scales), self._copy(matrix.zeros)
        order = None if order is None else self._copy(order)
        packing = Packing(matrix.format, group, qweight.shape[1], order, dtype, *scaling)
        if matrix.format == "int4":
            qweight = qweight[:, ::2] | qweight[:, 1::2] << 4
        linear = self.pack_linear(qweight, bias, gated, experts)
        return replace(linear, inputs=len(matrix.group_of), packing=packing)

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
        rows = _widened(table, ids)[:, : table.inputs].contiguous()
        rows = rows if scale == 1 else rows * scale
        return rows if add_to is None else add_to.add_(rows)

    def norm_qkv(self, hidden: Tensor, qkv: QKV, cache: KVCache, batch: Batch) -> Tensor:
        queries, entries = self.rotated_qkv(hidden, qkv, cache.heads, batch.positions)
        live = batch.slots != NO_SLOT
        slots, kept = batch.slots[live].long(), entries[live]
        places = slots // cache.block_size, slots % cache.block_size
        if cache.blocks.itemsize == 1:
            kept, _scales_by_slot(cache)[places] = scale_down(kept, cache.blocks.dtype)
        _by_slot(cache)[places] = kept.to(cache.blocks.dtype)
        return queries

    def rotated_qkv(
        self, hidden: Tensor, qkv: QKV, heads: Heads, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The queries, and each token's keys and values as [head, key or value, size]."""
        projected = self.project(_normalise(hidden, qkv.norm), qkv.linear)
        by_head = projected.unflatten(1, (-1, heads.size))
        queries, keys, values = by_head.split([heads.query, heads.kv, heads.kv], dim=1)
        if qkv.query_norm is not None and qkv.key_norm is not None:
            queries, keys = _normalise(queries, qkv.query_norm), _normalise(keys, qkv.key_norm)
        if qkv.rope is not None:
            angles = qkv.rope[positions]
            queries, keys = _rotate(queries, angles), _rotate(keys, angles)
        return queries.flatten(1).contiguous(), torch.stack([keys, values], dim=2)

    def attention(
        self, queries: Tensor, cache: KVCache, batch: Batch, scale: float, window: int | None = None
    ) -> Tensor:
        out = torch.zeros_like(queries)
        for rows, keys, values, visible in contexts(cache, batch, window):
            attended = F.scaled_dot_product_attention(
                _heads_first(queries[rows].unflatten(1, (-1, cache.heads.size))),
                _heads_first(keys),
                _heads_first(values),
                attn_mask=visible,
                scale=scale,
                enable_gqa=True,
            )
            out[rows] = attended[0].transpose(0, 1).flatten(1)
        return out

    def project(self, x: Tensor, linear: Linear, add_to: Tensor | None = None) -> Tensor:
        out = F.linear(in_columns(x, linear), _widened(linear), linear.bias)
        return out if add_to is None else add_to.add_(out)

    def add_norm(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        return _normalise(hidden if update is None else hidden.add_(update), norm)

    def add(self, hidden: Tensor, update: Tensor) -> None:
        hidden.add_(update)

    def project_activate(self, x: Tensor, linear: Linear, activation: Activation) -> Tensor:
        return self.activate(self.project(x, linear), linear, activation)

    def activate(self, projected: Tensor, linear: Linear, activation: Activation) -> Tensor:
        out = ACTIVATIONS[activation](projected[:, : linear.outputs])
        return out * projected[:, linear.outputs :] if linear.gated else out

    def experts(
        self, x: Tensor, router: Router, first: Linear, second: Linear, activation: Activation
    ) -> Tensor:
        """Each choice of an expert becomes a row, and the rows are sorted by expert."""
        weights, choices = self.project(x, router.linear).float().softmax(-1).topk(router.chosen)
        if router.normalise:
            weights = weights / weights.sum(-1, keepdim=True)
        choices = choices.flatten() - router.first
        held = (choices >= 0) & (choices < first.experts)
        experts, order = choices.where(held, first.experts).sort()
        numbers = torch.arange(first.experts + 1, device=x.device)
        starts = torch.searchsorted(experts, numbers, out_int32=True)
        inner = self.project_grouped(x[order // router.chosen], first, starts)
        parts = self.project_grouped(self.activate(inner, first, activation), second, starts)
        by_token = parts[order.argsort()].where(held[:, None], 0).unflatten(0, weights.shape)
        return (by_token * weights[..., None]).sum(1).to(x.dtype)

    def project_grouped(self, x: Tensor, linear: Linear, starts: Tensor) -> Tensor:
        """Rows starts[e] to starts[e + 1] go through expert e. Later rows come out as junk."""
        counts, outputs = starts.diff(), len(linear.weight) // linear.experts
        [busy] = counts.nonzero(as_tuple=True)
        places = torch.arange(int(counts.max()), device=x.device)
        rows, real = starts[busy, None] + places, places < counts[busy, None]
        own = busy[:, None] * outputs + torch.arange(outputs, device=x.device)
        weights = _widened(linear, own.flatten()).unflatten(0, own.shape)
        out = x.new_zeros(len(x), outputs)
        out[rows[real]] = (in_columns(x, linear)[rows.clamp(max=len(x) - 1)] @ weights.mT)[real]
        return out

    def take_rows(self, x: Tensor, rows: list[int]) -> Tensor:
        if rows[-1] - rows[0] + 1 == len(rows):
            return x[rows[0] : rows[-1] + 1]
        return x[self._upload(rows, torch.int64)]

    def _upload(self, values: list[Any], dtype: torch.dtype) -> Tensor:
        """A plain copy to a GPU would wait for all that is queued on it."""
        host = torch.tensor(values, dtype=dtype)
        on_gpu = self.device.type == "cuda"
        return (host.pin_memory() if on_gpu else host).to(self.device, non_blocking=on_gpu)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)

    def sample(self, logits: Tensor, draws: list[Draw]) -> list[int]:
        largest, tokens = logits.max(-1)
        if any(draw.temperature for draw in draws):
            settings = self._upload(draws, torch.float32)
            temperature, top_k, top_p, min_p, uniform = settings.T.unsqueeze(-1)
            weights = ((logits - largest[:, None]) / temperature).exp()
            if any(draw.top_k or draw.top_p < 1 for draw in draws):
                weights = weights * (weights >= _least_kept(weights, top_k, top_p))
            weights = weights * (weights >= min_p)
            cumulative = weights.cumsum(-1)
            # A parallel sum is not quite flat across zeros, so they are ruled out by name.
            reached = (cumulative >= uniform * cumulative[:, -1:]) & (weights > 0)
            tokens = torch.where((temperature[:, 0] > 0) & reached.any(-1), _first(reached), tokens)
        return torch.where(largest.isfinite(), tokens, NO_TOKEN).tolist()


class Context(NamedTuple):
    """What one sequence of a step attends to."""

    rows: slice  # Of the step's queries.
    keys: Tensor  # These two are float32 [position, KV head, size].
    values: Tensor
    visible: Tensor  # [query, position]


def contexts(cache: KVCache, batch: Batch, window: int | None) -> Iterator[Context]:
    """Gathers each sequence's blocks. Padding has none, and is left out."""
    starts, tables, window = (
        batch.query_starts.tolist(),
        batch.table_starts.tolist(),
        window or NO_WINDOW,
    )
    for sequence, length in enumerate(batch.context_lens.tolist()):
        if length == 0:
            continue
        rows = slice(starts[sequence], starts[sequence + 1])
        first = max(0, length - (rows.stop - rows.start) + 1 - window)
        seen = torch.arange(first, length, device=cache.blocks.device)
        places = (
            batch.block_ids[tables[sequence] + seen // cache.block_size].long(),
            seen % cache.block_size,
        )
        entries = _by_slot(cache)[places].float()
        if cache.blocks.itemsize == 1:
            entries *= _scales_by_slot(cache)[places]
        behind = batch.positions[rows, None] - seen
        yield Context(rows, entries[:, :, 0], entries[:, :, 1], (behind >= 0) & (behind < window))


def in_columns(x: Tensor, linear: Linear) -> Tensor:
    """The inputs, moved and padded as a quantised matrix's columns were."""
    packing = linear.packing
    if packing and packing.order is not None:
        return F.pad(x, (0, 1)).index_select(1, packing.order)
    if packing and packing.width > linear.inputs:
        return F.pad(x, (0, packing.width - linear.inputs))
    return x


def _widened(linear: Linear, rows: Tensor | slice = slice(None)) -> Tensor:
    """Codes are widened for one use, and the wide copy is not kept."""
    qweight, packing = linear.weight[rows], linear.packing
    if packing is None:
        return qweight
    assert packing.scales is not None and packing.zeros is not None
    if packing.format == "int4":
        qweight = torch.stack([qweight & 15, qweight >> 4], -1).flatten(1)
    grouped = F.pad(qweight, (0, -packing.width % packing.group)).unflatten(1, (-1, packing.group))
    scaling = packing.scales[rows][..., None], packing.zeros[rows][..., None]
    return widen(packing.format, grouped, *scaling).flatten(1)[:, : packing.width].to(packing.dtype)


def _normalise(x: Tensor, norm: Norm) -> Tensor:
    wide = x.float()
    if norm.bias is not None:
        wide = wide - wide.mean(-1, keepdim=True)
    wide = wide * (wide.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.weight
    return (wide if norm.bias is None else wide + norm.bias).to(x.dtype)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    low, high = x.float().chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)


def _by_slot(cache: KVCache) -> Tensor:
    """The pool as [block, offset, head, key or value, size].

    In memory a block is [head, key or value, offset, size], which the Triton kernels share.
    """
    skipped = cache.heads.scales_bytes(cache.block_size, cache.blocks.itemsize)
    return _planes(cache.blocks[:, skipped:], cache, cache.heads.size)


def _scales_by_slot(cache: KVCache) -> Tensor:
    return _planes(cache.blocks.view(torch.float32), cache, 1)


def _planes(blocks: Tensor, cache: KVCache, size: int) -> Tensor:
    used = blocks[:, : 2 * cache.heads.kv * cache.block_size * size]
    return used.unflatten(1, (cache.heads.kv, 2, cache.block_size, size)).permute(0, 3, 1, 2, 4)


def _heads_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None].float()


def _least_kept(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The smallest weight in each row that survives top-k and then top-p."""
    ranked = weights.sort(-1, descending=True).values
    vocabulary = weights.shape[1]
    kept = torch.where(top_k > 0, top_k, vocabulary).clamp(max=vocabulary).long()
    kth = ranked.gather(1, kept - 1)
    mass = (ranked * (ranked >= kth)).cumsum(-1)
    nucleus_end = ranked.gather(1, _first(mass >= top_p * mass[:, -1:])[:, None])
    return torch.where(top_p < 1, nucleus_end, kth)


def _first(flags: Tensor) -> Tensor:
    return flags.max(-1).indices
