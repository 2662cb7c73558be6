"""`tune scheduler`: searches the token budget, max_num_seqs and the policy, one at a time."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from minivllm.records.record import Record, new_record
from minivllm.utils.progress import ProgressCallback, progress
from minivllm_bench.suites.rate_search import at_rate, bisect_rate
from minivllm_bench.tune.confirm import confirm
from minivllm_bench.tune.tuner import Overrides, Tuner

MAX_WORK = 120_000
MAX_WORK_FOR_GOODPUT = 30_000  # A search for a rate simulates each candidate many times.
NUM_PASSES = 2
MIN_GAIN = 1.02  # An option changes only for this factor or more.
MIN_LOAD = 1 / 64  # The lowest rate that is tried, as a share of the throughput.
RATE_PRECISION = MIN_LOAD ** -(0.5**7)  # Seven bisections of that range, or about 3%.
RECORDED_METRICS = (
    *("output_throughput", "request_goodput", "mean_e2el_ms", "p99_e2el_ms", "p99_ttft_ms"),
    *("p99_tpot_ms", "preemptions", "attainment"),
)


class SchedulerSearch:
    """Simulates candidates on one sample of the dataset, and remembers each result."""

    def __init__(self, tuner: Tuner, min_attainment: float) -> None:
        self._tuner = tuner
        self._min_attainment = min_attainment
        self.seeks_rate = bool(tuner.objectives) and not tuner.dataset.has_arrival_times
        self.sample = tuner.sample(MAX_WORK_FOR_GOODPUT if tuner.objectives else MAX_WORK)
        self._jobs = tuner.jobs(self.sample)
        self._results: dict[tuple[Any, ...], Record] = {}

    def run(
        self, start: Overrides, axes: Mapping[str, Sequence[Any]], report: ProgressCallback
    ) -> tuple[Overrides, list[Overrides]]:
        """A coordinate search. Returns the best candidate, and all that were tried."""
        best = start
        best_score = self._score(start, to_beat=0)
        tried = [start]
        for name in list(axes) * NUM_PASSES:
            to_beat = best_score * MIN_GAIN
            for value in axes[name]:
                candidate = {**best, name: value}
                if candidate in tried:
                    continue
                tried.append(candidate)
                score = self._score(candidate, to_beat)
                if score >= to_beat and score > best_score:
                    best = candidate
                    best_score = score
                    to_beat = score * 1.001  # Now that the option changes, a small gain will do.
                report(len(tried), NUM_PASSES * sum(map(len, axes.values())))
        return best, tried

    def metrics(self, candidate: Overrides, rate: float | None = None) -> Record:
        """Requests arrive at this rate, or with None at the workload's own times."""
        key = (rate, *candidate.values())
        if key not in self._results:
            arrivals = at_rate(self.sample, rate).requests.arrivals
            times = [0.0] * len(self._jobs) if arrivals is None else arrivals.tolist()
            jobs = [job._replace(arrival=time) for job, time in zip(self._jobs, times, strict=True)]
            metrics = self._tuner.predict(candidate, jobs)
            goodput = metrics["request_goodput"]
            attainment = None if goodput is None else goodput / metrics["request_throughput"]
            self._results[key] = metrics | {"attainment": attainment}
        return self._results[key]

    def highest_rate(self, candidate: Overrides, to_beat: float = 0) -> float:
        """The highest rate that meets the objectives, or 0 if none from `to_beat` up does."""
        passes = partial(self._meets_objectives, candidate)
        if not self._tuner.objectives or (to_beat and not passes(to_beat)):
            return 0
        # A short sample can pass above the throughput, while its queue grows.
        high = self.metrics(candidate, math.inf)["request_throughput"]
        low = to_beat or high * MIN_LOAD
        if high < low or not passes(low):
            return 0
        return high if passes(high) else bisect_rate(passes, low, high, RATE_PRECISION)

    def _meets_objectives(self, candidate: Overrides, rate: float) -> bool:
        return self.metrics(candidate, rate)["attainment"] >= self._min_attainment - 1e-9

    def _score(self, candidate: Overrides, to_beat: float) -> float:
        if self.seeks_rate:
            return self.highest_rate(candidate, to_beat)
        metrics = self.metrics(candidate)
        return metrics["request_goodput"] if self._tuner.objectives else self._tuner.score(metrics)


def tune_scheduler(tuner: Tuner, axes: Mapping[str, Sequence[Any]], attainment: float) -> Record:
    """`axes` has the values to try for each option."""
    present = {
        "max_num_seqs": tuner.config.max_num_seqs,
        "max_num_batched_tokens": tuner.token_budget,
        "scheduling_policy": tuner.config.scheduling_policy,
    }
    search = SchedulerSearch(tuner, attainment)
    budgets = _budgets_that_fit(tuner, axes["max_num_batched_tokens"], search.sample.longest)
    with progress("Simulating", unit="settings") as report:
        best, tried = search.run(present, {**axes, "max_num_batched_tokens": budgets}, report)
        present_rate = search.highest_rate(present)
        # Near its limit, a sample can pass one rate and fail a lower one. That is no real gain.
        if search.seeks_rate and search.highest_rate(best) < present_rate * MIN_GAIN:
            best = present
        best_rate = search.highest_rate(best) or None
        rate = best_rate if search.seeks_rate else None
        rows = [
            {**tested, **{name: search.metrics(tested, rate)[name] for name in RECORDED_METRICS}}
            for tested in tried
        ]
    if tuner.objectives and not best_rate:
        tuner.warnings.append("No rate meets --goodput. Loosen it, or lower --attainment.")
    if best["scheduling_policy"] in ("sjf", "ljf", "throughput"):
        tuner.notes.append("That policy reads max_tokens, which here is the true output length.")

    reason = "It is the best that was simulated."
    if best == present:
        reason = f"No change is predicted to gain {MIN_GAIN - 1:.0%}."
    measured = None
    if tuner.options.measure:
        shortlist = [best] if best == present else [best, present]
        measured = confirm(tuner, at_rate(search.sample, rate), shortlist)
        if measured["finalists"][0]["behind"] and not tuner.objectives:
            best = present
            reason = "The best simulated options measured slower than your present ones."
    return new_record(
        "tune.scheduler",
        recommended={**best, "reason": reason, "max_request_rate": best_rate},
        present={**present, "max_request_rate": present_rate or None},
        objectives_ms=dict(tuner.objectives),
        attainment=attainment,
        request_rate=rate,
        candidates=rows,
        simulated_requests=len(search.sample.requests),
        measured=measured,
        **tuner.describe(),
    )


def _budgets_that_fit(tuner: Tuner, budgets: Sequence[int], request_len: int) -> list[int]:
    """A windowed layer holds its window and one step's tokens, so a larger budget needs more KV."""
    fitting = [n for n in budgets if tuner.max_request_len(tuner.block_size, n) >= request_len]
    if too_large := set(budgets) - set(fitting):
        tuner.notes.append(
            f"Token budgets from {min(too_large):,} up were not tried: "
            "with them, the longest request would not fit the KV pool."
        )
    return fitting
