"""tune cache: a workload's prompts, one at a time, through the real scheduler and block pool."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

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
from minivllm_bench.tune.population import Origin
from minivllm_bench.workloads.options import MAX_LENGTH
from minivllm_bench.workloads.traces import Trace

MOST_BLOCKS = 400_000  # Replayed for each point, unless --sample asks for more.
DEFAULT_SIZES = 5
WORTH_CHANGING = 0.002

# Only which blocks are equal matters, so a block is replayed as two tokens, whatever its size.
# One more token stands for the partial block at the end.
_STAND_IN = 2
_PARAMS = SamplingParams(temperature=0, max_tokens=1)


@dataclass(frozen=True)
class _Replay:
    prompts: list[list[int]]
    reusable: list[int]  # Each prompt's blocks that can be hits: never that of its last token.
    block_size: int
    input_tokens: int
    attention_parity: float

    def hit_rate(self, policy: str, blocks: int) -> tuple[float, int]:
        """Also gives how many blocks were used."""
        parity = self.attention_parity * _STAND_IN / self.block_size
        kv = KVCacheManager(
            blocks, _STAND_IN, True, EVICTION_CLASSES[policy], attention_parity=parity
        )
        scheduler, hits = Scheduler(kv, 1, MAX_LENGTH), 0
        for index, (tokens, reusable) in enumerate(zip(self.prompts, self.reusable, strict=True)):
            if kv.blocks_for(len(tokens)) <= blocks:
                request = Request(index, index, tokens[:], len(tokens), 0, _PARAMS)
                scheduler.add(request, 0)
                scheduler.update(scheduler.schedule(0), StepResult({index: [0]}), 0)
                hits += min(reusable, request.num_cached_tokens // _STAND_IN)
        return hits * self.block_size / self.input_tokens, kv.pool.num_touched


def tune_cache(
    config: EngineConfig,
    origin: Origin,
    block_size: int | None,
    sizes: Sequence[int],
    sample: int | None,
) -> Record:
    checkpoint, notes = Checkpoint(config.model), []
    spec = checkpoint.spec
    population = origin.population(config.max_model_len or spec.max_positions)
    whole = population.workload.requests
    if not (whole.prefix_ids or whole.prompts):
        raise InputError(
            "These requests share no prefix, so no cache would hit. "
            "Give a Mooncake or ShareGPT --trace, --prompts, or --prefix-len."
        )
    if block_size is None and whole.format in ("Mooncake", "conversations"):
        block_size = max(1, round(whole.prefix_block))
        notes.append(
            f"Blocks are of {block_size} tokens, as the trace's ids are; see --block-size."
        )
    size = block_size or resolve_block_size(config)
    block_bytes = spec.block_bytes(size, ITEM_BYTES[assumed(config, checkpoint).kv_cache_dtype])
    if sizes and min(sizes) < block_bytes:
        raise InputError(
            f"A cache of {min(sizes):,} bytes is less than one block. Add a unit: 4GiB."
        )
    trace = population.sample(
        2 * MAX_LENGTH, sample, lambda ins, outs: (ins + outs) / size / MOST_BLOCKS
    ).requests
    if len(trace) < len(whole):
        notes.append(f"Replayed the first {len(trace):,} of {len(whole):,} requests; see --sample.")
    replay = _Replay(
        list(_stand_ins(trace, size)),
        ((trace.input_lens - 1) // size).tolist(),
        *(size, int(trace.input_lens.sum()), spec.attention_parity),
    )

    longest = max(map(len, replay.prompts)) // _STAND_IN + 1
    points: list[Record] = []
    with progress("Replaying") as report:
        ceiling, all_blocks = replay.hit_rate("lru", MAX_LENGTH)
        own = config.kv_cache_memory or (config.num_kv_blocks or 0) * block_bytes
        wanted = {one // block_bytes for one in sizes} or _spaced(longest, all_blocks)
        pools = sorted({*wanted, own // block_bytes} - {0})
        for blocks in pools:
            rates = {}
            for policy in EVICTION_POLICIES:
                rates[policy] = (
                    ceiling if blocks >= all_blocks else replay.hit_rate(policy, blocks)[0]
                )
                report(
                    len(points) * len(EVICTION_POLICIES) + len(rates),
                    len(pools) * len(EVICTION_POLICIES),
                )
            points.append(
                {"bytes": blocks * block_bytes, "tokens": blocks * size, "hit_rates": rates}
            )
    if pools[0] < longest:
        notes.append("A request that is longer than a cache counts as a miss there.")

    judged = [one for one in points if one["bytes"] == own // block_bytes * block_bytes] or points
    means = {p: statistics.mean(one["hit_rates"][p] for one in judged) for p in EVICTION_POLICIES}
    best = max(means, key=lambda one: means[one] + WORTH_CHANGING * (one == config.eviction_policy))
    where = "at your pool's size" if len(judged) < len(points) else "averaged over these sizes"
    return new_record(
        "tune.cache",
        recommended={"eviction_policy": best, "reason": f"No other hits clearly more, {where}."},
        model_id=config.model,
        workload=population.describe(),
        block_size=size,
        simulated_requests=len(trace),
        unbounded={
            "bytes": all_blocks * block_bytes,
            "tokens": all_blocks * size,
            "hit_rate": ceiling,
        },
        sizes=points,
        notes=notes,
        warnings=[],
    )


def _spaced(smallest: int, largest: int) -> list[int]:
    """Powers of two, from a cache that holds a few requests to one that holds a third of all."""
    powers = range((2 * smallest).bit_length(), max(largest // 3, 1).bit_length())
    stride = max(1, -(-len(powers) // (DEFAULT_SIZES + 1)))
    return [1 << power for power in powers[::-stride]] or [2 * smallest]


def _stand_ins(trace: Trace, size: int) -> Iterator[list[int]]:
    names: dict[object, int] = {}
    unique = itertools.count(-1, -1)
    for row, (inputs, outputs) in enumerate(zip(trace.input_lens, trace.output_lens, strict=True)):
        ends = range(size, inputs + 1, size)
        if trace.prompts:
            keys: list[object] = [tuple(trace.prompts[row][end - size : end]) for end in ends]
        else:
            ids = trace.prefix_ids[row] if trace.prefix_ids else ()
            covered = (int((end - 1) // trace.prefix_block) for end in ends)
            keys = [ids[index] for index in covered if index < len(ids)]
        blocks = [names.setdefault(key, len(names)) for key in keys]
        blocks += [next(unique) for _ in range((inputs + outputs - 1) // size - len(blocks))]
        yield [*(token for token in blocks for _ in range(_STAND_IN)), 0]
