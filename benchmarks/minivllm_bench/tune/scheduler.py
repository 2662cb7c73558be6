"""`tune scheduler`: searches the token budget, max_num_seqs and the policy, one at a time."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from minivllm.records.record import Record, new_record
from minivllm.utils.progress import ProgressCallback, progress
from minivllm_bench.driver.jobs import Job, Turn
from minivllm_bench.suites.rate_search import at_rate, bisect_rate
from minivllm_bench.tune.gains import Rule
from minivllm_bench.tune.objectives import (
    Simulate,
    attainment_of,
    is_enough,
    is_out_of_reach,
    unmet_under_load,
    unmet_when_idle,
)
from minivllm_bench.tune.tuner import Overrides, Tuner
from minivllm_bench.tune.verdict import Verdict, decide

MAX_WORK = 120_000
MAX_WORK_FOR_GOODPUT = 30_000  # A search for a rate simulates each candidate many times.
NUM_PASSES = 2
MAX_STEP = 0.02  # The search moves for a gain of this much, or of --max-regret if that is less.
MAX_GAIN = 1e6  # Over options under which no request meets the objectives.
MIN_LOAD = 1 / 64  # The lowest rate that is tried, as a share of the throughput.
RATE_PRECISION = MIN_LOAD ** -(0.5**7)  # Seven bisections of that range, or about 3%.
RECORDED_METRICS = (
    *("output_throughput", "request_goodput", "mean_e2el_ms", "p99_e2el_ms", "p99_ttft_ms"),
    *("p90_ttft_ms", "p90_tpot_ms", "p90_e2el_ms", "p99_tpot_ms", "preemptions", "attainment"),
)


class SchedulerSearch:
    """Simulates candidates on one sample of the dataset, and remembers each result."""

    def __init__(self, tuner: Tuner, min_attainment: float) -> None:
        self._tuner = tuner
        self._min_attainment = min_attainment
        self.seeks_rate = bool(tuner.objectives) and not tuner.dataset.has_arrival_times
        self.sample = tuner.sample(MAX_WORK_FOR_GOODPUT if tuner.objectives else MAX_WORK)
        self.jobs = tuner.jobs(self.sample)
        self.judged_by = tuner.judged_by
        if tuner.objectives:
            self.judged_by = "max_request_rate" if self.seeks_rate else "request_goodput"
        self._results: dict[tuple[Any, ...], Record] = {}

    def run(
        self, start: Overrides, axes: Mapping[str, Sequence[Any]], report: ProgressCallback
    ) -> tuple[Overrides, list[Overrides]]:
        """A coordinate search. Returns the best candidate, and all that were tried."""
        best = start
        best_score = self.score(start)
        tried = [start]
        for name in list(axes) * NUM_PASSES:
            to_beat = best_score * (1 + min(MAX_STEP, self._tuner.options.regret_limit))
            for value in axes[name]:
                candidate = {**best, name: value}
                if candidate in tried:
                    continue
                tried.append(candidate)
                score = self.score(candidate, to_beat)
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
            metrics = self._tuner.predict(candidate, self._jobs_at(rate))
            attainment = attainment_of(metrics) if self._tuner.objectives else None
            self._results[key] = metrics | {"attainment": attainment}
        return self._results[key]

    def _jobs_at(self, rate: float | None) -> list[Job]:
        requests = at_rate(self.sample, rate).requests
        if requests.arrivals is None:
            return [job._replace(arrival=0.0) for job in self.jobs]
        times = requests.arrivals[requests.first_rows].tolist()
        return [job._replace(arrival=time) for job, time in zip(self.jobs, times, strict=True)]

    def _sustained_rate(self, candidate: Overrides) -> float:
        """Jobs a second, from an engine that is never idle. So no session stops to think."""
        key = ("sustained", *candidate.values())
        if key not in self._results:
            jobs = [
                Job(*job[:2], later_turns=[Turn(*turn[:2]) for turn in job.later_turns])
                for job in self.jobs
            ]
            self._results[key] = self._tuner.predict(candidate, jobs)
        return len(self.jobs) / self._results[key]["duration"]

    def highest_rate(self, candidate: Overrides, to_beat: float = 0) -> float:
        """The highest rate that meets the objectives, or 0 if none from `to_beat` up does."""
        passes = partial(self._meets_objectives, candidate)
        if not self._tuner.objectives or (to_beat and not passes(to_beat)):
            return 0
        # A short sample can pass above the throughput, while its queue grows.
        high = self._sustained_rate(candidate)
        low = to_beat or high * MIN_LOAD
        if high < low or not passes(low):
            return 0
        return high if passes(high) else bisect_rate(passes, low, high, RATE_PRECISION)

    def is_acceptable(self, candidate: Overrides) -> bool:
        """Whether it meets the objectives at the workload's own times, or with none at any rate."""
        if self.seeks_rate:
            return self.highest_rate(candidate) > 0
        return not self._tuner.objectives or self._meets_objectives(candidate, None)

    def is_hopeless(self, present: Overrides, largest_budget: int) -> bool:
        demands = self._tuner.objectives, self._min_attainment
        return not self.is_acceptable(present) and is_out_of_reach(
            self._alone(present, largest_budget), self.jobs, *demands
        )

    def _alone(self, candidate: Overrides, largest_budget: int) -> Simulate:
        """A request that is alone is fastest with its prompt in as few steps as can be."""
        return partial(self._tuner.predict, {**candidate, "max_num_batched_tokens": largest_budget})

    def why_unmet(self, best: Overrides, largest_budget: int) -> list[Record]:
        demands = self._tuner.objectives, self._min_attainment
        if unmet := unmet_when_idle(self._alone(best, largest_budget), self.jobs, *demands):
            return unmet
        jobs = self._jobs_at(self._sustained_rate(best) * MIN_LOAD if self.seeks_rate else None)
        return unmet_under_load(partial(self._tuner.predict, best), jobs, *demands)

    def _meets_objectives(self, candidate: Overrides, rate: float | None) -> bool:
        return is_enough(self.metrics(candidate, rate)["attainment"], self._min_attainment)

    def score(self, candidate: Overrides, to_beat: float = 0) -> float:
        if self.seeks_rate:
            return self.highest_rate(candidate, to_beat)
        metrics = self.metrics(candidate)
        return metrics["request_goodput"] if self._tuner.objectives else self._tuner.score(metrics)


def tune_scheduler(tuner: Tuner, axes: Mapping[str, Sequence[Any]], attainment: float) -> Record:
    """`axes` has the values to try for each option."""
    present: Overrides = {
        "max_num_seqs": tuner.config.max_num_seqs,
        "max_num_batched_tokens": tuner.token_budget,
        "scheduling_policy": tuner.config.scheduling_policy,
    }
    search = SchedulerSearch(tuner, attainment)
    budgets = _budgets_that_fit(tuner, axes["max_num_batched_tokens"], search.sample.longest)
    largest_budget = max([tuner.token_budget, *budgets])
    axes = {**axes, "max_num_batched_tokens": budgets}
    with progress("Simulating", unit="settings") as report:
        is_hopeless = search.is_hopeless(present, largest_budget)
        best, tried = search.run(present, {} if is_hopeless else axes, report)
        if not search.seeks_rate and not search.is_acceptable(best):
            best = max(filter(search.is_acceptable, tried), key=search.score, default=best)
        rate = (search.highest_rate(best) or None) if search.seeks_rate else None
        rows = [
            {**tested, **{name: search.metrics(tested, rate)[name] for name in RECORDED_METRICS}}
            for tested in tried
        ]
    recommended = None
    unmet = []
    chosen = present
    if search.is_acceptable(best):
        verdict = _decide(tuner, search, present, best)
        chosen = verdict.change.options if verdict.change else present
        recommended = _with_rate(search, chosen) | {"reason": verdict.reason}
        entries = verdict.entries
        if chosen["scheduling_policy"] in ("sjf", "ljf", "throughput"):
            tuner.notes.append(
                "That policy reads max_tokens, which here is the true output length."
            )
    else:
        unmet = search.why_unmet(best, largest_budget)
        entries = {"judged_by": search.judged_by, "outcome": "failed", "measured": None}
    return new_record(
        "tune.scheduler",
        recommended=recommended,
        present=_with_rate(search, present),
        objectives_ms=dict(tuner.objectives),
        attainment=attainment,
        unmet=unmet,
        request_rate=rate,
        candidates=rows,
        by_turn=search.metrics(chosen, rate)["by_turn"],
        simulated_requests=len(search.sample.requests),
        **entries,
        **tuner.describe(),
    )


def _with_rate(search: SchedulerSearch, options: Overrides) -> Record:
    return {**options, "max_request_rate": search.highest_rate(options) or None}


def _decide(tuner: Tuner, search: SchedulerSearch, present: Overrides, best: Overrides) -> Verdict:
    rule = Rule(search.judged_by, tuner.options.regret_limit)
    present_score = search.score(present)
    speed = search.score(best) / present_score if present_score else MAX_GAIN
    gains = [] if best == present else [rule.predicted(best, speed)]
    verdict = decide(tuner, search.jobs, rule, present, gains)
    if search.is_acceptable(present):
        return verdict
    # Meeting the objectives matters, however small the gain.
    reason = "These are predicted to meet the objectives, and your present options are not."
    entries = verdict.entries | ({} if present_score else {"gain": None})
    if entries["outcome"] == "passed":
        entries["outcome"] = "undecided"
    return Verdict(gains[0], reason, entries)


def _budgets_that_fit(tuner: Tuner, budgets: Sequence[int], request_len: int) -> list[int]:
    """A windowed layer holds its window and one step's tokens, so a larger budget needs more KV."""
    fitting = [n for n in budgets if tuner.max_request_len(tuner.block_size, n) >= request_len]
    if too_large := set(budgets) - set(fitting):
        tuner.notes.append(
            f"Token budgets from {min(too_large):,} up were not tried: "
            "with them, the longest request would not fit the KV pool."
        )
    return fitting
