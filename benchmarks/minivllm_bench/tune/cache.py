"""`tune cache`: replays prompts, one at a time, through the real scheduler and block pool."""

import itertools
from collections.abc import Iterator, Sequence
from statistics import mean

from minivllm.config.engine_config import EVICTION_POLICIES, ITEM_BYTES, EngineConfig
from minivllm.core.kv.eviction import EVICTION_CLASSES
from minivllm.core.kv.manager import KVCacheManager
from minivllm.core.request import Request
from minivllm.core.scheduler import Scheduler
from minivllm.core.step import StepResult
from minivllm.engine.length_history import resolve_block_size
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.records.record import Record, new_record
from minivllm.sampling_params import SamplingParams
from minivllm.utils.progress import progress
from minivllm_bench.tune.cost_model import assumed
from minivllm_bench.tune.dataset import Dataset
from minivllm_bench.workloads.options import MAX_LENGTH
from minivllm_bench.workloads.traces import Trace
from minivllm_kernels.shapes import ceil_div

MAX_REPLAYED_BLOCKS = 400_000  # For each cache size and policy, unless --sample is given.
MAX_DEFAULT_SIZES = 6
MIN_GAIN = 0.002  # In hit rate. The present policy is kept unless another gains more.

# Hits depend only on which blocks are equal. So, for speed, each block is replayed as two tokens,
# and one more token stands for the partial block at a request's end.
REPLAY_BLOCK_SIZE = 2
_ONE_TOKEN = SamplingParams(temperature=0, max_tokens=1)


class Replay:
    def __init__(self, trace: Trace, block_size: int, attention_parity: float) -> None:
        self._prompts = list(_replay_prompts(trace, block_size))
        self._block_size = block_size
        self._input_lens = trace.input_lens.tolist()
        self._attention_parity = attention_parity * REPLAY_BLOCK_SIZE / block_size
        self.max_request_blocks = ceil_div(max(map(len, self._prompts)), REPLAY_BLOCK_SIZE)
        self.max_hit_rate, self.num_distinct_blocks = self._run("lru", num_blocks=MAX_LENGTH)

    def hit_rate(self, policy: str, num_blocks: int) -> float:
        if num_blocks >= self.num_distinct_blocks:  # Nothing would be evicted.
            return self.max_hit_rate
        return self._run(policy, num_blocks)[0]

    def default_sizes(self) -> list[int]:
        """Powers of two, from a cache for a few requests to one for a third of all blocks."""
        smallest = 2 * self.max_request_blocks
        powers = range(smallest.bit_length(), (self.num_distinct_blocks // 3).bit_length())
        stride = ceil_div(len(powers), MAX_DEFAULT_SIZES) or 1
        return [2**power for power in powers[::-stride]] or [smallest]

    def _run(self, policy: str, num_blocks: int) -> tuple[float, int]:
        """The share of prompt tokens that hit, and the number of blocks that were used."""
        kv = KVCacheManager(
            num_blocks,
            REPLAY_BLOCK_SIZE,
            eviction_class=EVICTION_CLASSES[policy],
            attention_parity=self._attention_parity,
        )
        scheduler = Scheduler(kv, max_num_seqs=1, token_budget=MAX_LENGTH)
        num_hits = 0
        for i, tokens in enumerate(self._prompts):
            if kv.blocks_for(len(tokens)) > num_blocks:
                continue
            request = Request(i, i, tokens.copy(), len(tokens), max_len=0, params=_ONE_TOKEN)
            scheduler.add(request, now=0)
            scheduler.update(scheduler.schedule(now=0), StepResult({i: [0]}), now=0)
            # The last prompt token is always recomputed, so its block is never a hit.
            max_hits = (self._input_lens[i] - 1) // self._block_size
            num_hits += min(max_hits, request.num_cached_tokens // REPLAY_BLOCK_SIZE)
        return num_hits * self._block_size / sum(self._input_lens), kv.pool.num_touched


def _replay_prompts(trace: Trace, block_size: int) -> Iterator[list[int]]:
    """Each request with its output, in tokens that are equal where its real blocks are."""
    ids_by_content: dict[object, int] = {}
    unshared_ids = itertools.count(-1, -1)
    for row, input_len in enumerate(trace.input_lens):
        ends = range(block_size, input_len + 1, block_size)
        if trace.prompts:
            contents: list[object] = [tuple(trace.prompts[row][e - block_size : e]) for e in ends]
        else:
            prefix_ids = trace.prefix_ids[row] if trace.prefix_ids else ()
            size = trace.prefix_block
            # A block may span several ids, and is shared only if all of them are.
            spans = ((int((e - block_size) // size), int((e - 1) // size) + 1) for e in ends)
            contents = [tuple(prefix_ids[i:j]) for i, j in spans if j <= len(prefix_ids)]
        ids = [ids_by_content.setdefault(content, len(ids_by_content)) for content in contents]
        num_full_blocks = (input_len + trace.output_lens[row] - 1) // block_size
        ids += [next(unshared_ids) for _ in range(num_full_blocks - len(ids))]
        yield [token for token in ids for _ in range(REPLAY_BLOCK_SIZE)] + [0]


def tune_cache(
    config: EngineConfig,
    dataset: Dataset,
    block_size: int | None,
    cache_bytes: Sequence[int],
    sample_size: int | None,
) -> Record:
    requests = dataset.workload.requests
    if not (requests.prefix_ids or requests.prompts):
        raise InputError(
            "These requests share no prefix, so no cache would hit. "
            "Give a Mooncake or ShareGPT --trace, --prompts, or --prefix-len."
        )
    notes = []
    if block_size is None and requests.format in ("Mooncake", "conversations"):
        block_size = max(1, round(requests.prefix_block))
        notes.append(f"Using the trace's block size of {block_size}; --block-size changes it.")
    block_size = block_size or resolve_block_size(config)
    checkpoint = Checkpoint.configured(config)
    itemsize = ITEM_BYTES[assumed(config, checkpoint).kv_cache_dtype]
    block_bytes = checkpoint.spec.block_bytes(block_size, itemsize)
    if cache_bytes and min(cache_bytes) < block_bytes:
        raise InputError(
            f"A cache of {min(cache_bytes):,} bytes is less than one block. Add a unit: 4GiB."
        )
    costs = (requests.input_lens + requests.output_lens) / block_size / MAX_REPLAYED_BLOCKS
    trace = dataset.sample(2 * MAX_LENGTH, sample_size, costs).requests
    if len(trace) < len(requests):
        counts = f"{len(trace):,} of {len(requests):,}"
        notes.append(f"Replayed the first {counts} requests; --sample sets how many.")

    # From here on, sizes are in blocks. The present one is 0 if the user has set none.
    present_size = config.num_kv_blocks or (config.kv_cache_memory or 0) // block_bytes
    with progress("Replaying", unit="replays") as report:
        replay = Replay(trace, block_size, checkpoint.spec.attention_parity)
        asked_sizes = [size // block_bytes for size in cache_bytes] or replay.default_sizes()
        sizes = sorted({*asked_sizes, present_size} - {0})
        hit_rates: dict[int, dict[str, float]] = {size: {} for size in sizes}
        for done, (size, policy) in enumerate(itertools.product(sizes, EVICTION_POLICIES), 1):
            hit_rates[size][policy] = replay.hit_rate(policy, size)
            report(done, len(sizes) * len(EVICTION_POLICIES))
    if sizes[0] < replay.max_request_blocks:
        notes.append("A request that is longer than a cache counts as a miss there.")

    warnings = []
    if checkpoint.spec.windows:
        warnings.append("Sliding windows are not replayed: every layer keeps the whole prompt.")
    if not config.enable_prefix_caching:
        warnings.append("These hit rates need enable_prefix_caching, which your config turns off.")
    if config.swap_space:
        warnings.append("swap_space is not replayed. Add it to a size to see its hits.")

    def describe_size(num_blocks: int) -> Record:
        return {"bytes": num_blocks * block_bytes, "tokens": num_blocks * block_size}

    return new_record(
        "tune.cache",
        recommended=_recommend(hit_rates, config.eviction_policy, present_size),
        model_id=config.model,
        revision=checkpoint.commit,
        workload=dataset.describe(),
        block_size=block_size,
        simulated_requests=len(trace),
        unbounded=describe_size(replay.num_distinct_blocks) | {"hit_rate": replay.max_hit_rate},
        sizes=[describe_size(size) | {"hit_rates": hit_rates[size]} for size in sizes],
        notes=notes,
        warnings=warnings,
    )


def _recommend(hit_rates: dict[int, dict[str, float]], present: str, present_size: int) -> Record:
    sizes = [present_size] if present_size else list(hit_rates)
    scores = {name: mean(hit_rates[size][name] for size in sizes) for name in EVICTION_POLICIES}
    scores[present] += MIN_GAIN
    where = "at your KV pool's size" if present_size else "averaged over these sizes"
    reason = f"No other policy has a clearly higher hit rate, {where}."
    return {"eviction_policy": max(scores, key=scores.__getitem__), "reason": reason}
