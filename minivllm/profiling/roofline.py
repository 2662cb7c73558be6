"""The roofline model: the least work that a step needs, and the least time that it can take."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from minivllm.config.engine_config import ITEM_BYTES
from minivllm.core.step import StepPlan
from minivllm.engine.llm_engine import LLMEngine
from minivllm.model.spec import ModelSpec
from minivllm_kernels.shapes import NO_WINDOW

if TYPE_CHECKING:  # Reports use this module, and load no torch.
    from minivllm.runtime.model_runner import ModelRunner

Limits = Mapping[str, Any]  # The machine's `flops_per_second` and `bytes_per_second`.
Work = tuple[int, int]  # FLOPs, and bytes read or written.


class StepShape(NamedTuple):
    """The sizes of a step that its work depends on."""

    tokens: int
    sampled: int  # Rows of logits that are sampled from.
    scored: int  # Rows of logits for prompt log-probabilities.
    context: int  # Tokens whose KV is read, as a mean over the layers.
    pairs: int  # Query-key pairs in attention, as a mean over the layers.

    @classmethod
    def of(cls, plan: StepPlan, spec: ModelSpec) -> Self:
        layers_by_window = Counter(layer.cache.window or NO_WINDOW for layer in spec.layers)
        tokens = sampled = scored = context = pairs = 0
        for span in plan.spans:
            tokens += len(span.tokens)
            sampled += span.num_draft_tokens + (1 if span.sampling else 0)
            scored += len(span.prompt_logprobs.targets) if span.prompt_logprobs else 0
            for window, num_layers in layers_by_window.items():
                context += num_layers * (min(span.start, window - 1) + len(span.tokens))
                pairs += num_layers * (
                    count_pairs(span.end, window) - count_pairs(span.start, window)
                )
        return cls(tokens, sampled, scored, context // spec.num_layers, pairs // spec.num_layers)

    @property
    def phase(self) -> str:
        return "decode" if self.tokens == self.sampled else "prefill"


def count_pairs(num_tokens: int, window: int) -> int:
    """Each token sees one key more than the last did, until the window is full."""
    num_growing = min(num_tokens, window)
    return num_growing * (num_growing + 1) // 2 + (num_tokens - num_growing) * window


@dataclass(frozen=True)
class WorkModel:
    """Counts a step's work, if each weight and KV entry moves once. Sizes are of one element."""

    spec: ModelSpec
    weight_bytes: float
    head_bytes: float
    cache_bytes: float
    activation_bytes: int = 4

    @classmethod
    def of_engine(cls, engine: LLMEngine) -> Self:
        spec = engine.checkpoint.spec
        weight_bytes, head_bytes = engine.executor.ranks[-1].weight_itemsizes
        itemsize = ITEM_BYTES[engine.config.kv_cache_dtype]
        scale_bytes = spec.heads.scales_bytes(1, itemsize) / (2 * spec.heads.kv * spec.heads.size)
        activation_bytes = engine.executor.first_rank_rpc(_activation_itemsize)
        return cls(spec, weight_bytes, head_bytes, itemsize + scale_bytes, activation_bytes)

    def of(self, plan: StepPlan) -> tuple[str, int, int]:
        return self.of_shape(StepShape.of(plan, self.spec))

    def of_shape(self, load: StepShape) -> tuple[str, int, int]:
        """A step's phase, and the FLOPs and bytes that no engine can avoid."""
        return load.phase, *_total(self.essential(load).values())

    def essential(self, load: StepShape) -> dict[str, Work]:
        """The work of each matmul and of attention, over all layers."""
        spec = self.spec
        query_width = spec.num_layers * spec.heads.query * spec.heads.size
        kv_width = spec.num_layers * 2 * spec.heads.kv * spec.heads.size
        mlp_width = spec.num_layers * spec.mlp_size

        def matmul(num_rows: int, width: int, itemsize: float = self.weight_bytes) -> Work:
            num_weights = width * spec.hidden_size if num_rows else 0
            return 2 * num_rows * num_weights, round(num_weights * itemsize)

        mlp = {
            "mlp_in": matmul(load.tokens, 2 * mlp_width if spec.gated else mlp_width),
            "mlp_out": matmul(load.tokens, mlp_width),
        }
        if experts := spec.experts:
            # If tokens chose their experts at random, this many experts would be read.
            num_read = experts.count * (1 - (1 - experts.chosen / experts.count) ** load.tokens)
            flops, num_bytes = _total(mlp.values())
            mlp = {"experts": (flops * experts.chosen, round(num_bytes * num_read))}
        kv_bytes = round(load.context * kv_width * self.cache_bytes)
        return mlp | {
            "qkv": matmul(load.tokens, query_width + kv_width),
            "attention": (4 * load.pairs * query_width, kv_bytes),
            "attention_out": matmul(load.tokens, query_width),
            "logits": matmul(load.sampled + load.scored, spec.vocab_size, self.head_bytes),
        }

    def by_operation(self, load: StepShape) -> dict[str, Work]:
        """The essential work, and that of the operations which only pass over activations."""
        num_embedded = load.tokens * self.spec.hidden_size
        num_normed = num_embedded * self.spec.num_layers
        num_logits = load.sampled * self.spec.vocab_size
        return self.essential(load) | {
            "embed": (0, round(num_embedded * (self.head_bytes + self.activation_bytes))),
            "add_norm": (5 * num_normed, 4 * num_normed * self.activation_bytes),
            "sample": (num_logits, 4 * num_logits),
        }


def _activation_itemsize(runner: "ModelRunner") -> int:
    from minivllm.loader.weights import DTYPES

    return runner.decoder.ops.activation_dtype(DTYPES[runner.config.dtype]).itemsize


def _total(works: Iterable[Work]) -> Work:
    flops, num_bytes = zip(*works, strict=True)
    return sum(flops), sum(num_bytes)


def floor_seconds(flops: float, num_bytes: float, limits: Limits) -> tuple[float, str]:
    """The least time that this work can take, and the resource that bounds it."""
    return max(
        (flops / limits["flops_per_second"], "arithmetic"),
        (num_bytes / limits["bytes_per_second"], "bandwidth"),
    )


def achieved(works: Sequence[Work], seconds: float, limits: Limits) -> dict[str, Any]:
    """The rates of some steps, and their share of the limit. Each step has its own bound."""
    floors = {"arithmetic": 0.0, "bandwidth": 0.0}
    for flops, num_bytes in works:
        floor, resource = floor_seconds(flops, num_bytes, limits)
        floors[resource] += floor
    flops, num_bytes = _total(works)
    return {
        "flops_per_second": flops / seconds,
        "bytes_per_second": num_bytes / seconds,
        "share": sum(floors.values()) / seconds,
        "bound_by": max(floors, key=floors.__getitem__),
    }


def achieved_by_phase(
    steps: Sequence[tuple[str, int, int, float]], limits: Limits
) -> dict[str, Any]:
    """What prefill and decode each achieved, from every step's phase, FLOPs, bytes and seconds."""
    by_phase = {}
    for name in ("prefill", "decode"):
        works = [(flops, num_bytes) for phase, flops, num_bytes, _ in steps if phase == name]
        total = sum(seconds for phase, _, _, seconds in steps if phase == name)
        if works:
            by_phase[name] = {"steps": len(works), "seconds": total}
            by_phase[name] |= achieved(works, total, limits)
    return by_phase
