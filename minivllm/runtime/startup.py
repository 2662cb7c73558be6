"""Settles every option that was left to us, loads the model, and sizes its KV pool."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace

import torch

from minivllm import entry_points, host
from minivllm.config import MAX_THREADS, EngineConfig
from minivllm.core.step import Sampling, Span, StepPlan
from minivllm.model.checkpoint import Checkpoint
from minivllm.model.decoder import Decoder
from minivllm.model.loader import Loader
from minivllm.model.scheme import Scheme, weight_bytes
from minivllm.model.spec import ModelSpec
from minivllm.model.weights import (
    CACHE_DTYPES,
    DTYPES,
    DummyWeights,
    StoredWeights,
    Weights,
    dtype_name,
)
from minivllm.runtime import memory
from minivllm.runtime.compiled import compile_decoder
from minivllm.runtime.executor import LocalExecutor, on_device
from minivllm.runtime.graphs import CudaCapture
from minivllm.runtime.inputs import InputBuffer
from minivllm.runtime.transfers import FileSwap, HostSwap, SwapSpace
from minivllm.sampling_params import SamplingParams
from minivllm_kernels.choose import BUILT_IN, select_backend, select_device
from minivllm_kernels.interface import Backend
from minivllm_kernels.shapes import ceil_div

logger = logging.getLogger(__name__)

# A CPU reaches its full rate on short steps, which keep the gaps between tokens short.
CPU_TOKEN_BUDGET = 512
GPU_TOKEN_BUDGET = 8192


def start_executor(
    config: EngineConfig,
    checkpoint: Checkpoint,
    progress: Callable[[int, int], None],
    draft: ModelSpec | None = None,
) -> tuple[LocalExecutor, EngineConfig]:
    """The executor, and the config with nothing left as `auto` or None that has a value.

    Room is left for a `draft` model, with as many blocks.
    """
    spec, max_len = checkpoint.spec, longest_sequence(config, checkpoint)
    scheme, ops = checkpoint.scheme(config), open_backend(config)
    weights = open_weights(config, checkpoint, ops)
    ops, dtype, cache_dtype = choose_precision(config, ops, weights.dtype, scheme)
    budget = token_budget(config, ops.device)
    config = replace(
        config,
        backend=ops.name,
        arithmetic=ops.arithmetic,
        device=str(ops.device),
        threads=ops.threads,
        dtype=str(dtype),
        quantization=scheme.method if scheme else None,
        group_size=scheme.group if scheme and not scheme.layout else None,
        kv_cache_dtype=dtype_name(cache_dtype),
        max_model_len=max_len,
        max_num_batched_tokens=budget,
    )

    memory.check_weights_fit(weight_bytes(spec, dtype.itemsize, scheme), ops.device)
    block_bytes = spec.block_bytes(config.tokens_per_block, cache_dtype.itemsize)
    swap = _open_swap(config, block_bytes)
    with on_device(ops.device):
        is_stored = checkpoint.stored_scheme and config.load_format != "dummy"
        loader = Loader(spec, weights, ops, dtype, None if is_stored else scheme)
        decoder = loader.load(max_len, progress)
        if config.compile:
            decoder = compile_decoder(decoder)
        builder = _ExecutorBuilder(decoder, config, max_len, budget)
        step_bytes = builder.measure_step() if ops.device.type == "cuda" else 0
        if draft:
            step_bytes += draft.parameters * dtype.itemsize + memory.GRAPH_RESERVE
            block_bytes += draft.block_bytes(config.tokens_per_block, cache_dtype.itemsize)
        free = memory.free_memory(ops.device)
        blocks = memory.count_blocks(
            config,
            ops.device,
            free,
            block_bytes,
            memory.default_pool_bytes(config, ops.device, free, decoder.weight_bytes, step_bytes),
        )
        executor = builder.build(blocks, swap)
        if ops.capturable and ops.device.type == "cuda" and not config.enforce_eager:
            executor.capture_graphs(builder.max_seqs, CudaCapture())
        elif ops.name == "cpu" and not config.enforce_eager:
            executor.record_steps(builder.max_seqs)
    return executor, replace(config, num_kv_blocks=blocks, kv_cache_memory=None)


def longest_sequence(config: EngineConfig, checkpoint: Checkpoint) -> int:
    positions = checkpoint.spec.max_positions
    if (config.max_model_len or 0) > positions:
        raise ValueError(
            f"max_model_len is {config.max_model_len}, but {checkpoint.name} has {positions} "
            "positions. Lower it or leave it unset."
        )
    return config.max_model_len or checkpoint.spec.default_len or positions


def token_budget(config: EngineConfig, device: torch.device) -> int:
    default = CPU_TOKEN_BUDGET if device.type == "cpu" else GPU_TOKEN_BUDGET
    return config.max_num_batched_tokens or default


def most_rows(config: EngineConfig) -> int:
    """That a step samples. Each guess is one, and a few requests must have room to guess."""
    guesses = config.num_speculative_tokens if config.speculative_model else 0
    return max(config.max_num_seqs, 4 * (1 + guesses) if guesses else 0)


def open_backend(config: EngineConfig) -> Backend:
    if config.threads:
        torch.set_num_threads(config.threads)
    threads = config.threads or min(host.usable_cores(), MAX_THREADS)
    if config.backend not in BUILT_IN:
        extension = entry_points.load("backends", config.backend, Backend)
        return type(extension.__name__, (extension,), {"name": config.backend})(
            select_device(config.device), threads
        )
    ops = select_backend(config.backend, config.device, threads)
    if not (config.compile and ops.name == "cpu"):
        return ops
    if config.backend == "cpu":
        raise ValueError(
            "torch.compile cannot see into the C kernels. Drop --backend or --compile."
        )
    logger.warning(
        "--compile uses the reference back end on a CPU, which is slower than the cpu one."
    )
    return select_backend("reference", "cpu", threads)


def choose_precision(
    config: EngineConfig, ops: Backend, stored: torch.dtype, scheme: Scheme | None
) -> tuple[Backend, torch.dtype, torch.dtype]:
    """The back end with its arithmetic settled, and the types of weights and of the KV cache."""
    dtype = DTYPES.get(config.dtype) or ops.default_dtype(stored)
    arithmetic = config.arithmetic
    if (arithmetic, config.kv_cache_dtype, ops.name) == ("auto", "float32", "cpu"):
        arithmetic = "float32"  # Nobody pays for exact keys to have them made from rounded inputs.
    has_integers = scheme is not None and scheme.format != "fp8"
    if arithmetic == "auto" and has_integers and ops.name == "cpu":
        arithmetic = "int8"
    elif arithmetic == "int8" and not has_integers:
        raise ValueError("int8 arithmetic needs int8 or int4 weights. Add --quantization int8.")
    ops = ops.with_arithmetic(arithmetic, dtype)
    return ops, dtype, CACHE_DTYPES.get(config.kv_cache_dtype) or ops.default_cache_dtype(dtype)


def _open_swap(config: EngineConfig, block_bytes: int) -> SwapSpace | None:
    if not (slots := config.swap_blocks(block_bytes)):
        return None
    if config.device == "cpu":
        return FileSwap(slots, block_bytes, config.swap_dir)
    return HostSwap(slots, block_bytes)


def open_weights(config: EngineConfig, checkpoint: Checkpoint, ops: Backend) -> Weights:
    if config.load_format == "dummy":
        dtype = DTYPES.get(checkpoint.declared_dtype, torch.float32)
        return DummyWeights(dtype, config.seed, ops.device)
    return StoredWeights(checkpoint)


class _ExecutorBuilder:
    def __init__(self, decoder: Decoder, config: EngineConfig, max_len: int, budget: int) -> None:
        self._decoder, self._config, self._max_len, self._budget = decoder, config, max_len, budget
        self.max_seqs = min(most_rows(config), budget)

    def build(self, blocks: int, swap: SwapSpace | None = None) -> LocalExecutor:
        ops, spec, size = self._decoder.ops, self._decoder.spec, self._config.tokens_per_block
        dtype = CACHE_DTYPES[self._config.kv_cache_dtype]
        caches = ops.allocate_cache(spec.num_layers, blocks, size, spec.heads, dtype)
        max_table = ceil_div(self._max_len, size)
        inputs = InputBuffer(ops.device, size, self._budget, self.max_seqs, max_table)
        return LocalExecutor(self._decoder, caches, inputs, swap)

    def measure_step(self) -> int:
        """GPU memory taken by a full step with the costliest sampling, run on a one-block pool."""
        length = min(ceil_div(self._budget, self.max_seqs), self._max_len)
        lengths = [min(length, (self._budget + i) // self.max_seqs) for i in range(self.max_seqs)]
        table = (0,) * ceil_div(length, self._config.tokens_per_block)
        sampling = Sampling(SamplingParams(top_p=0.9, logprobs=1), 0, frozenset(), (), ())
        spans = tuple(Span(i, 0, (0,) * count, table, sampling) for i, count in enumerate(lengths))
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        self.build(1).execute(StepPlan(spans))
        return torch.cuda.memory_reserved() - before
