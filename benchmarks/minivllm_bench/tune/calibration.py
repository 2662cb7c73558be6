"""Fits a cost model by timing the real engine's steps and kernels, in a worker process."""

import os
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from statistics import median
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
from minivllm.utils import machine_load
from minivllm_bench.harness.worker_process import MinivllmHandler
from minivllm_bench.stats import noise
from minivllm_bench.suites.kernel_cases import Call, fill_cache
from minivllm_bench.suites.kernels import COLD_BYTES, Timer, make_timer, time_call
from minivllm_bench.tune import cost_model
from minivllm_bench.tune.cost_model import FILE_COPY_RATE, HOST_COPY_RATE, Attention
from minivllm_bench.tune.engine_options import calibrated_options
from minivllm_bench.tune.simulator import scheduling_seconds
from minivllm_kernels.interface import KVCache, RowSampling
from minivllm_kernels.memory import reserve
from minivllm_kernels.shapes import ceil_div

TARGET_SECONDS = 12.0
MIN_ROUNDS = 2
MAX_ROUNDS = 8
MAX_STEP_SECONDS = 0.3  # A step this long is compute-bound, so larger ones take proportional time.
CURVE_SIZES = (1, 2, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
PROMPT_LEN = 32  # Prefill is timed on prompts this short, so that attention is a small part.
ATTENTION_CONTEXT = 512
ATTENTION_BATCH = 16


class Calibrator(MinivllmHandler):
    @torch.inference_mode()
    def fit(self, options: dict[str, Any], block_sizes: list[int]) -> dict[str, Any]:
        engine = create_engine(EngineConfig.load(**options), with_tokenizer=False)
        config = engine.config
        self._engine = engine
        self._spec = engine.checkpoint.spec
        self._runner = local_runner(engine.executor)
        self._ops = self._runner.decoder.ops
        self._timers: dict[tuple[str, int], Timer] = {}  # By what is timed, and at which size.

        block_sizes = sorted({*block_sizes, config.block_size})
        token_budget = config.max_num_batched_tokens
        max_rows = min(config.max_num_seqs, token_budget)
        with on_device(self._ops.device):
            self._add_curve("decode", self._decode, max_rows, MAX_STEP_SECONDS)
            self._add_curve("prefill", self._prefill, token_budget, MAX_STEP_SECONDS)
            self._add_curve("head", self._head, max_rows, MAX_STEP_SECONDS / 4)
            self._add_attention(block_sizes)
            seconds, warnings = self._run_timers()

        # The cost model adds attention by itself, so its part is taken out of the prefill curve.
        token_attention = seconds["pair"][config.block_size] * PROMPT_LEN / 2
        prefill = [
            [num_tokens, max(total - num_tokens * token_attention, total / 2)]
            for num_tokens, total in seconds["prefill"].items()
        ]
        on_cpu = config.device == "cpu"
        model = cost_model.CostModel(
            model_id=config.model,
            shape=cost_model.shape_of(self._spec),
            setting=engine.describe(),
            hardware=hardware(None if on_cpu else engine.executor.describe()),
            kv_cache_dtype=config.kv_cache_dtype,
            kv_bytes=engine.memory_stats()["kv_cache_bytes"],
            token_budget=token_budget,
            decode=[list(point) for point in seconds["decode"].items()],
            prefill=prefill,
            head=[list(point) for point in seconds["head"].items()],
            attention={
                size: Attention(*(seconds[name][size] for name in Attention._fields))
                for size in block_sizes
            },
            request_seconds=scheduling_seconds(),
            copy_bytes_per_second=FILE_COPY_RATE if on_cpu else HOST_COPY_RATE,
            options=calibrated_options(config.requested),
            warnings=warnings,
        )
        return asdict(model)

    def _run_timers(self) -> tuple[dict[str, dict[int, float]], list[str]]:
        """Median seconds by name and size, and any warnings of noise.

        Timers are interleaved, so drift affects all alike.
        """
        samples = defaultdict(list)
        rounds = []
        start = time.perf_counter()
        for num_rounds in range(1, MAX_ROUNDS + 1):
            with machine_load.watch(os.getpid()) as load:
                for key, timer in self._timers.items():
                    samples[key].append(timer())
            rounds.append({"metrics": {"duration": load["seconds"]}, "machine": load})
            time_share = (time.perf_counter() - start) / TARGET_SECONDS
            done = min(max(time_share, num_rounds / MAX_ROUNDS), num_rounds / MIN_ROUNDS, 1)
            self._report(round(100 * done), 100)
            if done == 1:
                break
        seconds: dict[str, dict[int, float]] = defaultdict(dict)
        for (name, size), values in samples.items():
            seconds[name][size] = median(values)
        return seconds, [line.removesuffix(" Add repeats.") for line in noise.warnings_for(rounds)]

    def _add_curve(
        self, name: str, build: Callable[[int], Call], max_size: int, max_seconds: float
    ) -> None:
        for size in CURVE_SIZES:
            if size > max_size:
                break
            timer = partial(time_call, build(size), self._ops.device)
            timer()  # The first call compiles kernels and touches new memory.
            self._timers[name, size] = timer
            if size >= 32 and timer() > max_seconds:
                break

    def _decode(self, num_requests: int) -> Call:
        return self._step([1] * num_requests, SamplingMetadata(SamplingParams(temperature=0)))

    def _prefill(self, num_tokens: int) -> Call:
        prompt_len = min(PROMPT_LEN, self._engine.factory.max_len)
        starts = range(0, num_tokens, prompt_len)
        return self._step([min(prompt_len, num_tokens - start) for start in starts], sampling=None)

    def _step(self, lengths: list[int], sampling: SamplingMetadata | None) -> Call:
        """A step of new requests with these lengths, each on its own blocks while they last."""
        kv = self._engine.core.scheduler.kv
        spans = []
        for i, length in enumerate(lengths):
            first = i * kv.blocks_for(PROMPT_LEN)
            blocks = range(first, first + kv.blocks_for(length))
            table = [block % self._engine.config.num_kv_blocks for block in blocks]
            tables = self._runner.kv.layout.tables_for_groups(table)
            spans.append(Span(i, 0, (0,) * length, tables, sampling))
        return partial(self._runner.execute, StepPlan(tuple(spans)))

    def _head(self, num_rows: int) -> Call:
        hidden = self._activations(num_rows, self._spec.hidden_size)
        return lambda: self._ops.sample(
            self._runner.decoder.logits(hidden), [RowSampling()] * num_rows
        )

    def _activations(self, num_rows: int, size: int) -> torch.Tensor:
        dtype = self._ops.activation_dtype(DTYPES[self._engine.config.dtype])
        return torch.randn(num_rows, size, dtype=dtype, device=self._ops.device)

    def _add_attention(self, block_sizes: list[int]) -> None:
        """One layer's kernel at each block size, over memory too large for the CPU's caches."""
        heads = self._spec.heads
        dtype = CACHE_DTYPES[self._engine.config.kv_cache_dtype]
        sequence_bytes = heads.block_bytes(ATTENTION_CONTEXT + max(block_sizes), dtype.itemsize)
        num_bytes = max(COLD_BYTES, 2 * ATTENTION_BATCH * sequence_bytes)
        memory = fill_cache(reserve(num_bytes, self._ops.device).view(dtype))
        for size in block_sizes:
            block_len = heads.block_bytes(size, dtype.itemsize) // dtype.itemsize
            num_blocks = len(memory) // block_len - 1
            cache = KVCache(memory[: num_blocks * block_len].view(-1, block_len), size, heads)
            self._timers["alone", size] = self._attention(cache, 1, decode=True)
            self._timers["batched", size] = self._attention(cache, ATTENTION_BATCH, decode=True)
            self._timers["pair", size] = self._attention(cache, 1, decode=False)

    def _attention(self, cache: KVCache, batch_size: int, decode: bool) -> Timer:
        """The timer gives the seconds for each pair of a query and a key, over all layers."""
        num_queries = 1 if decode else ATTENTION_CONTEXT
        queries = self._activations(batch_size * num_queries, cache.heads.query * cache.heads.size)
        table_len = ceil_div(ATTENTION_CONTEXT, cache.block_size)
        # The sequences of all calls lie evenly across the cache, and share no block.
        num_calls = min(len(cache.blocks) // (table_len * batch_size), 64 if decode else 3)
        stride = len(cache.blocks) // (num_calls * batch_size)
        calls: list[Call] = []
        for call in range(num_calls):
            spans = []
            for sequence in range(call * batch_size, (call + 1) * batch_size):
                table = tuple(range(sequence * stride, sequence * stride + table_len))
                spans.append(Span(0, ATTENTION_CONTEXT - num_queries, (0,) * num_queries, (table,)))
            batch = make_batch(self._ops.device, cache.block_size, spans)
            calls.append(partial(self._ops.attention, queries, cache, batch, 1.0))
        timer = make_timer(calls, self._ops)
        pairs_per_sequence = ATTENTION_CONTEXT if decode else sum(range(ATTENTION_CONTEXT + 1))
        return lambda: timer() * self._spec.num_layers / (batch_size * pairs_per_sequence)
