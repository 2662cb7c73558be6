"""Feeds requests to an engine on a schedule, and records when each token comes.

The same loop times us and every peer. It uses only the standard library, because a peer may
live in an environment of its own.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, Protocol, TypeVar

from minivllm_bench.driver.jobs import Arrivals, Job, Timing

T = TypeVar("T")


class Update(NamedTuple):
    """New tokens for one job. Times are on the driver's clock."""

    job: int
    time: float
    tokens: list[int]
    finished: bool
    scheduled: float | None = None  # When the engine first ran the job, if it reports that.
    cached_tokens: int = 0
    error: str | None = None


class SteppedEngine(Protocol):
    """An engine that decodes greedily and ignores end-of-sequence."""

    def submit(self, index: int, job: Job) -> None: ...

    def step(self) -> list[Update]: ...


class Clock(NamedTuple):
    now: Callable[[], float] = time.perf_counter
    sleep: Callable[[float], None] = time.sleep


MAX_SLEEP = 1.0  # Seconds. Progress is still reported through a quiet stretch of a trace.


def drive(
    target: SteppedEngine,
    jobs: Sequence[Job],
    max_concurrency: int | None = None,
    report: Callable[[int], None] = lambda tokens: None,
    clock: Clock = Clock(),  # noqa: B008
    give_up_after: float = math.inf,
) -> tuple[list[Timing], float]:
    """Runs jobs that are sorted by arrival, and returns their timings and the run's duration.

    `report` gets the number of tokens done. A run past `give_up_after` seconds is a TimeoutError.
    """
    return run_to_end(drive_steps(target, jobs, max_concurrency, report, clock, give_up_after))


def run_to_end(steps: Generator[None, None, T]) -> T:
    try:
        while True:
            next(steps)
    except StopIteration as end:
        result: T = end.value
        return result


def drive_steps(
    target: SteppedEngine,
    jobs: Sequence[Job],
    max_concurrency: int | None,
    report: Callable[[int], None],
    clock: Clock,
    give_up_after: float,
) -> Generator[None, None, tuple[list[Timing], float]]:
    """`drive`, pausing between steps."""
    arrivals = Arrivals(jobs, max_concurrency)
    tokens_done = 0
    start = end = clock.now()
    while not arrivals.finished:
        now = clock.now() - start
        if now > give_up_after:
            raise TimeoutError
        while arrivals.next_time() <= now:
            target.submit(*arrivals.take(clock.now() - start))
        if arrivals.num_running:
            for update in target.step():
                tokens_done += record_update(arrivals, update, start)
                if update.finished:
                    end = max(end, update.time)
        else:
            clock.sleep(min(arrivals.next_time() - now, MAX_SLEEP))
        report(tokens_done)
        if not arrivals.finished:
            yield
    return arrivals.timings, end - start


def busy_seconds(timings: Sequence[Timing], until: float = math.inf) -> float:
    """The time for which the engine had a request: the duration, less the waits for arrivals."""
    total = covered = 0.0
    for timing in timings:
        end = min(timing.token_times[-1], until) if timing.token_times else 0.0
        total += max(0.0, end - max(timing.submitted, covered))
        covered = max(covered, end)
    return total


def record_update(arrivals: Arrivals, update: Update, start: float) -> int:
    """Adds the update to its timing. Returns how many prompt and output tokens it completes."""
    timing = arrivals.timings[update.job]
    arrivals.add_tokens(update.job, update.tokens)
    num_tokens = len(update.tokens)
    if update.tokens and not timing.token_times:
        timing.first_token = update.tokens[0]
        timing.cached_tokens = update.cached_tokens
        timing.scheduled = None if update.scheduled is None else update.scheduled - start
        num_tokens += timing.input_len
    timing.token_times += [update.time - start] * len(update.tokens)
    if update.finished:
        timing.error = update.error
        if not update.error and len(timing.token_times) != timing.asked_len:
            timing.error = f"Asked for {timing.asked_len} tokens and got {len(timing.token_times)}."
        arrivals.finish(update.job, update.time - start)
    return num_tokens
