"""The records of `minivllm run` and `minivllm bench`."""

from typing import Annotated, Any, Literal, NotRequired, TypeGuard

from typing_extensions import TypedDict

from minivllm.records.schemas.common import (
    EngineInfo,
    EngineOptions,
    GitState,
    Hardware,
    Header,
    MachineLimits,
    NonEmptyList,
    Pair,
    Positive,
    RankStats,
    RatioInterval,
    Rule,
    TurnMetrics,
    WorkloadInfo,
)

EMPTY = Rule(lambda items: not items, "should be empty")

# mypy cannot read generated keys, so Metrics repeats those that readers name.
_Latencies = TypedDict(  # type: ignore[misc]
    "_Latencies",
    {
        f"{statistic}_{latency}_ms": float | None
        for statistic in ("mean", "std", "median", "p90", "p95", "p99")
        for latency in ("ttft", "tpot", "itl", "e2el", "service", "queue", "client_lag")
    },
)


class Metrics(_Latencies):
    """The figures of one repeat. A figure that is not defined is null."""

    completed: int
    failed: int
    duration: float
    total_input_tokens: int
    total_output_tokens: int
    request_throughput: float
    request_goodput: float | None
    output_throughput: float
    total_token_throughput: float
    prefix_cache_hit_rate: float
    mean_ttft_ms: float | None
    median_ttft_ms: float | None
    mean_tpot_ms: float | None
    median_tpot_ms: float | None
    median_e2el_ms: float | None
    median_service_ms: float | None
    mean_queue_ms: float | None
    # Which of these there are depends on the engine, and on whether it is behind a server.
    peak_memory_bytes: NotRequired[int | None]
    peak_gpu_memory_bytes: NotRequired[int | None]
    cores_used: NotRequired[float]
    busiest_process_cores: NotRequired[float]
    peak_kv_bytes: NotRequired[float]
    peak_kv_usage: NotRequired[float]
    kv_use: NotRequired[float | None]
    kv_use_if_reserved: NotRequired[float | None]
    preemptions: NotRequired[int]
    drafted_tokens: NotRequired[int | None]
    draft_acceptance_rate: NotRequired[float | None]
    client_cpu_share: NotRequired[float]
    client_queued: NotRequired[int]
    client_resent: NotRequired[int]
    median_session_ms: NotRequired[float | None]  # With its mean and percentiles, for sessions.


class MachineSpeed(TypedDict, total=False):
    bytes_per_second: Positive
    flops_per_second: Positive
    seconds: float
    core_seconds: float
    other_cpu_seconds: float
    stolen_seconds: float


class RequestTimes(TypedDict):
    arrival: float
    token_times: list[float]


class RepeatResult(TypedDict):
    metrics: Metrics
    machine: NotRequired[MachineSpeed]
    start: NotRequired[int]  # Which start of the engine made it, from 0.
    stage_seconds: NotRequired[dict[str, float]]
    requests: NotRequired[list[RequestTimes]]


class RepeatedRun(Metrics):
    """The metrics of the median repeat, and every repeat."""

    setting: str
    warnings: list[str]
    repeats: NonEmptyList[RepeatResult]
    by_turn: NotRequired[list[TurnMetrics]]
    session_seconds: NotRequired[list[float | None]]  # Null for a session that failed.


class PhaseShare(TypedDict):
    steps: Positive
    seconds: Positive
    flops_per_second: float
    bytes_per_second: float
    share: float
    bound_by: Literal["arithmetic", "bandwidth"]


class LimitShares(MachineLimits):
    prefill: NotRequired[PhaseShare]
    decode: NotRequired[PhaseShare]


class BenchResult(RepeatedRun):
    """What a run of our engine and a run against a server have in common."""

    label: str | None
    model_id: str
    num_prompts: int
    request_rate: float | Literal["inf"]
    burstiness: float | Literal["inf"]
    max_concurrency: int | None
    objectives_ms: dict[str, float]
    limits: LimitShares | None
    versions: dict[str, str]
    workload: WorkloadInfo


class BaselineResult(RepeatedRun):
    name: str
    version: str
    trials: dict[str, float | None]
    prefix_cache: bool
    max_isa: NotRequired[str | None]
    first_token_agreement: float
    share_of_limit: NotRequired[dict[str, float]]
    speedup: dict[str, RatioInterval]


class EngineResult(BenchResult, EngineInfo):
    ranks: NotRequired[list[RankStats]]
    baselines: NotRequired[list[BaselineResult]]
    absent_baselines: NotRequired[dict[str, str]]
    broken_baselines: NotRequired[dict[str, str]]


class ThroughputRecord(Header, EngineResult):
    kind: Literal["bench.throughput"]


class LatencyRecord(Header, EngineResult):
    kind: Literal["bench.latency"]
    avg_latency: float
    percentiles: dict[str, float]


class RateTrial(TypedDict):
    request_rate: float
    request_throughput: float
    failed: int
    attainment: float
    p90_ttft_ms: float | None
    p90_tpot_ms: float | None
    p90_e2el_ms: float | None


class RateSearch(TypedDict):
    max_request_rate: float | None
    request_throughput: float
    attainment: float
    trials: list[RateTrial]


class ServeRecord(Header, BenchResult):
    kind: Literal["bench.serve"]
    token_count_source: str
    rate_search: RateSearch | None
    embeddings: NotRequired[bool]  # Each request's one output token is then its embedding.
    lora_modules: NotRequired[list[str]]  # The models that sessions asked for in turn, if any.
    # The options and hardware of a server at --base-url are not known.
    base_url: str | None
    options: EngineOptions | Annotated[dict[str, Any], EMPTY]
    hardware: Hardware | Annotated[dict[str, Any], EMPTY]


class WorkloadRecord(Header):
    kind: Literal["bench.workload"]
    model_id: str
    revision: NotRequired[str | None]
    workload: WorkloadInfo
    warnings: list[str]


class NoResult(TypedDict):
    repeats: Annotated[list[Any], EMPTY]


def was_measured(run: EngineResult | NoResult) -> TypeGuard[EngineResult]:
    return bool(run["repeats"])


class SweepPoint(TypedDict):
    name: str
    key: str
    values: dict[str, Any]
    error: str | None
    run: EngineResult | NoResult


class SweepRecord(Header):
    kind: Literal["bench.sweep"]
    label: str | None
    complete: bool
    varied: list[str]
    points: list[SweepPoint]


class KernelResult(TypedDict):
    operation: str
    shape: str
    seconds: float
    torch_seconds: float
    torch_dtype: str
    speedup: float
    bytes_per_second: float
    flops_per_second: float
    share: float
    bound_by: str


class KernelsRecord(Header, EngineInfo):
    kind: Literal["bench.kernels"]
    limits: MachineLimits
    kernels: list[KernelResult]


class ComparedSide(TypedDict):
    name: str
    label: str | None
    setting: str | None
    git: NotRequired[GitState | None]
    samples: int
    failed: float


class MetricChange(TypedDict):
    name: str
    a: float
    b: float
    change: float | None
    low: float | None
    high: float | None
    verdict: str
    gate: str | None  # Null if the metric is not gated.
    machine_change: float
    # The plain geometric means, before any weighting or adjustment.
    raw_a: NotRequired[float]
    raw_b: NotRequired[float]
    raw_change: NotRequired[float | None]


class Cause(TypedDict):
    name: str
    change: float
    low: NotRequired[float | None]
    high: NotRequired[float | None]


class ComparisonResult(Header):
    outcome: Literal["passed", "undecided", "failed", "refused"]
    refusal: str | None
    max_regression: float
    pace_adjusted: bool  # Whether the figures were adjusted for the machine's speed.
    confidence: float
    a: ComparedSide
    b: ComparedSide
    differences: dict[str, dict[str, Pair[Any]]]
    warnings: list[str]
    metrics: list[MetricChange]
    headline: NotRequired[str | None]  # The name of the metric that the verdict opens with.
    explained: NotRequired[Cause | None]  # The change that each list of causes adds up to.
    causes: NotRequired[list[Cause]]
    causes_by_stage: NotRequired[list[Cause]]
    causes_by_phase: NotRequired[list[Cause]]


class CompareRecord(ComparisonResult):
    kind: Literal["bench.compare"]


class AbRecord(ComparisonResult):
    kind: Literal["bench.ab"]
    turns: NotRequired[Literal["step", "run"]]
    turns_reason: NotRequired[str | None]  # Why they are by the run.
    starts: NotRequired[int]
    stopped_by: NotRequired[Literal["verdict", "time", "repeats"]]
    seconds: NotRequired[float]
    workload: WorkloadInfo
    runs: Pair[EngineResult]


class GeneratedOutput(TypedDict):
    prompt: str | None
    prompt_token_ids: list[int]
    text: str | None
    token_ids: list[int]
    finish_reason: str


class RunRecord(Header, EngineInfo):
    kind: Literal["run"]
    output_throughput: float
    ttft_ms: float
    outputs: list[GeneratedOutput]
