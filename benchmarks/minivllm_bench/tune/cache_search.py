"""Finds the smallest change to a cache that comes near the best TTFT."""

from bisect import bisect_left
from collections.abc import Callable

from minivllm.config.engine_config import EVICTION_POLICIES
from minivllm_bench.tune.cache_outcomes import Outcomes
from minivllm_bench.tune.cache_replay import Cache

# A recommendation uses only this share of --max-regret, so that it passes a check with room.
REGRET_SHARE = 2 / 3
NUM_SEARCH_REPLAYS = 14  # About as many as a recommendation takes, for the progress bar.
ROUND_BYTES = [factor << power for power in range(60) for factor in (2, 3)]


def recommend(
    outcomes: Outcomes, present: Cache, largest: Cache, max_regret: float
) -> tuple[Cache, Cache]:
    """The cache to use, and the best within the limits."""
    policies = sorted(EVICTION_POLICIES, key=lambda name: name != present.policy)
    at_limits = [largest._replace(policy=name) for name in policies]
    # Swap loses to no swap if a copy is slower than computing the block again.
    if outcomes.ttft(largest._replace(swap=0)) <= outcomes.ttft(largest):
        at_limits = [cache._replace(swap=0) for cache in at_limits] + at_limits
    fits = present.pool <= largest.pool and present.swap <= largest.swap
    best = min([present] * fits + at_limits, key=outcomes.ttft)
    # An engine refuses a request that its pool cannot hold, however much swap it has.
    min_pool = min(largest.pool, max(present.pool, outcomes.requests.longest))

    now, least = outcomes.ttft(present), outcomes.ttft(best)
    target = (1 + max_regret) * least
    if now > target:  # A change must itself gain more than the regret that is allowed.
        target = max(least, min((1 + REGRET_SHARE * max_regret) * least, now / (1 + max_regret)))

    def is_near_best(cache: Cache) -> bool:
        return cache.pool >= min_pool and outcomes.ttft(cache) <= target

    if fits and is_near_best(present):
        return present, best
    if fits and is_near_best(other_policy := present._replace(policy=best.policy)):
        return other_policy, best
    # The present policy and swap come first, so that they change only for a gain.
    kept_swap = min(present.swap, largest.swap)
    starts = [
        Cache(name, largest.pool, swap)
        for name in (present.policy, best.policy)
        for swap in (kept_swap, largest.swap)
    ]
    cache = next(filter(is_near_best, starts), best)
    block_bytes = outcomes.block_bytes
    swap = _smallest(
        min(kept_swap, cache.swap),
        cache.swap,
        block_bytes,
        lambda size: is_near_best(cache._replace(swap=size)),
    )
    pool = _smallest(
        min(min_pool, cache.pool),
        cache.pool,
        block_bytes,
        lambda size: is_near_best(Cache(cache.policy, size, swap)),
    )
    return Cache(cache.policy, pool, swap), best


def _smallest(low: int, high: int, block_bytes: int, is_enough: Callable[[int], bool]) -> int:
    """The fewest blocks that are enough, of `low`, `high` and round sizes. `high` is enough."""
    between = (size // block_bytes for size in ROUND_BYTES)
    sizes = sorted({low, high, *(size for size in between if max(low, high >> 20) < size < high)})
    return sizes[bisect_left(sizes, True, hi=len(sizes) - 1, key=is_enough)]
