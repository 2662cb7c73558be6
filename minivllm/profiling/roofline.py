"""The roofline model: the least work that a step needs, and the least time that it can take."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from minivllm.config.engine_config import ITEM_BYTES
from minivllm.core.step import StepPlan
from minivllm.engine.llm_engine import LLMEngine
from minivllm.loader.scheme import MXFP4_ITEMSIZE, Scheme, weight_bytes
from minivllm.model.layer_spec import LayerSpec
from minivllm.model.spec import ModelSpec
from minivllm_kernels.shapes import NO_WINDOW

if TYPE_CHECKING:  # Reports use this module, and load no torch.
    from minivllm.runtime.model_runner import ModelRunner

Limits = Mapping[str, Any]  # The machine's `flops_per_second` and `bytes_per_second`.
Work = tuple[int, int]  # FLOPs, and bytes read or written.

# For each entry of a state: one to decay it, and two each to predict, to correct and to read out.
DELTA_RULE_FLOPS = 7
_OPERATION_OF_ROLE = {
    **dict.fromkeys(("query_down", "query"), "qkv"),
    **dict.fromkeys(("shared_in", "shared_out"), "shared_expert"),
    **dict.fromkeys(("per_layer_in", "per_layer_out"), "per_layer_input"),
}


class StepShape(NamedTuple):
    """The sizes of a step that its work depends on."""

    tokens: int
    sampled: int  # Rows of logits that are sampled from.
    scored: int  # Rows of logits for prompt log-probabilities.
    context: Mapping[int, int]  # Tokens whose KV a layer reads, by its window.
    pairs: Mapping[int, int]  # Query-key pairs in a layer's attention, by its window.
    states: int = 0  # Those that a recurrent layer reads, plus those that it writes.

    @classmethod
    def of(cls, plan: StepPlan, spec: ModelSpec) -> Self:
        context = dict.fromkeys(windows_of(spec), 0)
        pairs = context.copy()
        tokens = sampled = scored = states = 0
        for span in plan.spans:
            tokens += len(span.tokens)
            sampled += span.num_draft_tokens + (1 if span.sampling else 0)
            scored += len(span.prompt_logprobs.targets) if span.prompt_logprobs else 0
            states += 2 if span.start else 1
            for window in context:
                context[window] += min(span.start, window - 1) + len(span.tokens)
                pairs[window] += count_pairs(span.end, window) - count_pairs(span.start, window)
        return cls(tokens, sampled, scored, context, pairs, states)

    @property
    def share_without_logits(self) -> float:
        """Of the tokens. Layers that share another's KV cache nothing, and so can skip these."""
        return max(0, 1 - (self.sampled + self.scored) / self.tokens) if self.tokens else 0

    @property
    def phase(self) -> str:
        return "decode" if self.tokens == self.sampled else "prefill"


def windows_of(spec: ModelSpec) -> set[int]:
    return {cache.window or NO_WINDOW for cache in spec.attention_layers.values()}


def operation_of(role: str, layer: LayerSpec) -> str:
    """The operation of a profile that one of a layer's matrices belongs to."""
    if layer.experts and role in ("mlp_in", "mlp_out"):
        return "experts"
    if role == "attention_out" and not layer.heads:
        return "recurrent_out"
    return _OPERATION_OF_ROLE.get(role, role)


def count_pairs(num_tokens: int, window: int) -> int:
    """Each token sees one key more than the last did, until the window is full."""
    num_growing = min(num_tokens, window)
    return num_growing * (num_growing + 1) // 2 + (num_tokens - num_growing) * window


@dataclass(frozen=True)
class WorkModel:
    """Counts a step's work, if each layer moves its weights, KV and states once.

    Sizes are of one element.
    """

    spec: ModelSpec
    weight_bytes: float
    head_bytes: float
    cache_bytes: int
    activation_bytes: int = 4
    own_bytes: Mapping[str, float] = field(default_factory=dict)  # By operation, for its weights.

    @classmethod
    def of_engine(cls, engine: LLMEngine) -> Self:
        executor = engine.executor
        sizes = executor.ranks[-1].weight_itemsizes
        num_bytes: Counter[str] = Counter()
        entries: Counter[str] = Counter()
        for matrices in executor.collective_rpc(_loaded_matrices):
            for operation, own_bytes, own_entries in matrices:
                num_bytes[operation] += own_bytes
                entries[operation] += own_entries
        return cls(
            engine.checkpoint.spec,
            *sizes,
            cache_bytes=ITEM_BYTES[engine.config.kv_cache_dtype],
            activation_bytes=executor.first_rank_rpc(_activation_itemsize),
            own_bytes={name: num_bytes[name] / entries[name] for name in entries},
        )

    @classmethod
    def estimated(
        cls, spec: ModelSpec, itemsize: int, scheme: Scheme | None, cache_bytes: int
    ) -> Self:
        """With no weights loaded."""
        if scheme and scheme.layout == "mxfp4":
            return cls(spec, itemsize, itemsize, cache_bytes, own_bytes={"experts": MXFP4_ITEMSIZE})
        mean = weight_bytes(spec, itemsize, scheme) / spec.parameters
        return cls(spec, mean, mean, cache_bytes, own_bytes={"latent_up": itemsize})

    def of(self, plan: StepPlan) -> tuple[str, int, int]:
        return self.of_shape(StepShape.of(plan, self.spec))

    def of_shape(self, load: StepShape) -> tuple[str, int, int]:
        """A step's phase, and the FLOPs and bytes that no engine can avoid."""
        return load.phase, *_total(self.essential(load).values())

    def essential(self, load: StepShape) -> dict[str, Work]:
        """The work of each matmul, of attention and of the recurrences, over all layers."""
        spec = self.spec
        work = {}
        for name, entries in self._entries.items():
            num_used, num_read = load.tokens, min(load.tokens, 1.0)
            if name == "experts" and (experts := spec.experts):
                # If tokens chose their experts at random, this many experts would be read.
                num_read = experts.count * (1 - (1 - experts.chosen / experts.count) ** load.tokens)
                num_used *= experts.chosen
            itemsize = self.own_bytes.get(name, self.weight_bytes)
            skipped = round(num_used * load.share_without_logits) * self._sharing_entries[name]
            work[name] = 2 * (num_used * entries - skipped), round(num_read * entries * itemsize)
        num_rows = load.sampled + load.scored
        head = spec.vocab_size * spec.embedding_width + self._embedding_projection
        work["logits"] = 2 * num_rows * head, round(min(num_rows, 1) * head * self.head_bytes)
        if spec.attention_layers:
            work["attention"] = _total(self._attention(load))
        return work | self._recurrences(load)

    def by_operation(self, load: StepShape) -> dict[str, Work]:
        """The essential work, and that of the operations which only pass over activations."""
        spec, essential = self.spec, self.essential(load)
        looked_up = load.tokens * (spec.embedding_width + spec.num_layers * spec.per_layer_size)
        lookups = 0, round(looked_up * (self.head_bytes + self.activation_bytes))
        num_normed = load.tokens * spec.hidden_size * spec.num_layers
        num_logits = load.sampled * spec.vocab_size
        return essential | {
            "embed": _total([lookups, essential.get("embed", (0, 0))]),
            "add_norm": (5 * num_normed, 4 * num_normed * self.activation_bytes),
            "sample": (num_logits, 4 * num_logits),
        }

    @cached_property
    def _entries(self) -> Counter[str]:
        """The weights that each operation multiplies a token by. Of experts, those of one."""
        spec = self.spec
        entries = _count_entries(spec.layers)
        if latent := spec.latent:
            per_head = latent.kv_rank * (latent.plain_size + latent.value_size)
            entries["latent_up"] = spec.num_layers * spec.heads.query * per_head
        if (recurrent := spec.recurrent) and recurrent.delta:
            num_gates = 2 * recurrent.delta.value_heads * len(recurrent.layers)
            entries["recurrent_in"] += num_gates * spec.hidden_size
        entries["per_layer_input"] += spec.num_layers * spec.per_layer_size * spec.hidden_size
        entries["embed"] = self._embedding_projection if spec.embeds else 0
        return +entries

    @cached_property
    def _sharing_entries(self) -> Counter[str]:
        """The part of `_entries` that is in layers which share another's KV."""
        return _count_entries(self.spec.layers[index] for index in self.spec.kv_sources)

    @property
    def _embedding_projection(self) -> int:
        return (self.spec.embedding_size or 0) * self.spec.hidden_size

    def _attention(self, load: StepShape) -> Iterator[Work]:
        """A layer that shares another's KV reads it again. A latent is read once for all heads."""
        spec, latent = self.spec, self.spec.latent
        sharing = Counter(spec.attention_layers[index] for index in spec.kv_sources)
        for cache, num_layers in Counter(spec.attention_layers.values()).items():
            heads, window = cache.heads, cache.window or NO_WINDOW
            pair_flops = 2 * heads.query * (heads.size + (latent.kv_rank if latent else heads.size))
            token_bytes = heads.planes * heads.size * self.cache_bytes
            token_bytes += heads.scales_bytes(1, self.cache_bytes)
            pairs = (num_layers - sharing[cache] * load.share_without_logits) * load.pairs[window]
            yield round(pairs) * pair_flops, num_layers * load.context[window] * token_bytes

    def _recurrences(self, load: StepShape) -> dict[str, Work]:
        recurrent = self.spec.recurrent
        if not recurrent:
            return {}
        tokens, states = (len(recurrent.layers) * count for count in (load.tokens, load.states))
        conv_flops = 2 * tokens * recurrent.taps * recurrent.channels
        work = {"causal_conv": (conv_flops, 4 * states * recurrent.conv_floats)}
        if floats := recurrent.state.floats - recurrent.conv_floats:
            work["delta_rule"] = DELTA_RULE_FLOPS * tokens * floats, 4 * states * floats
        return work


def _count_entries(layers: Iterable[LayerSpec]) -> Counter[str]:
    entries: Counter[str] = Counter()
    for layer in layers:
        for role, matrix in layer.matrices.items():
            entries[operation_of(role, layer)] += matrix.entries // matrix.experts
    return entries


def _loaded_matrices(runner: "ModelRunner") -> list[tuple[str, int, int]]:
    """Each one's operation, bytes and entries. Operations may differ in their weights' type."""
    decoder = runner.decoder
    linears = []
    for spec, layer in zip(decoder.spec.layers, decoder.layers, strict=True):
        linears += [(operation_of(role, spec), one) for role, one in layer.linears.items()]
        name = "latent_up" if spec.heads else "recurrent_in"
        linears += [(name, one) for one in layer.unquantised_linears]
    if per_layer := decoder.per_layer_embedding:
        linears.append(("per_layer_input", per_layer.projection))
    return [
        (name, one.essential_bytes, one.experts * (1 + one.gated) * one.outputs * one.inputs)
        for name, one in linears
    ]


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
