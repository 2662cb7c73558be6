"""The records of `minivllm tune`, and the cost models and length histories that it reads."""

from itertools import pairwise
from typing import Annotated, Any, Literal, NotRequired

from typing_extensions import TypedDict

from minivllm.records.schemas.common import (
    ABOVE_ZERO,
    NOT_EMPTY,
    Hardware,
    Header,
    Pair,
    Positive,
    RatioInterval,
    Rule,
    TurnMetrics,
    WorkloadEdits,
)


class HistogramBin(TypedDict):
    low: int
    high: int
    count: int


class TunedWorkload(WorkloadEdits):
    sessions: NotRequired[int]
    source: str
    format: str
    request_rate: float | None
    trace_times: bool
    histogram: list[HistogramBin]


class TuneResult(Header):
    model_id: str
    revision: NotRequired[str | None]
    workload: TunedWorkload
    notes: list[str]
    warnings: list[str]


class SpeedFigures(TypedDict):
    output_throughput: float
    mean_e2el_ms: float
    p99_e2el_ms: float
    p99_ttft_ms: float


class Finalist(TypedDict):
    options: dict[str, Any]
    predicted: SpeedFigures
    measured: SpeedFigures
    error: float
    against_present: NotRequired[RatioInterval]
    against_fastest: RatioInterval
    behind: bool  # Whether the samples show it to be slower than the fastest.


class FinalistRuns(TypedDict):
    requests: int
    repeats: int
    starts: NotRequired[int]
    turns: NotRequired[Literal["step", "run"]]
    setting: str
    finalists: list[Finalist]  # Empty if no candidate was worth a run.


class CandidateGain(TypedDict):
    """The recommended change, or else the fastest other candidate. Above 1 is better."""

    options: dict[str, Any]
    speed: RatioInterval
    room: float  # In requests that fit the KV pool. It is 1 unless the pool is the limit.
    measured: bool


class CostModelSource(TypedDict):
    source: str
    setting: str
    hardware: Hardware | None  # Null if the costs are assumed.


class SimulatedResult(TuneResult):
    kv_cache_bytes: float
    judged_by: str
    cost_model: CostModelSource
    measured: FinalistRuns | None  # Null after --no-measure.
    by_turn: NotRequired[list[TurnMetrics]]  # Predicted for the recommended setting.
    max_regret: NotRequired[float]
    gain: NotRequired[CandidateGain | None]
    # Of --check. An objective that cannot be met fails without it.
    outcome: NotRequired[Literal["passed", "undecided", "failed"] | None]


class Recommendation(TypedDict):
    reason: str


class BlockSizeChoice(Recommendation):
    block_size: int


class BlockSizeCandidate(SpeedFigures):
    block_size: int
    waste_at_finish: float
    requests_that_fit: NotRequired[float]
    kv_use: float | None
    peak_kv_usage: float
    prefix_cache_hit_rate: float
    preemptions: int
    kv_timeline: list[Pair[float]]  # Seconds, and the share of the pool that is held.


class BlockSizeRecord(SimulatedResult):
    kind: Literal["tune.block-size"]
    recommended: BlockSizeChoice
    present: NotRequired[BlockSizeCandidate]
    candidates: list[BlockSizeCandidate]


class SchedulerSettings(TypedDict):
    max_num_seqs: int
    max_num_batched_tokens: int
    scheduling_policy: str


class SchedulerCapacity(SchedulerSettings):
    max_request_rate: float | None


class SchedulerChoice(SchedulerCapacity, Recommendation):
    pass


class SchedulerCandidate(SchedulerSettings, SpeedFigures):
    request_goodput: float | None
    attainment: float | None
    p90_ttft_ms: NotRequired[float]
    p90_tpot_ms: NotRequired[float | None]
    p90_e2el_ms: NotRequired[float]
    p99_tpot_ms: float | None
    preemptions: int


class UnmetObjective(TypedDict):
    objectives: list[str]
    attainment: float
    reason: str


class SchedulerRecord(SimulatedResult):
    kind: Literal["tune.scheduler"]
    recommended: SchedulerChoice | None  # Null if the objectives cannot be met.
    unmet: NotRequired[list[UnmetObjective]]
    present: SchedulerCapacity
    objectives_ms: dict[str, float]
    attainment: float
    request_rate: float | None
    candidates: list[SchedulerCandidate]


class DeploymentSettings(TypedDict):
    devices: int
    device_memory: int
    tflops: float
    memory_bandwidth: float
    link_bandwidth: float
    link_latency: float
    input_len: int
    output_len: int
    concurrency: int
    turns: NotRequired[Pair[int] | None]
    think_time: NotRequired[Pair[float] | None]


class ParallelSettings(TypedDict):
    tensor_parallel_size: int
    pipeline_parallel_size: int
    data_parallel_size: int
    enable_expert_parallel: bool


class LayoutEstimate(TypedDict):
    options: ParallelSettings
    fits: bool
    weight_bytes: float
    kv_tokens: int
    # These four are null if the layout does not fit.
    output_throughput: float | None
    ttft_ms: float | None
    tpot_ms: float | None
    link_share: float | None


class ParallelRecord(Header):
    kind: Literal["tune.parallel"]
    model_id: str
    revision: NotRequired[str | None]
    deployment: DeploymentSettings
    layouts: list[LayoutEstimate]
    recommended: ParallelSettings | None


def _sizes_rise(curve: list[list[float]]) -> bool:
    return len(curve) > 1 and all(left[0] < right[0] for left, right in pairwise(curve))


PositiveInt = Annotated[int, ABOVE_ZERO]
IntegerKey = Annotated[str, Rule(lambda key: int(key) > 0, "should be named by a number above 0")]
CostCurve = Annotated[
    list[Pair[Positive]], Rule(_sizes_rise, "should have two or more points, of rising size")
]
AttentionCosts = Annotated[
    list[Positive], Rule(lambda costs: len(costs) == 3, "should have three items")
]


class CostModelFields(TypedDict):
    """The tuners need no header, so a cost model may be written by hand."""

    model_id: str
    shape: str
    setting: str
    hardware: Hardware | None
    kv_cache_dtype: str
    kv_bytes: PositiveInt
    token_budget: PositiveInt
    decode: CostCurve
    prefill: CostCurve
    head: CostCurve
    attention: Annotated[dict[IntegerKey, AttentionCosts], NOT_EMPTY]  # By block size.
    request_seconds: Positive
    copy_bytes_per_second: Positive
    options: NotRequired[dict[str, Any] | None]  # Those it was measured with, less any defaults.
    warnings: NotRequired[list[str]]
    state_seconds: NotRequired[float]


class CostModelRecord(Header, CostModelFields):
    kind: Literal["cost_model"]


class LengthHistoryFields(TypedDict):
    """The engine needs no header, so a history may be written by hand."""

    lengths: dict[IntegerKey, PositiveInt]  # The number of requests of each length.
    output_tokens: Annotated[int, Rule(lambda count: count >= 0, "should be at least 0")]


class LengthHistoryRecord(Header, LengthHistoryFields):
    kind: Literal["length_history"]
