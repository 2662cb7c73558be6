"""What the tuners share: a model, its costs, a population, and the means to try options on them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from minivllm.cache_spec import CacheLayout
from minivllm.config.engine_config import ITEM_BYTES, MAX_BLOCK_SIZE, EngineConfig
from minivllm.engine.create import create_scheduler
from minivllm.engine.length_history import resolve_block_size
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.records.environment import hardware
from minivllm.records.record import Record
from minivllm.utils.progress import progress
from minivllm.utils.units import format_size
from minivllm_bench.driver.loop import Job
from minivllm_bench.harness.worker_process import WorkerProcess
from minivllm_bench.tune import cost_model
from minivllm_bench.tune.cost_model import CostModel
from minivllm_bench.tune.method import Method
from minivllm_bench.tune.population import Origin
from minivllm_bench.tune.simulator import simulate
from minivllm_bench.workloads.workload import Workload

logger = logging.getLogger("minivllm.tune")

Options = Mapping[str, Any]  # Engine options that differ from the study's config.

_KERNEL_OPTIONS = ("dtype", "kv_cache_dtype", "arithmetic", "device", "backend", "threads")
_MEASURED_WITH = (
    "model",
    "load_format",
    "gpu_memory_utilization",
    "enforce_eager",
    *_KERNEL_OPTIONS,
)


class Study:
    def __init__(
        self,
        config: EngineConfig,
        origin: Origin,
        method: Method,
        block_sizes: Sequence[int] = (),
        objectives: Mapping[str, float] | None = None,
    ) -> None:
        # A trial's lengths must not enter the history of what was really served.
        self.block_size = resolve_block_size(config)
        self.config = config = replace(config, block_size=self.block_size, length_history=None)
        self.method, self.checkpoint = method, Checkpoint(config.model)
        self.objectives = objectives or {}
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.max_len = config.max_model_len or self.checkpoint.spec.max_positions
        self.population = origin.population(self.max_len)
        self._check_lengths()
        if config.speculative_model:
            self.warnings.append("Drafting is not simulated, so predictions leave out its gain.")
        self._block_sizes = sorted({*block_sizes, self.block_size})
        self.costs, self._costs_from = self._find_costs()
        if method.save_cost_model:
            self.costs.save(Path(method.save_cost_model))
        self.kv_bytes = self._pool_bytes()

    def block_bytes(self, block_size: int) -> int:
        """The bytes in each of `num_kv_blocks`."""
        return self._cache_layout(block_size).all_groups_bytes

    def _cache_layout(self, block_size: int) -> CacheLayout:
        dtype = self.config.kv_cache_dtype
        width = ITEM_BYTES[self.costs.kv_cache_dtype if dtype == "auto" else dtype]
        return self.checkpoint.spec.cache_layout(self.config, block_size, width)

    def sample(self, effort: int) -> Workload:
        """Requests that every block size can hold. `effort` is about that many tokens decoded."""
        longest = min(self.kv_bytes // self.block_bytes(size) * size for size in self._block_sizes)
        smallest, largest = self._block_sizes[0], self._block_sizes[-1]
        if not longest:
            raise InputError(
                f"The KV pool is smaller than one block of {largest} tokens. "
                "Raise its size, or drop that block size."
            )
        sample = self.population.sample(
            longest,
            self.method.sample_size,
            lambda ins, outs: (outs + (ins + outs) / smallest) / effort,
        )
        total, over = self.population.lengths.total(), self.population.longer_than(longest)
        if over:
            self.warnings.append(
                f"{over:,} request(s) do not fit the KV pool, and were not simulated. "
                "Raise --kv-cache-memory."
            )
        if len(sample.requests) < total - over:
            which = "the first" if self.population.ordered else "a random sample of"
            self.notes.append(
                f"Simulated {which} {len(sample.requests):,} of {total:,} requests; totals and "
                "waste cover them all. --sample sets how many."
                + " Latencies and pool use are of that many arriving at once."
                * (not self.population.timed)
            )
        return sample

    def jobs(self, sample: Workload) -> list[Job]:
        # Python shares its small integers, so long prompts of them take little memory.
        return sample.jobs(self.checkpoint.spec.vocab_size if sample.requests.prompts else 256)

    def predict(self, options: Options, jobs: Sequence[Job]) -> dict[str, Any]:
        size = options.get("block_size", self.block_size)
        layout = self._cache_layout(size)
        others = {name: value for name, value in options.items() if name != "block_size"}
        config = EngineConfig.load(self.config, **others)
        num_blocks = self.kv_bytes // layout.all_groups_bytes
        budget = config.max_num_batched_tokens or self.token_budget
        scheduler = create_scheduler(config, self.checkpoint.spec, layout, num_blocks, budget)
        cost = partial(
            self.costs.seconds, rates=self.costs.rates(size), block_bytes=layout.block_bytes
        )
        concurrency = self.population.workload.options.max_concurrency
        return simulate(scheduler, cost, jobs, concurrency, self.objectives)

    @property
    def token_budget(self) -> int:
        return self.config.max_num_batched_tokens or self.costs.token_budget

    def merit(self, metrics: Mapping[str, Any]) -> float:
        """Higher is better. When arrivals set the throughput, only latency tells options apart."""
        return (
            1 / metrics["mean_e2el_ms"] if self.population.timed else metrics["output_throughput"]
        )

    def describe(self) -> Record:
        return {
            "model_id": self.config.model,
            "workload": self.population.describe(),
            "kv_cache_bytes": self.kv_bytes,
            "judged_by": "mean_e2el_ms" if self.population.timed else "output_throughput",
            "cost_model": {
                "source": self._costs_from,
                "setting": self.costs.setting,
                "hardware": self.costs.hardware,
            },
            "options": asdict(self.config),
            "notes": self.notes,
            "warnings": self.warnings,
        }

    def _check_lengths(self) -> None:
        if not (over := self.population.longer_than(self.max_len)):
            return
        found = (
            f"{over:,} of {self.population.lengths.total():,} requests are past the model's limit "
            f"of {self.max_len:,} tokens"
        )
        if self.method.measure:
            raise InputError(f"{found}. Add --clip-lengths, --scale-lengths or --no-measure.")
        self.notes.append(f"{found}, and are simulated at their full length.")

    def _pool_bytes(self) -> int:
        config = self.config
        if config.num_kv_blocks:
            return config.num_kv_blocks * self.block_bytes(self.block_size)
        if config.kv_cache_memory is not None:
            return config.kv_cache_memory
        longest = max(self.population.lengths)
        needed = max((longest // size + 1) * self.block_bytes(size) for size in self._block_sizes)
        if needed > self.costs.kv_bytes and not self.method.measure:
            self.notes.append(
                f"The KV pool is raised to {format_size(needed)}, to hold the longest."
            )
            return needed
        return self.costs.kv_bytes

    def _find_costs(self) -> tuple[CostModel, str]:
        method, wanted = self.method, {size for size in self._block_sizes if size <= MAX_BLOCK_SIZE}
        if method.cost_model:
            return self._checked(CostModel.load(Path(method.cost_model)), wanted), method.cost_model
        path = cost_model.cache_path(self.config, self.checkpoint)
        try:
            cached = None if method.refit else CostModel.load(path)
        except ValueError:
            cached = None
        if cached and (wanted <= cached.attention.keys() or not method.measure):
            return self._checked(cached, wanted), "cached"
        if not method.measure:
            if method.save_cost_model:
                raise InputError("There is no measured cost model to save. Drop --no-measure.")
            return cost_model.assumed(self.config, self.checkpoint), "assumed"
        options = {name: getattr(self.config, name) for name in _MEASURED_WITH}
        sizes = sorted(wanted.union(cached.attention if cached else ()))
        logger.info("Measuring this machine's kernels, for a cost model that is then cached.")
        with (
            WorkerProcess("minivllm", "minivllm_bench.tune.calibration:Calibrator") as worker,
            progress("Fitting the cost model") as report,
        ):
            costs = CostModel.from_fields(
                worker.call("fit", report, options=options, block_sizes=sizes)
            )
        costs.save(path)
        return costs, "measured"

    def _checked(self, costs: CostModel, wanted: set[int]) -> CostModel:
        if costs.shape != cost_model.shape_of(self.checkpoint.spec):
            raise InputError(f"The cost model is of {costs.model_id}. Give that as --model.")
        if missing := sorted(wanted - costs.attention.keys()):
            sizes = ", ".join(map(str, missing))
            self.warnings.append(
                f"The cost model lacks block size(s) {sizes}; the nearest stand in."
            )
        if self.method.cost_model and any(
            getattr(self.config, name) != getattr(EngineConfig, name) for name in _KERNEL_OPTIONS
        ):
            self.warnings.append(
                f"The cost model is of the {costs.setting}, whatever device and precision you gave."
            )
        if self.method.measure and (costs.hardware or {}).get("cpu") != hardware(None)["cpu"]:
            self.warnings.append("The cost model is of another machine than the measurements.")
        return costs
