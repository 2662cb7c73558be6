"""How a model is divided among ranks. A shard is itself a model, with a smaller spec."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import gcd
from typing import TypeVar

from minivllm.config.engine_config import EngineConfig
from minivllm.errors import InputError
from minivllm.model.layer_spec import RecurrentSpec
from minivllm.model.spec import ModelSpec, partition
from minivllm_kernels.shapes import ceil_div

T = TypeVar("T")

# The MLP is cut at a multiple of the largest of these that fits, to keep quantised groups whole.
MLP_ALIGNMENTS = (128, 64, 32, 16, 8)


@dataclass(frozen=True)
class ParallelLayout:
    tensor: int = 1
    pipeline: int = 1
    expert_parallel: bool = False

    @classmethod
    def of(cls, config: EngineConfig) -> ParallelLayout:
        return cls(
            config.tensor_parallel_size,
            config.pipeline_parallel_size,
            config.enable_expert_parallel,
        )

    @property
    def world_size(self) -> int:
        return self.tensor * self.pipeline

    def shard(self, whole: ModelSpec, rank: int) -> Shard:
        """The ranks of one stage are neighbours, since they talk the most."""
        return Shard(whole, self, stage=rank // self.tensor, tensor_rank=rank % self.tensor)

    def describe(self) -> str:
        sizes = {"tensor": self.tensor, "pipeline": self.pipeline}
        text = " × ".join(f"{name} {size}" for name, size in sizes.items() if size > 1)
        return f"{text} with expert parallelism" if self.expert_parallel else text or "one worker"

    def check(self, spec: ModelSpec) -> None:
        if self.expert_parallel and not spec.experts:
            raise InputError("This model has no experts. Drop --enable-expert-parallel.")
        if self.expert_parallel and self.tensor == 1:
            raise InputError("Experts are spread over tensor ranks. Raise --tensor-parallel-size.")
        if self.tensor > 1 and (part := _cannot_be_cut(spec)):
            raise InputError(
                f"Tensor parallelism cannot divide {part}. Drop --tensor-parallel-size."
            )
        if self.pipeline > 1 and (spec.kv_sources or spec.per_layer_size):
            raise InputError(
                "Layers that share KV or have per-layer embeddings cannot be divided into stages. "
                "Drop --pipeline-parallel-size."
            )
        sizes = self.tensor_sizes(spec)
        if self.tensor not in sizes:
            counts = f"{spec.heads.query} heads and {spec.heads.kv} KV heads"
            if spec.recurrent and spec.recurrent.delta:
                counts += f", {spec.recurrent.delta.key_heads} linear attention key heads"
            if spec.experts and self.expert_parallel:
                counts += f", {spec.experts.count} experts"
            raise InputError(
                f"{counts} do not divide among {self.tensor} ranks. "
                f"Set --tensor-parallel-size to one of: {', '.join(map(str, sizes))}."
            )
        if self.pipeline > spec.num_layers:
            raise InputError(
                f"The model has {spec.num_layers} layers, too few for {self.pipeline} stages. "
                f"Set --pipeline-parallel-size from 1 to {spec.num_layers}."
            )

    def tensor_sizes(self, spec: ModelSpec) -> list[int]:
        """The sizes that divide the query heads, and either divide or replicate the KV heads."""
        if _cannot_be_cut(spec):
            return [1]
        heads = spec.heads
        limit = spec.experts.count if spec.experts and self.expert_parallel else spec.mlp_size
        counts = [heads.query]
        if recurrent := spec.recurrent:
            counts.append(recurrent.delta.key_heads if recurrent.delta else recurrent.channels)
        return [
            size
            for size in range(1, min(heads.query, limit) + 1)
            if gcd(*counts) % size == 0 and (heads.kv % size == 0 or size % heads.kv == 0)
        ]


def _cannot_be_cut(spec: ModelSpec) -> str | None:
    """The first part of a model that tensor parallelism has no slices for."""
    parts = {
        "layers that differ in their heads": spec.own_heads,
        "norms across heads": spec.qk_norm_across_heads,
    }
    return next((name for name, is_present in parts.items() if is_present), None)


@dataclass(frozen=True)
class Shard:
    """Each range says what this rank holds of the whole model."""

    whole: ModelSpec
    layout: ParallelLayout
    stage: int
    tensor_rank: int

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == self.layout.pipeline - 1

    @property
    def layers(self) -> range:
        return partition(self.whole.num_layers, self.layout.pipeline, self.stage)

    @property
    def query_heads(self) -> range:
        return self.cut(self.whole.heads.query)

    @property
    def kv_heads(self) -> range:
        """With fewer KV heads than ranks, several ranks hold the same one."""
        group = self.whole.heads.group
        return range(self.query_heads[0] // group, self.query_heads[-1] // group + 1)

    @property
    def experts(self) -> range:
        count = self.whole.experts.count if self.whole.experts else 1
        if self.layout.expert_parallel:
            return self.cut(count)
        return range(count)

    @property
    def mlp(self) -> range:
        size = self.whole.mlp_size
        return range(size) if self.layout.expert_parallel else self.cut_mlp(size)

    def cut(self, size: int) -> range:
        return partition(size, self.layout.tensor, self.tensor_rank)

    def cut_mlp(self, size: int) -> range:
        num_ranks = self.layout.tensor

        def fits(alignment: int) -> bool:
            num_units, remainder = divmod(size, alignment)
            is_balanced = num_units % num_ranks == 0 or num_units >= 8 * num_ranks
            return is_balanced and not remainder

        alignment = next(filter(fits, MLP_ALIGNMENTS), 1)
        units = self.cut(size // alignment)
        return range(units.start * alignment, units.stop * alignment)

    @property
    def vocabulary(self) -> range:
        """Every rank's is of one size, so the last may reach past the end."""
        size = ceil_div(self.whole.vocab_size, self.layout.tensor)
        return range(self.tensor_rank * size, (self.tensor_rank + 1) * size)

    @property
    def spec(self) -> ModelSpec:
        whole = self.whole
        layers = self.layers
        experts = whole.experts
        if experts:
            held = self.experts
            experts = replace(experts, count=len(held), first=held.start, among=experts.count)
            experts = replace(experts, shared_size=len(self.cut_mlp(experts.shared_size)))
        # One more row, of zeros, is the embedding of the tokens that other ranks hold.
        zero_rows = 1 if self.layout.tensor > 1 else 0
        dense_sizes = {i: len(self.cut_mlp(size)) for i, size in whole.dense_sizes.items()}
        return replace(
            whole,
            vocab_size=len(self.vocabulary) + zero_rows,
            mlp_size=len(self.mlp),
            num_layers=len(layers),
            heads=replace(whole.heads, query=len(self.query_heads), kv=len(self.kv_heads)),
            windows=self._by_local_layer(whole.windows),
            own_ropes=self._by_local_layer(whole.own_ropes),
            own_heads=self._by_local_layer(whole.own_heads),
            dense_sizes=self._by_local_layer(dense_sizes),
            keys_as_values=self._local_layers(whole.keys_as_values),
            recurrent=self._recurrent(whole.recurrent) if whole.recurrent else None,
            experts=experts,
            embeds=self.is_first,
            predicts=self.is_last,
        )

    def _recurrent(self, whole: RecurrentSpec) -> RecurrentSpec:
        num_ranks, delta = self.layout.tensor, whole.delta
        if delta:
            key_heads, value_heads = delta.key_heads // num_ranks, delta.value_heads // num_ranks
            delta = replace(delta, key_heads=key_heads, value_heads=value_heads)
        layers = self._local_layers(whole.layers)
        return replace(whole, layers=layers, channels=whole.channels // num_ranks, delta=delta)

    def _by_local_layer(self, by_layer: Mapping[int, T]) -> dict[int, T]:
        return {i - self.layers.start: value for i, value in by_layer.items() if i in self.layers}

    def _local_layers(self, layers: frozenset[int]) -> frozenset[int]:
        return frozenset(i - self.layers.start for i in layers if i in self.layers)
