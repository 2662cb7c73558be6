"""The record of `minivllm bench bisect`."""

from typing import Literal

from typing_extensions import TypedDict

from minivllm.records.schemas.bench import AbRecord, Cause
from minivllm.records.schemas.common import Header


class Commit(TypedDict):
    commit: str
    subject: str


class Change(TypedDict):
    name: str
    change: float | None
    low: float | None
    high: float | None


class BisectStep(Commit):
    verdict: Literal["good", "bad", "undecided", "skipped"]
    reason: str | None  # Why it was skipped.
    metric: Change | None  # Against GOOD, in the metric that failed most surely in BAD.


class BisectRecord(Header):
    kind: Literal["bench.bisect"]
    outcome: Literal["found", "ambiguous", "refused"]
    refusal: str | None
    good: Commit
    bad: Commit
    num_commits: int
    first_bad: Commit | None
    candidates: list[Commit]  # Oldest first.
    causes: list[Cause]
    steps: list[BisectStep]
    warnings: list[str]
    comparison: AbRecord
