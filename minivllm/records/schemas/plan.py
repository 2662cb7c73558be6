"""The record of `minivllm plan`."""

from typing import Any, Literal

from typing_extensions import TypedDict

from minivllm.records.schemas.common import NonEmptyList, Positive
from minivllm.records.schemas.tune import CostModelSource, TuneResult


class PlanCandidate(TypedDict):
    replicas: int
    devices: int
    cost_model: str
    max_num_batched_tokens: int
    max_num_seqs: int
    kv_cache_memory: int
    attainment: float
    attainment_by_objective: dict[str, float]
    latency_ms: dict[str, float]  # At the percentile of the attainment that was asked for.
    peak_kv_usage: float
    prefix_cache_hit_rate: float
    # These are null with no price.
    cost_per_hour: float | None
    cost_per_million_tokens: float | None
    cost_per_million_output_tokens: float | None


class PlanChoice(PlanCandidate):
    headroom: float
    headroom_is_lower_bound: bool
    options: dict[str, Any]


class Miss(TypedDict):
    objectives: list[str]
    attainment: float
    reason: str


class PlanSample(TypedDict):
    requests: int
    replicas: int
    traffic_share: float
    time_share: float
    windows: int
    block_size: int | None  # Null if it is the engine's.


class PlanRecord(TuneResult):
    kind: Literal["plan"]
    recommended: PlanChoice | None
    unmet: list[Miss]
    objectives_ms: dict[str, float]
    attainment: float
    candidates: NonEmptyList[PlanCandidate]
    sample: PlanSample
    span_seconds: Positive
    cost_models: dict[str, CostModelSource]
