"""What each layer keeps in the KV cache, and how layers share one pool of blocks.

The model declares these specs, the scheduler allocates by them, and the runtime lays memory out
by them.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from minivllm_kernels.shapes import NO_WINDOW, Heads, ceil_div, round_up

MAX_PADDING = 0.1  # The share of a spec's memory that may be unused, to have fewer groups.


@dataclass(frozen=True)
class CacheSpec:
    """What one attention layer caches."""

    heads: Heads
    window: int | None = None  # A token attends to this many tokens, itself included.


@dataclass(frozen=True)
class StateSpec:
    """What one recurrent layer keeps of a sequence, whatever its length. It is float32."""

    floats: int

    @property
    def nbytes(self) -> int:
        return 4 * self.floats


@dataclass(frozen=True)
class CacheGroup:
    """Layers with equal specs. A request has one block table for each group."""

    spec: CacheSpec
    layers: tuple[int, ...]


@dataclass(frozen=True)
class StateGroup:
    """The recurrent layers. One state of them all is cut into pages, and fills several blocks."""

    spec: StateSpec
    layers: tuple[int, ...]
    num_blocks: int = 0  # Of one state, on the pipeline stage that needs most.


class Placement(NamedTuple):
    """Where a layer's cache is."""

    group: int  # The recurrent layers come after the last group.
    part: int  # Of each block.
    offset: int  # In bytes within the part. For a recurrent layer, in blocks within a state.


@dataclass(frozen=True)
class CacheLayout:
    """A block holds `block_size` tokens for the layers of one group, or a piece of a state.

    Blocks are all one size, so a block that one group frees can go to any other. A block has parts
    of one size too, which each hold the widest layer, or several narrower ones.
    """

    groups: tuple[CacheGroup, ...]
    block_size: int
    itemsize: int  # Bytes in one element of a key or a value.
    states: StateGroup | None = None
    kv_sources: Mapping[int, int] = field(default_factory=dict)  # Whose cache a layer reads.
    own_heads: Mapping[int, Heads] = field(default_factory=dict)  # In place of the group's.

    @property
    def widest_heads(self) -> Heads:
        return max((group.spec.heads for group in self.groups), key=self.layer_bytes)

    def layer_bytes(self, heads: Heads) -> int:
        return heads.block_bytes(self.block_size, self.itemsize)

    @cached_property
    def part_bytes(self) -> int:
        return self.layer_bytes(self.widest_heads)

    @cached_property
    def parts_per_block(self) -> int:
        parts = (ceil_div(len(group.layers), self._layers_per_part(group)) for group in self.groups)
        return max(1, *parts)

    @property
    def block_bytes(self) -> int:
        return self.parts_per_block * self.part_bytes

    @property
    def all_groups_bytes(self) -> int:
        """A block in every group, which is the unit of the `num_kv_blocks` option."""
        return len(self.groups) * self.block_bytes

    @property
    def blocks_per_state(self) -> int:
        return self.states.num_blocks if self.states else 0

    @property
    def tokens_per_state(self) -> int:
        """The tokens whose KV would take as much of the pool as one state."""
        return ceil_div(self.blocks_per_state * self.block_size, len(self.groups))

    @cached_property
    def placements(self) -> list[Placement]:
        """One for each layer."""
        by_layer = {}
        for index, group in enumerate(self.groups):
            for position, layer in enumerate(group.layers):
                part, place = divmod(position, self._layers_per_part(group))
                by_layer[layer] = Placement(index, part, place * self.layer_bytes(group.spec.heads))
        for position, layer in enumerate(self.states.layers if self.states else ()):
            place, part = divmod(position, self.parts_per_block)
            by_layer[layer] = Placement(len(self.groups), part, place * self._pages_per_layer)
        by_layer |= {layer: by_layer[source] for layer, source in self.kv_sources.items()}
        return [by_layer[layer] for layer in sorted(by_layer)]

    def with_states(self, states: StateGroup, stages: Sequence[range]) -> "CacheLayout":
        layout = replace(self, states=states)
        num_blocks = max(layout.for_stage(stage)._own_state_blocks for stage in stages)
        return replace(self, states=replace(states, num_blocks=num_blocks))

    def for_stage(
        self, layers: range, heads: Heads | None = None, state: StateSpec | None = None
    ) -> "CacheLayout":
        """The same groups on a rank that holds only these layers, and perhaps a share of each."""

        def local(among: Iterable[int]) -> tuple[int, ...]:
            return tuple(layer - layers.start for layer in among if layer in layers)

        heads = None if self.own_heads else heads  # Layers that differ in heads are never cut.
        groups = tuple(
            CacheGroup(replace(group.spec, heads=heads or group.spec.heads), local(group.layers))
            for group in self.groups
        )
        states = self.states and replace(
            self.states, spec=state or self.states.spec, layers=local(self.states.layers)
        )
        own_heads = {i - layers.start: own for i, own in self.own_heads.items() if i in layers}
        return replace(self, groups=groups, states=states, own_heads=own_heads)

    def tables_for_groups(self, table: Iterable[int]) -> tuple[tuple[int, ...], ...]:
        """A table for each group, from one of ids below `num_kv_blocks`. No two share a block."""
        num_groups = len(self.groups)
        blocks = [range(num_groups * block, num_groups * (block + 1)) for block in table]
        return tuple(zip(*blocks, strict=True))

    def _layers_per_part(self, group: CacheGroup) -> int:
        return self.part_bytes // self.layer_bytes(group.spec.heads)

    @property
    def _pages_per_layer(self) -> int:
        return ceil_div(self.states.spec.nbytes, self.part_bytes) if self.states else 0

    @property
    def _own_state_blocks(self) -> int:
        num_layers = len(self.states.layers) if self.states else 0
        return ceil_div(num_layers, self.parts_per_block) * self._pages_per_layer


def group_layers(
    stages: Sequence[Sequence[CacheSpec | None]],
    layer_bytes: Callable[[Heads], int] = lambda heads: heads.kv * heads.size,
) -> tuple[CacheGroup, ...]:
    """Groups layers with equal specs, given those of each pipeline stage. None caches no tokens.

    Blocks have one size, so groups have about one size on every stage. Ten local layers and two
    global ones become six groups of two.
    """
    by_layer = dict(enumerate(spec for stage in stages for spec in stage))
    specs = {layer: spec for layer, spec in by_layer.items() if spec}
    widest = max((spec.heads for spec in specs.values()), key=layer_bytes)

    def num_parts(stage: Sequence[CacheSpec | None], spec: CacheSpec) -> int:
        return ceil_div(stage.count(spec), layer_bytes(widest) // layer_bytes(spec.heads))

    # Each stage has every group, so the stage with most layers of a spec decides its groups.
    counts = {spec: max(num_parts(stage, spec) for stage in stages) for spec in specs.values()}
    largest_stage = max(sum(num_parts(stage, spec) for spec in counts) for stage in stages)

    def is_compact(group_size: int) -> bool:
        padded = {spec: round_up(count, group_size) for spec, count in counts.items()}
        fits_specs = all(padded[spec] <= (1 + MAX_PADDING) * counts[spec] for spec in counts)
        return fits_specs and sum(padded.values()) <= (1 + MAX_PADDING) * largest_stage

    group_size = next(filter(is_compact, range(max(counts.values()), 0, -1)), None)
    if group_size is None:  # The stages differ too much, so all layers keep what any one needs.
        window = max((spec.window for spec in counts), key=lambda window: window or NO_WINDOW)
        return (CacheGroup(CacheSpec(widest, window), tuple(specs)),)

    groups = []
    for spec, count in counts.items():
        layers = [layer for layer in specs if specs[layer] == spec]
        num_groups = ceil_div(count, group_size)
        # Layers are dealt out in turn, so that each stage has its share of every group.
        groups += [CacheGroup(spec, tuple(layers[i::num_groups])) for i in range(num_groups)]
    return tuple(groups)
