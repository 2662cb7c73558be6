"""The parts that several kinds of record share."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any, Literal, NotRequired, TypeVar

from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12.

T = TypeVar("T")


class Rule:
    """A condition on a field, to put in `Annotated`. pydantic applies it on validation."""

    def __init__(self, holds: Callable[[Any], object], complaint: str) -> None:
        self._holds = holds
        self._complaint = complaint

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_after_validator_function(self._check, handler(source))

    def _check(self, value: Any) -> Any:
        with suppress(ValueError):
            if self._holds(value):
                return value
        raise ValueError(self._complaint)


ABOVE_ZERO = Rule(lambda number: number > 0, "should be above 0")
NOT_EMPTY = Rule(bool, "should not be empty")

Positive = Annotated[float, ABOVE_ZERO]
NonEmptyList = Annotated[list[T], NOT_EMPTY]
Pair = Annotated[list[T], Rule(lambda items: len(items) == 2, "should have two items")]


class GitState(TypedDict):
    """The checkout that the measured code came from."""

    commit: str
    branch: str | None  # Null if HEAD is detached, and CI names no branch.
    dirty: bool
    committed: NotRequired[str]
    subject: NotRequired[str]
    parents: NotRequired[list[str]]
    commit_count: NotRequired[int | None]  # Of it and its ancestors. Null in a shallow clone.


class Header(TypedDict):
    """The keys of every record, besides `kind`."""

    schema_version: int
    created: Annotated[str, Rule(datetime.fromisoformat, "should be a time in ISO 8601")]
    minivllm_version: str
    git: NotRequired[GitState | None]


class Hardware(TypedDict):
    cpu: str
    usable_cores: int
    memory_bytes: int
    gpu: str | None


class EngineOptions(TypedDict):
    dtype: str
    kv_cache_dtype: str
    quantization: NotRequired[str | None]
    load_format: NotRequired[str]
    revision: NotRequired[str | None]  # The commit of a hub model.


class EngineInfo(TypedDict):
    """The model and the engine that made a result."""

    model_id: str
    setting: str  # The back end, its kernels and its threads, in words.
    options: EngineOptions
    hardware: NotRequired[Hardware]


class MachineLimits(TypedDict):
    """The peak memory bandwidth and arithmetic rate, as measured."""

    bytes_per_second: Positive
    flops_per_second: Positive
    method: str
    idle_unit: NotRequired[str]  # Why a faster unit did no work. Empty if there is none.


class RankStats(TypedDict):
    rank: int
    layers: Pair[int]  # The first and the last.
    address: str
    device: str
    weight_bytes: float
    peak_memory_bytes: int
    peak_gpu_memory_bytes: int | None
    kernel_seconds: dict[str, float]
    # On a GPU, only a profile knows these three.
    compute_seconds: float | None
    collective_seconds: float | None
    bubble_seconds: float | None


class RatioInterval(TypedDict):
    value: float
    low: float | None  # The ends are null if there were too few samples.
    high: float | None


class TurnMetrics(TypedDict):
    """The completed requests that have one place in their sessions."""

    turn: int  # From 1.
    completed: Annotated[int, ABOVE_ZERO]
    total_input_tokens: int
    total_output_tokens: int
    cached_tokens: int
    prefix_cache_hit_rate: float
    mean_ttft_ms: float
    median_ttft_ms: float
    p90_ttft_ms: float


class WorkloadTotals(TypedDict):
    sessions: NotRequired[int]
    requests: int
    input_tokens: int
    output_tokens: int


class WorkloadEdits(WorkloadTotals):
    """The totals, and what was done to the requests after they were read."""

    scaled_requests: int
    clipped_requests: int
    notes: list[str]


class WorkloadLengths(WorkloadTotals):
    median_input: float
    median_output: float
    longest_input: int
    longest_output: int
    span_seconds: float | None


class WorkloadFile(WorkloadLengths):
    file: str
    format: str


class WorkloadSettings(TypedDict):
    input_len: Pair[int] | None  # The shortest and the longest.
    output_len: Pair[int] | None
    prefix_len: int
    num_prefixes: int
    scale_lengths: float
    request_rate: float | None
    burstiness: float | Literal["inf"]
    trace_times: bool


class WorkloadInfo(WorkloadLengths, WorkloadEdits):
    fingerprint: str
    options: WorkloadSettings
    source: WorkloadFile | None
    input_lens: NonEmptyList[int]
    output_lens: NonEmptyList[int]
    # With sessions: each request's place in its session from 0, and the seconds before it.
    turns: NotRequired[NonEmptyList[int]]
    think_times: NotRequired[NonEmptyList[float]]
    max_concurrency: int | None
