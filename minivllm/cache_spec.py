"""What each layer keeps in the KV cache, and how layers share one pool of blocks.

The model declares these specs, the scheduler allocates by them, and the runtime lays memory out
by them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from minivllm_kernels.shapes import NO_WINDOW, Heads, ceil_div, round_up

MAX_PADDING = 0.1  # The share of a spec's memory that may be unused, to have fewer groups.


@dataclass(frozen=True)
class CacheSpec:
    """What one layer caches."""

    heads: Heads
    window: int | None = None  # A token attends to this many tokens, itself included.


@dataclass(frozen=True)
class CacheGroup:
    """Layers with equal specs. A request has one block table for each group."""

    spec: CacheSpec
    layers: tuple[int, ...]


@dataclass(frozen=True)
class CacheLayout:
    """A block holds `block_size` tokens for the layers of one group.

    Blocks are all one size, so a block that one group frees can go to any other.
    """

    groups: tuple[CacheGroup, ...]
    block_size: int
    itemsize: int  # Bytes in one element of a key or a value.

    @property
    def layers_per_block(self) -> int:
        return max(len(group.layers) for group in self.groups)

    @property
    def layer_bytes(self) -> int:
        """One layer's part of a block."""
        heads = (group.spec.heads for group in self.groups)
        return max(shape.block_bytes(self.block_size, self.itemsize) for shape in heads)

    @property
    def block_bytes(self) -> int:
        return self.layers_per_block * self.layer_bytes

    @property
    def all_groups_bytes(self) -> int:
        """A block in every group, which is the unit of the `num_kv_blocks` option."""
        return len(self.groups) * self.block_bytes

    @cached_property
    def placements(self) -> list[tuple[int, int]]:
        """For each layer, the index of its group, and of its part of that group's blocks."""
        by_layer = {
            layer: (group_index, part)
            for group_index, group in enumerate(self.groups)
            for part, layer in enumerate(group.layers)
        }
        return [by_layer[layer] for layer in sorted(by_layer)]

    def for_stage(self, layers: range, heads: Heads) -> "CacheLayout":
        """The same groups on a rank that holds only these layers and heads."""
        groups = tuple(
            CacheGroup(
                replace(group.spec, heads=heads),
                tuple(layer - layers.start for layer in group.layers if layer in layers),
            )
            for group in self.groups
        )
        return replace(self, groups=groups)

    def tables_for_groups(self, table: Iterable[int]) -> tuple[tuple[int, ...], ...]:
        """A table for each group, from one of ids below `num_kv_blocks`. No two share a block."""
        num_groups = len(self.groups)
        blocks = [range(num_groups * block, num_groups * (block + 1)) for block in table]
        return tuple(zip(*blocks, strict=True))


def group_layers(stages: Sequence[Sequence[CacheSpec]]) -> tuple[CacheGroup, ...]:
    """Groups layers with equal specs, given the layers of each pipeline stage.

    Blocks have one size, so groups have about one size on every stage. Ten local layers and two
    global ones become six groups of two.
    """
    specs = [spec for stage in stages for spec in stage]
    # Each stage has every group, so the stage with most layers of a spec decides its groups.
    counts = {spec: max(stage.count(spec) for stage in stages) for spec in specs}
    largest_stage = max(map(len, stages))

    def is_compact(group_size: int) -> bool:
        padded = {spec: round_up(count, group_size) for spec, count in counts.items()}
        fits_specs = all(padded[spec] <= (1 + MAX_PADDING) * counts[spec] for spec in counts)
        return fits_specs and sum(padded.values()) <= (1 + MAX_PADDING) * largest_stage

    group_size = next(filter(is_compact, range(max(counts.values()), 0, -1)), None)
    if group_size is None:  # The stages differ too much, so all layers keep what any one needs.
        widest = max(specs, key=lambda spec: spec.window or NO_WINDOW)
        return (CacheGroup(widest, tuple(range(len(specs)))),)

    groups = []
    for spec, count in counts.items():
        layers = [layer for layer in range(len(specs)) if specs[layer] == spec]
        num_groups = ceil_div(count, group_size)
        # Layers are dealt out in turn, so that each stage has its share of every group.
        groups += [CacheGroup(spec, tuple(layers[i::num_groups])) for i in range(num_groups)]
    return tuple(groups)
