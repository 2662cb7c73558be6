"""What each layer keeps in the KV cache, and how layers share one pool of blocks.

The model declares these specs, the scheduler allocates by them, and the runtime lays memory out
by them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from minivllm_kernels.shapes import Heads, ceil_div, round_up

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

    def spread(self, table: Iterable[int]) -> tuple[tuple[int, ...], ...]:
        """A table for each group, from one of ids below `num_kv_blocks`. None shares a block."""
        num_groups = len(self.groups)
        blocks = [range(num_groups * block, num_groups * (block + 1)) for block in table]
        return tuple(zip(*blocks, strict=True))


def group_layers(specs: Sequence[CacheSpec]) -> tuple[CacheGroup, ...]:
    """Groups layers with equal specs, in groups of about one size, since blocks have one size.

    Ten local layers and two global ones become six groups of two.
    """
    layers_by_spec: dict[CacheSpec, list[int]] = {}
    for layer, spec in enumerate(specs):
        layers_by_spec.setdefault(spec, []).append(layer)
    counts = [len(layers) for layers in layers_by_spec.values()]
    group_size = max(
        size
        for size in range(1, max(counts) + 1)
        if all(round_up(count, size) - count <= MAX_PADDING * count for count in counts)
    )
    groups = []
    for spec, layers in layers_by_spec.items():
        num_groups = ceil_div(len(layers), group_size)
        # Layers are dealt out in turn, so that each pipeline stage has its share of every group.
        groups += [CacheGroup(spec, tuple(layers[i::num_groups])) for i in range(num_groups)]
    return tuple(groups)
