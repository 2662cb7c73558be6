"""What a cache of some size would hit, if requests ran one at a time."""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from minivllm.core.kv.block_pool import BlockPool
from minivllm.core.kv.eviction import EVICTION_CLASSES
from minivllm.core.kv.prefix import Prefix
from minivllm.core.kv.states import IntervalStates
from minivllm.core.kv.swap import SwapTable
from minivllm_bench.tune.cache_requests import Chain, Chains
from minivllm_kernels.shapes import ceil_div


class Cache(NamedTuple):
    policy: str
    pool: int  # In blocks.
    swap: int = 0


class Served(NamedTuple):
    """The blocks that one request found, and those that were copied before its first token."""

    hits: int
    swapped_in: int = 0
    swapped_out: int = 0


class _Key(Prefix):
    """There is one for each block id, so identity does for equality, and is much faster."""

    __slots__ = ()
    __hash__ = object.__hash__
    __eq__ = object.__eq__


class Replay:
    """Uses the engine's own pool, policies and swap table, as its `KVCacheManager` does."""

    def __init__(self, requests: Chains, attention_parity: float) -> None:
        self._requests = requests
        self._attention_parity = attention_parity
        self._keys = [_Key(None, ()) for _ in range(requests.num_blocks)]
        size = requests.states.size
        self._state_keys: dict[Prefix, list[_Key]] = {
            self._keys[block]: [_Key(None, ()) for _ in range(size)]
            for block in requests.with_state
        }
        # A pool of this size evicts nothing, and half of it holds every state.
        num_saves = sum(len(chain.saves) for chain in requests.chains)
        self.unbounded = requests.total_blocks + 2 + 2 * size * (1 + num_saves)

    def run(self, cache: Cache) -> list[Served]:
        if cache.pool >= self.unbounded:
            return [Served(chain.max_hits) for chain in self._requests.chains]
        swap = SwapTable(cache.swap)
        on_evict = swap.swap_out if cache.swap else lambda block, key: None
        pool = BlockPool(EVICTION_CLASSES[cache.policy](cache.pool), on_evict)
        size = self._requests.block_size
        kept = IntervalStates(cache.pool + cache.swap, self._requests.states.size or 1)
        served = []
        for chain in self._requests.chains:
            if self._requests.peak_blocks(chain) > cache.pool:
                served.append(Served(0))
                continue
            keys = [self._keys[block] for block in chain.blocks]
            hit_keys, state_keys = self._with_state(pool, swap, keys[: chain.max_hits])
            table = _take_hits(pool, swap, state_keys + hit_keys)
            source, table = table[: len(state_keys)], table[len(state_keys) :]
            hits = len(table)
            table += [pool.allocate() for _ in range(hits, ceil_div(chain.input_len, size))]
            working = [pool.allocate() for _ in range(self._requests.states.size)]
            in_prompt = [end for end in chain.saves if hits < end <= chain.input_len // size]
            saved = self._save_states(pool, kept, chain, in_prompt)
            pool.release_all(source + saved)
            swapped_out, swapped_in = swap.take_transfers()
            served.append(Served(hits, len(swapped_in), len(swapped_out)))
            table += [pool.allocate() for _ in range(len(table), chain.num_held)]
            for end in chain.saves:
                if end > chain.input_len // size:
                    pool.release_all(self._save_states(pool, kept, chain, [end]))
            swap.take_transfers()
            for block, key in zip(table[hits:], keys[hits:], strict=False):
                if pool.find(key) is None:
                    key.num_hits = 0  # In the engine, a computed block has a new key.
                    pool.cache(block, key)
            recompute_cost = 1 + chain.num_tokens / (2 * self._attention_parity)
            pool.release_all([*reversed(table), *working], recompute_cost)
        return served

    def _with_state(
        self, pool: BlockPool, swap: SwapTable, keys: list[_Key]
    ) -> tuple[list[_Key], list[_Key]]:
        """The keys of the longest cached prefix that ends in a state, and those of the state."""
        if not self._requests.states.size:
            return keys, []

        def is_cached(key: _Key) -> bool:
            return pool.find(key) is not None or bool(swap.find(key))

        for end in range(len(list(itertools.takewhile(is_cached, keys))), 0, -1):
            state = self._state_keys.get(keys[end - 1])
            if state and all(map(is_cached, state)):
                return keys[:end], state
        return [], []

    def _save_states(
        self, pool: BlockPool, kept: IntervalStates, chain: Chain, ends: list[int]
    ) -> list[int]:
        """Saves one step's states as `StateManager` does, and returns their blocks, still held."""
        state_size = self._requests.states.size
        tables = {}
        for end in sorted(ends, key=lambda end: end in chain.at_intervals):
            if pool.num_free >= 2 * state_size:
                tables[end] = [pool.allocate() for _ in range(state_size)]
        for end, table in sorted(tables.items()):
            after = self._keys[chain.blocks[end - 1]]
            for block, key in zip(table, self._state_keys[after], strict=True):
                if pool.find(key) is None:
                    key.num_hits = 0
                    pool.cache(block, key)
            if end in chain.at_intervals and (dropped := kept.add(after)):
                for key in self._state_keys[dropped]:
                    pool.discard(key)
        return [block for end in sorted(tables) for block in tables[end]]


def _take_hits(pool: BlockPool, swap: SwapTable, keys: list[_Key]) -> list[int]:
    """Allocating evicts, so every hit is claimed before any block is swapped in."""
    found = []
    for key in keys:
        if (block := pool.find(key)) is not None:
            pool.hold(block)
        elif swap.find(key):
            swap.pin(key)
        else:
            break
        key.num_hits += 1
        found.append(block)
    table = []
    for block, key in zip(found, keys, strict=False):
        if block is None:
            block = pool.allocate()
            swap.swap_in(key, block)
            pool.cache(block, key)
        table.append(block)
    return table


def stack_distances(requests: Chains) -> NDArray[np.int64]:
    """For each possible hit, the smallest LRU pool that has it (Mattson et al., 1970), sorted.

    A request frees its blocks from last to first, so its first block ends on top of the stack.
    """
    last_user = np.full(requests.num_blocks, -1)
    # For each request, the blocks that no later one has used. They are the end of its chain.
    num_left = np.zeros(len(requests.chains), np.int64)
    distances: list[int] = []
    num_empty = 0  # The last request's partial block took a place in the pool.
    for index, chain in enumerate(requests.chains):
        users = last_user[chain.blocks].tolist()
        runs = [(user, len(list(run))) for user, run in itertools.groupby(users) if user >= 0]
        found: list[int] = []
        for user, count in runs:
            above = int(num_left[user + 1 : index].sum()) + num_empty
            found += range(above + 1, above + count + 1)
        distances += found[: chain.max_hits]
        for user, count in runs:
            num_left[user] -= count
        last_user[chain.blocks] = index
        num_left[index] = len(chain.blocks)
        num_empty = chain.num_held - len(chain.blocks)
    return np.sort(np.array(distances, np.int64))
