"""The kinds of layer, and the matrices that each one has."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from minivllm.cache_spec import CacheSpec, StateSpec
from minivllm_kernels.shapes import DeltaHeads, Heads


@dataclass(frozen=True)
class RopeSpec:
    kind: str
    theta: float
    scaling: Mapping[str, Any]  # The rest of config.json's settings for this kind.
    size: int | None = None  # The features of a head that it turns, if not all.
    interleaved: bool = False  # It turns neighbours together, and not i with i + half.


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    chosen: int  # Experts that each token goes to.
    normalise: bool  # Whether the weights of a token's experts are made to sum to one.
    first: int = 0  # A shard holds `count` experts, from this one on.
    among: int | None = None  # In a shard, the number of experts in the whole model.
    router_bias: bool = False
    groups: int = 1  # A token's experts come from `chosen_groups` of this many.
    chosen_groups: int = 1
    scale: float = 1  # Of the experts' weights.
    shared_size: int = 0  # The size of an MLP that every token goes through as well.


@dataclass(frozen=True)
class LatentSpec:
    """Multi-head latent attention. Keys and values are projections of one cached latent."""

    query_rank: int | None  # Queries may come through a bottleneck too.
    kv_rank: int
    plain_size: int  # The features of a query or a key that RoPE leaves alone.
    rope_size: int
    value_size: int

    @property
    def query_size(self) -> int:
        return self.plain_size + self.rope_size

    @property
    def cached_size(self) -> int:
        return self.kv_rank + self.rope_size


@dataclass(frozen=True)
class RecurrentSpec:
    """A causal convolution: before a gated delta rule, or else between two gates, as in LFM2."""

    layers: frozenset[int]
    channels: int
    taps: int
    delta: DeltaHeads | None = None
    bias: bool = False

    @property
    def conv_floats(self) -> int:
        return (self.taps - 1) * self.channels

    @property
    def state(self) -> StateSpec:
        delta_floats = self.delta.key_size * self.delta.value_width if self.delta else 0
        return StateSpec(self.conv_floats + delta_floats)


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


@dataclass(frozen=True)
class LayerSpec:
    """What may differ from one layer to the next."""

    cache: CacheSpec | StateSpec
    rope: RopeSpec | None
    experts: ExpertsSpec | None
    mlp_size: int
    matrices: Mapping[str, Matrix]  # Those that can be quantised, by their role in the layer.
    absorbed_parameters: int = 0  # Of latent attention's matrices for each head.

    @property
    def parameters(self) -> int:
        return self.absorbed_parameters + sum(matrix.entries for matrix in self.matrices.values())

    @property
    def heads(self) -> Heads | None:
        return self.cache.heads if isinstance(self.cache, CacheSpec) else None
