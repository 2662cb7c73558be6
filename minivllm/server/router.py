"""Chooses a replica for each request, by its load and by what it has cached."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, count, takewhile

from minivllm.core.kv.prefix import chain_hash

# A replica may be one sequence busier for each this many of the prompt's tokens that it has cached.
TOKENS_PER_SEQUENCE = 128


class ReplicaRouter:
    """It estimates each cache from the tokens that went through it, and never asks an engine."""

    def __init__(self, num_replicas: int, block_size: int, num_blocks: int) -> None:
        self._block_size = block_size
        self._num_blocks = num_blocks
        self._caches: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(num_replicas)]
        self._last_chosen = [0] * num_replicas
        self._choices = count(1)
        self.open_sequences = [0] * num_replicas

    @contextmanager
    def route(
        self, tokens: Iterable[int], num_sequences: int, replicas: Iterable[int]
    ) -> Iterator[int]:
        """Yields the best of these replicas, which carries the load until the block ends."""
        hashes = self._block_hashes(tokens)
        cached = {replica: self._num_cached_tokens(replica, hashes) for replica in replicas}
        # A session's history is on one replica. A prefix that is on several, such as a system
        # prompt, has outgrown one, and must not keep requests from the replicas that lack it.
        is_common = list(cached.values()).count(max(cached.values())) > 1

        def cost(replica: int) -> tuple[int, int, int]:
            load = TOKENS_PER_SEQUENCE * self.open_sequences[replica]
            saving = 0 if is_common else cached[replica]
            return load - saving, -cached[replica], self._last_chosen[replica]

        chosen = min(cached, key=cost)
        self._last_chosen[chosen] = next(self._choices)
        self._cache(chosen, hashes)
        self.open_sequences[chosen] += num_sequences
        try:
            yield chosen
        finally:
            self.open_sequences[chosen] -= num_sequences

    def remember(self, replica: int, tokens: list[int]) -> None:
        """Takes a prompt with its answer, since a session's next turn starts with both."""
        self._cache(replica, self._block_hashes(tokens[:-1]))  # The last token has no KV.

    def _num_cached_tokens(self, replica: int, hashes: list[int]) -> int:
        return self._block_size * len(list(takewhile(self._caches[replica].__contains__, hashes)))

    def _cache(self, replica: int, hashes: list[int]) -> None:
        cache = self._caches[replica]
        for block_hash in reversed(hashes):  # As in the pool, a prefix is evicted from its end.
            cache[block_hash] = None
            cache.move_to_end(block_hash)
        while len(cache) > self._num_blocks:
            cache.popitem(last=False)

    def _block_hashes(self, tokens: Iterable[int]) -> list[int]:
        if len(self._caches) == 1:
            return []
        ids, size = tuple(tokens), self._block_size
        blocks = (ids[end - size : end] for end in range(size, len(ids) + 1, size))
        return list(accumulate(blocks, chain_hash, initial=0))[1:]
