"""All that the decoder needs to know about a model, and where a checkpoint keeps its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from minivllm.cache_spec import CacheLayout, CacheSpec, group_layers
from minivllm.config.engine_config import EngineConfig
from minivllm_kernels.shapes import Activation, Heads


def partition(total: int, num_parts: int, index: int) -> range:
    """Part `index` of `range(total)`. The earlier parts take the remainder."""
    size, extra = divmod(total, num_parts)
    return range(index * size + min(index, extra), (index + 1) * size + min(index + 1, extra))


@dataclass(frozen=True)
class RopeSpec:
    kind: str
    theta: float
    scaling: Mapping[str, Any]  # The rest of config.json's settings for this kind.


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    chosen: int  # Experts that each token goes to.
    normalise: bool  # Whether the weights of a token's experts are made to sum to one.
    first: int = 0  # A shard holds `count` experts, from this one on.
    among: int | None = None  # In a shard, the number of experts in the whole model.


@dataclass(frozen=True)
class LayerSpec:
    """What may differ from one layer to the next."""

    cache: CacheSpec
    rope: RopeSpec | None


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
    attention_out_norm: str = ""  # These two norm an update before it joins the residual stream.
    mlp_out_norm: str = ""
    transposed: bool = False  # The layers' matrices are stored as [inputs, outputs].
    other_roots: tuple[str, ...] = ()  # Prefixes that other ways of saving the model use.

    def without_root(self, key: str) -> str:
        roots = (root for root in (self.root, *self.other_roots) if key.startswith(root))
        return key.removeprefix(next(roots, ""))


class Matrix(NamedTuple):
    """The weights of one of a layer's matmuls."""

    modules: dict[str, int]  # The checkpoint's modules that are stacked into it, with their rows.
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
    mlp_size: int  # In a mixture of experts, the size of one expert.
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
    tied: bool = False  # The output head is the embedding matrix.
    windows: Mapping[int, int] = field(default_factory=dict)  # Sliding windows, by layer.
    own_ropes: Mapping[int, RopeSpec] = field(default_factory=dict)  # By layer, in place of `rope`.
    experts: ExpertsSpec | None = None
    norm_offset: float = 0  # It is added to each norm's stored weight.
    embedding_scale: float = 1
    position_offset: int = 0  # Rows of the position table that come before position 0.
    default_len: int | None = None  # The default `max_model_len`, if not `max_positions`.
    scaled_positions: int = 0  # `max_model_len` may pass `max_positions`, up to this.
    image_token: int | None = None
    fragile_head: bool = False  # The head's inputs are so large that quantising it ruins logits.
    embeds: bool = True  # False for every pipeline stage but the first.
    predicts: bool = True  # False for every pipeline stage but the last.

    @cached_property
    def layers(self) -> tuple[LayerSpec, ...]:
        return tuple(
            LayerSpec(CacheSpec(self.heads, self.windows.get(i)), self.own_ropes.get(i, self.rope))
            for i in range(self.num_layers)
        )

    def cache_layout(self, config: EngineConfig, block_size: int, itemsize: int) -> CacheLayout:
        specs = [layer.cache for layer in self.layers]
        if config.draft_model:  # Both models use one block table, so neither may free from it.
            specs = [CacheSpec(self.heads)] * self.num_layers
        num_stages = config.pipeline_parallel_size
        stages = [partition(self.num_layers, num_stages, stage) for stage in range(num_stages)]
        groups = group_layers([specs[layers.start : layers.stop] for layers in stages])
        return CacheLayout(groups, block_size, itemsize)

    def block_bytes(self, block_size: int, itemsize: int) -> int:
        """The keys and values of `block_size` tokens, over all layers."""
        return self.num_layers * self.heads.block_bytes(block_size, itemsize)

    @property
    def matrices(self) -> dict[str, Matrix]:
        """The matrices of one layer, by their role in it."""
        names = self.names
        hidden = self.hidden_size
        query_size = self.heads.query * self.heads.size
        kv_size = self.heads.kv * self.heads.size
        num_experts = self.experts.count if self.experts else 1
        mlp_in_sizes = [self.mlp_size] * (2 if self.gated else 1)
        qkv = _modules(names.qkv, [query_size, kv_size, kv_size])
        mlp_in = _modules(names.mlp_in, mlp_in_sizes, num_experts)
        mlp_out = _modules((names.mlp_out,), [hidden], num_experts)
        return {
            "qkv": Matrix(qkv, hidden, self.qkv_bias),
            "attention_out": Matrix({names.attention_out: hidden}, query_size, self.out_bias),
            "mlp_in": Matrix(mlp_in, hidden, self.mlp_bias, self.gated, num_experts),
            "mlp_out": Matrix(mlp_out, self.mlp_size, self.mlp_bias, experts=num_experts),
        }

    @property
    def layer_parameters(self) -> int:
        """Weights in the matrices of all layers."""
        return self.num_layers * sum(matrix.entries for matrix in self.matrices.values())

    @property
    def parameters(self) -> int:
        """Weights in all matrices. Norms, routers and biases are too small to count."""
        num_tables = int(self.embeds) + int(self.predicts)
        rows = self.vocab_size * (min(num_tables, 1) if self.tied else num_tables)
        if self.embeds and not self.rope:
            rows += self.max_positions
        return self.layer_parameters + rows * self.hidden_size

    @property
    def attention_parity(self) -> float:
        """The context length at which a token's attention takes as many FLOPs as its matmuls."""
        return self.layer_parameters / (2 * self.num_layers * self.heads.query * self.heads.size)


def _modules(names: tuple[str, ...], sizes: list[int], num_experts: int = 1) -> dict[str, int]:
    """Each module's rows. A checkpoint has either a module for each size, or one for all."""
    rows = sizes if len(names) > 1 else [sum(sizes)]
    return {
        name.format(expert): size
        for expert in range(num_experts)
        for name, size in zip(names, rows, strict=True)
    }
