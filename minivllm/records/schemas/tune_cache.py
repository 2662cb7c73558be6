"""The record of `minivllm tune cache`. The first release wrote only the required keys."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from minivllm.records.schemas.common import NonEmptyList
from minivllm.records.schemas.tune import CostModelSource, TuneResult


class Misses(TypedDict):
    """Shares of all prompt tokens. With the hit rate, they add up to 1."""

    first_seen: float
    evicted: float
    prefix_changed: float
    no_state: NotRequired[float]  # With recurrent layers: seen, but past the last saved state.


class CacheFigures(TypedDict, total=False):
    hit_rate: float
    swap_hit_rate: float  # The part of `hit_rate` that came from swap.
    misses: Misses
    mean_ttft_ms: float  # TTFT is predicted for an idle engine.
    median_ttft_ms: float
    p90_ttft_ms: float
    attainment: float | None  # Null without an objective.


class CacheSetting(CacheFigures):
    eviction_policy: str
    kv_cache_memory: NotRequired[int]
    swap_space: NotRequired[float]  # In GiB, as the engine's option is.
    reason: NotRequired[str]  # Of the recommendation.
    pool_is_set: NotRequired[bool]  # Of the present setting. If not, it is the engine's default.


class CurvePoint(TypedDict):
    bytes: float
    tokens: int
    hit_rate: float


class UnboundedCache(CacheFigures):
    tokens: int
    bytes: NotRequired[float]


class SizedCache(TypedDict):
    """With no swap. Each figure is by policy."""

    bytes: float
    tokens: int
    hit_rates: dict[str, float]
    mean_ttft_ms: NotRequired[dict[str, float]]
    p90_ttft_ms: NotRequired[dict[str, float]]


class CacheLimits(TypedDict):
    pool_bytes: int
    swap_bytes: int


class CacheRecord(TuneResult):
    kind: Literal["tune.cache"]
    recommended: CacheSetting
    block_size: int
    unbounded: UnboundedCache
    sizes: NonEmptyList[SizedCache]
    present: NotRequired[CacheSetting]
    best: NotRequired[CacheSetting]  # Within the limits.
    limits: NotRequired[CacheLimits]
    regret: NotRequired[float]  # How far the present mean TTFT is above the best's, as a share.
    max_regret: NotRequired[float]
    outcome: NotRequired[Literal["passed", "failed"] | None]  # Null without --check.
    ttft_objective_ms: NotRequired[float | None]
    cost_model: NotRequired[CostModelSource]
    lru_curve: NotRequired[list[CurvePoint]]
