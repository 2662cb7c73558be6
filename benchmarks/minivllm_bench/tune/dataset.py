"""All the requests that a tuner is asked about, and samples of them that are quick to simulate."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minivllm.config.engine_config import EngineConfig
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.model.spec import ModelSpec
from minivllm_bench.suites.rate_search import at_rate
from minivllm_bench.tune.histogram import Histogram, read_histogram
from minivllm_bench.workloads.options import MAX_LENGTH, WorkloadOptions
from minivllm_bench.workloads.traces import Trace
from minivllm_bench.workloads.workload import Workload, WorkloadSource

NUM_SYNTHETIC_REQUESTS = 512
MAX_DRAWN_REQUESTS = 1_000_000  # From a histogram, whose counts may be far larger.
DEFAULT_OUTPUT_SHARE = 0.25
NUM_EVEN_BINS = 12


@dataclass(frozen=True)
class Dataset:
    workload: Workload
    counts: NDArray[np.int64]  # The requests that each row stands for: 1, except in a histogram.

    @cached_property
    def lengths(self) -> Counter[int]:
        """The number of requests of each length, prompt and output together."""
        requests = self.workload.requests
        lengths, rows = np.unique(requests.input_lens + requests.output_lens, return_inverse=True)
        counts = np.zeros(len(lengths), np.int64)
        np.add.at(counts, rows, self.counts)
        return Counter(dict(zip(lengths.tolist(), counts.tolist(), strict=True)))

    @property
    def has_arrival_times(self) -> bool:
        return bool(self.workload.options.request_rate or self.workload.options.trace_times)

    @property
    def order_matters(self) -> bool:
        """Whether requests are tied to their neighbours, by their times or by shared prefixes."""
        requests = self.workload.requests
        return bool(self.workload.options.trace_times or requests.prefix_ids or requests.prompts)

    def num_longer_than(self, max_len: int) -> int:
        return sum(count for length, count in self.lengths.items() if length > max_len)

    def sample(self, max_len: int, count: int | None, costs: NDArray[Any]) -> Workload:
        """Takes `count` requests or whole sessions, less the requests past `max_len` tokens.

        With no count, it takes them until their `costs`, which are by row, add up to 1.
        """
        requests = self.workload.requests
        fitting = np.flatnonzero(requests.input_lens + requests.output_lens <= max_len)
        if not self.counts[fitting].any():
            raise InputError(f"No request fits the KV pool of {max_len:,} tokens. Raise its size.")
        if len(fitting) < len(requests):
            requests = requests.take(fitting)
        counts = self.counts[fitting][requests.first_rows]
        costs = np.add.reduceat(costs[fitting], requests.first_rows)
        rng = np.random.default_rng(self.workload.seed % 2**64)
        if counts.sum() > max(MAX_DRAWN_REQUESTS, len(counts)):
            rows = rng.choice(len(counts), MAX_DRAWN_REQUESTS, p=counts / counts.sum())
        else:
            rows = np.repeat(np.arange(len(counts)), counts)
        takes_all = costs[rows].sum() <= 1 if count is None else count >= len(rows)
        # A histogram's rows are sorted by length, so even all of them must be shuffled.
        if not self.order_matters and (not takes_all or requests.format == "histogram"):
            rows = rng.permutation(rows)
        if count is None and not takes_all:
            count = max(1, int(np.searchsorted(np.cumsum(costs[rows]), 1.0)))
        sample = requests.take_sessions(rows[:count])
        # A histogram's requests of one token have none left for the output.
        sample = replace(sample, output_lens=np.maximum(sample.output_lens, 1))
        return at_rate(replace(self.workload, requests=sample), self.workload.options.request_rate)

    def describe(self) -> dict[str, Any]:
        requests = self.workload.requests
        counts = self.counts.astype(object)  # Python's integers do not overflow.
        return {
            **({} if requests.turns is None else {"sessions": requests.num_sessions}),
            "requests": int(counts.sum()),
            "input_tokens": int(counts @ requests.input_lens),
            "output_tokens": int(counts @ requests.output_lens),
            "longest": max(self.lengths),
            "source": requests.name or "random lengths",
            "format": requests.format,
            "seed": self.workload.seed,
            "request_rate": self.workload.options.request_rate,
            "trace_times": self.workload.options.trace_times,
            "scaled_requests": self.workload.scaled,
            "clipped_requests": self.workload.clipped,
            "notes": requests.notes,
            "histogram": self._bins(),
        }

    def _bins(self) -> list[dict[str, int]]:
        """Bins end at powers of two if the lengths span a wide range, and are even otherwise."""
        low = min(self.lengths)
        high = max(self.lengths)
        if high >= 16 * low:
            ends = [2**n for n in range((low - 1).bit_length(), (high - 1).bit_length())] + [high]
        else:
            steps = range(1, NUM_EVEN_BINS + 1)
            ends = sorted({low + (high - low) * step // NUM_EVEN_BINS for step in steps})
        starts = [low, *(end + 1 for end in ends)]
        bins = [{"low": starts[i], "high": end, "count": 0} for i, end in enumerate(ends)]
        for length, count in self.lengths.items():
            bins[bisect_left(ends, length)]["count"] += count
        return bins


def load_dataset(
    config: EngineConfig,
    options: WorkloadOptions,
    histogram: Path | None,
    default_trace: Callable[[int], Trace],
) -> Dataset:
    """`default_trace` makes requests from a seed, if the options name none."""
    has_lengths = options.input_len or options.output_len or options.prefix_len or options.turns
    has_file = options.trace or options.prompts
    if histogram:
        if has_lengths or has_file or options.num_prompts:
            raise InputError("--histogram gives the lengths and their counts. Drop other sources.")
        return _from_histogram(config, options, read_histogram(histogram), str(histogram))
    trace = None
    if not (has_lengths or has_file):
        trace = default_trace(config.seed)
        options = replace(options, clip_lengths=True)
    try:
        source = WorkloadSource(options, config, config.seed, trace)
    except InputError as trace_error:  # --trace also takes a histogram that has a header.
        if not options.trace or options.num_prompts or options.trace_times or has_lengths:
            raise
        try:
            table = read_histogram(Path(options.trace), needs_header=True)
        except InputError:
            raise trace_error from None
        return _from_histogram(config, options, table, options.trace)
    default_count = MAX_LENGTH if has_file or trace else NUM_SYNTHETIC_REQUESTS
    max_len = max_model_len(config, Checkpoint.configured(config).spec)
    workload = source.workload(default_count, max_len)
    return Dataset(workload, np.ones(len(workload.requests), np.int64))


def max_model_len(config: EngineConfig, spec: ModelSpec) -> int:
    """The engine's, except that a simulation may go past the model's positions."""
    return config.max_model_len or spec.default_len or spec.max_positions


def _from_histogram(
    config: EngineConfig, options: WorkloadOptions, histogram: Histogram, name: str
) -> Dataset:
    lengths, counts = np.array(sorted(histogram.counts.items()), np.int64).T
    share = DEFAULT_OUTPUT_SHARE if histogram.output_share is None else histogram.output_share
    output_lens = np.clip(np.rint(lengths * share).astype(np.int64), 1, lengths - 1)
    note = f"Took each length as prompt and output together, and {share:.0%} of it as output."
    trace = Trace(name, "histogram", lengths - output_lens, output_lens, notes=[note])
    source = WorkloadSource(options, config, config.seed, trace)
    max_len = max_model_len(config, Checkpoint.configured(config).spec)
    workload = source.workload(len(trace), max_len)
    # The workload counted rows, but a row here is many requests. Clipped rows are the last.
    num_scaled = int(counts.sum()) if workload.scaled else 0
    num_clipped = int(counts[len(counts) - workload.clipped :].sum())
    return Dataset(replace(workload, scaled=num_scaled, clipped=num_clipped), counts)
