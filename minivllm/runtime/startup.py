"""Settles every option that was left to us, loads the model, and sizes its KV pool."""

import logging
from dataclasses import replace

import torch

from minivllm.config.engine_config import MAX_THREADS, EngineConfig
from minivllm.core.step import Sampling, Span, StepPlan
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.loader import Loader
from minivllm.loader.scheme import Scheme, weight_bytes
from minivllm.loader.weights import (
    CACHE_DTYPES,
    DTYPES,
    DummyWeights,
    StoredWeights,
    Weights,
    dtype_name,
)
from minivllm.model.decoder import Decoder
from minivllm.model.spec import ModelSpec
from minivllm.runtime import memory
from minivllm.runtime.compiled import compile_decoder
from minivllm.runtime.graphs import CudaCapture
from minivllm.runtime.inputs import InputBuffer
from minivllm.runtime.model_runner import LocalExecutor, on_device
from minivllm.runtime.transfers import FileSwap, HostSwap, SwapSpace
from minivllm.sampling_params import SamplingParams
from minivllm.utils import entry_points, host
from minivllm.utils.progress import Report
from minivllm_kernels.choose import BUILT_IN, select_backend, select_device
from minivllm_kernels.interface import Backend
from minivllm_kernels.shapes import ceil_div

logger = logging.getLogger(__name__)

# A CPU reaches its full rate on short steps, which keep the gaps between tokens short.
CPU_TOKEN_BUDGET = 512
GPU_TOKEN_BUDGET = 8192


def start_executor(
    config: EngineConfig, checkpoint: Checkpoint, progress: Report, draft: ModelSpec | None = None
) -> tuple[LocalExecutor, EngineConfig]:
    """The executor, and the config with nothing left as `auto` or None that has a value."""
    startup = Startup(config, checkpoint, checkpoint.spec)
    decoder = startup.load(progress)
    blocks = startup.count_blocks(decoder, draft)
    settled = replace(startup.config, num_kv_blocks=blocks, kv_cache_memory=None)
    return startup.start(decoder, blocks), settled


class Startup:
    """In three steps, since ranks must agree on their blocks between the last two."""

    def __init__(
        self, config: EngineConfig, checkpoint: Checkpoint, spec: ModelSpec, ranks_here: int = 1
    ) -> None:
        """`spec` is of the part of the model that this process holds."""
        self.checkpoint, self._spec = checkpoint, spec
        self._max_len = longest_sequence(config, checkpoint)
        self._scheme = scheme = checkpoint.scheme(config)
        ops = open_backend(config)
        self.weights = open_weights(config, checkpoint, ops)
        self.ops, self.dtype, self._cache_dtype = choose_precision(
            config, ops, self.weights.dtype, scheme
        )
        self._budget = token_budget(config, ops.device)
        self._max_seqs = min(most_rows(config), self._budget)
        self.config = replace(
            config,
            backend=ops.name,
            arithmetic=self.ops.arithmetic,
            device=str(ops.device),
            threads=ops.threads,
            dtype=str(self.dtype),
            quantization=scheme.method if scheme else None,
            group_size=scheme.group if scheme and not scheme.layout else None,
            kv_cache_dtype=dtype_name(self._cache_dtype),
            max_model_len=self._max_len,
            max_num_batched_tokens=self._budget,
        )
        self._sharers = ranks_here if ops.device.type == "cpu" else 1  # Of the device's memory.
        own_bytes = weight_bytes(spec, self.dtype.itemsize, scheme)
        memory.check_weights_fit(self._sharers * own_bytes, ops.device)
        self._swap = self._open_swap()

    def load(self, progress: Report) -> Decoder:
        is_stored = self.checkpoint.stored_scheme and self.config.load_format != "dummy"
        loader = Loader(
            self._spec, self.weights, self.ops, self.dtype, None if is_stored else self._scheme
        )
        with on_device(self.ops.device):
            decoder = loader.load(self._max_len, progress)
        return compile_decoder(decoder) if self.config.compile else decoder

    def count_blocks(self, decoder: Decoder, draft: ModelSpec | None = None) -> int:
        """Room is left for a `draft` model, with as many blocks."""
        config, device, block_bytes = self.config, self.ops.device, self._block_bytes(self._spec)
        with on_device(device):
            step_bytes = self._measure_step(decoder) if device.type == "cuda" else 0
            free = memory.free_memory(device) // self._sharers
        if draft:
            step_bytes += draft.parameters * self.dtype.itemsize + memory.GRAPH_RESERVE
            block_bytes += self._block_bytes(draft)
        default = memory.default_pool_bytes(config, device, free, decoder.weight_bytes, step_bytes)
        return memory.count_blocks(config, device, free, block_bytes, default)

    def start(self, decoder: Decoder, blocks: int, graphs: bool = True) -> LocalExecutor:
        ops, replays = self.ops, not self.config.enforce_eager
        with on_device(ops.device):
            executor = self._executor(decoder, blocks, self._swap)
            if replays and graphs and ops.capabilities.graphs == "cuda":
                executor.capture_graphs(self._max_seqs, CudaCapture())
            elif replays and ops.capabilities.graphs == "cpu":
                executor.record_steps(self._max_seqs)
        return executor

    def _block_bytes(self, spec: ModelSpec) -> int:
        return spec.block_bytes(self.config.tokens_per_block, self._cache_dtype.itemsize)

    def _open_swap(self) -> SwapSpace | None:
        if not (slots := self.config.swap_blocks(self._block_bytes(self.checkpoint.spec))):
            return None
        if self.config.device == "cpu":
            return FileSwap(slots, self._block_bytes(self._spec), self.config.swap_dir)
        return HostSwap(slots, self._block_bytes(self._spec))

    def _executor(self, decoder: Decoder, blocks: int, swap: SwapSpace | None) -> LocalExecutor:
        ops, spec, size = self.ops, self._spec, self.config.tokens_per_block
        caches = ops.allocate_cache(spec.num_layers, blocks, size, spec.heads, self._cache_dtype)
        max_table = ceil_div(self._max_len, size)
        inputs = InputBuffer(ops.device, size, self._budget, self._max_seqs, max_table)
        return LocalExecutor(decoder, caches, inputs, swap)

    def _measure_step(self, decoder: Decoder) -> int:
        """GPU memory taken by a full step with the costliest sampling, run on a one-block pool."""
        seqs = self._max_seqs
        length = min(ceil_div(self._budget, seqs), self._max_len)
        lengths = [min(length, (self._budget + i) // seqs) for i in range(seqs)]
        table = (0,) * ceil_div(length, self.config.tokens_per_block)
        sampling = Sampling(SamplingParams(top_p=0.9, logprobs=1), 0, frozenset(), (), ())
        spans = tuple(Span(i, 0, (0,) * count, table, sampling) for i, count in enumerate(lengths))
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        self._executor(decoder, 1, None).execute(StepPlan(spans))
        return torch.cuda.memory_reserved() - before


def longest_sequence(config: EngineConfig, checkpoint: Checkpoint) -> int:
    positions = checkpoint.spec.max_positions
    if (config.max_model_len or 0) > positions:
        raise InputError(
            f"max_model_len is {config.max_model_len}, but {checkpoint.name} has {positions} "
            "positions. Lower it or leave it unset."
        )
    if (short := checkpoint.spec.default_len) and (config.max_model_len or 0) > short:
        logger.info(
            "With max_model_len past %d, every request gets LongRoPE's long factors.", short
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
        named = type(extension.__name__, (extension,), {"name": config.backend})
        return named(select_device(config.device), threads)
    ops = select_backend(config.backend, config.device, threads)
    if ops.capabilities.torch_compile or not config.compile:
        return ops
    if config.backend == "cpu":
        raise InputError(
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
    if (
        arithmetic == "auto"
        and config.kv_cache_dtype == "float32"
        and "float32" in ops.capabilities.arithmetic
    ):
        arithmetic = "float32"  # Nobody pays for exact keys to have them made from rounded inputs.
    has_integers = scheme is not None and scheme.format != "fp8"
    if arithmetic == "auto" and has_integers and "int8" in ops.capabilities.arithmetic:
        arithmetic = "int8"
    elif arithmetic == "int8" and not has_integers:
        raise InputError("int8 arithmetic needs int8 or int4 weights. Add --quantization int8.")
    ops = ops.with_arithmetic(arithmetic, dtype)
    return ops, dtype, CACHE_DTYPES.get(config.kv_cache_dtype) or ops.default_cache_dtype(dtype)


def open_weights(config: EngineConfig, checkpoint: Checkpoint, ops: Backend) -> Weights:
    if config.load_format == "dummy":
        dtype = DTYPES.get(checkpoint.declared_dtype, torch.float32)
        return DummyWeights(dtype, config.seed, ops.device)
    return StoredWeights(checkpoint)
