"""All that the decoder needs to know about a model, and where a checkpoint keeps its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from minivllm_kernels.shapes import Activation, Heads


@dataclass(frozen=True)
class RopeSpec:
    kind: str
    theta: float
    scaling: Mapping[str, Any]  # The rest of config.json's settings for this kind.


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    chosen: int  # For each token.
    normalise: bool  # Whether the weights of those chosen are made to sum to one.
    first: int = 0  # In a shard, `count` are held from this one on,
    among: int | None = None  # and the router knows this many.


@dataclass(frozen=True)
class WeightNames:
    """Module names, without `.weight`. Several names are stacked into one matrix, in order."""

    root: str  # The prefix of all but the output head.
    embedding: str
    final_norm: str
    layer: str  # A prefix for the names below, with {} for the layer's number.
    attention_norm: str
    qkv: tuple[str, ...]
    attention_out: str
    mlp_norm: str
    mlp_in: tuple[str, ...]  # With experts, these and mlp_out have {} for the expert's number.
    mlp_out: str
    head: str = "lm_head"
    position_embedding: str = ""
    query_norm: str = ""
    key_norm: str = ""
    router: str = ""
    attention_out_norm: str = ""  # A family that names these two norms what each half adds.
    mlp_out_norm: str = ""
    transposed: bool = False  # The layers' matrices are stored as [inputs, outputs].
    other_roots: tuple[str, ...] = ()  # That other ways of saving give.

    def without_root(self, key: str) -> str:
        root = next((one for one in (self.root, *self.other_roots) if key.startswith(one)), "")
        return key.removeprefix(root)


class Matrix(NamedTuple):
    """One of a layer's products."""

    modules: dict[str, int]  # Those that are stacked into it, with their outputs.
    inputs: int
    has_bias: bool
    gated: bool = False
    experts: int = 1

    @property
    def entries(self) -> int:
        return self.inputs * sum(self.modules.values())


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: str
    names: WeightNames
    vocab_size: int
    hidden_size: int
    mlp_size: int  # Of one expert, if it has them.
    num_layers: int
    heads: Heads
    max_positions: int
    rope: RopeSpec | None  # None for learned position embeddings.
    attention_scale: float
    activation: Activation
    gated: bool
    norm_eps: float
    layer_norm: bool = False  # LayerNorm with a bias, in place of RMSNorm.
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    tied: bool = False
    windows: Mapping[int, int] = field(default_factory=dict)  # By layer: the tokens that each sees.
    own_ropes: Mapping[int, RopeSpec] = field(default_factory=dict)  # By layer, in place of `rope`.
    experts: ExpertsSpec | None = None
    norm_offset: float = 0  # Added to each norm's stored weight.
    embedding_scale: float = 1
    position_offset: int = 0  # Rows of the position table that come before position 0.
    default_len: int | None = None  # The limit on a sequence, if it is not `max_positions`.
    image_token: int | None = None
    fragile_head: bool = False  # Its inputs are so large that rounding it ruins the logits.
    embeds: bool = True  # Of a pipeline's stages, only the first does, and only the last predicts.
    predicts: bool = True

    @property
    def matrices(self) -> dict[str, Matrix]:
        """By their place in a layer."""
        names, hidden = self.names, self.hidden_size
        attended, kv = self.heads.query * self.heads.size, self.heads.kv * self.heads.size
        count = self.experts.count if self.experts else 1

        def modules(parts: tuple[str, ...], outputs: list[int], copies: int = 1) -> dict[str, int]:
            pairs = list(zip(parts, outputs if len(parts) > 1 else [sum(outputs)], strict=True))
            return {name.format(expert): rows for expert in range(copies) for name, rows in pairs}

        mlp_in = modules(names.mlp_in, [self.mlp_size] * (1 + self.gated), count)
        mlp_out = modules((names.mlp_out,), [hidden], count)
        return {
            "qkv": Matrix(modules(names.qkv, [attended, kv, kv]), hidden, self.qkv_bias),
            "attention_out": Matrix({names.attention_out: hidden}, attended, self.out_bias),
            "mlp_in": Matrix(mlp_in, hidden, self.mlp_bias, self.gated, count),
            "mlp_out": Matrix(mlp_out, self.mlp_size, self.mlp_bias, False, count),
        }

    @property
    def window(self) -> int | None:
        """How far back any layer looks; None if some layer sees the whole context."""
        return max(self.windows.values()) if len(self.windows) >= self.num_layers else None

    @property
    def layer_parameters(self) -> int:
        """Entries in the matrices of all layers."""
        return self.num_layers * sum(matrix.entries for matrix in self.matrices.values())

    @property
    def parameters(self) -> int:
        """Entries in all matrices. Norms, routers and biases are too small to count."""
        tables = max(self.embeds, self.predicts) if self.tied else self.embeds + self.predicts
        rows = tables * self.vocab_size + (0 if self.rope else self.embeds * self.max_positions)
        return self.layer_parameters + rows * self.hidden_size

    @property
    def attention_parity(self) -> float:
        """The context at which a token's attention takes as many operations as its matrices."""
        return self.layer_parameters / (2 * self.num_layers * self.heads.query * self.heads.size)

    def block_bytes(self, block_size: int, itemsize: int) -> int:
        """One KV block, over all layers."""
        return self.num_layers * self.heads.block_bytes(block_size, itemsize)
