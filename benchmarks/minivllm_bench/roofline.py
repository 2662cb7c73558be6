"""The least work that a step needs, and how near the machine's limit a run came."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from minivllm.core.step import StepPlan
from minivllm.model.spec import ModelSpec


class Work(NamedTuple):
    phase: str  # "decode" if every span is one token that is followed by a sample.
    flops: int
    bytes: int


@dataclass(frozen=True)
class WorkModel:
    """Counts matrix products and attention, with each weight and each KV entry moved once."""

    spec: ModelSpec
    weight_bytes: int  # Of one entry.
    cache_bytes: int

    def of(self, plan: StepPlan) -> Work:
        spec, heads = self.spec, self.spec.heads
        tokens = sampled = context = pairs = 0
        for span in plan.spans:
            count = len(span.tokens)
            tokens += count
            sampled += span.sampling is not None
            context += span.start + count
            pairs += count * span.start + count * (count + 1) // 2
        head = spec.vocab_size * spec.hidden_size
        attention = 2 * pairs * heads.query * heads.size * spec.num_layers
        flops = 2 * (tokens * spec.layer_parameters + sampled * head + attention)
        weights = (spec.layer_parameters + (head if sampled else 0)) * self.weight_bytes
        cache = 2 * context * heads.kv * heads.size * spec.num_layers * self.cache_bytes
        phase = "decode" if tokens == sampled else "prefill"
        return Work(phase, flops, weights + cache)


def floor_seconds(flops: float, size: float, limits: Mapping[str, Any]) -> tuple[float, str]:
    """The least time that this work can take, and the resource that sets it."""
    return max(
        (flops / limits["flops_per_second"], "arithmetic"),
        (size / limits["bytes_per_second"], "bandwidth"),
    )


def shares(
    steps: Iterable[tuple[str, int, int, float]], limits: Mapping[str, Any]
) -> dict[str, Any]:
    """By phase, from each step's work and seconds. Each step has its own floor."""
    steps, phases = list(steps), {}
    for phase in ("prefill", "decode"):
        own = [step[1:] for step in steps if step[0] == phase]
        if not own:
            continue
        flops, size, seconds = map(sum, zip(*own, strict=True))
        floors = {"arithmetic": 0.0, "bandwidth": 0.0}
        for step_flops, step_bytes, _ in own:
            floor, resource = floor_seconds(step_flops, step_bytes, limits)
            floors[resource] += floor
        phases[phase] = {
            "steps": len(own),
            "seconds": seconds,
            "flops_per_second": flops / seconds,
            "bytes_per_second": size / seconds,
            "share": sum(floors.values()) / seconds,
            "bound_by": max(floors, key=floors.__getitem__),
        }
    return phases
