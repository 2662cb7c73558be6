"""Gives each request the blocks for its tokens: new, cached, swapped, or shared with a fork.

A request has a block table in each cache group, and blocks for its states if the model has
recurrent layers. All draw on one pool. Each operation here succeeds for all, or changes none.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from minivllm.core.kv.block_pool import BlockPool
from minivllm.core.kv.eviction import EvictionPolicy, LRUPolicy
from minivllm.core.kv.group import GroupManager, Lookup
from minivllm.core.kv.states import IntervalStates, StateManager
from minivllm.core.kv.swap import SwapTable
from minivllm.core.request import Request, RequestBlocks
from minivllm.core.step import NULL_BLOCK, BlockTransfers
from minivllm_kernels.shapes import ceil_div, round_up

MAX_TOKENS = 2**31 - 1  # A position is an int32.


@dataclass
class KVCacheManager:
    num_blocks: int
    block_size: int
    prefix_caching: bool = True
    eviction_class: type[EvictionPolicy] = LRUPolicy
    num_swap_blocks: int = 0
    windows: Sequence[int | None] = (None,)  # The sliding window of each cache group.
    token_budget: int = 0  # The most tokens in a step, which a window must leave room for.
    attention_parity: float = 4096  # The context length at which attention doubles a token's cost.
    blocks_per_state: int = 0
    state_interval: int = 256  # The tokens between cached states, before rounding to blocks.

    def __post_init__(self) -> None:
        self.reset()
        # The longest request that the pool can hold. If every group has a window, any can fit.
        lengths = range(1, MAX_TOKENS)
        self.capacity = bisect_right(lengths, self.num_blocks, key=self.peak_blocks)

    def reset(self) -> None:
        self.swap = SwapTable(self.num_swap_blocks)
        self.pool = BlockPool(self.eviction_class(self.num_blocks), on_evict=self.swap.swap_out)
        shared = self.block_size, self.token_budget, self.prefix_caching, self.pool, self.swap
        self.groups = [GroupManager(i, window, *shared) for i, window in enumerate(self.windows)]
        self._windowed_groups = [group for group in self.groups if group.window]
        self.states = None
        self._caches_blocks = self.prefix_caching
        if self.blocks_per_state:
            # A state cannot be saved once it is passed, so swap needs them cached all along.
            self._caches_blocks = self.prefix_caching or self.num_swap_blocks > 0
            interval = round_up(self.state_interval, self.block_size)
            sizes = self.blocks_per_state, self.block_size, interval
            kept = IntervalStates(self.num_blocks + self.num_swap_blocks, self.blocks_per_state)
            self.states = StateManager(*sizes, self._caches_blocks, self.pool, self.swap, kept)
        # By target. A preempted request's target may be given out again, and the last copy wins.
        self._copy_sources: dict[int, int] = {}

    def blocks_for(self, num_tokens: int) -> int:
        return ceil_div(num_tokens, self.block_size)

    def peak_blocks(self, num_tokens: int) -> int:
        for_states = self.states.peak_blocks if self.states else 0
        return for_states + sum(group.peak_blocks(num_tokens) for group in self.groups)

    def admit(self, request: Request) -> bool:
        """Gives a waiting request its cached prefix and new blocks, if all its tokens will fit.

        Were prompts admitted chunk by chunk, two long ones could keep preempting each other.
        """
        cached = self.find_cached_prefix(request)
        num_cached_blocks = len(cached[0])
        state_hits = self._find_state(cached[0], num_cached_blocks) or []
        hits = [*state_hits]
        num_required = len(state_hits) + self.blocks_per_state
        for group, lookups in zip(self.groups, cached, strict=True):
            needed = group.needed(lookups, num_cached_blocks)
            num_skipped_tokens = (num_cached_blocks - len(needed)) * self.block_size
            num_required += group.peak_blocks(len(request.tokens) - num_skipped_tokens)
            hits += needed
        num_already_held = sum(hit.block in self.pool.ref_counts for hit in hits)
        if num_required - num_already_held > self.pool.num_free:
            return False

        # Allocating evicts, so every hit is claimed before any block is allocated.
        for hit in hits:
            if request.scheduled_time is None:  # A preempted request's own blocks do not count.
                hit.prefix.num_hits += 1
            if hit.block is None:
                self.swap.pin(hit.prefix)
            else:
                self.pool.hold(hit.block)
        request.blocks = [group.take_hits(cached[group.index]) for group in self.groups]
        request.num_computed_tokens = num_cached_blocks * self.block_size
        if self.states:
            request.states = self.states.take_hits(state_hits, request.num_computed_tokens)
        return self.allocate_slots(request)

    def allocate_slots(self, request: Request, num_draft_tokens: int = 0) -> bool:
        """Gives a request unshared blocks for the tokens that it has yet to compute."""
        num_tokens = len(request.tokens) + num_draft_tokens
        num_new = [group.num_new_blocks(request, num_tokens) for group in self.groups]
        shared = [request.blocks[g.index] for g in self.groups if g.must_copy_last(request)]
        for_states = 0
        if self.states:
            self._settle_states(self.states, request)
            for_states = self.states.num_required(request, num_draft_tokens)
        if sum(num_new) + len(shared) + for_states > self.pool.num_free:
            return False
        for blocks in shared:  # Copy on write.
            copy = self.pool.allocate()
            self._copy_sources[copy] = blocks.table[-1]
            self.pool.release(blocks.table[-1])
            blocks.table = (*blocks.table[:-1], copy)
        for blocks, count in zip(request.blocks, num_new, strict=True):
            blocks.table += tuple(self.pool.allocate() for _ in range(count))
        request.block_tables = tuple(blocks.table for blocks in request.blocks)
        request.num_slots = self.block_size * min(map(len, request.block_tables))
        if self.states:  # Each step saves other states, so these are good for the next one only.
            request.num_slots = min(num_tokens, request.num_computed_tokens + self.token_budget)
            self.states.allocate(request, end=request.num_slots)
        return True

    def blocks_to_draft(self, num_draft_tokens: int) -> int:
        for_states = num_draft_tokens * self.blocks_per_state
        return for_states + len(self.groups) * self.blocks_for(num_draft_tokens)

    def cache_full_blocks(self, request: Request) -> None:
        """Makes the request's full blocks findable, now that their KV is computed."""
        num_full_blocks = request.num_computed_tokens // self.block_size
        if self._caches_blocks and num_full_blocks > len(request.blocks[0].prefixes):
            for group in self.groups:
                group.cache_full_blocks(request)
            if self.states:
                self.states.cache(request)
        if self.states:
            request.num_slots = 0

    def free_behind_windows(self, request: Request) -> None:
        for group in self._windowed_groups:
            if group.free_behind_window(request):
                request.block_tables = tuple(blocks.table for blocks in request.blocks)

    def fork(self, parent: Request, child: Request) -> bool:
        """Shares the parent's blocks, if it can, with a child whose last token may differ."""
        if not parent.blocks:
            return False
        num_shared = min(parent.num_computed_tokens, len(child.tokens) - 1)
        if self.states:
            child.states = self.states.fork(parent, num_shared)
            if child.states is None:
                return False
        child.num_computed_tokens = num_shared
        for blocks in parent.blocks:
            table = blocks.table[: self.blocks_for(num_shared)]
            prefixes = blocks.prefixes[: num_shared // self.block_size]
            child.blocks.append(RequestBlocks(table, blocks.num_freed, prefixes))
            for block in child.blocks[-1].held:
                self.pool.hold(block)
        parent.num_slots = 0  # The parent's last block may now need a copy too.
        return True

    def preempt(self, request: Request) -> None:
        """The blocks stay cached, and are swapped out only if their space is taken."""
        if self.num_swap_blocks:
            for group in self.groups:
                group.cache_full_blocks(request)
        self.free(request)

    def free(self, request: Request) -> None:
        """The blocks can be reused even if a step is in flight, since plans run in order."""
        recompute_cost = 1 + request.num_computed_tokens / (2 * self.attention_parity)
        tables = [blocks.table for blocks in request.blocks]
        by_position = zip_longest(*tables, fillvalue=NULL_BLOCK)
        # The last blocks go first, so that a prefix is evicted from its end.
        for position in reversed(list(by_position)):
            for block in position:
                if block != NULL_BLOCK:
                    self.pool.release(block, recompute_cost)
        if self.states:
            self.states.free(request, recompute_cost)
        request.blocks = []
        request.num_slots = 0
        request.num_computed_tokens = 0
        request.draft_state.num_computed_tokens = 0
        request.draft_tokens = ()
        request.in_flight = None

    def max_cached_blocks(self, request: Request) -> int:
        """Logits are not cached, so a token whose logits are needed is always recomputed."""
        num_reusable = len(request.tokens) - 1
        wants_logprobs = request.params.prompt_logprobs is not None
        if wants_logprobs and request.num_prompt_logprobs < request.num_prompt - 1:
            num_reusable = request.num_prompt_logprobs
        return num_reusable // self.block_size

    def find_cached_prefix(self, request: Request) -> list[list[Lookup]]:
        """For each group, the blocks of the longest prefix that all groups can continue from."""
        num_blocks = self.max_cached_blocks(request)
        cached = []
        for group in self.groups:
            cached.append(group.look_up(request, num_blocks))
            num_blocks = len(cached[-1])
        # Shorten the prefix until it has a state, and every group has the blocks in its window.
        while self._find_state(cached[0], num_blocks) is None or not all(
            lookup.is_hit
            for group in self.groups
            for lookup in reversed(group.needed(cached[group.index], num_blocks))
        ):
            num_blocks -= 1
        return [lookups[:num_blocks] for lookups in cached]

    def _find_state(self, lookups: list[Lookup], num_blocks: int) -> list[Lookup] | None:
        """The blocks of the state after this many of a prompt's, or None if it is not cached."""
        if not (self.states and num_blocks):
            return []
        return self.states.look_up(lookups[num_blocks - 1].prefix)

    def _settle_states(self, states: StateManager, request: Request) -> None:
        self.cache_full_blocks(request)  # Draft tokens may have been accepted since the last call.
        states.release_unneeded(request)

    def find_blocks(self, request: Request, index: int) -> list[int] | None:
        """A running request's block `index` in every group, or None if one has been evicted."""
        found = [group.find_block(request, index) for group in self.groups]
        blocks = [block for block in found if block is not None]
        return blocks if len(blocks) == len(found) else None

    def add_cached_blocks(self, request: Request, indices: range) -> dict[int, list[int]]:
        """Caches blocks at these indices of a prompt, for the caller to fill before any step.

        Returns each index's block in every group, or NULL_BLOCK where none is needed or free.
        """
        cached = self.find_cached_prefix(request)
        if len(cached[0]) < indices.start:  # The blocks before them have been evicted.
            return {}
        held = [hit.block for lookups in cached for hit in lookups if hit.block is not None]
        for block in held:  # Otherwise the new blocks could evict those that they follow.
            self.pool.hold(block)
        parents = [lookups[-1].prefix if lookups else None for lookups in cached]
        added: dict[int, list[int]] = {}
        for index in range(len(cached[0]), indices.stop):
            for group in self.groups:
                prefix = group.prefix(request, index, parents[group.index])
                is_needed = index >= group.num_behind_window(indices.stop * self.block_size)
                if is_needed and self.pool.num_free:
                    block = self.pool.allocate()
                    held.append(block)
                    added.setdefault(index, [NULL_BLOCK] * len(self.groups))[group.index] = block
                    prefix = self.pool.cache(block, prefix)
                parents[group.index] = prefix
        self.pool.release_all(reversed(held))
        return added

    def take_transfers(self) -> BlockTransfers:
        """The copies that have been decided since the last call."""
        swap_out, swap_in = self.swap.take_transfers()
        copies = tuple((source, target) for target, source in self._copy_sources.items())
        self._copy_sources = {}
        return BlockTransfers(swap_out, copies, swap_in)

    def clear_cache(self) -> None:
        self.pool.clear_cache()
        self.swap.clear()
        if self.states:
            self.states.interval_states.clear()

    def count_blocks(self, live: Iterable[Request]) -> dict[str, int]:
        """Blocks by state. An orphan is held, but by no live request: it has leaked.

        As in `num_kv_blocks`, one block of each group counts as one. Leaks are rounded up.
        """
        holders = (holder for request in live for holder in (*request.blocks, request.states))
        owned = {block for holder in holders if holder for block in holder.held}
        num_groups = len(self.groups)
        total = self.num_blocks // num_groups
        orphaned = ceil_div(len(self.pool.ref_counts.keys() - owned), num_groups)
        held = ceil_div(self.pool.num_held, num_groups)
        touched = ceil_div(self.pool.num_held + self.pool.num_cached, num_groups)
        return {
            "total_blocks": total,
            "owned_blocks": held - orphaned,
            "cached_blocks": touched - held,
            "free_blocks": total - touched,
            "orphaned_blocks": orphaned,
            "swapped_blocks": ceil_div(len(self.swap), num_groups),
        }
