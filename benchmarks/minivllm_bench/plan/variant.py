"""One kind of replica: a cost model, and the engine options that it was measured with."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minivllm.config.engine_config import EngineConfig
from minivllm.core.scheduler import Scheduler
from minivllm.core.step import SamplingMetadata, Span, StepPlan
from minivllm.engine.create import create_scheduler
from minivllm.records.record import Record
from minivllm.sampling_params import SamplingParams
from minivllm.server.router import ReplicaRouter
from minivllm_bench.driver.jobs import Job, Timing
from minivllm_bench.plan.cluster import Cluster, Replica
from minivllm_bench.plan.sample import Load, shares_prefixes
from minivllm_bench.tune.cost_lookup import cost_model_warnings
from minivllm_bench.tune.cost_model import CostModel
from minivllm_bench.tune.dataset import Dataset, max_model_len
from minivllm_bench.tune.engine_options import as_flags, unsimulated_options
from minivllm_bench.tune.options import TuneOptions
from minivllm_bench.tune.tuner import Tuner

_LAYOUT = ("tensor_parallel_size", "pipeline_parallel_size", "enable_expert_parallel")
_OF_THE_WEIGHTS = ("revision", "load_format")  # A cost model may be measured on dummy weights.


class Settings(NamedTuple):
    """The options of a replica that the search varies."""

    max_num_batched_tokens: int
    max_num_seqs: int
    kv_bytes: int  # Over all of the replica's devices.


class Variant(Tuner):
    def __init__(self, config: EngineConfig, dataset: Dataset, options: TuneOptions) -> None:
        """The options of a given cost model fill in those that `config` leaves unset."""
        stored: dict[str, Any] = {}
        if options.cost_model:
            stored = CostModel.load(Path(options.cost_model)).options or {}
            options = replace(options, measure=False)
        stored = {name: value for name, value in stored.items() if name not in _OF_THE_WEIGHTS}
        layout = {name: stored[name] for name in _LAYOUT if name in stored}
        self.served = EngineConfig.load(**stored | config.changes() | layout)
        self.num_devices = self.served.tensor_parallel_size * self.served.pipeline_parallel_size
        one_device = self.served.on_one_device()
        if config.kv_cache_memory:  # It is each device's.
            one_device = replace(
                one_device, kv_cache_memory=config.kv_cache_memory * self.num_devices
            )
        super().__init__(one_device, dataset, options)
        if layout:  # The tuners warn of a layout, since they simulate one device.
            others = {name: value for name, value in stored.items() if name not in layout}
            costs = replace(self.costs, options=others)
            self.warnings = cost_model_warnings(costs, one_device, options, {self.block_size})
            self.check_lengths()
        ignored = set(unsimulated_options(config)) - {"data_parallel_size", *layout}
        if ignored:
            self.warnings.append(
                f"No cost model covers {as_flags(sorted(ignored))}. It is ignored."
            )
        self.name = Path(options.cost_model).name if options.cost_model else self.costs_source
        self.present = Settings(self.token_budget, config.max_num_seqs, self.kv_bytes)
        self._longest = max(dataset.lengths)
        self._shares_prefixes = shares_prefixes(dataset.workload.requests)

    def check_lengths(self) -> None:
        """No request is really run, so one that is too long need not stop a plan."""
        max_len = max_model_len(self.config, self.spec)
        if num_too_long := self.dataset.num_longer_than(max_len):
            self.warnings.append(
                f"{num_too_long:,} request(s) are past the context length of {max_len:,} tokens. "
                "They are planned for in full, but a server would refuse them. "
                "Raise --max-model-len, or add --clip-lengths."
            )

    @property
    def can_skip_cache(self) -> bool:
        """Whether only a preempted request could gain or lose by the prefix cache."""
        is_cached = self.config.enable_prefix_caching
        return is_cached and not (self._shares_prefixes or self.config.swap_space)

    def holds_longest(self, settings: Settings) -> bool:
        num_blocks = self._num_blocks(settings, self.block_size)
        pool = self.sizing_pool(self.block_size, settings.max_num_batched_tokens, num_blocks)
        return pool.capacity + 1 >= self._longest

    def engine_options(self, settings: Settings) -> dict[str, Any]:
        """All that `serve` needs to run one such replica."""
        options = self.served.changes() | {"model": self.served.model}
        for name in ("data_parallel_size", "num_kv_blocks"):
            options.pop(name, None)
        return options | {
            "max_num_batched_tokens": settings.max_num_batched_tokens,
            "max_num_seqs": settings.max_num_seqs,
            "kv_cache_memory": settings.kv_bytes // self.num_devices,
        }

    def estimate_load(self, objectives: Mapping[str, float]) -> Load:
        """A first guess, from mean lengths, at what the workload needs."""
        requests = self.dataset.workload.requests
        input_len = math.ceil(requests.input_lens.mean())
        num_new = math.ceil(requests.new_lens.mean())
        output_len = requests.output_lens.mean()
        seconds = self.step_timer(self.block_size, block_bytes=0)
        prefill = seconds(StepPlan((Span(0, input_len - num_new, (0,) * num_new, ()),)))
        decoding = Span(0, input_len, (0,), (), SamplingMetadata(SamplingParams()))

        def replica_seconds(batch: int) -> float:
            return float(prefill + output_len * seconds(StepPlan((decoding,) * batch)) / batch)

        pool_tokens = self.num_kv_blocks(self.block_size) * self.block_size
        layout = self.cache_layout(self.block_size)
        request_tokens = input_len + output_len + layout.tokens_per_state
        max_batch = min(self.config.max_num_seqs, pool_tokens / request_tokens)
        max_ms = min(
            objectives.get("tpot", math.inf) * output_len, objectives.get("e2el", math.inf)
        )
        batch = 1
        while 2 * batch <= max_batch and 2000 * batch * replica_seconds(2 * batch) <= max_ms:
            batch *= 2
        rate = len(requests) / float(np.ptp(requests.arrivals))  # type: ignore[arg-type]
        sizes = self.token_budget, len(layout.groups), layout.blocks_per_state
        return Load(math.ceil(rate * replica_seconds(batch)), batch, *sizes)

    def simulate(
        self,
        settings: Settings,
        num_replicas: int,
        jobs: Sequence[Job],
        block_size: int,
        max_concurrency: int | None = None,
        skip_cache: bool = False,
    ) -> tuple[list[Timing], Record]:
        """The requests' timings, and figures of the replicas."""
        config = replace(self.config, max_num_seqs=settings.max_num_seqs)
        if skip_cache:
            config = replace(config, enable_prefix_caching=False)
        layout = self.cache_layout(block_size)
        num_blocks = self._num_blocks(settings, block_size)
        step_seconds = self.step_timer(self.block_size, layout.block_bytes)
        schedulers: list[Scheduler] = [
            create_scheduler(config, self.spec, layout, num_blocks, settings.max_num_batched_tokens)
            for _ in range(num_replicas)
        ]
        replicas = [Replica(scheduler, step_seconds) for scheduler in schedulers]
        cached_blocks = num_blocks if config.enable_prefix_caching else 0
        router = ReplicaRouter(num_replicas, block_size, cached_blocks)
        timings = Cluster(replicas, router, self._shares_prefixes).run(jobs, max_concurrency)
        peak_blocks = max(scheduler.stats.peak_blocks for scheduler in schedulers)
        return timings, {
            "preemptions": sum(scheduler.stats.preemptions for scheduler in schedulers),
            "peak_kv_usage": peak_blocks / max(1, schedulers[0].kv.num_blocks),
            "peak_batch": max(replica.peak_batch for replica in replicas),
            "unused_replicas": sum(not replica.peak_batch for replica in replicas),
        }

    def _num_blocks(self, settings: Settings, block_size: int) -> int:
        return settings.kv_bytes // self.cache_layout(block_size).all_groups_bytes
