"""Gives each request the blocks for its tokens, reusing cached prefixes."""

from __future__ import annotations

from collections.abc import Iterable

from minivllm.core.block_pool import BlockPool, Prefix
from minivllm.core.request import Request
from minivllm_kernels.shapes import ceil_div


class KVManager:
    def __init__(self, num_blocks: int, block_size: int, prefix_caching: bool) -> None:
        self.pool = BlockPool(num_blocks)
        self.block_size = block_size
        self._prefix_caching = prefix_caching

    @property
    def capacity(self) -> int:
        """Tokens that the pool can hold."""
        return self.pool.num_blocks * self.block_size

    def blocks_for(self, num_tokens: int) -> int:
        return ceil_div(num_tokens, self.block_size)

    def admit(self, request: Request) -> bool:
        """Give a waiting request blocks for all its tokens, or none.

        Were prompts admitted chunk by chunk, two long ones could keep preempting each other.
        """
        hits = self._find_hits(request)
        already_held = sum(block in self.pool.references for block in hits)
        if self.blocks_for(len(request.tokens)) - already_held > self.pool.num_free:
            return False
        for block in hits:
            self.pool.hold(block)
        request.blocks = hits
        request.prefixes = [self.pool.prefix_of(block) for block in hits]
        request.num_computed = len(hits) * self.block_size
        return self.grow(request)

    def grow(self, request: Request) -> bool:
        """Extend a request's blocks to cover its tokens, if the pool has enough."""
        missing = self.blocks_for(len(request.tokens)) - len(request.blocks)
        if missing > self.pool.num_free:
            return False
        for _ in range(missing):
            request.blocks.append(self.pool.allocate())
        return True

    def publish(self, request: Request) -> None:
        """Make the request's full blocks findable, now that their KV is computed."""
        if not self._prefix_caching:
            return
        for index in range(len(request.prefixes), request.num_computed // self.block_size):
            prefix = self._prefix(request, index, request.prefixes[-1] if index else None)
            request.prefixes.append(self.pool.publish(request.blocks[index], prefix))

    def release(self, request: Request) -> None:
        # Last block first, so that eviction takes a tail before the head that it depends on.
        for block in reversed(request.blocks):
            self.pool.release(block)
        request.blocks, request.prefixes, request.num_computed = [], [], 0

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
        }

    def _find_hits(self, request: Request) -> list[int]:
        if not self._prefix_caching:
            return []
        # Logits are not cached, so a token whose logits are wanted is always recomputed.
        reusable = request.num_scored if request.owes_prompt_logprobs else len(request.tokens) - 1
        hits: list[int] = []
        for index in range(reusable // self.block_size):
            parent = self.pool.prefix_of(hits[-1]) if hits else None
            block = self.pool.find(self._prefix(request, index, parent))
            if block is None:
                break
            hits.append(block)
        return hits

    def _prefix(self, request: Request, index: int, parent: Prefix | None) -> Prefix:
        start = index * self.block_size
        return Prefix(parent, tuple(request.tokens[start : start + self.block_size]))
