"""The records of `minivllm profile`, `verify`, `quantize`, `build` and `doctor`."""

from typing import Annotated, Any, Literal, NotRequired

from typing_extensions import TypedDict

from minivllm.records.schemas.common import (
    NOT_EMPTY,
    EngineInfo,
    Hardware,
    Header,
    MachineLimits,
    Positive,
    RankStats,
    Rule,
    WorkloadInfo,
)
from minivllm.records.schemas.memdiff import MemdiffRecord
from minivllm.records.schemas.resident import PeakPrediction, ProfileMemory


class OperationTimes(TypedDict):
    operation: str
    calls: int
    seconds: float
    share: float
    runs_as: Annotated[dict[str, float], NOT_EMPTY]  # Seconds, by the name of the kernel.
    # These four are null for an operation whose work is not counted.
    flops_per_second: float | None
    bytes_per_second: float | None
    share_of_limit: float | None
    bound_by: str | None


class StageTimes(TypedDict):
    steps: Positive
    tokens: int
    seconds: Positive
    phases: dict[str, float]
    kernels: list[OperationTimes]
    between_kernels_seconds: float | None
    host_sampling_seconds: NotRequired[float | None]  # The part of that in the sample phase.


class StepColumns(TypedDict):
    """Each list has an item for each step."""

    start: list[float]
    end: list[float]
    stage: list[Literal["prefill", "decode"]]
    tokens: list[int]
    batch_size: list[int]
    kv_usage: list[float]


_SAME_LENGTHS = Rule(
    lambda columns: len(set(map(len, columns.values()))) == 1, "should have lists of one length"
)


class RequestEvents(TypedDict):
    """A time is null if the profile or the request ended before it."""

    id: int
    input_len: int
    output_len: int
    added: float
    scheduled: float | None
    first_token: float | None
    ended: float | None


class ProfilerOverhead(TypedDict):
    share: float
    method: Literal["timers", "plain run"]


class LargestGap(TypedDict):
    text: str


class ProfileRecord(Header, EngineInfo):
    kind: Literal["profile"]
    wall_seconds: Positive
    idle_seconds: float
    other_seconds: float
    phases: dict[str, float]
    stages: dict[str, StageTimes]
    steps: Annotated[StepColumns, _SAME_LENGTHS]
    requests: list[RequestEvents]
    kernel_source: str
    overhead: ProfilerOverhead
    limits: MachineLimits
    largest_gap: LargestGap | None
    versions: NotRequired[dict[str, str]]
    warnings: list[str]
    ranks: NotRequired[list[RankStats]]
    # The command adds these three, and `minivllm.profile` does not.
    workload: NotRequired[WorkloadInfo]
    leak_check: NotRequired[MemdiffRecord | None]
    memory: NotRequired[ProfileMemory]


class LogitErrors(TypedDict):
    """A figure that is not finite is null."""

    kl: float | None
    top1_agreement: float | None
    rms_logit_error: float | None
    max_logit_error: float | None
    perplexity: float | None
    reference_perplexity: float | None
    perplexity_change: float | None


class LayerErrors(TypedDict):
    layer: int | None  # Null for the embedding and the head.
    error: float | None
    operations: dict[str, float | None]


class DeterminismCheck(TypedDict):
    way: str
    identical: bool
    first_difference: int | None
    same_tokens: bool
    not_tried: str | None


class VerifyRecord(Header, EngineInfo, LogitErrors):
    kind: Literal["verify"]
    reference_id: str
    reference_revision: NotRequired[str | None]
    file_bytes: NotRequired[int]  # Of the files that hold the weights.
    bits_per_weight: NotRequired[float]  # In those files.
    reference_file_bytes: NotRequired[int]
    reference_bits_per_weight: NotRequired[float]
    text: str | None
    tokens: int
    failures: list[str]
    limits: dict[str, float | None]
    layers: list[LayerErrors]
    determinism: list[DeterminismCheck] | None
    notes: list[str]


class QuantizeSettings(TypedDict):
    method: str
    bits: int
    group_size: int | None
    calibration: str | None
    revision: NotRequired[str | None]


class LayerSensitivity(TypedDict):
    layer: int
    kl: float
    state: str


class MatrixChoice(TypedDict):
    layer: int | None  # Null for the embedding and the head.
    matrix: str
    type: str | None  # One of ggml's, or null if it is unquantised.
    bytes: int
    kl: float  # An estimate, with only this matrix quantised.


class QuantizeRecord(Header, LogitErrors):
    kind: Literal["quantize"]
    model_id: str
    setting: str
    options: QuantizeSettings
    calibration_tokens: int
    held_out_tokens: int
    output: str
    source_bytes: int
    output_bytes: int
    bits_per_weight: NotRequired[float]
    layers: list[LayerSensitivity]
    matrices: NotRequired[list[MatrixChoice]]  # Only for the method `mixed`.
    warnings: list[str]


class CompiledVariant(TypedDict):
    kernel: str
    constants: dict[str, Any]
    absent: list[str]  # The kernel's arguments that were None.
    registers: int | None
    spill_bytes: int | None
    shared_bytes: int | None
    matrix_instruction: str | None
    error: str | None


class CompiledTarget(TypedDict):
    target: str
    cache_warmed: bool
    variants: list[CompiledVariant]


class BuildRecord(Header):
    kind: Literal["build"]
    model_id: str
    revision: NotRequired[str | None]
    dtype: str
    kv_cache_dtype: str
    block_size: int
    failed: int
    targets: list[CompiledTarget]
    versions: dict[str, str]


class GpuInfo(TypedDict):
    name: str
    memory_bytes: int
    capability: str


class MachineInfo(Hardware):
    system: str
    cpu_features: list[str]
    physical_cores: int | None
    logical_cores: int | None
    affinity_cores: int | None
    container_cores: float | None
    available_memory_bytes: int
    container_memory_bytes: int | None
    driver: str | None
    # These two are missing if torch does not load.
    gpus: NotRequired[list[GpuInfo]]
    gpu_runtime: NotRequired[str | None]


class BackendChoice(TypedDict):
    name: str
    device: str
    kernels: str
    why: str


class KernelCheck(TypedDict):
    operation: str
    dtype: str
    error: float | None  # Null if the kernel did not run.
    passed: bool


class ModelFit(TypedDict):
    model_id: str
    revision: NotRequired[str | None]
    dtype: str
    max_model_len: int
    free_bytes: float
    weight_bytes: float
    step_bytes: float
    kv_bytes_per_token: float
    kv_tokens: float
    most_kv_tokens: float
    state_bytes: NotRequired[float | None]  # With recurrent layers: of the pool, for a request.
    most_requests: NotRequired[int | None]  # Those whose states the pool holds at once.
    fits: bool
    predicted_memory: NotRequired[PeakPrediction | None]  # On a CPU.


class ExtensionCheck(TypedDict):
    group: str
    name: str
    package: str
    error: str | None


class DoctorFinding(TypedDict):
    severity: str
    what: str
    fix: str


class DoctorRecord(Header):
    kind: Literal["doctor"]
    versions: dict[str, str]
    machine: MachineInfo
    backend: BackendChoice | None
    kernels: list[KernelCheck]
    model: ModelFit | None
    extensions: list[ExtensionCheck]
    findings: list[DoctorFinding]
