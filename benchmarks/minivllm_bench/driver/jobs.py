"""What is asked of an engine, and when each request is due. Standard library only."""

from __future__ import annotations

import heapq
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Turn(NamedTuple):
    """A later turn of a session. Its prompt is the last prompt, its answer, and `tokens`."""

    tokens: list[int]
    output_len: int
    think_time: float = 0.0  # Seconds from the end of the last answer.
    offset: float = 0.0  # It is not due until this long after its session's arrival.


class Job(NamedTuple):
    """One request, or with `later_turns` a session."""

    prompt: list[int]
    output_len: int
    arrival: float = 0.0  # Seconds from the start of the run.
    later_turns: Sequence[Turn] = ()

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Job:
        job = cls(*fields)
        return job._replace(later_turns=[Turn(*turn) for turn in job.later_turns])

    def to_json(self) -> Sequence[Any]:
        """The first release knows only three fields."""
        return self if self.later_turns else self[:3]

    @property
    def has_waits(self) -> bool:
        return bool(
            self.arrival or any(turn.think_time or turn.offset for turn in self.later_turns)
        )

    def without_think_times(self) -> Job:
        turns = [Turn(turn.tokens, turn.output_len) for turn in self.later_turns]
        return self._replace(later_turns=turns or ())

    def lengths(self) -> Iterator[tuple[int, int]]:
        """The whole prompt and the output of each turn."""
        input_len, output_len = len(self.prompt), self.output_len
        yield input_len, output_len
        for turn in self.later_turns:
            input_len += output_len + len(turn.tokens)
            output_len = turn.output_len
            yield input_len, output_len


@dataclass
class Timing:
    """One request's raw samples, in seconds from the start of the run."""

    input_len: int
    asked_len: int
    arrival: float
    admitted: float  # When it had arrived and max_concurrency had room for it.
    submitted: float
    scheduled: float | None = None
    token_times: list[float] = field(default_factory=list)
    first_token: int | None = None
    cached_tokens: int = 0
    error: str | None = None
    session: int = 0  # The index of its job.
    turn: int = 0


class Arrivals:
    """Says which requests are due, and numbers them in that order.

    A session holds one of the `max_concurrency` slots from its first turn to its last.
    """

    def __init__(self, jobs: Sequence[Job], max_concurrency: int | None = None) -> None:
        """`jobs` are sorted by arrival."""
        self.timings: list[Timing] = []
        self._jobs = jobs
        self._waiting = deque(enumerate(jobs))
        # For each free slot, the time at which it became free.
        self._free_slots = deque([0.0] * min(max_concurrency or len(jobs), len(jobs)))
        self._thinking: list[tuple[float, int, int, Job]] = []  # A heap of time, session and turn.
        self._histories: dict[int, tuple[list[int], Sequence[Turn]]] = {}  # By request.
        self.num_running = 0

    @property
    def finished(self) -> bool:
        return not (self.num_running or self._waiting or self._thinking)

    def next_time(self) -> float:
        """When the next request is due, unless an answer brings one sooner."""
        return min(self._next_session_time(), self._thinking[0][0] if self._thinking else math.inf)

    def take(self, now: float) -> tuple[int, Job]:
        """The number and the job of the request that is due at `next_time`, and is sent `now`."""
        if self._thinking and self._thinking[0][0] <= self._next_session_time():
            admitted, session, turn, job = heapq.heappop(self._thinking)
        else:
            session, job = self._waiting.popleft()
            admitted, turn = max(job.arrival, self._free_slots.popleft()), 0
        index = len(self.timings)
        timing = Timing(len(job.prompt), job.output_len, job.arrival, admitted, now)
        timing.session, timing.turn = session, turn
        self.timings.append(timing)
        if job.later_turns:
            self._histories[index] = list(job.prompt), job.later_turns
        self.num_running += 1
        return index, job

    def add_tokens(self, index: int, tokens: list[int]) -> None:
        if index in self._histories:
            self._histories[index][0].extend(tokens)

    def finish(self, index: int, now: float) -> None:
        """A failed turn ends its session, since the next has no history to start from."""
        self.num_running -= 1
        timing = self.timings[index]
        history, later_turns = self._histories.pop(index, ([], ()))
        if timing.error or not later_turns:
            self._free_slots.append(now)
            return
        turn = later_turns[0]
        due = max(now + turn.think_time, self._jobs[timing.session].arrival + turn.offset)
        job = Job(history + turn.tokens, turn.output_len, due, later_turns[1:])
        heapq.heappush(self._thinking, (job.arrival, timing.session, timing.turn + 1, job))

    def _next_session_time(self) -> float:
        return self._waiting[0][1].arrival if self._waiting and self._free_slots else math.inf
