"""What `tune block-size` and `tune scheduler` share: predicting how engine options perform."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from minivllm.cache_spec import CacheLayout
from minivllm.config.engine_config import ITEM_BYTES, MAX_BLOCK_SIZE, EngineConfig
from minivllm.core.kv.manager import KVCacheManager
from minivllm.core.step import StepPlan
from minivllm.engine.create import create_scheduler, open_checkpoint
from minivllm.engine.length_history import resolve_block_size
from minivllm.errors import InputError
from minivllm.records.record import Record
from minivllm.utils.units import format_size
from minivllm_bench.driver.jobs import Job
from minivllm_bench.tune.cost_lookup import cost_model_warnings, find_cost_model
from minivllm_bench.tune.cost_model import window_shares
from minivllm_bench.tune.dataset import Dataset, max_model_len
from minivllm_bench.tune.options import TuneOptions
from minivllm_bench.tune.simulator import simulate
from minivllm_bench.workloads.workload import Workload
from minivllm_kernels.shapes import ceil_div

Overrides = Mapping[str, Any]  # The engine options that a candidate changes.


class Tuner:
    """A model, its cost model, a dataset, and a KV pool whose bytes every candidate gets."""

    def __init__(
        self,
        config: EngineConfig,
        dataset: Dataset,
        options: TuneOptions,
        block_sizes: Sequence[int] = (),
        objectives: Mapping[str, float] | None = None,
    ) -> None:
        self.block_size = resolve_block_size(config)
        checkpoint = open_checkpoint(config)
        # A tuner's requests must not enter the history of what was really served.
        self.config = replace(
            config, revision=checkpoint.commit, block_size=self.block_size, length_history=None
        )
        self.dataset = dataset
        self.options = options
        self.objectives = objectives or {}
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.spec = checkpoint.spec
        self.check_lengths()

        self._block_sizes = sorted({*block_sizes, self.block_size})
        runnable = {size for size in self._block_sizes if size <= MAX_BLOCK_SIZE}
        self.costs, self.costs_source = find_cost_model(config, checkpoint, options, runnable)
        self.warnings += cost_model_warnings(self.costs, config, options, runnable)
        if options.save_cost_model:
            self.costs.save(Path(options.save_cost_model))
        self.token_budget = config.max_num_batched_tokens or self.costs.token_budget
        self.kv_bytes = self._choose_pool_bytes()

    def num_kv_blocks(self, block_size: int) -> int:
        return self.kv_bytes // self.cache_layout(block_size).all_groups_bytes

    def max_request_len(self, block_size: int, token_budget: int) -> int:
        """The most tokens that the KV pool can hold for one request."""
        return self.sizing_pool(block_size, token_budget, self.num_kv_blocks(block_size)).capacity

    def requests_that_fit(self, block_size: int, lengths: Sequence[int]) -> float:
        """How many requests like these the pool holds at their full length, if they share none."""
        kv = self.sizing_pool(block_size, self.token_budget, self.num_kv_blocks(block_size))
        # A request holds its second state only for a step, and does without if the pool is full.
        held = sum(kv.peak_blocks(length) - kv.blocks_per_state for length in lengths)
        return kv.num_blocks * len(lengths) / held

    def drop_oversized_blocks(self, sizes: Sequence[int]) -> list[int]:
        """The sizes at which the pool holds a request. If there is none, `sample` says why."""
        held = {size: self.max_request_len(size, self.token_budget) for size in sizes}
        shortest = min(self.dataset.lengths)
        kept = [size for size in sizes if held[size] >= shortest]
        kept = kept or [size for size in sizes if held[size]] or list(sizes)
        self._block_sizes = sorted({*kept, self.block_size})
        if dropped := ", ".join(str(size) for size in sizes if size not in kept):
            self.notes.append(f"Left out blocks of {dropped}: the KV pool would hold no request.")
        return kept

    def sample(self, max_work: int) -> Workload:
        """Requests that fit the pool at every block size, and that are quick to simulate.

        A simulation's work is about one unit for each output token, and one for each KV block.
        """
        max_len = min(self.max_request_len(size, self.token_budget) for size in self._block_sizes)
        if not max_len:
            states = " and a request's two recurrent states" if self.spec.recurrent else ""
            raise InputError(
                f"The KV pool is smaller than one block of {self._block_sizes[-1]} tokens{states}. "
                "Raise its size, or drop that block size."
            )
        requests = self.dataset.workload.requests
        num_blocks = (requests.input_lens + requests.output_lens) / self._block_sizes[0]
        costs = (requests.output_lens + num_blocks) / max_work
        sample = self.dataset.sample(max_len, self.options.sample_size, costs)

        num_requests = self.dataset.lengths.total()
        if num_too_long := self.dataset.num_longer_than(max_len):
            self.warnings.append(
                f"{num_too_long:,} request(s) do not fit the KV pool, and were not simulated. "
                "Raise --kv-cache-memory."
            )
        if len(sample.requests) < num_requests - num_too_long:
            which = "the first" if self.dataset.order_matters else "a random sample of"
            self.notes.append(
                f"Simulated {which} {len(sample.requests):,} of {num_requests:,} requests; "
                "--sample sets how many. Totals cover all of them."
            )
        return sample

    def jobs(self, sample: Workload) -> list[Job]:
        # Python shares the integers up to 256, so random prompts of them take little memory.
        return sample.jobs(self.spec.vocab_size if sample.requests.prompts else 256)

    def predict(
        self,
        overrides: Overrides,
        jobs: Sequence[Job],
        objectives: Mapping[str, float] | None = None,
    ) -> dict[str, Any]:
        changes = dict(overrides)
        block_size = changes.pop("block_size", self.block_size)  # It may be past a config's limit.
        config = EngineConfig.load(self.config, **changes)
        layout = self.cache_layout(block_size)
        num_kv_blocks = self.num_kv_blocks(block_size)
        token_budget = config.max_num_batched_tokens or self.token_budget
        scheduler = create_scheduler(config, self.spec, layout, num_kv_blocks, token_budget)
        step_seconds = self.step_timer(block_size, layout.block_bytes)
        max_concurrency = self.dataset.workload.options.max_concurrency
        return simulate(
            scheduler, step_seconds, jobs, max_concurrency, objectives or self.objectives
        )

    def step_timer(self, block_size: int, block_bytes: int) -> Callable[[StepPlan], float]:
        """Predicts a step's seconds. `block_bytes` is what a copy to or from swap moves."""
        rates, windows = self.costs.rates(block_size), window_shares(self.spec)
        return partial(self.costs.seconds, rates=rates, block_bytes=block_bytes, windows=windows)

    @property
    def judged_by(self) -> str:
        """When arrivals set the throughput, only latency tells options apart."""
        return "mean_e2el_ms" if self.dataset.has_arrival_times else "output_throughput"

    def score(self, metrics: Mapping[str, Any]) -> float:
        """Higher is better."""
        value = metrics[self.judged_by]
        return 1 / value if self.dataset.has_arrival_times else value

    def describe(self) -> Record:
        return {
            "model_id": self.config.model,
            "revision": self.config.revision,
            "workload": self.dataset.describe(),
            "kv_cache_bytes": self.kv_bytes,
            "cost_model": {
                "source": self.costs_source,
                "setting": self.costs.setting,
                "hardware": self.costs.hardware,
            },
            "options": asdict(self.config),
            "notes": self.notes,
            "warnings": self.warnings,
        }

    def check_lengths(self) -> None:
        max_len = max_model_len(self.config, self.spec)
        if num_too_long := self.dataset.num_longer_than(max_len):
            problem = (
                f"{num_too_long:,} of {self.dataset.lengths.total():,} requests are past the "
                f"context length of {max_len:,} tokens"
            )
            if self.options.measure:
                raise InputError(f"{problem}. Add --clip-lengths, --scale-lengths or --no-measure.")
            self.notes.append(f"{problem}, and are simulated at their full length.")

    def cache_layout(self, block_size: int) -> CacheLayout:
        dtype = self.config.kv_cache_dtype
        itemsize = ITEM_BYTES[self.costs.kv_cache_dtype if dtype == "auto" else dtype]
        return self.spec.cache_layout(self.config, block_size, itemsize)

    def _choose_pool_bytes(self) -> int:
        if self.config.num_kv_blocks:
            return self.config.num_kv_blocks * self.cache_layout(self.block_size).all_groups_bytes
        if self.config.kv_cache_memory is not None:
            return self.config.kv_cache_memory
        needed = max(map(self._bytes_for_longest_request, self._block_sizes))
        if self.options.measure or needed <= self.costs.kv_bytes:
            return self.costs.kv_bytes
        self.notes.append(f"Raised the KV pool to {format_size(needed)} for the longest request.")
        return needed

    def _bytes_for_longest_request(self, block_size: int) -> int:
        layout = self.cache_layout(block_size)
        kv = self.sizing_pool(block_size, self.token_budget, num_kv_blocks=1)
        num_blocks = kv.peak_blocks(max(self.dataset.lengths) + 1)
        return ceil_div(num_blocks, len(layout.groups)) * layout.all_groups_bytes

    def sizing_pool(self, size: int, token_budget: int, num_kv_blocks: int) -> KVCacheManager:
        """An empty pool, for asking what fits."""
        layout = self.cache_layout(size)
        return KVCacheManager(
            num_kv_blocks * len(layout.groups),
            size,
            windows=[group.spec.window for group in layout.groups],
            token_budget=token_budget,
            blocks_per_state=layout.blocks_per_state,
        )
