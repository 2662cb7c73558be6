"""Fits a cost model by timing the real engine's steps and kernels. It runs in a worker."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from minivllm.config.engine_config import EngineConfig
from minivllm.core.step import SamplingMetadata, Span, StepPlan
from minivllm.engine.create import create_engine
from minivllm.loader.weights import CACHE_DTYPES, DTYPES
from minivllm.records.environment import hardware
from minivllm.runtime.executor import local_runner
from minivllm.runtime.inputs import make_batch
from minivllm.runtime.memory import on_device
from minivllm.sampling_params import SamplingParams
from minivllm.utils.logs import configure_logging, explain
from minivllm_bench.driver.adapter import RpcHandler
from minivllm_bench.suites.kernel_cases import fill_cache
from minivllm_bench.suites.kernels import COLD_BYTES, call_timer, wait_for
from minivllm_bench.tune.cost_model import (
    FILE_COPY_RATE,
    HOST_COPY_RATE,
    Attention,
    CostModel,
    shape_of,
)
from minivllm_bench.tune.simulator import scheduling_seconds
from minivllm_kernels.interface import Draw, KVCache
from minivllm_kernels.memory import reserve
from minivllm_kernels.shapes import ceil_div

SECONDS, FEWEST_ROUNDS, MOST_ROUNDS = 12.0, 2, 8
LONGEST_STEP = 0.3  # Seconds. A step this long is bound by arithmetic, and larger ones scale.
SIZES = (1, 2, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
CONTEXT, BATCH, CHUNK = 512, 16, 32
MOST_CALLS = 64

Timer = Callable[[], float]


class Calibrator(RpcHandler):
    @torch.inference_mode()
    def fit(self, options: dict[str, Any], block_sizes: list[int]) -> dict[str, Any]:
        configure_logging()
        self._engine = engine = create_engine(EngineConfig.load(**options), with_tokenizer=False)
        self._runner = local_runner(engine.executor)
        self._ops, config, spec = self._runner.decoder.ops, engine.config, engine.checkpoint.spec
        rows = min(config.max_num_seqs, config.max_num_batched_tokens)
        with on_device(self._ops.device):
            timers = {
                **dict(self._curve("decode", self._decode, rows)),
                **dict(self._curve("prefill", self._prefill, config.max_num_batched_tokens)),
                **dict(self._curve("head", self._head, rows)),
                **dict(self._attention(sorted({*block_sizes, config.block_size}))),
            }
            seconds = self._take_turns(timers)

        def curve(name: str, less: float = 0.0) -> list[list[float]]:
            points = [(size, one) for (kind, size), one in seconds.items() if kind == name]
            return [[size, max(one / 2, one - size * less)] for size, one in points]

        attention = {
            size: Attention(*(seconds[name, size] for name in Attention._fields))
            for kind, size in seconds
            if kind == "pair"
        }
        on_cpu = config.device == "cpu"
        model = CostModel(
            model_id=config.model,
            shape=shape_of(spec),
            setting=engine.describe(),
            hardware=hardware(None if on_cpu else engine.executor.describe()),
            kv_cache_dtype=config.kv_cache_dtype,
            kv_bytes=engine.memory_stats()["kv_cache_bytes"],
            token_budget=config.max_num_batched_tokens,
            decode=curve("decode"),
            prefill=curve("prefill", less=attention[config.block_size].pair * CHUNK / 2),
            head=curve("head"),
            attention=attention,
            request_seconds=scheduling_seconds(),
            copy_bytes_per_second=FILE_COPY_RATE if on_cpu else HOST_COPY_RATE,
        )
        return asdict(model)

    def explain(self, error: Exception) -> str:
        return explain(error)

    def _take_turns(self, timers: dict[tuple[str, int], Timer]) -> dict[tuple[str, int], float]:
        """In rounds, so that a slow moment touches every figure alike."""
        samples: dict[tuple[str, int], list[float]] = {key: [] for key in timers}
        start = time.perf_counter()
        for done in range(1, MOST_ROUNDS + 1):
            for key, timer in timers.items():
                samples[key].append(timer())
            spent = (time.perf_counter() - start) / SECONDS
            self._report(
                round(100 * min(max(spent, done / MOST_ROUNDS), done / FEWEST_ROUNDS, 1)), 100
            )
            if done >= FEWEST_ROUNDS and spent >= 1:
                break
        return {key: statistics.median(values) for key, values in samples.items()}

    def _curve(
        self, name: str, build: Callable[[int], Callable[[], object]], largest: int
    ) -> Iterator[tuple[tuple[str, int], Timer]]:
        for size in (one for one in SIZES if one <= largest):
            timer = partial(self._time, build(size))
            timer()  # Compiles, and touches new memory.
            yield (name, size), timer
            if size >= 32 and timer() > LONGEST_STEP / (4 if name == "head" else 1):
                break

    def _time(self, work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        wait_for(self._ops.device)
        return time.perf_counter() - start

    def _step(self, lengths: list[int], sampling: SamplingMetadata | None) -> Callable[[], object]:
        kv = self._engine.core.scheduler.kv
        width = kv.blocks_for(CHUNK)
        num_blocks = self._engine.config.num_kv_blocks
        spans = tuple(
            Span(
                i,
                0,
                (0,) * length,
                self._runner.kv.layout.spread(
                    (i * width + j) % num_blocks for j in range(kv.blocks_for(length))
                ),
                sampling,
            )
            for i, length in enumerate(lengths)
        )
        return partial(self._runner.execute, StepPlan(spans))

    def _decode(self, requests: int) -> Callable[[], object]:
        return self._step([1] * requests, SamplingMetadata(SamplingParams(temperature=0)))

    def _prefill(self, tokens: int) -> Callable[[], object]:
        chunk = min(CHUNK, self._engine.factory.max_len)
        return self._step([min(chunk, tokens - done) for done in range(0, tokens, chunk)], None)

    def _head(self, rows: int) -> Callable[[], object]:
        decoder = self._runner.decoder
        hidden = self._activations(rows, decoder.spec.hidden_size)
        return lambda: self._ops.sample(decoder.logits(hidden), [Draw()] * rows)

    def _activations(self, rows: int, width: int) -> torch.Tensor:
        dtype = self._ops.activation_dtype(DTYPES[self._engine.config.dtype])
        return torch.randn(rows, width, dtype=dtype, device=self._ops.device)

    def _attention(self, block_sizes: list[int]) -> Iterator[tuple[tuple[str, int], Timer]]:
        """One layer's kernel, over a pool too large for the caches, laid out for each size."""
        spec, device = self._engine.checkpoint.spec, self._ops.device
        dtype = CACHE_DTYPES[self._engine.config.kv_cache_dtype]
        needed = BATCH * spec.heads.block_bytes(CONTEXT + max(block_sizes), dtype.itemsize) * 2
        memory = fill_cache(reserve(max(COLD_BYTES, needed), device).view(dtype))
        for size in block_sizes:
            width = spec.heads.block_bytes(size, dtype.itemsize) // dtype.itemsize
            blocks = memory[: (len(memory) // width - 1) * width].view(-1, width)
            cache = KVCache(blocks, size, spec.heads)
            yield ("alone", size), self._attend(cache, 1, 1)
            yield ("batched", size), self._attend(cache, BATCH, 1)
            yield ("pair", size), self._attend(cache, 1, CONTEXT)

    def _attend(self, cache: KVCache, sequences: int, queries: int) -> Timer:
        """Gives the seconds, over all layers, for each pair of a query and a key."""
        spec, ops = self._engine.checkpoint.spec, self._ops
        table = ceil_div(CONTEXT, cache.block_size)
        copies = min(len(cache.blocks) // (table * sequences), MOST_CALLS if queries == 1 else 3)
        stride = len(cache.blocks) // (copies * sequences)
        rows = self._activations(sequences * queries, spec.heads.query * spec.heads.size)
        calls: list[Callable[[], Any]] = []
        for copy in range(copies):
            firsts = ((copy * sequences + index) * stride for index in range(sequences))
            spans = [
                Span(0, CONTEXT - queries, (0,) * queries, (tuple(range(first, first + table)),))
                for first in firsts
            ]
            batch = make_batch(ops.device, cache.block_size, spans)
            calls.append(partial(ops.attention, rows, cache, batch, 1.0))
        timer = call_timer(calls, ops.device, ops.capabilities.graphs == "cuda")
        pairs = sequences * (CONTEXT if queries == 1 else CONTEXT * (CONTEXT + 1) // 2)
        return lambda: timer() * spec.num_layers / pairs
