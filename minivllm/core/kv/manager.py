"""Gives each request the blocks for its tokens: new, cached, swapped, or shared with its parent."""

from collections.abc import Iterable
from dataclasses import dataclass

from minivllm.core.kv.block_pool import BlockPool
from minivllm.core.kv.eviction import Eviction, LeastRecent
from minivllm.core.kv.prefix import Prefix
from minivllm.core.kv.swap import SwapTable
from minivllm.core.request import Request
from minivllm.core.step import FREED, Transfers
from minivllm_kernels.shapes import NO_WINDOW, ceil_div


@dataclass
class KVManager:
    num_blocks: int
    block_size: int
    prefix_caching: bool
    eviction: type[Eviction] = LeastRecent
    swap_blocks: int = 0
    attention_parity: float = 4096  # The context at which attention doubles a token's cost.
    window: int | None = None  # If no layer looks back farther, earlier blocks are given up.
    longest_span: int = 0  # Under a window, blocks are taken only this many tokens ahead.

    def __post_init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.swap = SwapTable(self.swap_blocks)
        self.pool = BlockPool(self.eviction(self.num_blocks), self.swap.store)
        self._copies: dict[int, int] = {}  # By target: a step may give one block away twice.

    def forget_cached(self) -> None:
        self.pool.forget_cached()
        self.swap.clear()

    @property
    def capacity(self) -> int:
        """Tokens of one request that the pool can see through."""
        if self.window and self._most_held <= self.num_blocks:
            return NO_WINDOW
        return self.num_blocks * self.block_size

    @property
    def _most_held(self) -> int:
        return self.blocks_for((self.window or NO_WINDOW) + self.longest_span) + 1

    def _unseen(self, num_computed: int) -> int:
        """Blocks that no later token looks at. A fork may compute the last one again."""
        return max(0, num_computed - self.window) // self.block_size if self.window else 0

    def blocks_for(self, num_tokens: int) -> int:
        return ceil_div(num_tokens, self.block_size)

    def admit(self, request: Request) -> bool:
        """Give a waiting request blocks for all its tokens, or for a window of them, or none.

        Were prompts admitted chunk by chunk, two long ones could keep preempting each other.
        """
        pool, found = self.pool, self._find_hits(request)
        unseen = self._unseen(len(found) * self.block_size)
        hits, needed = (
            found[unseen:],
            min(self.blocks_for(len(request.tokens)) - unseen, self._most_held),
        )
        already_held = sum(block in pool.references for _, block in hits)
        if needed - already_held > pool.num_free:
            return False
        # All are claimed before any block is allocated, since allocating evicts.
        for prefix, block in hits:
            prefix.hits += request.scheduled_time is None
            if block is None:
                self.swap.pin(prefix)
            else:
                pool.hold(block)
        blocks = (self._load(key) if block is None else block for key, block in hits)
        request.blocks, request.num_freed = (FREED,) * unseen + tuple(blocks), unseen
        request.prefixes = [prefix for prefix, _ in found]
        request.num_computed = len(found) * self.block_size
        return self.grow(request)

    def fork(self, parent: Request, child: Request) -> None:
        """Share the KV of the child's tokens but the last. They must begin the parent's."""
        shared = child.num_computed = min(parent.num_computed, len(child.tokens) - 1)
        child.blocks = parent.blocks[: self.blocks_for(shared)]
        child.prefixes = parent.prefixes[: shared // self.block_size]
        parent.room = 0  # Its last block may now be shared.
        child.num_freed = parent.num_freed
        for block in child.held_blocks:
            self.pool.hold(block)

    def grow(self, request: Request, guesses: int = 0) -> bool:
        """Give a request blocks of its own for the tokens that it has yet to compute, or none."""
        pool, blocks = self.pool, request.blocks
        wanted = len(request.tokens) + guesses
        if self.window:
            wanted = min(wanted, request.num_computed + self.longest_span)
        missing = max(0, self.blocks_for(wanted) - len(blocks))
        # Only a fork shares a block that is partly filled, and such a block is its last.
        writes_last = request.num_computed < len(blocks) * self.block_size
        must_copy = writes_last and pool.references[blocks[-1]] > 1
        if missing + must_copy > pool.num_free:
            return False
        if must_copy:
            copy = pool.allocate()
            self._copies[copy] = blocks[-1]
            pool.release(blocks[-1])
            blocks = (*blocks[:-1], copy)
        request.blocks = (*blocks, *(pool.allocate() for _ in range(missing)))
        request.room = len(request.blocks) * self.block_size
        return True

    def publish(self, request: Request) -> None:
        """Make the request's full blocks findable, now that their KV is computed."""
        if self.prefix_caching and request.num_computed // self.block_size > len(request.prefixes):
            self._publish(request)

    def trim(self, request: Request) -> None:
        """Give up the blocks that have left the window."""
        if (unseen := self._unseen(request.num_computed)) > request.num_freed:
            for block in request.blocks[request.num_freed : unseen]:
                self.pool.release(block)
            request.blocks, request.num_freed = (FREED,) * unseen + request.blocks[unseen:], unseen

    def preempt(self, request: Request) -> None:
        """Its blocks stay cached, and are copied to swap only if their space is taken."""
        if self.swap_blocks:
            self._publish(request)
        self.release(request)

    def release(self, request: Request) -> None:
        cost = 1 + request.num_computed / (2 * self.attention_parity)
        # Last block first, so that eviction takes a tail before the head that it depends on.
        for block in reversed(request.held_blocks):
            self.pool.release(block, cost)
        request.blocks, request.prefixes, request.num_computed, request.room = (), [], 0, 0
        request.draft, request.guessing.computed, request.num_freed = (), 0, 0
        request.in_flight = None  # Stages keep their order, so its blocks can be reused at once.

    def reusable_blocks(self, request: Request) -> int:
        """Logits are not cached, so a token whose logits are wanted is always recomputed."""
        reusable = request.num_scored if request.owes_prompt_logprobs else len(request.tokens) - 1
        return reusable // self.block_size

    def cached_blocks(self, request: Request) -> int:
        return len(self._find_hits(request))

    def adopt(self, request: Request, first: int, count: int) -> dict[int, int]:
        """Cached blocks, by their index in the request, for the caller to fill before any step."""
        pool, hits = self.pool, self._find_hits(request)
        held = [block for _, block in hits if block is not None]
        for block in held:  # Or the new blocks could evict those that they follow.
            pool.hold(block)
        placed, parent = {}, hits[-1][0] if hits else None
        unseen = self._unseen((first + count) * self.block_size)
        for index in range(len(hits), first + count if len(hits) >= first else 0):
            parent = self._prefix(request, index, parent)
            if index >= unseen and pool.num_free:
                placed[index] = pool.allocate()
                parent = pool.publish(placed[index], parent)
        for block in reversed([*held, *placed.values()]):
            pool.release(block)
        return placed

    def take_transfers(self) -> Transfers:
        stores, loads = self.swap.take_moves()
        copies, self._copies = tuple((old, new) for new, old in self._copies.items()), {}
        return Transfers(stores, copies, loads)

    def census(self, live: Iterable[Request]) -> dict[str, int]:
        """Blocks by state. An orphan is held, but by no live request: it has leaked."""
        pool = self.pool
        owned = {block for request in live for block in request.held_blocks}
        return {
            "total_blocks": pool.num_blocks,
            "owned_blocks": len(owned),
            "cached_blocks": pool.num_cached,
            "free_blocks": pool.num_free - pool.num_cached,
            "orphaned_blocks": len(pool.references.keys() - owned),
            "swapped_blocks": len(self.swap),
        }

    def _load(self, prefix: Prefix) -> int:
        block = self.pool.allocate()
        self.swap.load(prefix, block)
        self.pool.publish(block, prefix)  # It is loaded before anything in its step is computed.
        return block

    def _publish(self, request: Request) -> None:
        for index in range(len(request.prefixes), request.num_computed // self.block_size):
            prefix = self._prefix(request, index, request.prefixes[-1] if index else None)
            block = request.blocks[index]
            request.prefixes.append(prefix if block == FREED else self.pool.publish(block, prefix))

    def _find_hits(self, request: Request) -> list[tuple[Prefix, int | None]]:
        """Each key with its block, or with None if it is in swap or out of the window."""
        hits: list[tuple[Prefix, int | None]] = []
        usable = after_miss = 0
        for index in range(self.reusable_blocks(request)):
            prefix = self._prefix(request, index, hits[-1][0] if hits else None)
            block = self.pool.find(prefix)
            key = self.swap.find(prefix) if block is None else self.pool.prefix_of(block)
            if key is None and not self.window:
                break
            hits.append((key or prefix, block))
            after_miss = after_miss if key else len(hits)
            if after_miss <= self._unseen(len(hits) * self.block_size) and key:
                usable = len(hits)
        return hits[:usable]

    def _prefix(self, request: Request, index: int, parent: Prefix | None) -> Prefix:
        if parent is None and not self.prefix_caching:
            parent = Prefix(None, (-1, request.root_id))  # A start that no other prompt has.
        return Prefix(parent, request.block_content(index, self.block_size))
