"""Chooses a replica for each request, by its load and by what it has cached."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate

from minivllm.core.kv.prefix import chain_hash

# A replica may be one sequence busier for each this many of the prompt's tokens that it has cached.
TOKENS_PER_SEQUENCE = 128


class ReplicaRouter:
    """It estimates each cache from the prompts that it sent there, and never asks an engine."""

    def __init__(self, num_replicas: int, block_size: int, num_blocks: int) -> None:
        self._block_size = block_size
        self._num_blocks = num_blocks
        self._caches: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(num_replicas)]
        self.open_sequences = [0] * num_replicas

    @contextmanager
    def route(
        self, tokens: Iterable[int], num_sequences: int, replicas: Iterable[int]
    ) -> Iterator[int]:
        """Yields the best of these replicas, which carries the load until the block ends."""
        hashes = self._block_hashes(list(tokens)) if len(self._caches) > 1 else []

        def cost(replica: int) -> tuple[int, int]:
            cache = self._caches[replica]
            cached_tokens = self._block_size * sum(block_hash in cache for block_hash in hashes)
            return TOKENS_PER_SEQUENCE * self.open_sequences[replica] - cached_tokens, len(cache)

        chosen = min(replicas, key=cost)
        cache = self._caches[chosen]
        for block_hash in reversed(hashes):  # As in the pool, a prefix is evicted from its end.
            cache[block_hash] = None
            cache.move_to_end(block_hash)
        while len(cache) > self._num_blocks:
            cache.popitem(last=False)
        self.open_sequences[chosen] += num_sequences
        try:
            yield chosen
        finally:
            self.open_sequences[chosen] -= num_sequences

    def _block_hashes(self, tokens: list[int]) -> list[int]:
        size = self._block_size
        blocks = (tuple(tokens[end - size : end]) for end in range(size, len(tokens) + 1, size))
        return list(accumulate(blocks, chain_hash, initial=0))[1:]
