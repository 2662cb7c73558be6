"""The least work that a step needs, and how near the machine's limit a run came."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from minivllm.config.engine_config import ITEM_BYTES
from minivllm.core.step import StepPlan
from minivllm.engine.llm_engine import LLMEngine
from minivllm.model.spec import ModelSpec
from minivllm_kernels.shapes import NO_WINDOW


class Work(NamedTuple):
    phase: str  # "decode" if every span is one token that is followed by a sample.
    flops: int
    bytes: int


class Load(NamedTuple):
    """What a step's work depends on."""

    tokens: int
    sampled: int
    scored: int  # Prompt positions whose logits are wanted.
    context: int  # Tokens of KV that are read.
    pairs: int  # Of a query and a key. These two are means over the layers.

    @classmethod
    def of(cls, plan: StepPlan, spec: ModelSpec) -> Load:
        layers = Counter(layer.cache.window or NO_WINDOW for layer in spec.layers)
        tokens = sampled = scored = context = pairs = 0
        for span in plan.spans:
            count = len(span.tokens)
            tokens += count
            sampled += (span.sampling is not None) + span.num_draft_tokens
            scored += len(span.prompt_logprobs.targets) if span.prompt_logprobs else 0
            for window, alike in layers.items():
                context += alike * (min(span.start, window - 1) + count)
                pairs += alike * (_pairs(span.start + count, window) - _pairs(span.start, window))
        return cls(tokens, sampled, scored, context // spec.num_layers, pairs // spec.num_layers)

    @property
    def phase(self) -> str:
        return "decode" if self.tokens == self.sampled else "prefill"


def _pairs(tokens: int, window: int) -> int:
    growing = min(tokens, window)
    return growing * (growing + 1) // 2 + (tokens - growing) * window


@dataclass(frozen=True)
class WorkModel:
    """Each weight and each KV entry moves once. Sizes are of one entry, in bytes."""

    spec: ModelSpec
    weight_bytes: float
    head_bytes: float
    cache_bytes: float
    activation_bytes: int = 4

    @classmethod
    def of_engine(cls, engine: LLMEngine) -> WorkModel:
        spec, entry = engine.checkpoint.spec, ITEM_BYTES[engine.config.kv_cache_dtype]
        return cls(
            spec,
            *engine.executor.ranks[-1].weight_itemsizes,
            entry + spec.heads.scales_bytes(1, entry) / (2 * spec.heads.kv * spec.heads.size),
            4 if engine.config.backend == "cpu" else ITEM_BYTES[engine.config.dtype],
        )

    def of(self, plan: StepPlan) -> Work:
        """The work that no engine can avoid."""
        load = Load.of(plan, self.spec)
        return Work(load.phase, *map(sum, zip(*self.essential(load).values(), strict=True)))

    def essential(self, load: Load) -> dict[str, tuple[int, int]]:
        """FLOPs and bytes of the matrix products and of attention."""
        spec, heads, layers = self.spec, self.spec.heads, self.spec.num_layers
        attended, kv = heads.query * heads.size, 2 * heads.kv * heads.size

        def product(rows: int, width: int, size: float = self.weight_bytes) -> tuple[int, int]:
            entries = width * spec.hidden_size
            return 2 * rows * entries, round(entries * size) if rows else 0

        mlp = {
            "mlp_in": product(load.tokens, layers * (1 + spec.gated) * spec.mlp_size),
            "mlp_out": product(load.tokens, layers * spec.mlp_size),
        }
        if experts := spec.experts:  # Were choices even, this many experts would be read.
            busy = experts.count * (1 - (1 - experts.chosen / experts.count) ** load.tokens)
            flops, size = map(sum, zip(*mlp.values(), strict=True))
            mlp = {"experts": (flops * experts.chosen, round(size * busy))}
        return mlp | {
            "qkv": product(load.tokens, layers * (attended + kv)),
            "attention": (
                4 * load.pairs * attended * layers,
                round(load.context * kv * layers * self.cache_bytes),
            ),
            "attention_out": product(load.tokens, layers * attended),
            "logits": product(load.sampled + load.scored, spec.vocab_size, self.head_bytes),
        }

    def by_operation(self, load: Load) -> dict[str, tuple[int, int]]:
        """Adds the operations that only pass over activations."""
        hidden = load.tokens * self.spec.hidden_size
        normed, logits = hidden * self.spec.num_layers, load.sampled * self.spec.vocab_size
        return self.essential(load) | {
            "embed": (0, round(hidden * (self.head_bytes + self.activation_bytes))),
            "add_norm": (5 * normed, 4 * normed * self.activation_bytes),
            "sample": (logits, 4 * logits),
        }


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
