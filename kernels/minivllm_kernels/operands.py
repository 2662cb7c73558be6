"""The values that pass between the decoder and a back end: weights, caches and batches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from minivllm_kernels.shapes import Activation, DeltaHeads, Heads

NO_SLOT = -1  # The slot of a padding token: nothing is written for it.
NO_TOKEN = -1  # What `sample` returns for logits that are not finite.


@dataclass(frozen=True)
class Norm:
    """RMSNorm, or LayerNorm when it has a bias."""

    weight: Tensor
    bias: Tensor | None
    eps: float


@dataclass(frozen=True)
class QuantState:
    """What a kernel needs to dequantise a packed matrix. See `Quantised.sort_by_group`."""

    format: str  # A `Format`, or one of ggml's BLOCK_TYPES.
    group_size: int
    width: int  # The number of columns, padding included.
    perm: Tensor | None  # int32 [width]: the input that each column takes. None if in order.
    dtype: torch.dtype  # The type to dequantise to.
    scales: Tensor | None = None  # None if the back end packs them into the weight.
    zeros: Tensor | None = None  # Likewise.
    rotated: bool = False  # If so, inputs must go through `hadamard_rotate` first.


@dataclass(frozen=True)
class Linear:
    """A matrix in the layout of the back end that packed it.

    A gated one holds two matrices, gate and up, of `outputs` rows each. Experts' matrices lie end
    to end, and so do their biases.
    """

    weight: Tensor
    bias: Tensor | None
    inputs: int
    outputs: int
    gated: bool = False
    packing: QuantState | None = None  # None unless it is quantised.
    experts: int = 1
    # A fused matrix of mixed types has no weight of its own. Its parts lie side by side, ungated.
    parts: tuple[Linear, ...] = ()

    @property
    def is_plain(self) -> bool:
        return not (self.packing or self.parts)

    @property
    def nbytes(self) -> int:
        quant = self.packing
        tensors = (self.weight, quant.scales, quant.zeros, quant.perm) if quant else (self.weight,)
        return sum(one.nbytes for one in (*tensors, *self.parts) if one is not None)

    @property
    def essential_bytes(self) -> int:
        """`nbytes`, less any padding that the back end added to an unquantised matrix."""
        entries = self.experts * (2 if self.gated else 1) * self.outputs * self.inputs
        return entries * self.weight.element_size() if self.is_plain else self.nbytes


class LoraModule(NamedTuple):
    """One adapter's update B A to some neighbouring outputs of a matrix."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank], with the adapter's scale in it.
    first_output: int


@dataclass(frozen=True)
class Lora:
    """Every adapter's modules for one matrix, in the layout of the back end that packed them."""

    weights: tuple[Tensor, ...]
    table: Tensor  # Says which adapter each part of the weights belongs to.


@dataclass(frozen=True)
class QKV:
    """All that lies between the residual stream and attention in one layer."""

    norm: Norm | None
    linear: Linear  # `split` says what its outputs are.
    query_norm: Norm | None  # Of each head, or of all together if it is that wide.
    key_norm: Norm | None
    rope: Tensor | None  # float32 [position, features that it turns]: the cosines, then the sines.
    value_norm: Norm | None = None
    interleaved: bool = False  # RoPE turns neighbours together, and not i with i + half.
    query_scales: Tensor | None = None  # float32 [position]
    has_gates: bool = False  # Each query head is followed by the gate of its output.

    def split(self, projected: Tensor, heads: Heads) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The queries, keys and values, as views of [tokens, heads, size].

        A layer with no value heads uses its keys, before their norm and RoPE. One with no key
        heads either reads the cache of another layer.
        """
        by_head = projected.unflatten(1, (-1, heads.size))
        step = 2 if self.has_gates else 1
        queries, kv = by_head[:, : step * heads.query : step], by_head[:, step * heads.query :]
        if kv.shape[1] == 0:
            return queries, None, None
        return queries, kv[:, : heads.kv], kv[:, -heads.kv :]

    def gates(self, projected: Tensor, heads: Heads) -> Tensor:
        return projected.unflatten(1, (-1, heads.size))[:, 1 : 2 * heads.query : 2]


@dataclass(frozen=True)
class Router:
    """Sends each token to the top-k experts by score, and weighs them by their scores."""

    linear: Linear
    chosen: int  # The k of top-k.
    normalise: bool  # Whether the k weights are rescaled to sum to one.
    first: int = 0  # The first expert on this rank. Experts on other ranks add nothing here.
    # With this float32 [experts], scores are sigmoids and not a softmax. It is added to them for
    # the choice alone, which is limited to the groups whose two best experts have the largest sum.
    choice_bias: Tensor | None = None
    groups: int = 1
    chosen_groups: int = 1
    scales: Tensor | None = None  # float32 [experts]: the last factor of each one's weight.


@dataclass(frozen=True)
class Conv:
    """A causal convolution of each channel by itself."""

    weight: Tensor  # float32 [taps, channels]. The last tap is the current token's.
    bias: Tensor | None
    activation: Activation | None


@dataclass(frozen=True)
class DeltaRule:
    """A head's state decays by exp(-rate * softplus(a + bias)) at each token."""

    shape: DeltaHeads
    rates: Tensor  # float32 [value heads]
    biases: Tensor  # float32 [value heads]
    state_offset: int  # A layer's state starts with this many floats of its convolution's.


@dataclass(frozen=True)
class StateCache:
    """One recurrent layer's view of the pool. A state is cut into pages, each in its own block."""

    pages: Tensor  # float32 [blocks, floats in a page]
    first_page: int  # Where this layer's pages start in a state's block table.


@dataclass(frozen=True)
class KVCache:
    """One layer's pool. A row is a block, whose inner layout belongs to the back end."""

    blocks: Tensor
    block_size: int
    heads: Heads

    @property
    def is_quantised(self) -> bool:
        return self.blocks.itemsize == 1


@dataclass(frozen=True)
class Batch:
    """One step's sequences laid end to end, as int32 tensors on the device.

    A sequence's queries are the last tokens of its context.

    Recurrent layers get a batch whose block tables are those of states. `table_starts` finds the
    state that a sequence starts from, unless it has no earlier tokens. A token's slot is where the
    table starts that the state after it is saved in, which may be the same one, or is NO_SLOT.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens] block id * block size + offset, or NO_SLOT
    query_starts: Tensor  # [sequences + 1] offsets into the tokens
    context_lens: Tensor  # [sequences] 0 for padding
    table_starts: Tensor  # [sequences] offsets into block_ids
    block_ids: Tensor  # every block table, end to end
    num_single: int  # This many leading sequences have one query each.
    causal: bool = True  # If not, sequences are whole, and a token attends to all of its own.


class RowSampling(NamedTuple):
    """The sampling parameters of one row of logits. The filters apply in this order."""

    temperature: float = 0.0  # 0 takes the first largest logit.
    top_k: int = 0  # 0 keeps all.
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0  # In [0, 1): a point on the cumulative distribution, in token order.
