"""The operations of recurrent layers in plain torch, one token at a time, in float32."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from minivllm_kernels.operands import NO_SLOT, Batch, Conv, DeltaRule, StateCache

L2_EPS = 1e-6


def causal_conv(x: Tensor, conv: Conv, cache: StateCache, batch: Batch) -> Tensor:
    """The state is the last inputs: [taps - 1, channels]."""
    taps, channels = conv.weight.shape
    out = torch.zeros(x.shape, device=x.device)
    for sequence in _sequences(cache, batch, 0, (taps - 1, channels)):
        history = sequence.initial_state()
        for row in sequence.rows:
            inputs = torch.cat([history, x[row, None].float()])
            out[row] = (inputs * conv.weight).sum(0)
            history = inputs[1:]
            sequence.save(row, history)
    return out if conv.bias is None else out + conv.bias


def gated_delta_rule(
    qkv: Tensor, gates: Tensor, rule: DeltaRule, cache: StateCache, batch: Batch
) -> Tensor:
    """The state maps keys to values: [value heads, key size, value size]."""
    shape = rule.shape
    queries, keys, values = qkv.float().split([shape.key_width] * 2 + [shape.value_width], dim=1)
    queries = _unit_heads(queries, rule) * shape.key_size**-0.5
    keys = _unit_heads(keys, rule)
    values = values.unflatten(1, (-1, 1, shape.value_size))
    b, a = gates.float()[..., None, None].chunk(2, dim=1)
    betas = b.sigmoid()
    decays = (-rule.rates[:, None, None] * F.softplus(a + rule.biases[:, None, None])).exp()

    out = torch.zeros_like(values)
    state_shape = shape.value_heads, shape.key_size, shape.value_size
    for sequence in _sequences(cache, batch, rule.state_offset, state_shape):
        state = sequence.initial_state()
        for row in sequence.rows:
            state = state * decays[row]
            error = values[row] - keys[row] @ state
            state = state + keys[row].mT * (betas[row] * error)
            out[row] = queries[row] @ state
            sequence.save(row, state)
    return out.flatten(1)


def _unit_heads(x: Tensor, rule: DeltaRule) -> Tensor:
    """Heads of length one, repeated for their value heads: [tokens, value heads, 1, key size]."""
    shape = rule.shape
    x = x.unflatten(1, (shape.key_heads, 1, shape.key_size))
    x = x * (x.square().sum(-1, keepdim=True) + L2_EPS).rsqrt()
    return x.repeat_interleave(shape.value_heads // shape.key_heads, dim=1)


@dataclass
class _Sequence:
    rows: range
    source: int | None  # Where its state's block table starts. None for a new sequence.
    slots: list[int]  # Of the whole step.
    block_ids: Tensor
    cache: StateCache
    offsets: Tensor  # Of the state's entries, among those of the layer.

    def initial_state(self) -> Tensor:
        if self.source is None:
            return self.cache.pages.new_zeros(self.offsets.shape)
        return self.cache.pages[self._locate(self.source)]

    def save(self, row: int, state: Tensor) -> None:
        if self.slots[row] != NO_SLOT:
            self.cache.pages[self._locate(self.slots[row])] = state

    def _locate(self, table_start: int) -> tuple[Tensor, Tensor]:
        page_size = self.cache.pages.shape[1]
        pages = table_start + self.cache.first_page + self.offsets // page_size
        return self.block_ids[pages].long(), self.offsets % page_size


def _sequences(
    cache: StateCache, batch: Batch, offset: int, shape: tuple[int, ...]
) -> Iterator[_Sequence]:
    """Padding sequences are left out."""
    offsets = offset + torch.arange(torch.Size(shape).numel(), device=cache.pages.device)
    query_starts = batch.query_starts.tolist()
    table_starts = batch.table_starts.tolist()
    slots = batch.slots.tolist()
    for seq, length in enumerate(batch.context_lens.tolist()):
        if length:
            rows = range(query_starts[seq], query_starts[seq + 1])
            source = table_starts[seq] if length > len(rows) else None
            yield _Sequence(rows, source, slots, batch.block_ids, cache, offsets.view(shape))
