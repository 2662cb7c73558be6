"""Attributes a change in time to stages, phases and kernels. The parts add up to the whole."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from minivllm.records.record import Record
from minivllm_bench.stats.paired import Estimate, PairedRuns

# One run's `duration`, `mean_ttft_ms` and `mean_tpot_ms`, each split by `part_key`.
Breakdown = dict[str, dict[str, float]]
Column = NDArray[np.float64]  # One part's time in each run of a side.
# From a part's times on both sides to what it adds to the relative change of the whole.
Contribution = Callable[[Column, Column], Estimate]

REST = "time between the phases"
_PHASE_NAMES = {
    "draft": "drafting",
    "schedule": "the scheduler",
    "prepare": "preparing inputs",
    "forward": "the forward pass",
    "sample": "sampling",
    "detokenise": "detokenising",
}
_MATMULS = (
    *("qkv", "attention_out", "mlp_in", "mlp_out", "logits"),
    *("recurrent_in", "recurrent_out", "latent_up", "shared_expert", "per_layer_input"),
)


def part_key(stage: str, *phase_and_operation: str) -> str:
    return "/".join((stage, *phase_and_operation))


def mean_breakdown(runs: Sequence[Breakdown]) -> Breakdown:
    mean: Breakdown = defaultdict(lambda: defaultdict(float))
    for run in runs:
        for metric, parts in run.items():
            for key, time in parts.items():
                mean[metric][key] += time / len(runs)
    return mean


def split(
    totals: Sequence[float], parts: Sequence[dict[str, float]], adjusted: Sequence[float]
) -> dict[str, Column]:
    """Each part's column, and one for the rest, scaled so that they add up to `adjusted`."""
    keys = dict.fromkeys(key for run in parts for key in run)
    scale = np.array(adjusted) / totals
    columns = {key: scale * [run.get(key, 0.0) for run in parts] for key in keys}
    return columns | {REST: np.array(adjusted) - sum(columns.values())}


def paired_contribution(pairs: PairedRuns, a: Sequence[float], b: Sequence[float]) -> Contribution:
    """Differences over the logarithmic mean of the totals add up to the logarithm of the ratio."""
    log_ratios = np.log(b) - np.log(a)
    logarithmic_means = np.array(a) * [_growth(value) for value in log_ratios]
    scale = _growth(pairs.estimate(log_ratios).mean)
    return lambda of_a, of_b: pairs.estimate(scale * (of_b - of_a) / logarithmic_means)


def _growth(log_ratio: float) -> float:
    """A relative change over its logarithm."""
    return math.expm1(log_ratio) / log_ratio if log_ratio else 1.0


def attribute(a: dict[str, Column], b: dict[str, Column], contribution: Contribution) -> Record:
    """`causes` are the smallest parts. The other two lists group them."""
    has_kernels = any(key.count("/") == 2 for key in a)

    def grouped(name_of: Callable[..., str]) -> list[Record]:
        groups = defaultdict(list)
        for key in a | b:
            groups[REST if key == REST else name_of(*key.split("/"))].append(key)
        causes = []
        for name, keys in groups.items():
            change, half_width = contribution(_total(a, keys), _total(b, keys))
            low = None if half_width is None else change - half_width
            high = None if half_width is None else change + half_width
            if change or half_width:
                causes.append({"name": name, "change": change, "low": low, "high": high})
        return sorted(causes, key=lambda cause: -abs(cause["change"]))

    def part_name(stage: str, phase: str = "", operation: str = "") -> str:
        if operation:
            return f"{operation}{' matmul' if operation in _MATMULS else ''} in {stage}"
        if phase == "forward" and has_kernels:
            return f"between kernels in {stage}"
        return f"{_PHASE_NAMES.get(phase, phase)} in {stage}" if phase else stage

    has_phases = any("/" in key for key in a)
    return {
        "causes": grouped(part_name),
        "causes_by_stage": grouped(lambda stage, *_: stage),
        "causes_by_phase": grouped(_phase_name) if has_phases else [],
    }


def _phase_name(stage: str, phase: str = REST, operation: str = "") -> str:
    return _PHASE_NAMES.get(phase, phase)


def _total(columns: dict[str, Column], keys: list[str]) -> Column:
    return sum((columns[key] for key in keys if key in columns), np.zeros_like(columns[REST]))
