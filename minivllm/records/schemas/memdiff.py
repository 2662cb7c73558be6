"""The record of `minivllm memdiff`, which a profile's leak check holds too."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from minivllm.records.schemas.common import Header, NonEmptyList, Pair
from minivllm.records.schemas.resident import ResidentMemory


class MemoryTotals(TypedDict):
    reserved_bytes: int
    allocated_bytes: int
    requested_bytes: int
    peak_bytes: int | None  # Null if a snapshot has no trace.
    stranded_bytes: int
    largest_free_bytes: int
    live_blocks: int
    fragmentation: float
    resident_bytes: NotRequired[int | None]  # Of the process, so no device has it.


class DeviceTotals(MemoryTotals):
    device: int
    timeline: list[Pair[int]]  # The number of an event, and the requested bytes after it.


class FailedAllocation(TypedDict):
    device: int
    size_bytes: int
    device_free_bytes: int | None
    cause: NotRequired[Literal["live data", "fragmentation"]]
    live_bytes: NotRequired[int]
    kept_free_bytes: NotRequired[int]  # Free, but kept by the allocator.
    site: str


class EngineMemory(TypedDict):
    weight_bytes: int
    kv_cache_bytes: int
    owned_blocks: int
    cached_blocks: int
    free_blocks: int
    orphaned_blocks: int
    running_requests: int
    waiting_requests: int


class SnapshotTotals(MemoryTotals):
    file: str
    on_cpu: NotRequired[bool]
    seconds: NotRequired[float]  # Since `minivllm record` began.
    devices: list[DeviceTotals]
    out_of_memory_count: int
    out_of_memory: list[FailedAllocation]
    engines: list[EngineMemory]
    resident: NotRequired[ResidentMemory | None]


class Growth(TypedDict):
    before_bytes: int
    after_bytes: int
    before_peak_bytes: int | None
    after_peak_bytes: int | None


class HolderGrowth(TypedDict):
    held_by: str
    delta_bytes: int


class UncountedGrowth(HolderGrowth):
    kind: str
    count: int
    delta_count: int


class SiteGrowth(Growth):
    site: str
    file: str | None
    function: str | None
    stack: NotRequired[list[str]]  # With --group-by stack.
    series_bytes: NotRequired[NonEmptyList[int]]  # With more than two snapshots, as is `steady`.
    steady: NotRequired[bool]
    count: NotRequired[int]  # Live in the last snapshot, from which the next keys come too.
    shape: NotRequired[list[int]]
    dtype: NotRequired[str]
    source: NotRequired[str]
    held_by: NotRequired[str]  # The chain of references whose bytes grew most.
    other_holders: NotRequired[list[HolderGrowth]]


class StackGrowth(Growth):
    frames: list[str]


class SiteBytes(TypedDict):
    site: str
    bytes: list[int]  # At each point of the timeline.


class SiteTimeline(TypedDict):
    snapshot: Literal["before", "after"]
    device: int  # The one with the highest peak.
    timeline: list[Pair[int]]
    sites: list[SiteBytes]  # The few that vary most.


class GateResult(TypedDict):
    metric: NotRequired[str]
    outcome: NotRequired[str]
    reason: str


class MemdiffRecord(Header):
    kind: Literal["memdiff"]
    outcome: Literal["passed", "failed", "refused"] | None  # Null if there was no gate.
    gates: list[GateResult]
    before: SnapshotTotals
    between: list[SnapshotTotals]
    after: SnapshotTotals
    delta: MemoryTotals
    group_by: str
    top: int
    device: int | None
    sites: list[SiteGrowth]
    uncounted: NotRequired[list[UncountedGrowth]]  # What grew outside the totals.
    stacks: list[StackGrowth]
    site_timelines: NotRequired[list[SiteTimeline]]
    warnings: list[str]
