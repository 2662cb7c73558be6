"""All the requests that a tuner is asked about, and samples of them that are quick to run."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minivllm.errors import InputError
from minivllm_bench.tune.histogram import Histogram, read_histogram
from minivllm_bench.workloads.options import MAX_LENGTH, WorkloadOptions
from minivllm_bench.workloads.traces import Trace
from minivllm_bench.workloads.workload import Source, Workload, random_arrivals

SYNTHETIC_REQUESTS = 512
MOST_DRAWN = 1_000_000  # From a histogram, whose counts may be far larger.
OUTPUT_SHARE = 0.25
BINS = 12


@dataclass(frozen=True)
class Population:
    workload: Workload
    counts: NDArray[np.int64]  # How many requests each of its rows stands for.

    @cached_property
    def lengths(self) -> Counter[int]:
        """Requests by the length of prompt and output together."""
        requests = self.workload.requests
        lengths, rows = np.unique(requests.input_lens + requests.output_lens, return_inverse=True)
        counts = np.zeros(len(lengths), np.int64)
        np.add.at(counts, rows, self.counts)
        return Counter(dict(zip(lengths.tolist(), counts.tolist(), strict=True)))

    @property
    def timed(self) -> bool:
        return bool(self.workload.options.request_rate or self.workload.options.trace_times)

    @property
    def ordered(self) -> bool:
        """Whether a request's neighbours matter to it, through time or a shared prefix."""
        requests = self.workload.requests
        return bool(self.workload.options.trace_times or requests.prefix_ids or requests.prompts)

    def longer_than(self, length: int) -> int:
        return sum(count for own, count in self.lengths.items() if own > length)

    def sample(
        self, longest: int, count: int | None, effort: Callable[[Any, Any], Any]
    ) -> Workload:
        """`count` requests of at most `longest` tokens, or else those whose efforts add up to 1."""
        requests = self.workload.requests
        totals = requests.input_lens + requests.output_lens
        counts = np.where(totals <= longest, self.counts, 0)
        if not counts.any():
            raise InputError(f"No request fits the KV pool of {longest:,} tokens. Raise its size.")
        random = np.random.default_rng(self.workload.seed % 2**64)
        if counts.sum() > max(MOST_DRAWN, len(counts)):
            rows = random.choice(len(counts), MOST_DRAWN, p=counts / counts.sum())
        else:
            rows = np.repeat(np.arange(len(counts)), counts)
        efforts = effort(requests.input_lens, requests.output_lens)
        whole = efforts[rows].sum() <= 1 if count is None else count >= len(rows)
        if not self.ordered and (
            not whole or self.counts.max() > 1 or requests.format == "histogram"
        ):
            rows = random.permutation(rows)
        if count is None and not whole:
            count = max(1, int(np.searchsorted(np.cumsum(efforts[rows]), 1.0)))
        # A histogram's shortest requests have no token to spare for the output.
        taken = requests.take(rows[:count])
        taken = replace(taken, output_lens=np.maximum(taken.output_lens, 1))
        return at_rate(replace(self.workload, requests=taken), self.workload.options.request_rate)

    def describe(self) -> dict[str, Any]:
        requests, counts = self.workload.requests, self.counts.astype(object)  # No overflow.
        return {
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
        """Doubling in width if the lengths span much, and even if they do not."""
        low, high = min(self.lengths), max(self.lengths)
        if high >= 16 * low:
            ends = [
                1 << power for power in range((low - 1).bit_length(), (high - 1).bit_length() + 1)
            ]
        else:
            ends = sorted({low + (high - low) * step // BINS for step in range(1, BINS + 1)})
        counts: Counter[int] = Counter()
        for length, count in self.lengths.items():
            counts[next(end for end in ends if end >= length)] += count
        starts = [low, *(end + 1 for end in ends)]
        return [
            {"low": start, "high": min(end, high), "count": counts[end]}
            for start, end in zip(starts, ends, strict=False)
        ]


def at_rate(workload: Workload, rate: float | None) -> Workload:
    """The same requests, arriving at this rate. With None they keep their times."""
    if rate is None:
        return workload
    options = replace(workload.options, request_rate=rate, trace_times=False, trace_speed=1.0)
    arrivals = random_arrivals(options, workload.seed, len(workload.requests))
    return replace(
        workload, options=options, requests=replace(workload.requests, arrivals=arrivals)
    )


@dataclass(frozen=True)
class Origin:
    """Reads its file at once, so that a mistake in it is found before anything slow."""

    source: Source
    counts: NDArray[np.int64] | None = None
    rows: int = SYNTHETIC_REQUESTS

    def population(self, max_len: int) -> Population:
        workload = self.source.workload(self.rows, max_len)
        if self.counts is None:
            return Population(workload, np.ones(len(workload.requests), np.int64))
        # The workload counted rows, and a row of a histogram is many requests.
        clipped = workload.clipped and int(self.counts[-workload.clipped :].sum())
        scaled = workload.scaled and int(self.counts.sum())
        return Population(replace(workload, scaled=scaled, clipped=clipped), self.counts)


def open_origin(
    options: WorkloadOptions,
    histogram: Path | None,
    model: str,
    seed: int,
    built_in: Callable[[int], Trace],
) -> Origin:
    lengths = options.input_len or options.output_len or options.prefix_len
    if histogram:
        if lengths or options.trace or options.prompts or options.num_prompts:
            raise InputError("--histogram gives the lengths and their counts. Drop other sources.")
        return _from_histogram(read_histogram(histogram), str(histogram), options, model, seed)
    if options.trace or options.prompts:
        try:
            return Origin(Source(options, model, seed), rows=MAX_LENGTH)
        except ValueError as error:
            if not options.trace or options.num_prompts or options.trace_times:
                raise
            try:
                found = read_histogram(Path(options.trace), needs_header=True)
            except ValueError:
                raise error from None
            return _from_histogram(found, options.trace, options, model, seed)
    if lengths:
        return Origin(Source(options, model, seed))
    fitted = replace(options, clip_lengths=True)
    return Origin(Source(fitted, model, seed, built_in(seed)), rows=MAX_LENGTH)


def _from_histogram(
    histogram: Histogram, name: str, options: WorkloadOptions, model: str, seed: int
) -> Origin:
    lengths, counts = np.array(sorted(histogram.counts.items()), np.int64).T
    share = OUTPUT_SHARE if histogram.output_share is None else histogram.output_share
    outputs = np.minimum(np.maximum(1, np.rint(lengths * share).astype(np.int64)), lengths - 1)
    note = f"Took each length as prompt and output together, and {share:.0%} of it as output."
    trace = Trace(name, "histogram", lengths - outputs, outputs, notes=[note])
    return Origin(Source(options, model, seed, trace), counts, MAX_LENGTH)
