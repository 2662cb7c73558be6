"""Feeds requests to an engine on a schedule, and notes when each token comes.

The same loop times us and every peer. It uses only the standard library, because a peer may
live in an environment of its own.
"""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol


class Job(NamedTuple):
    prompt: list[int]
    output_len: int
    arrival: float = 0.0  # Seconds from the start of the run.


class Update(NamedTuple):
    """New tokens for one job. Times are on the driver's clock."""

    job: int
    time: float
    tokens: list[int]
    finished: bool
    scheduled: float | None = None  # When the engine first worked on it, if it says.
    cached_tokens: int = 0
    error: str | None = None


class Target(Protocol):
    """An engine that decodes greedily and ignores end-of-sequence."""

    def submit(self, index: int, job: Job) -> None: ...

    def step(self) -> list[Update]: ...


@dataclass
class Timing:
    """One request's raw samples, in seconds from the start of the run."""

    input_len: int
    asked_len: int
    arrival: float
    admitted: float  # When the limit on concurrency let it go.
    submitted: float
    scheduled: float | None = None
    token_times: list[float] = field(default_factory=list)
    first_token: int | None = None
    cached_tokens: int = 0
    error: str | None = None


class Clock(NamedTuple):
    now: Callable[[], float] = time.perf_counter
    sleep: Callable[[float], None] = time.sleep


LONGEST_SLEEP = 1.0  # So that progress is reported through a quiet stretch of a trace.


def drive(
    target: Target,
    jobs: Sequence[Job],
    max_concurrency: int | None = None,
    report: Callable[[int], None] = lambda tokens: None,
    clock: Clock = Clock(),  # noqa: B008
    give_up_after: float = math.inf,
) -> tuple[list[Timing], float]:
    """The timings of jobs sorted by arrival, and the duration. `report` gets the tokens done."""
    timings: list[Timing] = []
    # When each free place became free.
    places = deque([0.0] * min(max_concurrency or len(jobs), len(jobs)))
    open_jobs = done_tokens = 0
    start = end = clock.now()
    while open_jobs or len(timings) < len(jobs):
        now = clock.now() - start
        if now > give_up_after:
            raise TimeoutError
        while places and len(timings) < len(jobs) and jobs[len(timings)].arrival <= now:
            job = jobs[len(timings)]
            admitted = max(job.arrival, places.popleft())
            submitted = clock.now() - start
            target.submit(len(timings), job)
            timings.append(
                Timing(len(job.prompt), job.output_len, job.arrival, admitted, submitted)
            )
            open_jobs += 1
        if not open_jobs:
            clock.sleep(min(jobs[len(timings)].arrival - now, LONGEST_SLEEP))
        for update in target.step() if open_jobs else ():
            done_tokens += _note(timings[update.job], update, start)
            if update.finished:
                open_jobs -= 1
                places.append(update.time - start)
                end = max(end, update.time)
        report(done_tokens)
    return timings, end - start


def _note(timing: Timing, update: Update, start: float) -> int:
    """Returns how many tokens, of prompt and output, this accounts for."""
    done = len(update.tokens)
    if update.tokens and not timing.token_times:
        timing.first_token, timing.cached_tokens = update.tokens[0], update.cached_tokens
        timing.scheduled = None if update.scheduled is None else update.scheduled - start
        done += timing.input_len
    timing.token_times += [update.time - start] * len(update.tokens)
    if update.finished:
        timing.error = update.error
        if not update.error and len(timing.token_times) != timing.asked_len:
            timing.error = f"Asked for {timing.asked_len} tokens and got {len(timing.token_times)}."
    return done
