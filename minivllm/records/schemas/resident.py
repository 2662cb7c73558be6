"""A process's resident memory, as `memdiff` and `profile` record it and `doctor` predicts it."""

from typing import NotRequired

from typing_extensions import TypedDict


class ScratchBlock(TypedDict):
    site: str
    size_bytes: int


class ResidentMemory(TypedDict):
    total_bytes: int
    peak_bytes: int
    kv_reserved_bytes: int
    untouched_bytes: int  # Of all tensors, the KV pool among them.
    parts: dict[str, int]  # They add up to `total_bytes`.
    native: bool
    scratch: NotRequired[list[ScratchBlock]]


class ProfileMemory(TypedDict):
    resident: ResidentMemory | None  # After the workload, with the peak since it began.
    loading_peak_bytes: int | None  # Null if the recorder ran, which takes memory itself.
    gpu_peak_bytes: int | None
    gpu_weight_bytes: int
    gpu_kv_bytes: int


class PeakPrediction(TypedDict):
    peak_bytes: int  # With the KV pool full, and steps as large as the options allow.
    started_bytes: int  # Before any KV is touched.
    loading_bytes: int
    parts: dict[str, int]  # Of a full engine.
