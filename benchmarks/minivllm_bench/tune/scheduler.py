"""tune scheduler"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from minivllm.records.record import Record, new_record
from minivllm.utils.progress import Report, progress
from minivllm_bench.driver.loop import Job
from minivllm_bench.tune.confirm import confirm
from minivllm_bench.tune.population import at_rate
from minivllm_bench.tune.study import Options, Study

THROUGHPUT_EFFORT, GOODPUT_EFFORT = 120_000, 30_000
PASSES = 2
WORTH_CHANGING = 1.02
LOWEST_LOAD, BISECTIONS = 1 / 64, 7  # Rates are found to about 3%.
_KEPT = (
    *("output_throughput", "request_goodput", "mean_e2el_ms", "p99_e2el_ms", "p99_ttft_ms"),
    *("p99_tpot_ms", "preemptions"),
)


class _Trials:
    """Simulations of one sample, each made once."""

    def __init__(self, study: Study, attainment: float) -> None:
        self._study, self._attainment = study, attainment
        self.sample = study.sample(GOODPUT_EFFORT if study.objectives else THROUGHPUT_EFFORT)
        self._jobs = study.jobs(self.sample)
        self._results: dict[tuple[Any, ...], dict[str, Any]] = {}

    def run(self, options: Options, rate: float | None = None) -> dict[str, Any]:
        """At the workload's own times, unless a rate is given."""
        key = rate, *options.values()
        if key not in self._results:
            metrics = self._study.predict(
                options, self._jobs if rate is None else self._timed(rate)
            )
            good = metrics["request_goodput"]
            attained = None if good is None else good / metrics["request_throughput"]
            self._results[key] = metrics | {"attainment": attained}
        return self._results[key]

    def _timed(self, rate: float) -> list[Job]:
        times = at_rate(self.sample, rate).requests.arrivals if rate < float("inf") else None
        arrivals = [0.0] * len(self._jobs) if times is None else times.tolist()
        return [job._replace(arrival=one) for job, one in zip(self._jobs, arrivals, strict=True)]

    def meets(self, options: Options, rate: float) -> bool:
        return self.run(options, rate)["attainment"] >= self._attainment - 1e-9

    def highest_rate(self, options: Options, to_beat: float = 0) -> float:
        """0 if no rate meets the objectives, or none above `to_beat`."""
        if to_beat and not self.meets(options, to_beat):
            return 0
        # A short sample can meet them at a rate that the engine could not keep up.
        high = self.run(options, float("inf"))["request_throughput"]
        low = to_beat or high * LOWEST_LOAD
        if high < low or not self.meets(options, low):
            return 0
        if self.meets(options, high):
            return high
        while high / low > LOWEST_LOAD ** -(0.5**BISECTIONS):
            middle = (low * high) ** 0.5
            low, high = (middle, high) if self.meets(options, middle) else (low, middle)
        return low


def tune_scheduler(study: Study, axes: Mapping[str, Sequence[Any]], attainment: float) -> Record:
    config, objectives = study.config, study.objectives
    present = {
        "max_num_seqs": config.max_num_seqs,
        "max_num_batched_tokens": study.token_budget,
        "scheduling_policy": config.scheduling_policy,
    }
    trials, seeks_rate = _Trials(study, attainment), bool(objectives) and not study.population.timed

    def worth(options: Options, to_beat: float) -> float:
        if seeks_rate:
            return trials.highest_rate(options, to_beat)
        metrics = trials.run(options)
        return metrics["request_goodput"] if objectives else study.merit(metrics)

    with progress("Simulating") as report:
        best, tried = _search(present, axes, worth, report)
        present_rate, best_rate = (
            trials.highest_rate(one) if objectives else 0 for one in (present, best)
        )
        # Near the limit a sample can pass one rate and fail a lower, which is no gain.
        if seeks_rate and best_rate < present_rate * WORTH_CHANGING:
            best, best_rate = present, present_rate
        rate = best_rate if seeks_rate and best_rate else None
        candidates = [
            {**one, **{name: trials.run(one, rate)[name] for name in (*_KEPT, "attainment")}}
            for one in tried
        ]
    if objectives and not best_rate:
        study.warnings.append("No rate meets these objectives. Loosen them, or lower --attainment.")
    if best["scheduling_policy"] in ("sjf", "ljf", "throughput"):
        study.notes.append("That policy reads max_tokens, which here is each output's true length.")

    reason = "It is the best that was simulated."
    if best == present:
        reason = f"No change is predicted to gain {WORTH_CHANGING - 1:.0%}."
    measured = None
    if study.method.measure:
        finalists = [best] if best == present else [best, present]
        measured = confirm(study, at_rate(trials.sample, rate), finalists)
        if measured["finalists"][0]["behind"] and not objectives:
            best, reason = present, "The simulation's choice measured slower than these."
    return new_record(
        "tune.scheduler",
        recommended={**best, "reason": reason, "max_request_rate": best_rate or None},
        present={**present, "max_request_rate": present_rate or None},
        objectives_ms=dict(objectives),
        attainment=attainment,
        request_rate=rate,
        candidates=candidates,
        simulated_requests=len(trials.sample.requests),
        measured=measured,
        **study.describe(),
    )


def _search(
    start: Options,
    axes: Mapping[str, Sequence[Any]],
    worth: Callable[[Options, float], float],
    report: Report,
) -> tuple[Options, list[Options]]:
    """One option at a time, taking its best value if that gains enough. Also gives all it tried."""
    best, most, tried = start, worth(start, 0), [start]
    for name in [*axes] * PASSES:
        to_beat = most * WORTH_CHANGING
        for options in [{**best, name: value} for value in axes[name]]:
            if options not in tried:
                tried.append(options)
                if (own := worth(options, to_beat)) >= to_beat and own > most:
                    best, most, to_beat = options, own, own * 1.001
                report(len(tried), PASSES * sum(map(len, axes.values())))
    return best, tried
