"""The record of `minivllm bench history`."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from minivllm.records.schemas.common import Header, NonEmptyList, Pair


class HistoryRun(TypedDict):
    file: str
    created: str
    commit: str | None
    dirty: bool
    machine: str
    metrics: dict[str, float]


class Level(TypedDict):
    """The usual value of a metric on one machine, from the run `start` to before `stop`."""

    metric: str
    machine: str
    start: int
    stop: int
    value: float


class HistoryGroup(TypedDict):
    name: str
    kind: str
    model_id: str
    flags: list[str]  # Those that run this workload again.
    order: Literal["commit", "time"]
    runs: NonEmptyList[HistoryRun]
    judged_runs: NotRequired[int]  # Those with enough like runs on their machine.
    levels: list[Level]


class ChangePoint(TypedDict):
    group: str
    metric: str
    index: int  # Of the first run after the change, in its group.
    change: float | None  # Null for a change from zero.
    before: float
    after: float
    verdict: Literal["better", "worse"]
    commit_before: str | None
    commit_after: str | None
    # Noise blurs the place of a change. These commits lie on either side of the blur.
    good: str | None
    bad: str | None
    versions: dict[str, Pair[str]]  # Of the packages that changed at the same run.


class MachineChange(TypedDict):
    group: str
    index: int
    before: str
    after: str


class SkippedFile(TypedDict):
    file: str
    reason: str


class HistoryRecord(Header):
    kind: Literal["bench.history"]
    change_points: list[ChangePoint]
    machine_changes: list[MachineChange]
    groups: NonEmptyList[HistoryGroup]
    skipped: list[SkippedFile]
    other_files: dict[str, int]  # How many there were of each kind that has no history.
    warnings: list[str]
