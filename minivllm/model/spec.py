"""All that the decoder needs to know about a model, and where a checkpoint keeps its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from minivllm.cache_spec import (
    CacheGroup,
    CacheLayout,
    CacheSpec,
    StateGroup,
    StateSpec,
    group_layers,
)
from minivllm.config.engine_config import EngineConfig
from minivllm.model import matrices
from minivllm.model.layer_spec import ExpertsSpec as ExpertsSpec
from minivllm.model.layer_spec import LatentSpec, LayerSpec, RecurrentSpec
from minivllm.model.layer_spec import RopeSpec as RopeSpec
from minivllm_kernels.shapes import Activation, Heads

PoolingMode = Literal["cls", "mean", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def partition(total: int, num_parts: int, index: int) -> range:
    """Part `index` of `range(total)`. The earlier parts take the remainder."""
    size, extra = divmod(total, num_parts)
    return range(index * size + min(index, extra), (index + 1) * size + min(index + 1, extra))


@dataclass(frozen=True)
class WeightNames:
    """Module names, without `.weight`. Several names are stacked into one matrix, in order.

    A layer does without a norm, a gate or a scale whose name is empty.
    """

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
    project_in: str = ""  # These two lead from and to a narrower embedding.
    project_out: str = ""
    sinks: str = ""  # A tensor, as are `output_scale` and the others that say so.
    output_scale: str = ""

    # Encoders.
    type_embedding: str = ""
    embedding_norm: str = ""
    pooler: str = ""  # A cross-encoder's dense layer, before its head.

    # Mixtures of experts.
    dense_in: tuple[str, ...] = ()  # These two name the MLP of a layer that has no experts.
    dense_out: str = ""
    shared_in: tuple[str, ...] = ()
    shared_out: str = ""
    shared_gate: str = ""
    shared_out_norm: str = ""
    choice_bias: str = ""  # A tensor. With it, the router's scores are sigmoids.
    expert_scales: str = ""  # A tensor.
    router_norm: str = ""  # A tensor. With it, the experts have these two norms of their own.
    experts_norm: str = ""
    experts_out_norm: str = ""
    interleaved_experts: bool = False  # See loader/fused_experts.py.

    # Latent attention. `query_norm` and `key_norm` follow the two that lead down.
    query_down: str = ""
    query_up: str = ""
    kv_down: str = ""
    kv_up: str = ""

    # Recurrent layers.
    recurrent_in: tuple[str, ...] = ()
    recurrent_out: str = ""
    conv: str = ""
    delta_gates: tuple[str, ...] = ()
    delta_norm: str = ""
    decay_log_rates: str = ""  # Both are tensors.
    decay_biases: str = ""

    # Per-layer embeddings. The first three belong to the model, and the others to each layer.
    per_layer_embedding: str = ""
    per_layer_projection: str = ""
    per_layer_norm: str = ""
    per_layer_in: str = ""
    per_layer_out: str = ""
    per_layer_out_norm: str = ""

    def without_root(self, key: str) -> str:
        roots = (root for root in (self.root, *self.other_roots) if key.startswith(root))
        # The first BERT checkpoints have TensorFlow's names for a norm's parameters.
        key = key.replace("LayerNorm.gamma", "LayerNorm.weight")
        key = key.replace("LayerNorm.beta", "LayerNorm.bias")
        return key.removeprefix(max(roots, key=len, default=""))

    def is_text(self, name: str) -> bool:
        """Whether a weight is the language model's, and not a vision or audio tower's."""
        return name.partition(".")[0] in (
            *(self.layer.partition(".")[0], self.embedding, self.position_embedding),
            *(self.final_norm, self.head, self.project_in, self.project_out),
            *(self.per_layer_embedding, self.per_layer_projection, self.per_layer_norm),
        )


@dataclass(frozen=True)
class PoolingSpec:
    """How a text's hidden states become an embedding, or a pair's become a score."""

    mode: PoolingMode
    normalise: bool = False
    dimensions: int | None = None  # Embeddings are cut to this by default.
    lower_case: bool = False
    cross_encoder: bool = False  # A head turns the pooled state into a score.
    sigmoid: bool = False  # Of that score.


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
    own_ropes: Mapping[int, RopeSpec | None] = field(default_factory=dict)  # In place of `rope`.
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
    embedding_size: int | None = None  # If it is not `hidden_size`.
    post_norm: bool = False  # The two norms follow their residual sums, and there is no final one.
    qk_norm_across_heads: bool = False
    value_norm: bool = False  # An RMSNorm with no weight.
    attention_gates: bool = False  # Each query head comes with a sigmoid gate for its output.
    residual_scale: float = 1  # Of each update to the residual stream.
    logit_scale: float = 1
    logit_soft_cap: float | None = None
    per_layer_size: int = 0  # Of the embedding that each layer has of a token.
    latent: LatentSpec | None = None
    recurrent: RecurrentSpec | None = None
    own_heads: Mapping[int, Heads] = field(default_factory=dict)  # By layer, in place of `heads`.
    dense_sizes: Mapping[int, int] = field(default_factory=dict)  # Plain MLPs of their own sizes.
    kv_sources: Mapping[int, int] = field(default_factory=dict)  # Whose cache a layer reads.
    keys_as_values: frozenset[int] = frozenset()  # Layers that have no projection for values.
    causal: bool = True  # False for an encoder.
    token_types: int = 0
    pooling: PoolingSpec | None = None  # Set if the model gives embeddings or scores, not tokens.

    @property
    def needs_whole_text(self) -> bool:
        """Whether a text must run in one step, with no chunks and no cached prefix."""
        return not self.causal or bool(self.pooling and self.pooling.mode != "lasttoken")

    @cached_property
    def layers(self) -> tuple[LayerSpec, ...]:
        return tuple(map(self._layer, range(self.num_layers)))

    def _layer(self, index: int) -> LayerSpec:
        heads = self.own_heads.get(index, self.heads)
        cache: CacheSpec | StateSpec = CacheSpec(heads, self.windows.get(index))
        rope = self.own_ropes.get(index, self.rope)
        absorbed = 0
        if self.recurrent and index in self.recurrent.layers:
            cache, rope = self.recurrent.state, None
            by_role = matrices.of_recurrent(self, self.recurrent)
        elif latent := self.latent:
            by_role = matrices.of_latent_attention(self, latent)
            absorbed = heads.query * heads.size * (latent.query_size + latent.value_size)
        else:
            projections = 1 if index in self.kv_sources else 3 - (index in self.keys_as_values)
            by_role = matrices.of_attention(self, heads, projections)

        names = self.names
        experts = None if index in self.dense_sizes else self.experts
        size = self.dense_sizes.get(index, self.mlp_size)
        if self.experts and not experts:
            by_role |= matrices.of_mlp(self, "mlp", names.dense_in, names.dense_out, size)
        else:
            count = experts.count if experts else 1
            by_role |= matrices.of_mlp(self, "mlp", names.mlp_in, names.mlp_out, size, count)
        if experts and (shared := experts.shared_size):
            by_role |= matrices.of_mlp(self, "shared", names.shared_in, names.shared_out, shared)
        if self.per_layer_size:
            by_role |= matrices.of_per_layer_input(self)
        return LayerSpec(cache, rope, experts, size, by_role, absorbed)

    @cached_property
    def attention_layers(self) -> dict[int, CacheSpec]:
        """What each layer attends to, in its own cache or another's. Recurrent ones have none."""
        caches = enumerate(layer.cache for layer in self.layers)
        return {index: cache for index, cache in caches if isinstance(cache, CacheSpec)}

    @cached_property
    def cached_layers(self) -> dict[int, CacheSpec]:
        """The attention layers that have a cache of their own."""
        return {i: cache for i, cache in self.attention_layers.items() if i not in self.kv_sources}

    def cache_layout(self, config: EngineConfig, block_size: int, itemsize: int) -> CacheLayout:
        def layer_bytes(heads: Heads) -> int:
            return heads.block_bytes(block_size, itemsize)

        specs = self.cached_layers
        num_stages = config.pipeline_parallel_size
        stages = [partition(self.num_layers, num_stages, stage) for stage in range(num_stages)]
        # With a draft model, both use one block table, so neither may free from it. A model with
        # no attention needs a table too, since states take their keys from its blocks.
        if config.draft_model or not specs:
            widest = max([self.heads, *self.own_heads.values()], key=layer_bytes)
            groups: tuple[CacheGroup, ...] = (CacheGroup(CacheSpec(widest), tuple(specs)),)
        else:
            groups = group_layers([list(map(specs.get, stage)) for stage in stages], layer_bytes)
        own_heads = {i: cache.heads for i, cache in self.attention_layers.items() if self.own_heads}
        layout = CacheLayout(groups, block_size, itemsize, None, self.kv_sources, own_heads)
        if not self.recurrent:
            return layout
        states = StateGroup(self.recurrent.state, tuple(sorted(self.recurrent.layers)))
        return layout.with_states(states, stages)

    def block_bytes(self, block_size: int, itemsize: int) -> int:
        """The keys and values of `block_size` tokens, over all layers."""
        caches = self.cached_layers.values()
        return sum(cache.heads.block_bytes(block_size, itemsize) for cache in caches)

    @property
    def state_bytes(self) -> int:
        """One sequence's state, over all recurrent layers."""
        return len(self.recurrent.layers) * self.recurrent.state.nbytes if self.recurrent else 0

    @property
    def embedding_width(self) -> int:
        return self.embedding_size or self.hidden_size

    @cached_property
    def layer_parameters(self) -> int:
        """Weights in the matrices of all layers."""
        return sum(layer.parameters for layer in self.layers)

    @property
    def parameters(self) -> int:
        """Weights in all matrices. Norms, routers and biases are too small to count."""
        num_tables = int(self.embeds) + int(self.predicts and not self.pooling)
        rows = self.vocab_size * (min(num_tables, 1) if self.tied else num_tables)
        positions = self.max_positions if self.embeds and not self.rope else 0
        projections = 2 * (self.embedding_size or 0)
        tables = rows * self.embedding_width + (positions + projections) * self.hidden_size
        per_layer = self.num_layers * self.per_layer_size * (self.vocab_size + self.hidden_size)
        return self.layer_parameters + tables + per_layer

    @property
    def attention_parity(self) -> float:
        """The context length at which a token's attention takes as many FLOPs as its matmuls."""
        width = sum(
            cache.heads.query * cache.heads.size for cache in self.attention_layers.values()
        )
        return self.layer_parameters / (2 * max(1, width))
