"""The record of `bench counts`, and what `bench compare` makes of two."""

from typing import Annotated, Any, Literal

from typing_extensions import TypedDict

from minivllm.records.schemas.common import EngineInfo, Header, Pair, Rule, WorkloadInfo

Count = Annotated[int, Rule(lambda number: 0 <= number < 2**100, "should be a count")]


class KernelCounts(TypedDict):
    kernel_launches: Count
    operations: Count
    bytes: Count
    allocations: Count
    allocated_bytes: Count


class Counts(TypedDict):
    cache_hit_tokens: Count
    tokens_computed: Count
    tokens_recomputed: Count
    steps: Count
    preemptions: Count
    peak_kv_blocks: Count
    kv_blocks_copied: Count
    kernel_launches: Count
    operations: Count
    bytes: Count
    allocations: Count
    allocated_bytes: Count
    python_calls: Count
    python_calls_per_step: float
    kernels: dict[str, KernelCounts]
    functions: dict[str, Count]  # The calls to each.


KERNEL_COUNTS = tuple(KernelCounts.__annotations__)
COUNTS = tuple(name for name in Counts.__annotations__ if name not in ("kernels", "functions"))


class CountsRecord(Header, EngineInfo):
    kind: Literal["bench.counts"]
    label: str | None
    versions: dict[str, str]
    workload: WorkloadInfo
    counts: Counts


class CountedSide(TypedDict):
    name: str
    label: str | None
    setting: str | None


class CountChange(TypedDict):
    name: str
    a: float
    b: float
    change: float | None  # Null if the count rose from zero.
    verdict: str
    gate: str | None


class CountCause(TypedDict):
    name: str
    metric: str
    difference: float
    change: float  # The difference, as a share of the metric in A.


class CountsComparison(Header):
    kind: Literal["bench.compare"]
    compared: Literal["counts"]
    outcome: str
    refusal: str | None
    max_regression: float
    a: CountedSide
    b: CountedSide
    differences: dict[str, dict[str, Pair[Any]]]
    warnings: list[str]
    metrics: list[CountChange]
    causes: list[CountCause]
