"""How a model is divided among ranks. A shard is itself a model, with a smaller spec."""

from __future__ import annotations

from dataclasses import dataclass, replace

from minivllm.config.engine_config import EngineConfig
from minivllm.errors import InputError
from minivllm.model.spec import ModelSpec
from minivllm_kernels.shapes import Heads, ceil_div

MLP_UNITS = (128, 64, 32, 16, 8, 1)  # Cuts fall on the largest that fits, to keep groups whole.


def share(total: int, parts: int, index: int) -> range:
    """Earlier parts take any that are left over."""
    size, extra = divmod(total, parts)
    return range(index * size + min(index, extra), (index + 1) * size + min(index + 1, extra))


@dataclass(frozen=True)
class Layout:
    tensor: int = 1
    pipeline: int = 1
    spreads_experts: bool = False

    @classmethod
    def of(cls, config: EngineConfig) -> Layout:
        return cls(
            config.tensor_parallel_size,
            config.pipeline_parallel_size,
            config.enable_expert_parallel,
        )

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline

    def shard(self, whole: ModelSpec, rank: int) -> Shard:
        """Ranks of one stage are neighbours, since they talk the most."""
        return Shard(whole, self, *divmod(rank, self.tensor))

    def describe(self) -> str:
        sizes = {"tensor": self.tensor, "pipeline": self.pipeline}
        words = " × ".join(f"{name} {size}" for name, size in sizes.items() if size > 1)
        return (words or "one worker") + " with experts spread" * self.spreads_experts

    def check(self, spec: ModelSpec) -> None:
        if self.spreads_experts and not spec.experts:
            raise InputError("This model has no experts. Drop --enable-expert-parallel.")
        if self.spreads_experts and self.tensor == 1:
            raise InputError("Experts are spread over tensor ranks. Raise --tensor-parallel-size.")
        if self.tensor not in (sizes := self.tensor_sizes(spec)):
            experts = (
                f", {spec.experts.count} experts" if spec.experts and self.spreads_experts else ""
            )
            raise InputError(
                f"{spec.heads.query} heads and {spec.heads.kv} KV heads{experts} do not divide "
                f"among {self.tensor} ranks. Set --tensor-parallel-size to one of: "
                f"{', '.join(map(str, sizes))}."
            )
        if self.pipeline > spec.num_layers:
            raise InputError(
                f"The model has {spec.num_layers} layers, too few for {self.pipeline} stages. "
                f"Set --pipeline-parallel-size from 1 to {spec.num_layers}."
            )

    def tensor_sizes(self, spec: ModelSpec) -> list[int]:
        heads = spec.heads
        most = spec.experts.count if spec.experts and self.spreads_experts else spec.mlp_size
        sizes = range(1, min(heads.query, most) + 1)
        return [n for n in sizes if heads.query % n == 0 and not (heads.kv % n and n % heads.kv)]


@dataclass(frozen=True)
class Shard:
    """Each range is what this rank holds of the whole model's."""

    whole: ModelSpec
    layout: Layout
    stage: int
    part: int

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == self.layout.pipeline - 1

    @property
    def layers(self) -> range:
        return share(self.whole.num_layers, self.layout.pipeline, self.stage)

    @property
    def query_heads(self) -> range:
        return share(self.whole.heads.query, self.layout.tensor, self.part)

    @property
    def kv_heads(self) -> range:
        """With fewer of them than ranks, several ranks hold the same one."""
        group, queries = self.whole.heads.group, self.query_heads
        return range(queries[0] // group, queries[-1] // group + 1)

    @property
    def experts(self) -> range:
        count = self.whole.experts.count if self.whole.experts else 1
        return (
            share(count, self.layout.tensor, self.part)
            if self.layout.spreads_experts
            else range(count)
        )

    @property
    def mlp(self) -> range:
        size, parts = self.whole.mlp_size, self.layout.tensor
        if self.layout.spreads_experts:
            return range(size)
        unit = next(
            one
            for one in MLP_UNITS
            if one == 1
            or (size % one == 0 and (size // one % parts == 0 or size >= 8 * parts * one))
        )
        units = share(size // unit, parts, self.part)
        return range(units.start * unit, units.stop * unit)

    @property
    def vocabulary(self) -> range:
        """Of equal size on every rank, so the last may reach past the end."""
        size = ceil_div(self.whole.vocab_size, self.layout.tensor)
        return range(self.part * size, (self.part + 1) * size)

    @property
    def spec(self) -> ModelSpec:
        whole, layers = self.whole, self.layers
        held = whole.experts and replace(
            whole.experts, count=len(self.experts), first=self.experts[0], among=whole.experts.count
        )
        return replace(
            whole,
            # One more row, of zeros, is the embedding of tokens that other ranks hold.
            vocab_size=len(self.vocabulary) + (self.layout.tensor > 1),
            mlp_size=len(self.mlp),
            num_layers=len(layers),
            heads=Heads(len(self.query_heads), len(self.kv_heads), whole.heads.size),
            windows={i - layers[0]: size for i, size in whole.windows.items() if i in layers},
            own_ropes={i - layers[0]: rope for i, rope in whole.own_ropes.items() if i in layers},
            experts=held,
            embeds=self.is_first,
            predicts=self.is_last,
        )
