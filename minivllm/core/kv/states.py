"""The blocks that hold recurrent layers' states.

A state sums up all the tokens before it, so it cannot be cut back to an earlier token as KV can.
Whatever may be needed later is therefore saved as a step passes it: for the prefix cache, for a
fork, and for each draft token that may be rejected. Otherwise a step overwrites the request's own
working state. A state that is shared or cached is only ever read.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from minivllm.core.kv.block_pool import BlockPool
from minivllm.core.kv.group import Lookup, look_up, swap_in
from minivllm.core.kv.prefix import Prefix
from minivllm.core.kv.swap import SwapTable
from minivllm.core.request import Request, RequestStates
from minivllm.core.step import BlockTable
from minivllm_kernels.shapes import round_up


class IntervalStates:
    """Keeps the states at intervals to half of a cache.

    More would evict the last states, which chats continue from.
    """

    def __init__(self, cache_blocks: int, blocks_per_state: int) -> None:
        self._limit = cache_blocks // (2 * blocks_per_state)
        self._prefixes: deque[Prefix] = deque()

    def add(self, prefix: Prefix) -> Prefix | None:
        """Returns the oldest, if its state must now be discarded."""
        self._prefixes.append(prefix)
        return self._prefixes.popleft() if len(self._prefixes) > self._limit else None

    def clear(self) -> None:
        self._prefixes.clear()


@dataclass
class StateManager:
    blocks_per_state: int
    block_size: int
    interval: int  # The tokens between states that stay cached: a multiple of the block size.
    caches: bool
    pool: BlockPool
    swap: SwapTable
    interval_states: IntervalStates

    @property
    def peak_blocks(self) -> int:
        """A request needs the state that it starts from, and its own. The others are optional."""
        return 2 * self.blocks_per_state

    def look_up(self, prefix: Prefix) -> list[Lookup] | None:
        """The blocks of the state after a prefix, unless one of them is gone."""
        hits = []
        for page in range(self.blocks_per_state):
            hits.append(look_up(self.pool, self.swap, _key(prefix, page)))
            if not hits[-1].is_hit:
                return None
        return hits

    def take_hits(self, hits: list[Lookup], position: int) -> RequestStates:
        """A new request's states. The caller has claimed the hits."""
        table = tuple(swap_in(self.pool, self.swap, hit) for hit in hits)
        return RequestStates(saved={position: table} if table else {})

    def fork(self, parent: Request, position: int) -> RequestStates | None:
        """Shares the parent's state at this position, if it was kept."""
        states = parent.states
        assert states
        if position == parent.num_computed_tokens and position not in states.saved:
            states.saved[position] = states.working  # From now on it may only be read.
            states.working = ()
        table = states.saved.get(position, ())
        if position and not table:
            return None
        for block in table:
            self.pool.hold(block)
        return RequestStates(saved={position: table} if table else {})

    def release_unneeded(self, request: Request) -> None:
        """Keeps only the working state, and the state that the next step starts from."""
        states = request.states
        assert states
        # The latest goes last, so that it is evicted last.
        for position in sorted(states.saved.keys() - {request.num_computed_tokens}):
            self.pool.release_all(states.saved.pop(position))
        if states.superseded:
            self._retire(request, states.superseded)
            states.superseded = 0

    def num_required(self, request: Request, num_draft_tokens: int) -> int:
        assert request.states
        return self.blocks_per_state * (num_draft_tokens + (not request.states.working))

    def allocate(self, request: Request, end: int) -> None:
        """Blocks for every state that a step up to position `end` must save, or usefully could."""
        states = request.states
        assert states
        states.working = states.working or self._allocate()
        for position in range(len(request.tokens), end):  # A draft token follows each of these.
            states.saved[position] = self._allocate()
        for position in self._worth_saving(request, end):
            # One more state's blocks stay free, so that no request is preempted for this one's.
            if position not in states.saved and self.pool.num_free >= self.peak_blocks:
                states.saved[position] = self._allocate()

    def cache(self, request: Request) -> None:
        """Makes the computed states at block boundaries findable. Their blocks have keys by now."""
        states = request.states
        assert states
        for position, table in sorted(states.saved.items()):
            if position % self.block_size or position > request.num_computed_tokens:
                continue
            prefix = self._prefix(request, position)
            if self.pool.find(_key(prefix, 0)) == table[0]:
                continue
            for page, block in enumerate(table):
                self.pool.cache(block, _key(prefix, page))
            if position > request.num_prompt:
                states.superseded, states.latest = states.latest, position
            elif position + self.block_size < request.num_prompt:
                self._retire(request, position)

    def free(self, request: Request, recompute_cost: float) -> None:
        assert request.states
        self.release_unneeded(request)
        self.pool.release_all(request.states.held, recompute_cost)
        request.states = None

    def num_held_blocks(self, live: Iterable[Request]) -> int:
        """Requests may share a state, whose first block tells it from the others."""
        all_states = [request.states for request in live if request.states]
        tables = (table for one in all_states for table in (one.working, *one.saved.values()))
        return self.blocks_per_state * len({table[0] for table in tables if table})

    def num_cached_blocks(self) -> int:
        return sum(prefix.tokens[0] == b"state" for prefix in self.pool.cached_prefixes())

    def _worth_saving(self, request: Request, end: int) -> list[int]:
        """Positions that the step passes, the most useful first."""
        start = request.num_computed_tokens
        last = len(request.tokens) - 1  # Forks and cache hits recompute the last token.
        positions = [last] if request.forks else []
        if self.caches:
            positions += [end - end % self.block_size] if end > last else []
            positions += [last - last % self.block_size]
            positions += range(round_up(start, self.interval), end + 1, self.interval)
        return [position for position in positions if start < position <= end]

    def _retire(self, request: Request, position: int) -> None:
        """A state that is not a prompt's or an output's last stays only at an interval."""
        prefix = self._prefix(request, position)
        dropped = prefix if position % self.interval else self.interval_states.add(prefix)
        if dropped:
            for page in range(self.blocks_per_state):
                self.pool.discard(_key(dropped, page))

    def _prefix(self, request: Request, position: int) -> Prefix:
        return request.blocks[0].prefixes[position // self.block_size - 1]

    def _allocate(self) -> BlockTable:
        return tuple(self.pool.allocate() for _ in range(self.blocks_per_state))


def _key(prefix: Prefix, page: int) -> Prefix:
    return Prefix(prefix, (b"state", page))
