"""What the decoder asks of a back end. operands.py has the values that pass between them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from minivllm_kernels.errors import InputError
from minivllm_kernels.ggml import BlockMatrix
from minivllm_kernels.operands import (
    QKV,
    Batch,
    Conv,
    DeltaRule,
    KVCache,
    Linear,
    Lora,
    LoraModule,
    Norm,
    Router,
    RowSampling,
    StateCache,
)
from minivllm_kernels.quantised import Mixed, Quantised, round_to_nearest
from minivllm_kernels.shapes import Activation, Format, Heads


@dataclass(frozen=True)
class Capabilities:
    """What a back end offers beyond the operations. The defaults suit one in plain torch."""

    # The kind of graph that a step can be captured in and replayed from. A CUDA graph needs
    # operations that only queue device work, and never read a tensor on the host.
    graphs: Literal["cuda", "cpu"] | None = None
    # The types that --arithmetic chooses among. With none, it multiplies in the weights' type.
    arithmetic: tuple[str, ...] = ()
    # Whether its kernels time themselves, and can measure the machine's peak rates.
    native_timers: bool = False
    # Whether its weights are plain matrices, which torch.compile can work on.
    torch_compile: bool = True


class Backend(ABC):
    """The operations. Activations are contiguous [tokens, features] tensors."""

    name: ClassVar[str]
    capabilities: Capabilities = Capabilities()

    def __init__(self, device: torch.device, threads: int) -> None:
        self.device = device
        self.threads = threads

    @abstractmethod
    def describe(self) -> str:
        """What runs the kernels, such as `avx2, 8 threads`."""

    @abstractmethod
    def default_dtype(self, checkpoint: torch.dtype) -> torch.dtype:
        """The type to keep weights in when the user names none."""

    def with_arithmetic(self, arithmetic: str, weights: torch.dtype) -> Backend:
        """A back end that multiplies such weights in this type, or for `auto` in its fastest."""
        if arithmetic not in ("auto", str(weights).removeprefix("torch.")):
            raise InputError(f"The {self.name} back end multiplies in --dtype. Drop --arithmetic.")
        return self

    @property
    def arithmetic(self) -> str:
        return "auto"

    @property
    def has_int16(self) -> bool:
        """Whether `with_arithmetic` takes int16, which is then faster than float32."""
        return False

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        return weights

    @abstractmethod
    def default_cache_dtype(self, weights: torch.dtype) -> torch.dtype:
        """The type to keep keys and values in when the user names none."""

    @abstractmethod
    def pack_linear(
        self, weight: Tensor, bias: Tensor | None, gated: bool = False, experts: int = 1
    ) -> Linear:
        """Copy an [outputs, inputs] matrix to the device. If gated, the gate's rows come first."""

    @abstractmethod
    def pack_quantised(
        self,
        matrix: Quantised,
        bias: Tensor | None,
        dtype: torch.dtype,
        gated: bool = False,
        experts: int = 1,
    ) -> Linear:
        """Copy a quantised matrix to the device, still quantised. The model's type is `dtype`."""

    @abstractmethod
    def pack_blocks(
        self,
        matrix: BlockMatrix,
        bias: Tensor | None,
        dtype: torch.dtype,
        gated: bool = False,
        experts: int = 1,
    ) -> Linear:
        """Copy a matrix in one of ggml's block types to the device, at its own width."""

    def quantise(self, weight: Tensor, format: Format, group: int | None) -> Quantised:
        """Quantise a matrix as it loads. Only this back end may be able to pack the result."""
        return round_to_nearest(weight, format, group)

    def pack(
        self,
        matrix: Tensor | Quantised | BlockMatrix | Mixed,
        bias: Tensor | None,
        dtype: torch.dtype,
        gated: bool = False,
        experts: int = 1,
    ) -> Linear:
        if isinstance(matrix, Mixed):
            return self._pack_mixed(matrix, bias, dtype, gated, experts)
        if isinstance(matrix, BlockMatrix):
            return self.pack_blocks(matrix, bias, dtype, gated, experts)
        if isinstance(matrix, Quantised):
            return self.pack_quantised(matrix, bias, dtype, gated, experts)
        return self.pack_linear(matrix.to(dtype), bias, gated, experts)

    def pack_for_layer(
        self,
        matrix: Tensor | Quantised | BlockMatrix | Mixed,
        bias: Tensor | None,
        dtype: torch.dtype,
        gated: bool = False,
        experts: int = 1,
    ) -> Linear:
        """`pack`, for a matrix that is only multiplied, and never read as an embedding."""
        return self.pack(matrix, bias, dtype, gated, experts)

    def _pack_mixed(
        self, matrix: Mixed, bias: Tensor | None, dtype: torch.dtype, gated: bool, experts: int
    ) -> Linear:
        parts, rows = [], 0
        for weight in matrix.split(gated, experts):
            end = rows + len(weight.data if isinstance(weight, BlockMatrix) else weight) // experts
            own_bias = None if bias is None else bias.view(experts, -1)[:, rows:end].flatten()
            parts.append(self.pack(weight, own_bias, dtype, experts=experts))
            rows = end
        outputs = rows // 2 if gated else rows
        return Linear(
            torch.empty(0), None, parts[0].inputs, outputs, gated, None, experts, tuple(parts)
        )

    def pack_lora(
        self,
        linear: Linear,
        earlier: Lora | None,
        adapter: int,
        modules: Sequence[LoraModule],
        dtype: torch.dtype,
    ) -> Lora:
        """The `earlier` adapters of `linear` and one more. Here, all lie along one long rank."""
        width = linear.outputs * (2 if linear.gated else 1)
        padding = [(one.first_output, width - one.first_output - len(one.b)) for one in modules]
        a = torch.cat([one.a for one in modules])
        b = torch.cat([F.pad(one.b.T, pad) for one, pad in zip(modules, padding, strict=True)])
        a, b = (one.to(self.device, self.activation_dtype(dtype)) for one in (a, b))
        owners = torch.full((len(a),), adapter, device=self.device)
        if earlier:
            pairs = zip((*earlier.weights, earlier.table), (a, b, owners), strict=True)
            a, b, owners = map(torch.cat, pairs)
        return Lora((a, b), owners)

    @abstractmethod
    def pack_norm(self, weight: Tensor, bias: Tensor | None, eps: float) -> Norm:
        """Copy a norm's parameters to the device."""

    @abstractmethod
    def allocate_cache(
        self, layers: int, blocks: int, block_size: int, heads: Heads, dtype: torch.dtype
    ) -> list[KVCache]:
        """Reserve a pool for each layer. Unwritten slots may hold anything, NaN included."""

    def empty(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """An activation buffer for a `between_kernels` callback to fill."""
        return torch.empty(rows, width, dtype=dtype, device=self.device)

    def between_kernels(self, work: Callable[[], None]) -> None:
        """Run Python at this point of a step, also when the step is replayed from a CPU graph."""
        work()

    @abstractmethod
    def embed(
        self, ids: Tensor, table: Linear, add_to: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        """Rows of `table` times `scale`, added in place to `add_to` if it is given."""

    @abstractmethod
    def norm_qkv(self, hidden: Tensor, qkv: QKV, cache: KVCache, batch: Batch) -> Tensor:
        """Norm, QKV projection and RoPE. Caches the keys and values, and returns the queries."""

    @abstractmethod
    def rope_cache(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        qkv: QKV,
        cache: KVCache,
        batch: Batch,
    ) -> Tensor:
        """What `norm_qkv` does after its projection, on views of [tokens, heads, size].

        RoPE turns the first features of a head. A latent has its norm on the first, RoPE on the
        last, and no values.
        """

    @abstractmethod
    def attention(
        self, queries: Tensor, cache: KVCache, batch: Batch, scale: float, window: int | None = None
    ) -> Tensor:
        """Each sequence attends to its blocks, causally if the batch is. Padding rows are zero.

        With a window, a token sees itself and `window` - 1 before it. Blocks that no token of the
        step sees may have been freed, and are not read.
        """

    @abstractmethod
    def attention_with_sinks(
        self,
        queries: Tensor,
        cache: KVCache,
        batch: Batch,
        scale: float,
        window: int | None,
        sinks: Tensor,
    ) -> Tensor:
        """Each head's softmax has one more score, from float32 `sinks`, which has no value."""

    @abstractmethod
    def causal_conv(self, x: Tensor, conv: Conv, cache: StateCache, batch: Batch) -> Tensor:
        """Convolves each sequence, on from its state. `x` may be some columns of a tensor."""

    @abstractmethod
    def gated_delta_rule(
        self, qkv: Tensor, gates: Tensor, rule: DeltaRule, cache: StateCache, batch: Batch
    ) -> Tensor:
        """Linear attention, as in Gated DeltaNet. It may overwrite `qkv` and `gates`.

        `gates` is each value head's b, and then each one's a. With queries and keys of length one,
        a token decays the state S, adds key x sigmoid(b) (value - key S), and gives query S over
        the root of the key size.
        """

    @abstractmethod
    def project_heads(self, x: Tensor, linear: Linear) -> Tensor:
        """Each head of a row goes through a matrix of its own. They are packed as experts' are."""

    @abstractmethod
    def project(self, x: Tensor, linear: Linear, add_to: Tensor | None = None) -> Tensor:
        """x W^T + bias, added in place to `add_to` if it is given. Gates come before ups."""

    def add_lora(self, out: Tensor, x: Tensor, lora: Lora, adapters: Tensor) -> None:
        """Adds x A^T B^T to `out`. The float32 [rows, 1] `adapters` has the number of each row's.

        Here a row goes through every adapter's A, and a mask keeps its own. No shape depends on
        the batch's adapters, so a CUDA graph can hold this.
        """
        a, b = lora.weights
        out.addmm_((x @ a.T).where(adapters == lora.table, 0), b)

    @abstractmethod
    def add_norm(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        """Add `update` to `hidden` in place, and return the sum normalised."""

    @abstractmethod
    def project_activate(self, x: Tensor, linear: Linear, activation: Activation) -> Tensor:
        """activation(linear(x)), or activation(gate(x)) * up(x) for a gated matrix."""

    def activate(self, projected: Tensor, linear: Linear, activation: Activation) -> Tensor:
        """What `project_activate` does after its projection."""
        gates, ups = projected[:, None, : linear.outputs], projected[:, None, linear.outputs :]
        if not linear.gated:
            ups = _ones(linear.outputs, gates.dtype, gates.device).expand_as(gates)
        return self.multiply(ups, gates, activation)

    @abstractmethod
    def experts(
        self,
        x: Tensor,
        router: Router,
        first: Linear,
        second: Linear,
        activation: Activation,
        router_input: Tensor | None = None,
    ) -> Tensor:
        """For each token, the weighted sum of its experts' MLPs: `first`, then `second`."""

    @abstractmethod
    def multiply(self, x: Tensor, gates: Tensor, activation: Activation | None = None) -> Tensor:
        """x * activation(gates), as [tokens, features], from views of [tokens, heads, size].

        `gates` may have a size of one.
        """

    @abstractmethod
    def scale(self, x: Tensor, factor: float, soft_cap: float | None = None) -> None:
        """Multiplies `x` in place. With a cap, it then becomes cap * tanh(x / cap)."""

    @abstractmethod
    def add(self, hidden: Tensor, update: Tensor) -> None:
        """Add `update` to `hidden` in place."""

    @abstractmethod
    def take_rows(self, x: Tensor, rows: list[int]) -> Tensor:
        """x[rows], for ascending `rows`. The result may share memory with `x`."""

    @abstractmethod
    def log_softmax(self, logits: Tensor) -> Tensor:
        """Log-probabilities of each row of float32 logits."""

    @abstractmethod
    def sample(self, logits: Tensor, draws: list[RowSampling]) -> list[int]:
        """A token for each row of float32 logits, or NO_TOKEN where the largest is not finite.

        Tokens that tie with the last one that a filter keeps are kept too.
        """


@cache  # A graph points into it.
def _ones(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.ones(size, dtype=dtype, device=device)
