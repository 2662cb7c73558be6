"""`tune parallel`: ranks the ways to divide a model among devices, by a roofline estimate."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import asdict
from typing import NamedTuple

from minivllm.cache_spec import CacheLayout
from minivllm.config.engine_config import ITEM_BYTES, EngineConfig
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.scheme import weight_bytes
from minivllm.model.shard import ParallelLayout, Shard
from minivllm.profiling.roofline import StepShape, WorkModel, windows_of
from minivllm.records.record import Record, new_record
from minivllm_bench.tune.deployment import Deployment
from minivllm_kernels.shapes import NO_WINDOW, ceil_div

BLOCK_SIZE = 16
SPEED_KEYS = ("batch", "output_throughput", "ttft_ms", "tpot_ms", "link_share")


def tune_parallel(config: EngineConfig, deployment: Deployment) -> Record:
    estimator = LayoutEstimator(config, deployment)
    rows = [estimator.estimate(layout) for layout in estimator.layouts()]
    # The fastest layouts come first. Those that do not fit follow, the nearest to fitting first.
    rows.sort(key=lambda row: -row["output_throughput"] if row["fits"] else row["weight_bytes"])
    return new_record(
        "tune.parallel",
        model_id=config.model,
        revision=estimator.commit,
        estimate=True,
        deployment=asdict(deployment),
        layouts=rows,
        recommended=rows[0]["options"] if rows[0]["fits"] else None,
    )


class StageSeconds(NamedTuple):
    total: float
    link: float  # The part that is spent communicating.


class LayoutEstimator:
    def __init__(self, config: EngineConfig, deployment: Deployment) -> None:
        checkpoint = Checkpoint.configured(config)
        dtype = checkpoint.declared_dtype if config.dtype == "auto" else config.dtype
        self.commit = checkpoint.commit
        self._config = config
        self._deployment = deployment
        self._spec = checkpoint.spec
        self._scheme = checkpoint.scheme(config)
        self._itemsize = ITEM_BYTES.get(dtype, 4)
        self._cache_itemsize = ITEM_BYTES.get(config.kv_cache_dtype, self._itemsize)
        self._prompt_len = deployment.history_len + deployment.input_len
        self._request_len = self._prompt_len + deployment.output_len

    def layouts(self) -> Iterator[ParallelLayout]:
        """Every layout whose replicas use all the devices."""
        num_devices = self._deployment.devices
        has_no_stages = self._spec.kv_sources or self._spec.per_layer_size
        max_stages = 1 if has_no_stages else self._spec.num_layers
        for expert_parallel in (False, True) if self._spec.experts else (False,):
            for tensor in ParallelLayout(expert_parallel=expert_parallel).tensor_sizes(self._spec):
                if expert_parallel and tensor == 1:
                    continue
                for pipeline in range(1, max_stages + 1):
                    if num_devices % (tensor * pipeline) == 0:
                        yield ParallelLayout(tensor, pipeline, expert_parallel)

    def estimate(self, layout: ParallelLayout) -> Record:
        num_replicas = self._deployment.devices // layout.world_size
        first_ranks = range(0, layout.world_size, layout.tensor)
        stages = [layout.shard(self._spec, rank) for rank in first_ranks]
        staged = EngineConfig(pipeline_parallel_size=layout.pipeline)
        cache = self._spec.cache_layout(staged, BLOCK_SIZE, self._cache_itemsize)
        kv_tokens = min(self._kv_tokens(stage, cache) for stage in stages)
        num_fitting = kv_tokens // self._request_kv_tokens(cache, self._request_len)
        longest = self._request_kv_tokens(cache, self._deployment.longest_len)
        fits = kv_tokens >= longest + cache.tokens_per_state  # It may start from a cached state.
        speed = self._speed(stages, num_fitting, num_replicas) if fits else None
        return {
            "options": {
                "tensor_parallel_size": layout.tensor,
                "pipeline_parallel_size": layout.pipeline,
                "data_parallel_size": num_replicas,
                "enable_expert_parallel": layout.expert_parallel,
            },
            "weight_bytes": max(map(self._weight_bytes, stages)),
            "kv_tokens": kv_tokens,
            "fits": fits,
            **(speed or dict.fromkeys(SPEED_KEYS)),
        }

    def _request_kv_tokens(self, cache: CacheLayout, request_len: int) -> int:
        """A request's part of the pool, with its state. A sliding window caps its tokens."""
        held = sum(min(request_len, group.spec.window or NO_WINDOW) for group in cache.groups)
        return held // len(cache.groups) + cache.tokens_per_state

    def _weight_bytes(self, stage: Shard) -> int:
        return weight_bytes(stage.spec, self._itemsize, self._scheme)

    def _kv_tokens(self, stage: Shard, cache: CacheLayout) -> int:
        """The tokens that fit in every cache group, as the engine lays its blocks out."""
        usable_bytes = self._config.gpu_memory_utilization * self._deployment.device_memory
        block_bytes = cache.for_stage(stage.layers, stage.spec.heads).all_groups_bytes
        return max(0, int(BLOCK_SIZE * (usable_bytes - self._weight_bytes(stage)) / block_bytes))

    def _speed(self, stages: list[Shard], num_fitting: int, num_replicas: int) -> Record:
        deployment = self._deployment
        demand = ceil_div(deployment.concurrency, num_replicas)
        # The sessions that the pool has no room for compute their history again.
        num_missed = round(deployment.history_len * max(0, 1 - num_fitting / demand))
        num_new = deployment.input_len + num_missed

        def sessions_served(batch: int) -> float:
            """Those that think are in no batch."""
            seconds, _ = self._run_batch(stages, batch, num_new)
            return batch * (1 + deployment.idle_seconds / seconds)

        largest = min(demand, self._config.max_num_seqs, num_fitting)
        batch = 1 + bisect_left(range(1, largest), float(demand), key=sessions_served)
        seconds, latencies = self._run_batch(stages, batch, num_new)
        offered = deployment.concurrency / (seconds + deployment.idle_seconds)
        rate = min(offered, num_replicas * batch / seconds)
        return {"batch": batch, "output_throughput": rate * deployment.output_len, **latencies}

    def _run_batch(self, stages: list[Shard], batch: int, num_new: int) -> tuple[float, Record]:
        """A replica prefills its batch, then decodes it. The slowest stage limits both phases."""
        input_len = self._prompt_len
        output_len = self._deployment.output_len
        windows = windows_of(self._spec)
        twice_mean_position = 2 * input_len - num_new
        pairs = {size: num_new * min(twice_mean_position, 2 * size) // 2 for size in windows}
        load = StepShape(num_new, 1, 0, dict.fromkeys(windows, input_len), pairs, states=2)
        prefill = [self._stage_seconds(stage, load).total for stage in stages]
        ttft = sum(prefill)
        batch_prefill = ttft + (batch - 1) * max(prefill)

        num_micro_batches = min(batch, len(stages))
        size = ceil_div(batch, num_micro_batches)
        context = {window: size * min(input_len + output_len // 2, window) for window in windows}
        load = StepShape(size, size, 0, context, pairs=context, states=2 * size)
        decode, links = zip(*(self._stage_seconds(stage, load) for stage in stages), strict=True)
        tpot = max(sum(decode), num_micro_batches * max(decode))

        return batch_prefill + output_len * tpot, {
            "ttft_ms": 1000 * ttft,
            "tpot_ms": 1000 * tpot,
            "link_share": sum(links) / sum(decode),
        }

    def _stage_seconds(self, stage: Shard, load: StepShape) -> StageSeconds:
        deployment = self._deployment
        work = WorkModel.estimated(stage.spec, self._itemsize, self._scheme, self._cache_itemsize)
        operations = work.essential(load if stage.is_last else load._replace(sampled=0))
        compute = sum(
            max(flops / deployment.tflops / 1e12, num_bytes / deployment.memory_bandwidth / 1e9)
            for flops, num_bytes in operations.values()
        )
        link = self._link_seconds(stage, load)
        return StageSeconds(compute + link, link)

    def _link_seconds(self, stage: Shard, load: StepShape) -> float:
        def send(num_bytes: float) -> float:
            latency = self._deployment.link_latency / 1e6
            return latency + num_bytes / self._deployment.link_bandwidth / 1e9

        num_ranks = stage.layout.tensor
        hidden_bytes = load.tokens * stage.spec.hidden_size * self._itemsize
        # Each layer has two all-reduces, and the embedding one. Each goes twice round a ring.
        num_all_reduces = 2 * stage.spec.num_layers + (1 if stage.is_first else 0)
        seconds = num_all_reduces * 2 * (num_ranks - 1) * send(hidden_bytes / num_ranks)
        if stage.is_last:  # The float32 logits are gathered.
            return seconds + (num_ranks - 1) * send(4 * load.sampled * stage.spec.vocab_size)
        return seconds + send(hidden_bytes)
