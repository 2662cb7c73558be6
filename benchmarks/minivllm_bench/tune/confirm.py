"""Has a tuner's finalists take turns with the present setting, as the sides of `bench ab` do."""

import logging
import math
import time
from bisect import bisect_right
from collections.abc import Callable, Sequence

import numpy as np

from minivllm.config.engine_config import EngineConfig
from minivllm.errors import InputError
from minivllm.records.record import Record
from minivllm.utils import machine_load
from minivllm.utils.progress import progress
from minivllm_bench.driver.jobs import Job, Turn
from minivllm_bench.harness import results
from minivllm_bench.harness.rounds import Contest, RoundLength, Side
from minivllm_bench.harness.session import PreparedWorkload
from minivllm_bench.stats.intervals import Ratio
from minivllm_bench.stats.paired import MIN_STARTS_TO_STOP, Looks, PairedRuns, disturbance
from minivllm_bench.tune.gains import Gain, Rule
from minivllm_bench.tune.tuner import Overrides, Tuner
from minivllm_bench.workloads.options import MAX_LENGTH
from minivllm_kernels.shapes import ceil_div

logger = logging.getLogger("minivllm.tune")

DEFAULT_SECONDS = 20
RUNS_A_SIDE = 12  # A run is sized as if this many filled the time. Starts take most of it.
MIN_BATCH = 16
MIN_OUTPUT_LEN = 8
METRICS = ("output_throughput", "request_goodput", "mean_e2el_ms", "p99_e2el_ms", "p99_ttft_ms")
NO_RUNS: Record = {"requests": 0, "repeats": 0, "setting": "", "finalists": []}


def confirm(
    tuner: Tuner, jobs: Sequence[Job], rule: Rule, present: Overrides, gains: Sequence[Gain]
) -> tuple[Record, list[Gain]]:
    """Returns the record of the runs, and the gains as the runs correct them."""
    began = time.monotonic()
    seconds = tuner.options.measure_seconds or DEFAULT_SECONDS
    settings = [present, *(gain.options for gain in gains)]
    jobs = _shorten(tuner, jobs, seconds / (RUNS_A_SIDE * len(settings)))
    prepared = PreparedWorkload(tuner.dataset.workload, jobs, tuner.objectives)
    predictions = [tuner.predict(options, jobs) for options in settings]
    contest = Contest([_side(tuner, options, jobs) for options in settings])
    logger.info("Measuring %s.", " against ".join(side.label for side in contest.sides))

    def corrected(pairs: PairedRuns) -> list[Gain]:
        base, *speeds = (metrics["output_throughput"] for metrics in predictions)
        return [
            rule.corrected(gain, speed / base, _ratio(contest, pairs, 0, side))
            for side, (gain, speed) in enumerate(zip(gains, speeds, strict=True), 1)
        ]

    looks = Looks()
    with progress("Taking turns", unit="s") as report:
        contest.on_progress = lambda: report(
            *sorted(map(round, (time.monotonic() - began, seconds)))
        )
        while True:
            _run_round(contest, prepared, seconds)
            pairs = _pairs(contest, looks.last())
            # Keeping the present setting needs no proof, unless the user asked for one.
            wants_proof = tuner.options.check or tuner.options.measure_seconds
            if not wants_proof and not any(map(rule.is_close, corrected(pairs))):
                break
            if contest.num_rounds < MIN_STARTS_TO_STOP:
                continue
            if time.monotonic() - began + contest.start_seconds + contest.run_seconds > seconds:
                break
            pairs = _pairs(contest, looks.early(contest.num_rounds))
            if all(_is_settled(rule, gain, tuner.options.check) for gain in corrected(pairs)):
                break
    if not all(_is_settled(rule, gain, tuner.options.check) for gain in corrected(pairs)):
        tuner.warnings += machine_load.warnings_for(*(run["machine"] for run in contest.runs[0]))
    record = {
        "requests": sum(1 + len(job.later_turns) for job in jobs),
        "repeats": contest.num_runs,
        "starts": contest.num_rounds,
        "turns": "run" if contest.why_not_by_step(prepared) else "step",
        "setting": contest.infos[0]["setting"],
        "finalists": _describe(contest, pairs, settings, predictions),
    }
    return record, corrected(pairs)


def _run_round(contest: Contest, prepared: PreparedWorkload, seconds: float) -> None:
    with contest.start():
        length = max(seconds / 6 - contest.start_seconds, contest.start_seconds / 8)
        contest.measure(prepared, RoundLength(length, deadline=math.inf))
    if failures := [line for runs in contest.runs for line in results.failure_warnings(runs)]:
        raise InputError(failures[0])


def _is_settled(rule: Rule, gain: Gain, is_check: bool) -> bool:
    return rule.outcome(gain) != "undecided" or (rule.is_faster(gain) and not is_check)


def _speeds(contest: Contest, side: int) -> list[float]:
    return [run["metrics"]["output_throughput"] for run in contest.runs[side]]


def _ratio(contest: Contest, pairs: PairedRuns, a: int, b: int) -> Ratio:
    return pairs.ratio(_speeds(contest, a), _speeds(contest, b))


def _pairs(contest: Contest, confidence: float) -> PairedRuns:
    """The finalists share the allowed rate of errors."""
    num_sides = len(contest.sides)
    log_times = -np.log([_speeds(contest, side) for side in range(num_sides)])
    waits = [[run["metrics"].get("core_wait_share", 0) for run in runs] for runs in contest.runs]
    slowness = disturbance(log_times, waits)
    starts = [run["start"] for run in contest.runs[0]]
    return PairedRuns(starts, slowness, 1 - (1 - confidence) / max(1, num_sides - 1))


def _describe(
    contest: Contest, pairs: PairedRuns, settings: list[Overrides], predictions: list[Record]
) -> list[Record]:
    """The throughputs are the means that the ratios are of, so the two cannot disagree."""
    means = [pairs.geometric_mean(_speeds(contest, side)) for side in range(len(settings))]
    rows = []
    for side, predicted in enumerate(predictions):
        median = results.median_repeat(contest.runs[side])["metrics"]
        against_fastest = _ratio(contest, pairs, means.index(max(means)), side)
        rows.append(
            {
                "options": dict(settings[side]),
                "predicted": {name: predicted[name] for name in METRICS},
                "measured": {name: median[name] for name in METRICS}
                | {"output_throughput": means[side]},
                "error": predicted["output_throughput"] / means[side] - 1,
                "against_present": _ratio(contest, pairs, 0, side)._asdict(),
                "against_fastest": against_fastest._asdict(),
                "behind": (against_fastest.high or 1) < 1,
            }
        )
    return rows


def _shorten(tuner: Tuner, jobs: Sequence[Job], seconds: float) -> list[Job]:
    """The first jobs, as many as are predicted to take about this long."""

    def duration(count: int, max_output: int = MAX_LENGTH, max_input: int = MAX_LENGTH) -> float:
        return tuner.predict({}, _cut(jobs[:count], max_output, max_input))["duration"]

    count = _largest_within(seconds, duration, limit=len(jobs))
    batch = min(len(jobs), MIN_BATCH)
    if count >= batch and duration(count) <= seconds:
        return _cut(jobs[:count], MAX_LENGTH, MAX_LENGTH)
    # A batch with short outputs is more like the workload than a few whole requests are.
    # Its prompts get half of the time, or all of it if the first needs that.
    longest = max(sum(pair) for job in jobs[:batch] for pair in job.lengths())
    count = _largest_within(seconds / 2, lambda n: duration(n, 1), limit=batch)
    max_input = _largest_within(seconds, lambda n: duration(count, 1, n), limit=longest)
    max_output = _largest_within(seconds, lambda n: duration(count, n, max_input), limit=longest)
    return _cut(jobs[:count], max(max_output, MIN_OUTPUT_LEN), max_input)


def _cut(jobs: Sequence[Job], max_output: int, max_input: int) -> list[Job]:
    """Nothing waits for a set time, so that the engines can take turns by the step."""

    def cut(tokens: list[int], output_len: int) -> tuple[list[int], int]:
        return tokens[:max_input], min(output_len, max_output)

    return [
        Job(*cut(*job[:2]), later_turns=[Turn(*cut(*turn[:2])) for turn in job.later_turns])
        for job in jobs
    ]


def _largest_within(seconds: float, duration: Callable[[int], float], limit: int) -> int:
    """The largest n from 1 to `limit` whose duration is within `seconds`, or else 1."""
    upper = 2
    while upper < limit and duration(upper) < seconds:  # Large simulations are slow, so start low.
        upper *= 2
    return max(1, bisect_right(range(1, min(upper, limit) + 1), seconds, key=duration))


def _side(tuner: Tuner, overrides: Overrides, jobs: list[Job]) -> Side:
    """All finalists are loaded at once, so none gets more blocks than the jobs could fill."""
    block_size = overrides.get("block_size", tuner.block_size)
    state_tokens = tuner.cache_layout(block_size).tokens_per_state
    num_needed = 0
    for job in jobs:
        longest = max(map(sum, job.lengths()))
        # Besides those at intervals, a turn holds two states and may save three.
        num_states = longest // tuner.config.mamba_block_size + 5 * (1 + len(job.later_turns))
        num_needed += ceil_div(longest + num_states * state_tokens, block_size)
    num_kv_blocks = min(num_needed, tuner.num_kv_blocks(block_size))
    config = EngineConfig.load(tuner.config, num_kv_blocks=num_kv_blocks, **overrides)
    label = " ".join(f"{name}={value}" for name, value in overrides.items())
    return Side(label, label, config)
