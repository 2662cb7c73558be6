"""Fits a cost model by timing the real engine's steps and kernels, in a worker process."""

import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from itertools import cycle, islice, repeat
from statistics import median
from typing import Any

import torch

from minivllm.config.engine_config import EngineConfig
from minivllm.core.step import BlockTransfers, SamplingMetadata, Span, StateTables, StepPlan
from minivllm.engine.create import create_engine
from minivllm.loader.weights import CACHE_DTYPES, DTYPES
from minivllm.profiling.roofline import StepShape
from minivllm.records.environment import hardware
from minivllm.runtime.executor import local_runner
from minivllm.runtime.memory import on_device
from minivllm.sampling_params import SamplingParams
from minivllm.utils import machine_load
from minivllm_bench.driver.jobs import Job
from minivllm_bench.driver.loop import drive
from minivllm_bench.harness.worker_process import MinivllmHandler
from minivllm_bench.own_engine import EngineTarget
from minivllm_bench.stats import noise
from minivllm_bench.suites.kernel_cases import Call
from minivllm_bench.suites.kernels import Timer, time_call
from minivllm_bench.tune import cost_model
from minivllm_bench.tune.attention_timers import BATCH, attention_timers
from minivllm_bench.tune.cost_model import Attention
from minivllm_bench.tune.engine_options import calibrated_options
from minivllm_bench.tune.simulator import scheduling_seconds
from minivllm_kernels.operands import KVCache, RowSampling, StateCache
from minivllm_kernels.shapes import ceil_div

TARGET_SECONDS = 8.0
MIN_ROUNDS = 2
MAX_ROUNDS = 8
MAX_STEP_SECONDS = 0.25  # A step this long is compute-bound, so larger ones take proportional time.
CURVE_SIZES = (1, 2, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
PROMPT_LEN = 32  # Prefill is timed on prompts this short, so that attention is a small part.
LONG_CONTEXT = 2048
CHUNK_LEN = 96
CACHED_TOKENS = 8192  # All the steps together use this much of the pool.
MAX_FACTOR = 4  # How far attention in a real step may be from the kernel alone.
STREAM_LEN = 12
STATE_BATCH = 8
SWAP_GIB = 1 / 16
SWAP_RUN = 32  # Blocks, about as many as a request swaps.
GREEDY = SamplingMetadata(SamplingParams(temperature=0))

Seconds = dict[str, dict[Any, float]]  # By what was timed, and then by its size.


class Calibrator(MinivllmHandler):
    @torch.inference_mode()
    def fit(self, options: dict[str, Any], block_sizes: list[int]) -> dict[str, Any]:
        swap = {"swap_space": SWAP_GIB, "swap_dir": tempfile.gettempdir()}
        engine = create_engine(EngineConfig.load(**options, **swap), with_tokenizer=False)
        config = engine.config
        self._engine = engine
        self._spec = engine.checkpoint.spec
        self._runner = local_runner(engine.executor)
        self._ops = self._runner.decoder.ops
        self._timers: dict[tuple[str, Any], Timer] = {}  # By what is timed, and at which size.
        self._activation_dtype = self._ops.activation_dtype(DTYPES[config.dtype])
        self._layout = layout = self._runner.kv.layout
        num_spare = config.num_kv_blocks - ceil_div(layout.blocks_per_state, len(layout.groups))
        self._num_blocks = min(num_spare, ceil_div(CACHED_TOKENS, config.block_size))
        self._first = 1 if layout.states else 0  # A request's first token reads no state.

        block_sizes = sorted({*block_sizes, config.block_size})
        token_budget = config.max_num_batched_tokens
        max_rows = min(config.max_num_seqs, token_budget)
        with on_device(self._ops.device):
            for cache in self._runner.kv.caches:  # Pages that were never written read too fast.
                if isinstance(cache, KVCache):
                    cache.blocks[: self._num_blocks * len(layout.groups)].zero_()
            self._add_curve("decode", self._decode, max_rows, MAX_STEP_SECONDS / 2)
            self._add_curve("prefill", self._prefill, token_budget, MAX_STEP_SECONDS)
            self._add_curve("head", self._head, max_rows, MAX_STEP_SECONDS / 8)
            dtypes = self._activation_dtype, CACHE_DTYPES[config.kv_cache_dtype]
            self._timers |= attention_timers(self._ops, self._spec.heads, dtypes, block_sizes)
            self._add_long_steps()
            if layout.states:
                self._timers["state", 1] = self._state_timer(min(STATE_BATCH, max_rows))
            self._timers["stream", 1] = self._time_stream
            self._timers["swap", 1] = self._swap_timer()
            seconds, warnings = self._run_timers()

        attention = self._attention_rates(seconds, block_sizes)
        request_seconds = scheduling_seconds()
        # Every step also pays for the engine around the model runner.
        around = max(0, seconds["stream"][1] - seconds["decode"][1] - request_seconds)
        # The cost model adds attention and states by itself, so they leave the prefill curve.
        state_seconds = max(0, seconds["state"].get(1, 0))
        per_token = attention[config.block_size].pair * PROMPT_LEN / 2 + state_seconds / PROMPT_LEN
        prefill = [
            [num_tokens, around + max(total - num_tokens * per_token, total / 2)]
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
            decode=[[size, around + total] for size, total in seconds["decode"].items()],
            prefill=prefill,
            head=[list(point) for point in seconds["head"].items()],
            attention=attention,
            request_seconds=request_seconds,
            copy_bytes_per_second=1 / seconds["swap"][1],
            options=calibrated_options(config.requested),
            warnings=warnings,
            state_seconds=state_seconds,
        )
        return asdict(model)

    def _run_timers(self) -> tuple[Seconds, list[str]]:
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
        seconds: Seconds = defaultdict(dict)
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
            first_time = timer()  # It compiles kernels and touches new memory.
            self._timers[name, size] = timer
            if size >= 32 and first_time > max_seconds and timer() > max_seconds:
                break

    def _decode(self, num_requests: int) -> Call:
        return partial(self._runner.execute, self._plan([1] * num_requests, GREEDY, self._first))

    def _prefill(self, num_tokens: int) -> Call:
        prompt_len = min(PROMPT_LEN, self._engine.factory.max_len)
        lengths = [
            min(prompt_len, num_tokens - start) for start in range(0, num_tokens, prompt_len)
        ]
        return partial(self._runner.execute, self._plan(lengths, sampling=None))

    def _plan(
        self, lengths: list[int], sampling: SamplingMetadata | None, start: int = 0
    ) -> StepPlan:
        """A step of requests with these new tokens, each on its own blocks while they last."""
        kv = self._engine.core.scheduler.kv
        blocks = cycle(range(self._num_blocks))
        spans = []
        for i, (length, states) in enumerate(zip(lengths, self._states(), strict=False)):
            table = list(islice(blocks, kv.blocks_for(start + length)))
            tables = self._layout.tables_for_groups(table)
            spans.append(Span(i, start, (0,) * length, tables, sampling, states=states))
        return StepPlan(tuple(spans))

    def _states(self) -> Iterator[StateTables | None]:
        """Empty states in the blocks after those of the tokens, over and over."""
        size = self._layout.blocks_per_state
        if not size:
            yield from repeat(None)
        first = self._num_blocks * len(self._layout.groups)
        for end in cycle(range(first + size, self._engine.core.scheduler.kv.num_blocks + 1, size)):
            table = tuple(range(end - size, end))
            for cache in self._runner.kv.caches:
                if isinstance(cache, StateCache):
                    cache.pages[end - size : end].zero_()
            yield StateTables(table, table)

    def _state_timer(self, count: int) -> Timer:
        """The same tokens take longer as several requests than as one, by their states."""
        chunk = min(count, self._engine.factory.max_len - 1)
        plans = (self._plan(lengths, None, start=1) for lengths in ([chunk], [1] * chunk))
        one, many = (partial(self._runner.execute, plan) for plan in plans)
        return lambda: self._difference(one, many, 1) / max(1, chunk - 1)

    def _head(self, num_rows: int) -> Call:
        shape = num_rows, self._spec.hidden_size
        hidden = torch.randn(shape, dtype=self._activation_dtype, device=self._ops.device)
        return lambda: self._ops.sample(
            self._runner.decoder.logits(hidden), [RowSampling()] * num_rows
        )

    def _add_long_steps(self) -> None:
        """Steps with a long context and with none. The difference is the time of attention."""
        max_tokens = self._engine.config.max_num_batched_tokens
        max_len = self._engine.factory.max_len
        batch = [1] * min(BATCH, self._engine.config.max_num_seqs, max_tokens)
        chunk = min(CHUNK_LEN, max_tokens, max_len // 2)
        shares = cost_model.window_shares(self._spec)
        self._added_pairs = {}
        for name, lengths in {"alone": [1], "batched": batch, "pair": [chunk]}.items():
            context = min(LONG_CONTEXT, CACHED_TOKENS // len(lengths), max_len) - lengths[0]
            sampling = None if name == "pair" else GREEDY
            plans = [self._plan(lengths, sampling, start) for start in (self._first, context)]
            few, many = (StepShape.of(plan, self._spec).pairs for plan in plans)
            added = sum(share * (many[window] - few[window]) for window, share in shares.items())
            self._added_pairs[name] = max(1, added)
            short, long = (partial(self._runner.execute, plan) for plan in plans)
            timer = partial(self._difference, short, long, 1 if name == "pair" else 3)
            timer()
            self._timers["added", name] = timer

    def _difference(self, short: Call, long: Call, num_calls: int) -> float:
        device = self._ops.device
        return median(time_call(long, device) - time_call(short, device) for _ in range(num_calls))

    def _attention_rates(self, seconds: Seconds, block_sizes: list[int]) -> dict[int, Attention]:
        """Real steps give the rates at the engine's block size, and the kernel alone the rest."""
        own_size = self._engine.config.block_size
        heads = self._spec.heads  # The kernel is timed on these, so wider layers count for more.
        num_layers = max(
            1, cost_model.attention_widths(self._spec).total() / heads.query / heads.size
        )
        factors = {}
        for name in Attention._fields:
            in_steps = seconds["added"][name] / self._added_pairs[name] / num_layers
            factor = in_steps / seconds[name][own_size]
            # A difference of two noisy times could be anything, even negative.
            factors[name] = num_layers * min(max(factor, 1 / MAX_FACTOR), MAX_FACTOR)
        return {
            size: Attention(*(factor * seconds[name][size] for name, factor in factors.items()))
            for size in block_sizes
        }

    def _time_stream(self) -> float:
        """A step of one request through the whole engine, whose Python runs from cold caches."""
        job = Job([0], min(STREAM_LEN, self._engine.factory.max_len - 1))
        [timing], duration = drive(EngineTarget(self._engine), [job])
        times = timing.token_times
        return (times[-1] - times[0]) / (len(times) - 1) if len(times) > 1 else duration

    def _swap_timer(self) -> Timer:
        """The timer gives the seconds for one byte, as the mean of swapping out and in."""
        block_bytes = self._layout.block_bytes
        num_blocks = min(self._engine.config.swap_blocks(block_bytes), self._num_blocks, SWAP_RUN)
        pairs = tuple((block, block) for block in range(num_blocks))
        swap = partial(self._runner.execute, StepPlan((), BlockTransfers(pairs, (), pairs)))
        swap()
        return lambda: time_call(swap, self._ops.device) / (2 * num_blocks * block_bytes)
