"""What each cache would give a workload: its hits, its misses and its TTFT."""

from dataclasses import dataclass, field

import numpy as np

from minivllm.records.record import Record
from minivllm.utils.progress import ProgressCallback, silent
from minivllm_bench.tune.cache_replay import Cache, Replay
from minivllm_bench.tune.cache_requests import Chains
from minivllm_bench.tune.idle_latency import IdleLatency


@dataclass
class Outcomes:
    """The hits, misses and TTFT of each cache that has been replayed."""

    requests: Chains
    replay: Replay
    latency: IdleLatency
    block_bytes: int
    copy_bytes_per_second: float
    ttft_limit_ms: float | None
    report: ProgressCallback = silent
    num_expected: int = 0
    known: dict[Cache, Record] = field(default_factory=dict)

    def of(self, cache: Cache) -> Record:
        if cache not in self.known:
            self.known[cache] = self._measure(cache)
            self.report(len(self.known), max(self.num_expected, len(self.known) + 1))
        return self.known[cache]

    def ttft(self, cache: Cache) -> float:
        return float(self.of(cache)["mean_ttft_ms"])

    def _measure(self, cache: Cache) -> Record:
        chains, size = self.requests.chains, self.requests.block_size
        hits, swapped_in, swapped_out = np.array(self.replay.run(cache)).T
        cached = zip(chains, (hits * size).tolist(), strict=True)
        prefills = np.array([self.latency.ttft(chain.input_len, num) for chain, num in cached])
        copies = (swapped_in + swapped_out) * (self.block_bytes / self.copy_bytes_per_second)
        ttfts = 1000 * (prefills + copies)
        total = self.requests.input_tokens
        possible = size * sum(chain.max_hits for chain in chains)
        seen = size * sum(chain.seen_blocks for chain in chains)
        no_state = {"no_state": (seen - possible) / total} if self.requests.states.size else {}
        changed = sum(chain.changed_tokens for chain in chains)
        limit = self.ttft_limit_ms
        return {
            "hit_rate": int(hits.sum()) * size / total,
            "swap_hit_rate": int(swapped_in.sum()) * size / total,
            "misses": {
                "first_seen": (total - seen - changed) / total,
                "evicted": (possible - int(hits.sum()) * size) / total,
                "prefix_changed": changed / total,
                **no_state,
            },
            "mean_ttft_ms": float(ttfts.mean()),
            "median_ttft_ms": float(np.median(ttfts)),
            "p90_ttft_ms": float(np.percentile(ttfts, 90)),
            "attainment": None if limit is None else float((ttfts <= limit).mean()),
        }
