"""Ranks the ways to spread a model over some devices. It is arithmetic, and measures nothing."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass

from minivllm.config.engine_config import ITEM_BYTES, EngineConfig
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.scheme import Scheme, weight_bytes
from minivllm.model.shard import ParallelLayout, Shard
from minivllm.model.spec import ModelSpec
from minivllm.profiling.roofline import Load, WorkModel
from minivllm.records.record import Record, new_record
from minivllm_bench.tune.deployment import Deployment


def tune_parallel(config: EngineConfig, deployment: Deployment) -> Record:
    checkpoint = Checkpoint.configured(config)
    dtype = checkpoint.declared_dtype if config.dtype == "auto" else config.dtype
    itemsize = ITEM_BYTES.get(dtype, 4)
    estimator = _Estimator(
        checkpoint.spec,
        config,
        deployment,
        checkpoint.scheme(config),
        itemsize,
        ITEM_BYTES.get(config.kv_cache_dtype, itemsize),
    )
    rows = [estimator.of(layout) for layout in _layouts(checkpoint.spec, deployment.devices)]
    rows.sort(
        key=lambda row: (-(row["output_throughput"] or 0), row["weight_bytes"] * (not row["fits"]))
    )
    return new_record(
        "tune.parallel",
        model_id=config.model,
        estimate=True,
        deployment=asdict(deployment),
        layouts=rows,
        recommended=rows[0]["options"] if rows[0]["fits"] else None,
    )


def _layouts(spec: ModelSpec, devices: int) -> Iterator[ParallelLayout]:
    for spread in (False, True) if spec.experts else (False,):
        for tensor in ParallelLayout(expert_parallel=spread).tensor_sizes(spec)[spread:]:
            for pipeline in range(1, min(spec.num_layers, devices // tensor) + 1):
                if devices % (tensor * pipeline) == 0:
                    yield ParallelLayout(tensor, pipeline, spread)


@dataclass(frozen=True)
class _Estimator:
    spec: ModelSpec
    config: EngineConfig
    given: Deployment
    scheme: Scheme | None
    itemsize: int
    cache_itemsize: int

    def of(self, layout: ParallelLayout) -> Record:
        """Prompts and decoding take turns, and the slowest stage sets the pace of both."""
        given, replicas = self.given, self.given.devices // layout.world_size
        stages = [
            layout.shard(self.spec, stage * layout.tensor) for stage in range(layout.pipeline)
        ]
        weights = [weight_bytes(shard.spec, self.itemsize, self.scheme) for shard in stages]
        usable = self.config.gpu_memory_utilization * given.device_memory
        kv_tokens = min(
            max(0, int(16 * (usable - own) / shard.spec.block_bytes(16, self.cache_itemsize)))
            for shard, own in zip(stages, weights, strict=True)
        )
        total = given.input_len + given.output_len
        held = [min(total, layer.cache.window or total) for layer in self.spec.layers]
        length = sum(held) // len(held)
        batch = min(
            -(-given.concurrency // replicas), self.config.max_num_seqs, kv_tokens // length
        )
        options = {
            "tensor_parallel_size": layout.tensor,
            "pipeline_parallel_size": layout.pipeline,
            "data_parallel_size": replicas,
            "enable_expert_parallel": layout.expert_parallel,
        }
        row = {
            "options": options,
            "weight_bytes": max(weights),
            "kv_tokens": kv_tokens,
            "fits": batch > 0,
        }
        if not batch:
            return row | dict.fromkeys(
                ("batch", "output_throughput", "ttft_ms", "tpot_ms", "link_share")
            )

        prompt, in_flight = given.input_len, min(batch, layout.pipeline)
        step = -(-batch // in_flight)
        context = step * min(prompt + given.output_len // 2, length)
        prefill = [
            self._seconds(shard, Load(prompt, 1, 0, prompt, prompt * min(prompt, 2 * length) // 2))
            for shard in stages
        ]
        decode = [self._seconds(shard, Load(step, step, 0, context, context)) for shard in stages]
        ttft, token = (sum(map(sum, times)) for times in (prefill, decode))
        token = max(token, in_flight * max(map(sum, decode)))
        prompts = ttft + (batch - 1) * max(map(sum, prefill))
        open_at_once = min(given.concurrency, replicas * batch)
        return row | {
            "batch": batch,
            "output_throughput": open_at_once
            * given.output_len
            / (prompts + given.output_len * token),
            "ttft_ms": 1000 * ttft,
            "tpot_ms": 1000 * token,
            "link_share": sum(link for _, link in decode) / sum(map(sum, decode)),
        }

    def _seconds(self, shard: Shard, load: Load) -> tuple[float, float]:
        """On the device, and on its links. A sum goes round a ring twice."""
        given, spec, ranks = self.given, shard.spec, shard.layout.tensor
        entry = weight_bytes(spec, self.itemsize, self.scheme) / spec.parameters
        work = WorkModel(spec, entry, entry, self.cache_itemsize)
        parts = work.essential(load if shard.is_last else load._replace(sampled=0)).values()
        compute = sum(
            max(flops / given.tflops / 1e12, size / given.memory_bandwidth / 1e9)
            for flops, size in parts
        )

        def hop(size: float) -> float:
            return given.link_latency / 1e6 + size / given.link_bandwidth / 1e9

        stream = load.tokens * spec.hidden_size * self.itemsize
        link = (2 * spec.num_layers + shard.is_first) * 2 * (ranks - 1) * hop(stream / ranks)
        link += (
            (ranks - 1) * hop(4 * load.sampled * spec.vocab_size) if shard.is_last else hop(stream)
        )
        return compute, link
