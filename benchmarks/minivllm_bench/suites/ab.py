"""`bench ab`: two configurations, or two builds, take turns until the verdict is settled."""

import logging
import math
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from minivllm.errors import InputError
from minivllm.records.git import git_state
from minivllm.records.record import Record, new_record
from minivllm.records.schemas.counts import COUNTS
from minivllm.utils import machine_load
from minivllm.utils.progress import progress
from minivllm_bench.harness import results, session
from minivllm_bench.harness.rounds import MAX_RUNS_A_ROUND, Contest, RoundLength, Side
from minivllm_bench.harness.session import PreparedWorkload
from minivllm_bench.stats.compare import RegressionGate, compare
from minivllm_bench.stats.paired import MIN_STARTS_TO_STOP, Looks
from minivllm_bench.stats.samples import samples_of
from minivllm_bench.workloads.options import WorkloadOptions
from minivllm_bench.workloads.workload import WorkloadSource

logger = logging.getLogger("minivllm.bench")

DEFAULT_SECONDS = 90
TOO_FEW_SECONDS = "Starting took %.0f s, and an interval needs several starts. Raise --max-seconds."
NUM_STARTS = 6  # With fewer, the t-interval is wide however steady the machine.


@dataclass(frozen=True)
class Effort:
    """With only `repeats`, exactly that many runs are made. Otherwise a verdict stops them."""

    repeats: int | None = None
    max_seconds: float | None = None

    def __post_init__(self) -> None:
        if self.max_seconds is not None and math.isnan(self.max_seconds):
            raise InputError("--max-seconds must be a number.")

    @property
    def stops_early(self) -> bool:
        return self.max_seconds is not None or self.repeats is None

    @property
    def seconds(self) -> float:
        return (self.max_seconds or DEFAULT_SECONDS) if self.stops_early else math.inf

    def next_round(self, contest: Contest, began: float) -> RoundLength:
        """Starts narrow the interval more than runs do, so a round runs as long as it loads."""
        deadline = began + self.max_seconds if self.max_seconds else math.inf
        max_runs = MAX_RUNS_A_ROUND
        if self.repeats:
            rounds_left = max(1, NUM_STARTS - contest.num_rounds)
            max_runs = math.ceil((self.repeats - contest.num_runs) / rounds_left)
            return RoundLength(math.inf, deadline, max_runs)
        start = contest.start_seconds
        wanted = max(0.8 * start, (time.monotonic() - began) / 15)
        affordable = max(self.seconds / NUM_STARTS - start, start / 4)
        return RoundLength(min(wanted, affordable), deadline, max_runs)

    def may_stop(self, contest: Contest) -> bool:
        """With neither limit given, each side makes as many runs as it would with six starts."""
        has_runs = self.max_seconds is not None or contest.num_runs >= NUM_STARTS
        return self.stops_early and has_runs and contest.num_rounds >= MIN_STARTS_TO_STOP

    def is_spent(self, contest: Contest, began: float) -> bool:
        """Whether another round would be too much. Only the default time may be overrun."""
        if self.repeats and contest.num_runs >= self.repeats:
            return True
        if self.max_seconds is None and contest.num_rounds < NUM_STARTS:
            return False
        shortest_round = contest.start_seconds + contest.run_seconds
        return time.monotonic() - began + shortest_round > self.seconds


def run_ab(
    sides: Sequence[Side],
    workload: WorkloadOptions,
    effort: Effort,
    objectives: Mapping[str, float],
    gate: RegressionGate,
) -> Record:
    _check_metrics(gate)
    began = time.monotonic()
    source = WorkloadSource(workload, sides[0].config, sides[0].config.seed)
    contest = Contest(sides)
    looks = Looks()
    with ExitStack() as display:
        while True:
            with contest.start():
                if not contest.num_rounds:
                    prepared = session.prepare(source, contest.infos, objectives)
                    _announce(prepared, contest.why_not_by_step(prepared))
                    if 2 * contest.start_seconds > (effort.max_seconds or math.inf):
                        logger.warning(TOO_FEW_SECONDS, contest.start_seconds)
                    display.enter_context(_show_progress(contest, effort, began))
                has_new_runs = contest.measure(prepared, effort.next_round(contest, began))
            if not has_new_runs or effort.is_spent(contest, began):
                record = _record_so_far(contest, prepared, gate, looks.last())
                stopped_by = "repeats" if contest.num_runs == effort.repeats else "time"
                break
            if effort.may_stop(contest):
                record = _record_so_far(contest, prepared, gate, looks.early(contest.num_rounds))
                if record["outcome"] != "undecided":
                    stopped_by = "verdict"
                    break
    return record | {"stopped_by": stopped_by, "seconds": time.monotonic() - began}


@contextmanager
def _show_progress(contest: Contest, effort: Effort, began: float) -> Iterator[None]:
    def seconds() -> tuple[int, int]:
        done = time.monotonic() - began
        fewest_rounds = NUM_STARTS * (contest.start_seconds + contest.run_seconds)
        total = effort.max_seconds or max(DEFAULT_SECONDS, fewest_rounds)
        return round(done), round(max(total, done))

    def runs() -> tuple[int, int]:
        return contest.num_runs, effort.repeats or 0

    unit, count = ("s", seconds) if effort.stops_early else ("runs", runs)
    with progress("Taking turns", unit=unit) as report:
        contest.on_progress = lambda: report(*count())
        yield


def _check_metrics(gate: RegressionGate) -> None:
    for name in gate.metrics:
        if name in COUNTS or name.endswith("_start_ms"):
            mode = "counts" if name in COUNTS else "startup"
            raise InputError(f"bench ab has no {name}. Compare two records of `bench {mode}`.")


def _announce(prepared: PreparedWorkload, why_by_run: str | None) -> None:
    turns = f"by the run, since {why_by_run}" if why_by_run else "by the step"
    logger.info("Running %s taking turns %s.", prepared.describe(), turns)


def _record_so_far(
    contest: Contest, prepared: PreparedWorkload, gate: RegressionGate, confidence: float
) -> Record:
    runs = []
    samples = []
    for side, info, repeats in zip(contest.sides, contest.infos, contest.runs, strict=True):
        run = new_record(
            "bench.throughput",
            **results.describe_run(info, prepared, repeats, limits=None, label=side.label),
            git=info["git"] if "git" in info else _git_state_of_older_build(side.python),
        )
        # The interval allows for noise, which both sides met.
        run["warnings"] = results.failure_warnings(repeats)
        runs.append(run)
        of_side = samples_of(run, side.name)
        breakdowns = [repeat["breakdown"] for repeat in repeats if "breakdown" in repeat]
        samples.append(replace(of_side, breakdowns=breakdowns or of_side.breakdowns))

    a, b = samples
    record = compare(a, b, gate, paired=True, confidence=confidence)
    pythons = {side.python for side in contest.sides}
    is_same_code = a.versions["build"] == b.versions["build"] and runs[0]["git"] == runs[1]["git"]
    if len(pythons) > 1 and is_same_code:
        record["warnings"].append("Both interpreters loaded the same code. Check PYTHONPATH.")
    if record["outcome"] == "undecided":
        record["warnings"] += machine_load.warnings_for(*(r["machine"] for r in contest.runs[0]))
    why_by_run = contest.why_not_by_step(prepared)
    return record | {
        "turns": "run" if why_by_run else "step",
        "turns_reason": why_by_run,
        "starts": contest.num_rounds,
        "workload": runs[0]["workload"],
        "runs": runs,
    }


@cache
def _git_state_of_older_build(python: str) -> Record | None:
    find = "from importlib.util import find_spec; print(find_spec('minivllm').origin)"
    found = subprocess.run([python, "-P", "-c", find], capture_output=True, text=True)
    return None if found.returncode else git_state(Path(found.stdout.strip()).parent)
