"""How long a step takes, from a few tables and rates. It needs no torch."""

from __future__ import annotations

import hashlib
import json
import math
import os
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from minivllm.config.engine_config import ITEM_BYTES, MAX_BLOCK_SIZE, EngineConfig
from minivllm.core.step import StepPlan
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.model.spec import ModelSpec
from minivllm.profiling.roofline import StepShape, WorkModel, count_pairs, windows_of
from minivllm.records.environment import hardware, versions
from minivllm.records.record import dump_record, new_record, read_json
from minivllm.records.schemas.tune import CostModelFields
from minivllm.utils.files import cache_folder, write_atomically
from minivllm_bench.tune.engine_options import calibrated_options
from minivllm_kernels.shapes import NO_WINDOW, round_up

KIND = "cost_model"
# With no measurement, the machine is taken for a small CPU.
ASSUMED_BANDWIDTH = 25e9
ASSUMED_FLOPS = 170e9
ASSUMED_POOL = 2 << 30
ASSUMED_BUDGET = 512
ASSUMED_SWAP_RATE = 2e9
_ASSUMED_OPTIONS = ("dtype", "kv_cache_dtype", "quantization", "group_size")
_KERNEL_VARIABLES = ("MINIVLLM_CPU_ISA", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")

Curve = list[list[float]]  # Points of [size, seconds], by size.


class Attention(NamedTuple):
    """Seconds over all layers, at one block size."""

    alone: float  # For each token of context, when one request decodes.
    batched: float  # The same, among many.
    pair: float  # For each query and key of a prompt.


@dataclass(frozen=True)
class CostModel:
    model_id: str
    shape: str  # The sizes that make one model cost more than another.
    setting: str  # What it was measured on; empty if it is assumed.
    hardware: dict[str, Any] | None
    kv_cache_dtype: str
    kv_bytes: int  # The engine's default pool and token budget there.
    token_budget: int
    decode: Curve  # A whole step, by requests, less attention.
    prefill: Curve  # The layers, by tokens, less attention.
    head: Curve  # Logits and sampling, by rows.
    attention: dict[int, Attention]
    request_seconds: float  # Scheduling, for each request in a step.
    copy_bytes_per_second: float  # To and from swap.
    options: dict[str, Any] | None = None  # Those it was measured with, if the file says.
    warnings: list[str] = field(default_factory=list)  # Of noise while it was measured.
    state_seconds: float = 0.0  # To read and write a request's state. `decode` includes it.

    def rates(self, block_size: int) -> Attention:
        nearest = min(self.attention, key=lambda size: abs(math.log(size / block_size)))
        return self.attention[nearest]

    def seconds(
        self, plan: StepPlan, rates: Attention, block_bytes: int, windows: Mapping[int, float]
    ) -> float:
        """`windows` has the share of attention that looks back over each number of tokens."""
        tokens = sampled = decodes = 0
        context = pairs = 0.0
        for span in plan.spans:
            start, count = span.start, len(span.tokens)
            tokens += count
            if span.sampling:
                sampled += 1
            if count == 1:
                decodes += 1
            for window, share in windows.items():
                if count == 1:
                    context += share * min(start, window - 1)
                else:
                    pairs += share * (count_pairs(span.end, window) - count_pairs(start, window))
        if tokens == sampled:
            seconds = interpolate(self.decode, tokens)
        else:
            seconds = interpolate(self.prefill, tokens) + interpolate(self.head, sampled)
            seconds += len(plan.spans) * self.state_seconds
        # Each request that decodes beside the others brings the rate nearer to the batched one.
        seconds += context * (rates.batched + (rates.alone - rates.batched) / (decodes or 1))
        seconds += pairs * rates.pair + len(plan.spans) * self.request_seconds
        return seconds + sum(map(len, plan.transfers)) * block_bytes / self.copy_bytes_per_second

    def save(self, path: Path) -> None:
        write_atomically(path, dump_record(new_record(KIND, **asdict(self))))

    @classmethod
    def load(cls, path: Path) -> CostModel:
        from minivllm.records.reader import validate  # pydantic is slow to import.

        record = read_json(path)
        if record.get("kind") != KIND:
            raise InputError(f"{path} is not a cost model. Make one with --save-cost-model.")
        remedy = "Make the cost model again, with --save-cost-model."
        stored = validate(record, CostModelFields, str(path), remedy)
        if stored["kv_cache_dtype"] not in ITEM_BYTES:
            raise InputError(f"{path} is damaged: 'kv_cache_dtype' is not a known type. {remedy}")
        return cls.from_fields(stored)

    @classmethod
    def from_fields(cls, stored: Mapping[str, Any]) -> CostModel:
        """The inverse of `asdict`, after a trip through JSON."""
        values = {key.name: stored[key.name] for key in fields(cls) if key.name in stored}
        values["attention"] = {
            int(size): Attention(*rates) for size, rates in stored["attention"].items()
        }
        return cls(**values)


def interpolate(curve: Curve, size: int) -> float:
    """Straight between points, and in proportion past the last."""
    if size >= curve[-1][0]:
        return curve[-1][1] * size / curve[-1][0]
    if size <= curve[0][0]:
        return curve[0][1] if size else 0.0
    index = bisect_left(curve, [size])
    (x0, y0), (x1, y1) = curve[index - 1], curve[index]
    return y0 + (y1 - y0) * (size - x0) / (x1 - x0)


def attention_widths(spec: ModelSpec) -> Counter[int]:
    """The features of the queries over all attention layers, by their window."""
    widths: Counter[int] = Counter()
    for cache in spec.attention_layers.values():
        widths[cache.window or NO_WINDOW] += cache.heads.query * cache.heads.size
    return widths


def window_shares(spec: ModelSpec) -> dict[int, float]:
    """The share of attention that looks back over each number of tokens."""
    widths = attention_widths(spec)
    return {window: width / widths.total() for window, width in widths.items()}


def shape_of(spec: ModelSpec) -> str:
    sizes = spec.layer_parameters, spec.num_layers, spec.vocab_size, *asdict(spec.heads).values()
    return "-".join(map(str, sizes))


def cache_path(config: EngineConfig, checkpoint: Checkpoint) -> Path:
    """A cost model holds for one machine, one build, one model's config and one set of options."""
    machine = hardware(None), versions(), [os.environ.get(name) for name in _KERNEL_VARIABLES]
    model = checkpoint.config, repr(checkpoint.stored_scheme)
    key = json.dumps([machine, model, calibrated_options(config)])
    return cache_folder("cost-models") / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def assumed(config: EngineConfig, checkpoint: Checkpoint) -> CostModel:
    """From the model's shape alone, for when nothing has been measured."""
    spec = checkpoint.spec
    in_torch = config.backend == "reference" or config.compile  # On a CPU, that is in float32.
    default_dtype = "float32" if in_torch else checkpoint.declared_dtype
    dtype = default_dtype if config.dtype == "auto" else config.dtype
    width = ITEM_BYTES.get(dtype, 4)
    cache_dtype = {"auto": "float16" if width == 2 else "float32"}.get(
        config.kv_cache_dtype, config.kv_cache_dtype
    )

    itemsize = ITEM_BYTES[cache_dtype]
    work = WorkModel.estimated(spec, width, checkpoint.scheme(config), itemsize)
    no_context = dict.fromkeys(windows_of(spec), 0)
    # Experts are bound by bandwidth up to many more rows.
    sizes = (1, 2, 4, 8, 16, 64, *((256, 1024) if spec.experts else ()))

    def curve(tokens: int, sampled: int, states: int) -> Curve:
        """The arguments are counts for each row."""

        def seconds(rows: int) -> float:
            load = StepShape(
                rows * tokens, rows * sampled, 0, no_context, no_context, rows * states
            )
            _, flops, num_bytes = work.of_shape(load)
            return max(num_bytes / ASSUMED_BANDWIDTH, flops / ASSUMED_FLOPS)

        return [[rows, seconds(rows)] for rows in sizes]

    kv_bytes = sum(one.heads.block_bytes(16, itemsize) for one in spec.attention_layers.values())
    pair = 4 * attention_widths(spec).total() / ASSUMED_FLOPS

    def attention(size: int) -> Attention:
        # Scores fill vectors of 16 tokens from one block, and each block starts a new stream.
        slowdown = (1 + round_up(size, 16) / size) / 2 + 2 / size
        read = slowdown * kv_bytes / 16 / ASSUMED_BANDWIDTH
        return Attention(read, read, slowdown * pair)

    return CostModel(
        model_id=config.model,
        shape=shape_of(spec),
        setting="",
        hardware=None,
        kv_cache_dtype=cache_dtype,
        kv_bytes=ASSUMED_POOL,
        token_budget=ASSUMED_BUDGET,
        decode=curve(tokens=1, sampled=1, states=2),
        prefill=curve(tokens=1, sampled=0, states=0),
        head=curve(tokens=0, sampled=1, states=0),
        state_seconds=2 * spec.state_bytes / ASSUMED_BANDWIDTH,
        attention={size: attention(size) for size in range(1, MAX_BLOCK_SIZE + 1)},
        request_seconds=1e-5,
        copy_bytes_per_second=ASSUMED_SWAP_RATE,
        options={
            name: value
            for name, value in calibrated_options(config).items()
            if name in _ASSUMED_OPTIONS or (name, value) == ("device", "cpu")
        },
    )
