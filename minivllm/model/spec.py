"""All that the decoder needs to know about a model, and where a checkpoint keeps its weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from minivllm_kernels.shapes import Heads


@dataclass(frozen=True)
class RopeSpec:
    kind: str
    theta: float
    scaling: Mapping[str, Any]  # The rest of config.json's settings for this kind.


@dataclass(frozen=True)
class WeightNames:
    """Module names, without `.weight`. Several names are stacked into one matrix, in order."""

    root: str  # Checkpoints saved with and without their output head differ by this prefix.
    embedding: str
    final_norm: str
    layer: str  # A prefix for the names below, with {} for the layer's number.
    attention_norm: str
    qkv: tuple[str, ...]
    attention_out: str
    mlp_norm: str
    mlp_in: tuple[str, ...]
    mlp_out: str
    head: str = "lm_head"
    position_embedding: str = ""
    query_norm: str = ""
    key_norm: str = ""
    transposed: bool = False  # The layers' matrices are stored as [inputs, outputs].


class Matrix(NamedTuple):
    """One of a layer's products."""

    modules: dict[str, int]  # Those that are stacked into it, with their outputs.
    inputs: int
    has_bias: bool
    gated: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: str
    names: WeightNames
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    heads: Heads
    max_positions: int
    rope: RopeSpec | None  # None for learned position embeddings.
    attention_scale: float
    activation: Literal["silu", "gelu_tanh"]
    gated: bool
    norm_eps: float
    layer_norm: bool = False  # LayerNorm with a bias, in place of RMSNorm.
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    tied: bool = False

    @property
    def matrices(self) -> dict[str, Matrix]:
        """By their place in a layer."""
        names, hidden = self.names, self.hidden_size
        attended, kv = self.heads.query * self.heads.size, self.heads.kv * self.heads.size

        def modules(parts: tuple[str, ...], outputs: list[int]) -> dict[str, int]:
            return dict(zip(parts, outputs if len(parts) > 1 else [sum(outputs)], strict=True))

        mlp_in = modules(names.mlp_in, [self.mlp_size] * (1 + self.gated))
        return {
            "qkv": Matrix(modules(names.qkv, [attended, kv, kv]), hidden, self.qkv_bias),
            "attention_out": Matrix({names.attention_out: hidden}, attended, self.out_bias),
            "mlp_in": Matrix(mlp_in, hidden, self.mlp_bias, self.gated),
            "mlp_out": Matrix({names.mlp_out: hidden}, self.mlp_size, self.mlp_bias),
        }

    @property
    def layer_parameters(self) -> int:
        """Entries in the matrices of all layers."""
        attention = 2 * (self.heads.query + self.heads.kv) * self.heads.size
        return self.num_layers * self.hidden_size * (attention + (2 + self.gated) * self.mlp_size)

    @property
    def parameters(self) -> int:
        """Entries in all matrices. Norms and biases are too small to count."""
        rows = self.vocab_size * (1 if self.tied else 2) + (0 if self.rope else self.max_positions)
        return self.layer_parameters + rows * self.hidden_size

    @property
    def attention_parity(self) -> float:
        """The context at which a token's attention takes as many operations as its matrices."""
        return self.layer_parameters / (2 * self.num_layers * self.heads.query * self.heads.size)

    def block_bytes(self, block_size: int, itemsize: int) -> int:
        """One KV block, over all layers."""
        return self.num_layers * self.heads.block_bytes(block_size, itemsize)
