"""Gives each request the blocks for its tokens: new, cached, swapped, or shared with its parent."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from minivllm.core.block_pool import BlockPool
from minivllm.core.eviction import Eviction, LeastRecent
from minivllm.core.prefix import Prefix
from minivllm.core.request import Request
from minivllm.core.step import Transfers
from minivllm.core.swap import SwapTable
from minivllm_kernels.shapes import ceil_div


@dataclass
class KVManager:
    num_blocks: int
    block_size: int
    prefix_caching: bool
    eviction: type[Eviction] = LeastRecent
    swap_blocks: int = 0
    attention_parity: float = 4096  # The context at which attention doubles a token's cost.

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
        """Tokens that the pool can hold."""
        return self.num_blocks * self.block_size

    def blocks_for(self, num_tokens: int) -> int:
        return ceil_div(num_tokens, self.block_size)

    def admit(self, request: Request) -> bool:
        """Give a waiting request blocks for all its tokens, or none.

        Were prompts admitted chunk by chunk, two long ones could keep preempting each other.
        """
        pool, hits = self.pool, self._find_hits(request)
        already_held = sum(block in pool.references for _, block in hits)
        if self.blocks_for(len(request.tokens)) - already_held > pool.num_free:
            return False
        # All are claimed before any block is allocated, since allocating evicts.
        for prefix, block in hits:
            prefix.hits += request.scheduled_time is None
            if block is None:
                self.swap.pin(prefix)
            else:
                pool.hold(block)
        request.blocks = tuple(self._load(key) if block is None else block for key, block in hits)
        request.prefixes = [prefix for prefix, _ in hits]
        request.num_computed = len(hits) * self.block_size
        return self.grow(request)

    def fork(self, parent: Request, child: Request) -> None:
        """Share the KV of the child's tokens but the last. They must begin the parent's."""
        shared = child.num_computed = min(parent.num_computed, len(child.tokens) - 1)
        child.blocks = parent.blocks[: self.blocks_for(shared)]
        child.prefixes = parent.prefixes[: shared // self.block_size]
        parent.room = 0  # Its last block may now be shared.
        for block in child.blocks:
            self.pool.hold(block)

    def grow(self, request: Request, guesses: int = 0) -> bool:
        """Give a request blocks of its own for the tokens that it has yet to compute, or none."""
        pool, blocks = self.pool, request.blocks
        missing = max(0, self.blocks_for(len(request.tokens) + guesses) - len(blocks))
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

    def preempt(self, request: Request) -> None:
        """Its blocks stay cached, and are copied to swap only if their space is taken."""
        if self.swap_blocks:
            self._publish(request)
        self.release(request)

    def release(self, request: Request) -> None:
        cost = 1 + request.num_computed / (2 * self.attention_parity)
        # Last block first, so that eviction takes a tail before the head that it depends on.
        for block in reversed(request.blocks):
            self.pool.release(block, cost)
        request.blocks, request.prefixes, request.num_computed, request.room = (), [], 0, 0
        request.draft, request.guessing.computed = (), 0

    def take_transfers(self) -> Transfers:
        stores, loads = self.swap.take_moves()
        copies, self._copies = tuple((old, new) for new, old in self._copies.items()), {}
        return Transfers(stores, copies, loads)

    def census(self, live: Iterable[Request]) -> dict[str, int]:
        """Blocks by state. An orphan is held, but by no live request: it has leaked."""
        pool = self.pool
        owned = {block for request in live for block in request.blocks}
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
            request.prefixes.append(self.pool.publish(request.blocks[index], prefix))

    def _find_hits(self, request: Request) -> list[tuple[Prefix, int | None]]:
        """Each key with its block, or with None if it is in swap."""
        # Logits are not cached, so a token whose logits are wanted is always recomputed.
        reusable = request.num_scored if request.owes_prompt_logprobs else len(request.tokens) - 1
        hits: list[tuple[Prefix, int | None]] = []
        for index in range(reusable // self.block_size):
            prefix = self._prefix(request, index, hits[-1][0] if hits else None)
            block = self.pool.find(prefix)
            key = self.swap.find(prefix) if block is None else self.pool.prefix_of(block)
            if key is None:
                break
            hits.append((key, block))
        return hits

    def _prefix(self, request: Request, index: int, parent: Prefix | None) -> Prefix:
        if parent is None and not self.prefix_caching:
            parent = Prefix(None, (-1, request.family))  # A start that no other prompt has.
        start = index * self.block_size
        return Prefix(parent, tuple(request.tokens[start : start + self.block_size]))
