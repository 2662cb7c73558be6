"""`tune cache`: chooses the KV pool's size, its swap and its eviction policy, by predicted TTFT."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from minivllm.config.engine_config import (
    EVICTION_POLICIES,
    ITEM_BYTES,
    MAX_BLOCK_SIZE,
    EngineConfig,
)
from minivllm.engine.length_history import resolve_block_size
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.model.spec import ModelSpec
from minivllm.records.environment import hardware
from minivllm.records.record import Record, new_record
from minivllm.utils.progress import progress
from minivllm_bench.tune.cache_options import CacheLimits
from minivllm_bench.tune.cache_outcomes import Outcomes
from minivllm_bench.tune.cache_replay import Cache, Replay, stack_distances
from minivllm_bench.tune.cache_requests import NO_STATES, Chains, States
from minivllm_bench.tune.cache_search import NUM_SEARCH_REPLAYS, ROUND_BYTES, recommend
from minivllm_bench.tune.cost_lookup import cost_model_warnings, find_cost_model
from minivllm_bench.tune.cost_model import CostModel
from minivllm_bench.tune.dataset import Dataset, max_model_len
from minivllm_bench.tune.idle_latency import IdleLatency
from minivllm_bench.tune.options import TuneOptions
from minivllm_bench.workloads.options import MAX_LENGTH
from minivllm_kernels.shapes import ceil_div

MAX_REPLAYED_BLOCKS = 400_000  # For each cache size and policy, unless --sample is given.
MAX_DEFAULT_SIZES = 5
NUM_CURVE_POINTS = 200
SWAP_PER_POOL = 4
_UNMEASURED = TuneOptions(measure=False)
_NO_LIMITS = CacheLimits()


def tune_cache(
    config: EngineConfig,
    dataset: Dataset,
    block_size: int | None,
    cache_bytes: Sequence[int],
    options: TuneOptions = _UNMEASURED,
    limits: CacheLimits = _NO_LIMITS,
    ttft_limit_ms: float | None = None,
) -> Record:
    trace = dataset.workload.requests
    if not (trace.prefix_ids or trace.prompts or trace.turns is not None):
        raise InputError(
            "These requests share no prefix, so no cache would hit. "
            "Give a Mooncake or ShareGPT --trace, --prompts, --turns or --prefix-len."
        )
    notes = []
    engine_block_size = block_size or resolve_block_size(config)
    if block_size is None and trace.format in ("Mooncake", "conversations") and trace.prefix_ids:
        block_size = max(1, round(trace.prefix_block))
        notes.append(f"Using the trace's block size of {block_size}; --block-size changes it.")
    block_size = block_size or engine_block_size

    checkpoint = Checkpoint.configured(config)
    spec = checkpoint.spec
    timed_size = min(engine_block_size, MAX_BLOCK_SIZE)
    costs, source = find_cost_model(config, checkpoint, options, {timed_size})
    if options.save_cost_model:
        costs.save(Path(options.save_cost_model))
    dtype = costs.kv_cache_dtype if config.kv_cache_dtype == "auto" else config.kv_cache_dtype
    block_bytes, states = _block_and_states(config, spec, block_size, ITEM_BYTES[dtype])
    pool_bytes = config.kv_cache_memory
    if config.num_kv_blocks:
        own_bytes, _ = _block_and_states(config, spec, engine_block_size, ITEM_BYTES[dtype])
        pool_bytes = config.num_kv_blocks * own_bytes
    for size in (*cache_bytes, pool_bytes, limits.max_pool, limits.max_swap or None):
        if size is not None and size < block_bytes:
            raise InputError(
                f"A cache of {size:,} bytes is less than one block, of {block_bytes:,}. "
                "Give more, with a unit: 4GiB."
            )
    present_pool = max(1, (pool_bytes or costs.kv_bytes) // block_bytes)
    present = Cache(config.eviction_policy, present_pool, config.swap_blocks(block_bytes))
    max_pool, max_swap = _limits(limits, costs, cache_bytes, present_pool * block_bytes)
    if limits.max_swap is None:
        max_swap = max(max_swap, present.swap * block_bytes)

    work = (trace.input_lens + trace.output_lens) / block_size / MAX_REPLAYED_BLOCKS
    if states.size:  # A request holds a state, and saves two besides those at intervals.
        work = work * (1 + states.size / states.interval) + 3 * states.size / MAX_REPLAYED_BLOCKS
    sample = dataset.sample(2 * MAX_LENGTH, options.sample_size, work)
    if len(sample.requests) < len(trace):
        counts = f"{len(sample.requests):,} of {len(trace):,}"
        notes.append(f"Replayed the first {counts} requests; --sample sets how many.")
    budget = config.max_num_batched_tokens or costs.token_budget
    latency = IdleLatency(costs, spec, timed_size, budget)
    requests = Chains(sample, block_size, latency.seconds, states)
    replay = Replay(requests, spec.attention_parity)
    copy_rate = costs.copy_bytes_per_second
    outcomes = Outcomes(requests, replay, latency, block_bytes, copy_rate, ttft_limit_ms)

    # From here on, sizes are in blocks.
    sizes = {size // block_bytes for size in cache_bytes} or _default_sizes(requests)
    sizes |= {present.pool} if pool_bytes else set()
    with progress("Replaying", unit="caches") as outcomes.report:
        outcomes.num_expected = len(sizes) * len(EVICTION_POLICIES) + NUM_SEARCH_REPLAYS
        table = {
            size: {name: outcomes.of(Cache(name, size)) for name in EVICTION_POLICIES}
            for size in sorted(sizes)
        }
        largest = Cache(present.policy, max_pool // block_bytes, max_swap // block_bytes)
        chosen, best = recommend(outcomes, present, largest, options.regret_limit)
    if states.size:  # A hit needs a state as well, so there is no stack of distances.
        curve = [(size, table[size]["lru"]["hit_rate"]) for size in table]
        notes.append(
            f"A recurrent state takes the room of {states.size * block_size:,} tokens. One is kept "
            f"every {states.interval * block_size:,} tokens; --mamba-block-size changes that."
        )
    else:
        curve = _curve(requests)
    regret = max(0.0, outcomes.ttft(present) / outcomes.ttft(best) - 1)

    warnings = cost_model_warnings(costs, config, options, {timed_size})
    warnings = [line.replace("Drop --no-measure", "Add --measure") for line in warnings]
    if num_refused := sum(requests.peak_blocks(chain) > present.pool for chain in requests.chains):
        warnings.append(f"{num_refused:,} request(s) do not fit your pool, and count as misses.")
    elif min(sizes) < requests.longest:
        notes.append("A request that is longer than a cache counts as a miss there.")
    if num_long := dataset.num_longer_than(max_model_len(config, spec)):
        notes.append(f"{num_long:,} request(s) past the context length are replayed in full.")
    if spec.windows:
        warnings.append("Sliding windows are not replayed: every layer keeps the whole prompt.")
    if not config.enable_prefix_caching:
        warnings.append("These hit rates need enable_prefix_caching, which your config turns off.")

    def describe_size(num_blocks: int) -> Record:
        return {"bytes": num_blocks * block_bytes, "tokens": num_blocks * block_size}

    def by_policy(size: int, key: str) -> Record:
        return {name: outcome[key] for name, outcome in table[size].items()}

    present_bytes = pool_bytes or costs.kv_bytes
    given = [present_bytes, round(config.swap_space * 2**30), max_pool, max_swap, *ROUND_BYTES]

    def describe(cache: Cache) -> Record:
        """Many sizes give one number of blocks. The user's own, or a round one, reads best."""
        pool, swap = (
            next((size for size in given if size // block_bytes == n > 0), n * block_bytes)
            for n in (cache.pool, cache.swap)
        )
        setting = {"eviction_policy": cache.policy, "kv_cache_memory": pool}
        return setting | {"swap_space": swap / 2**30} | outcomes.of(cache)

    now, recommended = describe(present), describe(chosen)
    unbounded = outcomes.of(Cache("lru", replay.unbounded))
    gate = "failed" if regret > options.regret_limit else "passed"
    reason = _reason(now, recommended, chosen == present, regret)
    if present.pool < requests.longest <= chosen.pool:
        reason = f"Your pool does not hold the longest request. {reason}"
    return new_record(
        "tune.cache",
        recommended=recommended | {"reason": reason},
        present=now | {"pool_is_set": bool(pool_bytes)},
        best=describe(best),
        regret=regret,
        max_regret=options.regret_limit,
        outcome=gate if options.check else None,
        limits={"pool_bytes": max_pool, "swap_bytes": max_swap},
        ttft_objective_ms=ttft_limit_ms,
        model_id=config.model,
        revision=checkpoint.commit,
        workload=dataset.describe(),
        cost_model={"source": source, "setting": costs.setting, "hardware": costs.hardware},
        block_size=block_size,
        simulated_requests=len(requests.chains),
        unbounded=describe_size(requests.total_blocks) | unbounded,
        sizes=[
            describe_size(size)
            | {"hit_rates": by_policy(size, "hit_rate")}
            | {key: by_policy(size, key) for key in ("mean_ttft_ms", "p90_ttft_ms")}
            for size in table
        ],
        lru_curve=[describe_size(size) | {"hit_rate": rate} for size, rate in curve],
        notes=notes,
        warnings=warnings,
    )


def _block_and_states(
    config: EngineConfig, spec: ModelSpec, block_size: int, itemsize: int
) -> tuple[int, States]:
    """The bytes of a block over all layers, and the recurrent states in such blocks."""
    if not spec.recurrent:
        return spec.block_bytes(block_size, itemsize), NO_STATES
    layout = spec.cache_layout(config, block_size, itemsize)
    sizes = (
        ceil_div(size, block_size) for size in (layout.tokens_per_state, config.mamba_block_size)
    )
    return layout.all_groups_bytes, States(*sizes)


def _limits(
    limits: CacheLimits, costs: CostModel, cache_bytes: Sequence[int], present_bytes: int
) -> tuple[int, int]:
    """The most bytes of pool and of swap. A GPU swaps to the host's memory, and a CPU to a file."""
    machine = costs.hardware or hardware(None)
    half = max((size for size in ROUND_BYTES if size <= machine["memory_bytes"] / 2), default=0)
    default = max(cache_bytes, default=costs.kv_bytes if machine["gpu"] else half)
    pool = limits.max_pool or max(default, present_bytes)
    if limits.max_swap is not None:
        return pool, limits.max_swap
    return pool, half if machine["gpu"] else SWAP_PER_POOL * pool


def _default_sizes(requests: Chains) -> set[int]:
    """Powers of two, from a cache for the longest request to one for most of the blocks."""
    powers = range((requests.longest - 1).bit_length(), requests.total_blocks.bit_length())
    stride = ceil_div(len(powers), MAX_DEFAULT_SIZES) or 1
    return {2**power for power in powers[::-stride]} or {2 * requests.longest}


def _curve(requests: Chains) -> list[tuple[int, float]]:
    """LRU's hit rate, from the pool that holds the longest request to one that has every hit."""
    distances = stack_distances(requests)
    end = int(distances.max(initial=requests.longest))
    sizes = np.unique(np.geomspace(requests.longest, end, NUM_CURVE_POINTS).round().astype(int))
    rates = np.searchsorted(distances, sizes, "right") * requests.block_size / requests.input_tokens
    return list(zip(sizes.tolist(), rates.tolist(), strict=True))


def _reason(now: Record, then: Record, is_kept: bool, regret: float) -> str:
    if is_kept:
        gap = f"is within {regret:.1%} of" if regret >= 0.0005 else "equals"
        return f"It hits {now['hit_rate']:.1%}, and its estimated mean TTFT {gap} the best."
    if then["mean_ttft_ms"] == now["mean_ttft_ms"]:
        return f"Hits stay at {now['hit_rate']:.1%} of prompt tokens."
    change = then["mean_ttft_ms"] / now["mean_ttft_ms"] - 1
    return (
        f"Hits go from {now['hit_rate']:.1%} to {then['hit_rate']:.1%} of prompt tokens, and mean "
        f"TTFT {'rises' if change > 0 else 'falls'} by an estimated {abs(change):.1%}."
    )
