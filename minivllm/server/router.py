"""Chooses a replica for each request, by its load and by what it has cached."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import accumulate

from minivllm.core.kv.prefix import chain_hash

TOKENS_A_SEQUENCE = 128  # A replica may be one sequence busier for each this many it has cached.


class ReplicaRouter:
    """It guesses at each cache from the prompts that it sent there, and never asks an engine."""

    def __init__(self, replicas: int, block_size: int, capacity: int) -> None:
        """`capacity` is the blocks that a replica can keep cached."""
        self._block_size, self._capacity = block_size, capacity
        self._sent: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(replicas)]
        self.open = [0] * replicas

    def take(self, tokens: Iterable[int], sequences: int, alive: Iterable[int]) -> int:
        size, prompt = self._block_size, list(tokens)
        starts = range(0, len(prompt) - size + 1, size) if len(self.open) > 1 else ()
        blocks = (tuple(prompt[start : start + size]) for start in starts)
        hashes = list(accumulate(blocks, chain_hash, initial=0))[1:]

        def cost(replica: int) -> tuple[int, int]:
            sent = self._sent[replica]
            cached = size * sum(one in sent for one in hashes)
            return TOKENS_A_SEQUENCE * self.open[replica] - cached, len(sent)

        chosen = min(alive, key=cost)
        self.open[chosen] += sequences
        sent = self._sent[chosen]
        for one in reversed(hashes):  # As in the pool, a tail is forgotten before its head.
            sent[one] = None
            sent.move_to_end(one)
        while len(sent) > self._capacity:
            sent.popitem(last=False)
        return chosen

    def release(self, replica: int, sequences: int) -> None:
        self.open[replica] -= sequences
