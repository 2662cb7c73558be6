"""The blocks of one cache group: which of them its layers need, and which they can free."""

from dataclasses import dataclass
from typing import NamedTuple

from minivllm.core.kv.block_pool import BlockPool
from minivllm.core.kv.prefix import Prefix
from minivllm.core.kv.swap import SwapTable
from minivllm.core.request import Request, RequestBlocks
from minivllm.core.step import NULL_BLOCK
from minivllm_kernels.shapes import ceil_div


class Lookup(NamedTuple):
    """The result of looking for one block of a prompt in the prefix cache."""

    prefix: Prefix
    is_hit: bool
    block: int | None  # A hit with no block is in swap.


def look_up(pool: BlockPool, swap: SwapTable, prefix: Prefix) -> Lookup:
    block = pool.find(prefix)
    cached = swap.find(prefix) if block is None else pool.prefix_of(block)
    return Lookup(cached or prefix, cached is not None, block)


def swap_in(pool: BlockPool, swap: SwapTable, hit: Lookup) -> int:
    """The block of a claimed hit. One that is in swap gets a new block, and is copied into it."""
    if hit.block is not None:
        return hit.block
    block = pool.allocate()
    swap.swap_in(hit.prefix, block)
    pool.cache(block, hit.prefix)  # The copy runs before anything in its step is computed.
    return block


@dataclass
class GroupManager:
    index: int
    window: int | None
    block_size: int
    token_budget: int
    prefix_caching: bool
    pool: BlockPool
    swap: SwapTable

    def num_behind_window(self, num_computed_tokens: int) -> int:
        """Blocks that no later token attends to, even if a fork recomputes the last token."""
        if self.window is None:
            return 0
        return max(0, num_computed_tokens - self.window) // self.block_size

    def peak_blocks(self, num_tokens: int) -> int:
        """The most blocks that a request holds at once, on its way through this many tokens."""
        num_blocks = ceil_div(num_tokens, self.block_size)
        if self.window is None:
            return num_blocks
        # The window and one step's tokens may both start in the middle of a block.
        return min(num_blocks, ceil_div(self.window + self.token_budget, self.block_size) + 1)

    def num_new_blocks(self, request: Request, num_tokens: int) -> int:
        """The blocks to add for this many tokens. Under a window, only one step's are taken."""
        if self.window is not None:
            num_tokens = min(num_tokens, request.num_computed_tokens + self.token_budget)
        table = request.blocks[self.index].table
        return max(0, ceil_div(num_tokens, self.block_size) - len(table))

    def must_copy_last(self, request: Request) -> bool:
        """Whether the next token would be written to a block that is shared with a fork."""
        table = request.blocks[self.index].table
        has_space = request.num_computed_tokens < len(table) * self.block_size
        return has_space and self.pool.ref_counts[table[-1]] > 1

    def free_behind_window(self, request: Request) -> bool:
        """Returns whether any block was freed."""
        blocks = request.blocks[self.index]
        num_behind = self.num_behind_window(request.num_computed_tokens)
        if num_behind <= blocks.num_freed:
            return False
        self.pool.release_all(blocks.table[blocks.num_freed : num_behind])
        blocks.table = (NULL_BLOCK,) * num_behind + blocks.table[num_behind:]
        blocks.num_freed = num_behind
        return True

    def cache_full_blocks(self, request: Request) -> None:
        blocks = request.blocks[self.index]
        for index in range(len(blocks.prefixes), request.num_computed_tokens // self.block_size):
            prefix = self.prefix(request, index, blocks.prefixes[-1] if index else None)
            if blocks.table[index] != NULL_BLOCK:
                prefix = self.pool.cache(blocks.table[index], prefix)
            blocks.prefixes.append(prefix)

    def look_up(self, request: Request, max_blocks: int) -> list[Lookup]:
        """Stops at the first miss, unless a window lets later hits do without that block."""
        lookups: list[Lookup] = []
        for index in range(max_blocks):
            prefix = self.prefix(request, index, lookups[-1].prefix if index else None)
            lookup = look_up(self.pool, self.swap, prefix)
            if not lookup.is_hit and self.window is None:
                break
            lookups.append(lookup)
        return lookups

    def find_block(self, request: Request, index: int) -> int | None:
        """A request's block `index`. One that has left the window may still be cached."""
        blocks = request.blocks[self.index]
        if index < blocks.num_freed:
            return self.pool.find(blocks.prefixes[index])
        return blocks.table[index]

    def needed(self, lookups: list[Lookup], num_blocks: int) -> list[Lookup]:
        """Those of the first `num_blocks` that the token after them attends to."""
        return lookups[self.num_behind_window(num_blocks * self.block_size) : num_blocks]

    def take_hits(self, lookups: list[Lookup]) -> RequestBlocks:
        """A new request's table. The caller has claimed the hits, so none is evicted meanwhile."""
        hits = self.needed(lookups, len(lookups))
        table = tuple(swap_in(self.pool, self.swap, hit) for hit in hits)
        num_freed = len(lookups) - len(table)
        prefixes = [lookup.prefix for lookup in lookups]
        return RequestBlocks((NULL_BLOCK,) * num_freed + table, num_freed, prefixes)

    def prefix(self, request: Request, index: int, parent: Prefix | None) -> Prefix:
        """The key of the request's block `index`, given the key of the block before it."""
        if parent is None:
            # Each group's keys have their own root. With prefix caching off, so do each prompt's,
            # and then only a preempted request can find its blocks again.
            scope = () if self.prefix_caching else (request.root_id,)
            parent = Prefix(None, (self.index, *scope))
        return Prefix(parent, request.block_content(index, self.block_size))
