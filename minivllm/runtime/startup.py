"""Starts one rank: resolves its options, loads the weights, sizes the KV pool, captures graphs."""

import weakref
from functools import partial
from typing import Any

import torch

from minivllm.config.engine_config import EngineConfig
from minivllm.config.resolved import ResolvedConfig
from minivllm.core.step import SamplingMetadata, Span, StateTables, StepPlan
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.loader import Loader
from minivllm.loader.scheme import weight_bytes
from minivllm.loader.weights import dtype_name
from minivllm.model.decoder import Decoder
from minivllm.model.shard import Shard
from minivllm.model.spec import ModelSpec
from minivllm.runtime import memory, resolve
from minivllm.runtime.compiled import compile_decoder
from minivllm.runtime.graphs import Capture, CpuGraphs, CudaCapture, CudaGraphs
from minivllm.runtime.inputs import InputBuffer
from minivllm.runtime.kv_cache import KVMemory
from minivllm.runtime.model_runner import ModelRunner
from minivllm.runtime.swap import FileSwap, HostSwap, SwapSpace
from minivllm.sampling_params import SamplingParams
from minivllm.utils.progress import ProgressCallback
from minivllm_kernels.cpu.graph import CpuGraph
from minivllm_kernels.shapes import ceil_div

MAX_SLOTS = 2**31 - 1  # A token's slot in the pool is an int32.


def start_runner(
    config: EngineConfig,
    checkpoint: Checkpoint,
    block_size: int,
    report: ProgressCallback,
    draft_spec: ModelSpec | None = None,
) -> ModelRunner:
    startup = Startup(config, checkpoint, block_size)
    decoder = startup.load(report)
    return startup.finish(decoder, startup.count_blocks(decoder, draft_spec))


class Startup:
    """`load`, `count_blocks` and `finish` are apart, since ranks must agree on their blocks."""

    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        block_size: int,
        shard: Shard | None = None,
        ranks_on_machine: int = 1,
    ) -> None:
        self._config = config
        self._checkpoint = checkpoint
        self._spec = shard.spec if shard else checkpoint.spec
        self._max_len = resolve.max_model_len(config, checkpoint)
        self._scheme = checkpoint.scheme(config)
        ops = resolve.open_backend(config)
        self.weights = resolve.open_weights(config, checkpoint, ops)
        self.ops, self.dtype, self._cache_dtype = resolve.choose_precision(
            config, ops, self.weights.dtype, self._scheme, self._spec
        )
        self._token_budget = resolve.token_budget(config, ops.device)
        if self._spec.needs_whole_text:
            self._token_budget = resolve.whole_text_budget(config, ops.device, self._max_len)
        self._max_seqs = min(config.max_logit_rows, self._token_budget)
        self._ranks_on_device = ranks_on_machine if ops.device.type == "cpu" else 1
        own_bytes = weight_bytes(self._spec, self.dtype.itemsize, self._scheme)
        memory.check_weights_fit(self._ranks_on_device * own_bytes, ops.device)

        layout = checkpoint.spec.cache_layout(config, block_size, self._cache_dtype.itemsize)
        state = self._spec.recurrent.state if self._spec.recurrent else None
        self._layout = layout.for_stage(shard.layers, self._spec.heads, state) if shard else layout
        self._swap = self._open_swap(config.swap_blocks(layout.block_bytes))

    def load(self, report: ProgressCallback) -> Decoder:
        is_quantised = self._checkpoint.stored_scheme and self._config.load_format != "dummy"
        rounding = None if is_quantised else self._scheme
        loader = Loader(self._spec, self.weights, self.ops, self.dtype, rounding)
        with memory.on_device(self.ops.device):
            decoder = loader.load(self._max_len, report)
        return compile_decoder(decoder) if self._config.compile else decoder

    def count_blocks(self, decoder: Decoder, draft_spec: ModelSpec | None = None) -> int:
        """The `num_kv_blocks` that fit. Room is left for a draft model with as many."""
        config = self._config
        device = self.ops.device
        layout = self._layout
        with memory.on_device(device):
            step_bytes = self._measure_step(decoder) if device.type == "cuda" else 0
            free = memory.free_memory(device) // self._ranks_on_device
        block_bytes = layout.all_groups_bytes
        if draft_spec:
            step_bytes += draft_spec.parameters * self.dtype.itemsize + memory.GRAPH_RESERVE
            draft_layout = draft_spec.cache_layout(config, layout.block_size, layout.itemsize)
            block_bytes += draft_layout.block_bytes
        default = memory.default_pool_bytes(config, device, free, decoder.weight_bytes, step_bytes)
        num_blocks = memory.count_blocks(config, device, free, block_bytes, default)
        memory.check_states_fit(layout, num_blocks)
        return min(num_blocks, MAX_SLOTS // (layout.block_size * len(layout.groups)))

    def finish(self, decoder: Decoder, num_kv_blocks: int, cuda_graphs: bool = True) -> ModelRunner:
        graphs = None if self._config.enforce_eager else self.ops.capabilities.graphs
        with memory.on_device(self.ops.device):
            runner = self._runner(decoder, num_kv_blocks, self._swap)
            if graphs == "cuda" and cuda_graphs and not self._spec.pooling:
                capture_cuda_graphs(runner, CudaCapture())
            elif graphs == "cpu":
                ops: Any = self.ops
                capture = partial(ops.capture, CpuGraph())
                logits = partial(ModelRunner.logits, weakref.proxy(runner))
                runner.launcher = CpuGraphs(logits, runner.inputs, capture)
        return runner

    def _resolved(self, num_kv_blocks: int) -> ResolvedConfig:
        scheme = self._scheme
        return ResolvedConfig.of(
            self._config,
            runner="pooling" if self._checkpoint.spec.pooling else "generate",
            convert="none" if self._config.convert == "auto" else self._config.convert,
            backend=self.ops.name,
            arithmetic=self.ops.arithmetic,
            device=str(self.ops.device),
            threads=self.ops.threads,
            dtype=dtype_name(self.dtype),
            quantization=scheme.method if scheme else None,
            group_size=scheme.group if scheme and not scheme.layout else None,
            kv_cache_dtype=dtype_name(self._cache_dtype),
            max_model_len=self._max_len,
            max_num_batched_tokens=self._token_budget,
            block_size=self._layout.block_size,
            num_kv_blocks=num_kv_blocks,
            kv_cache_memory=None,
        )

    def _open_swap(self, num_slots: int) -> SwapSpace | None:
        if not num_slots:
            return None
        if self.ops.device.type == "cpu":
            return FileSwap(num_slots, self._layout.block_bytes, self._config.swap_dir)
        return HostSwap(num_slots, self._layout.block_bytes)

    def _runner(self, decoder: Decoder, num_kv_blocks: int, swap: SwapSpace | None) -> ModelRunner:
        layout = self._layout
        kv = KVMemory(self.ops, layout, num_kv_blocks * len(layout.groups), self._cache_dtype, swap)
        inputs = InputBuffer(
            self.ops.device,
            layout.block_size,
            max_tokens=self._token_budget,
            max_seqs=self._max_seqs,
            max_table_len=ceil_div(self._max_len, layout.block_size),
            num_groups=len(layout.groups),
            blocks_per_state=layout.blocks_per_state,
            causal=self._spec.causal,
        )
        return ModelRunner(self._resolved(num_kv_blocks), decoder, kv, inputs)

    def _measure_step(self, decoder: Decoder) -> int:
        """The GPU memory that a full step takes, with the costliest sampling. One block serves."""
        num_seqs = self._max_seqs
        lengths = [
            min((self._token_budget + i) // num_seqs, self._max_len) for i in range(num_seqs)
        ]
        tables = self._layout.tables_for_groups(
            [0] * ceil_div(max(lengths), self._layout.block_size)
        )
        sampling = SamplingMetadata(SamplingParams(top_p=0.9, logprobs=1))
        state = (0,) * self._layout.blocks_per_state
        spans = tuple(
            Span(i, 0, (0,) * length, tables, sampling, states=StateTables(state, state))
            for i, length in enumerate(lengths)
        )
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        self._runner(decoder, num_kv_blocks=1, swap=None).execute(StepPlan(spans))
        return torch.cuda.memory_reserved() - before


def capture_cuda_graphs(runner: ModelRunner, capture: Capture) -> None:
    # Without a cycle of references, a model's memory is freed as soon as its engine is dropped.
    proxy = weakref.proxy(runner)
    runner.launcher = CudaGraphs(
        hidden_states=partial(ModelRunner.hidden_states, proxy),
        head=lambda hidden: proxy.decoder.logits(hidden),
        inputs=runner.inputs,
        capture=capture,
    )
