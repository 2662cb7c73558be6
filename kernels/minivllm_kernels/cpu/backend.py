"""The operations on the C kernels. Weights keep their type; activations and sums are float32."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import astuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minivllm_kernels.cpu import isa as isas
from minivllm_kernels.cpu import jobs
from minivllm_kernels.cpu.graph import CpuGraph
from minivllm_kernels.cpu.jobs import NULL, float_ptr, int_ptr
from minivllm_kernels.cpu.repack import Repacker
from minivllm_kernels.errors import InputError
from minivllm_kernels.ggml import BlockMatrix
from minivllm_kernels.interface import Backend, Capabilities
from minivllm_kernels.memory import reserve_cache
from minivllm_kernels.operands import (
    QKV,
    Batch,
    Conv,
    DeltaRule,
    KVCache,
    Linear,
    Lora,
    LoraModule,
    Norm,
    Router,
    RowSampling,
    StateCache,
)
from minivllm_kernels.quantised import Mixed, Quantised, round_to_nearest
from minivllm_kernels.shapes import NO_WINDOW, Activation, Format, Heads


class CpuBackend(Backend):
    """No step may call a threaded torch operation: its pool and ours would fight for the cores."""

    name = "cpu"
    capabilities = Capabilities(
        graphs="cpu",
        arithmetic=("float32", "bfloat16", "int8"),
        native_timers=True,
        torch_compile=False,
    )

    def __init__(
        self, device: torch.device, threads: int, isa: str | None = None, int8_inputs: bool = False
    ) -> None:
        """With `int8_inputs`, the inputs of matrices of integers are quantised to int8."""
        super().__init__(device, threads)
        name = isa or isas.forced()
        self._isa = isas.named(name, threads) if name else isas.fastest(threads)
        self.isa = self._isa.name
        self._int8_inputs = int8_inputs
        self._int16 = False
        self._repacker = Repacker(self._isa.lanes, has_bf16_dot=self._isa.has_bf16)
        self._graph: CpuGraph | None = None  # Set only during a capture.
        self.log: bytearray | None = None  # While set, each kernel appends a `struct timing`.

    def _launch(self, kernel: jobs.Kernel, *fields: float) -> None:
        """`fields` are those of the kernel's struct in csrc/jobs.h, in order."""
        job = kernel.job.pack(kernel.number, *fields)
        if self._graph:
            self._graph.nodes.append(job)
        else:
            self._execute(job)

    def _execute(self, program: bytes) -> None:
        self._isa.run(self.threads, program, self.log)

    def capture(self, graph: CpuGraph, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Runs no kernel. The result replays those of `run`, on whatever their inputs then hold."""
        graph.begin_capture()
        try:
            self._graph = graph
            output = run()[:]  # A view, so that the pool sees the output's buffer as free again.
        finally:
            self._graph = None
        return graph.end_capture(self._execute, output)

    def empty(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        if self._graph:
            return self._graph.empty(rows, width)
        return torch.empty(rows, width, dtype=torch.float32, device=self.device)

    def between_kernels(self, work: Callable[[], None]) -> None:
        if self._graph:
            self._graph.nodes.append(work)
        else:
            work()

    def with_arithmetic(self, arithmetic: str, weights: torch.dtype) -> "CpuBackend":
        if arithmetic == "int16":
            if not self.has_int16:
                raise InputError("int16 arithmetic needs AVX2 or AVX-512 VNNI. Drop --arithmetic.")
            ops = CpuBackend(self.device, self.threads, self._isa.without_bf16(for_int8=False).name)
            ops._int16 = True
            return ops
        isa = isas.for_arithmetic(self._isa, arithmetic, weights, self.threads)
        if isa == self._isa and arithmetic != "int8":
            return self
        return CpuBackend(self.device, self.threads, isa.name, int8_inputs=arithmetic == "int8")

    @property
    def arithmetic(self) -> str:
        if self._int8_inputs or self._int16:
            return "int16" if self._int16 else "int8"
        return "bfloat16" if self._isa.has_bf16 else "float32"

    @property
    def has_int16(self) -> bool:
        return self._isa.without_bf16(for_int8=False).has_int16

    def describe(self) -> str:
        return f"{self.isa}, {self.threads} {'threads' if self.threads > 1 else 'thread'}"

    def default_dtype(self, checkpoint: torch.dtype) -> torch.dtype:
        return checkpoint

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        return torch.float32

    def default_cache_dtype(self, weights: torch.dtype) -> torch.dtype:
        # Keys and values are computed in float32, and float16 keeps three more of their bits.
        return torch.float16 if weights == torch.bfloat16 and not self._isa.has_bf16 else weights

    def pack_linear(
        self, weight: Tensor, bias: Tensor | None, gated: bool = False, experts: int = 1
    ) -> Linear:
        return self._repacker.pack(weight, bias, gated, experts)

    def pack_for_layer(
        self,
        matrix: Tensor | Quantised | BlockMatrix | Mixed,
        bias: Tensor | None,
        dtype: torch.dtype,
        gated: bool = False,
        experts: int = 1,
    ) -> Linear:
        if self._int16 and isinstance(matrix, Tensor):
            return self._repacker.pack_int16(matrix, bias, gated, experts)
        return self.pack(matrix, bias, dtype, gated, experts)

    def pack_quantised(
        self,
        matrix: Quantised,
        bias: Tensor | None,
        dtype: torch.dtype,
        gated: bool = False,
        experts: int = 1,
    ) -> Linear:
        if not self._int8_inputs:
            matrix.refuse_rotated()
        return self._repacker.pack_quantised(matrix, bias, gated, experts)

    def pack_blocks(
        self,
        matrix: BlockMatrix,
        bias: Tensor | None,
        dtype: torch.dtype,
        gated: bool = False,
        experts: int = 1,
    ) -> Linear:
        return self._repacker.pack_blocks(matrix, bias, gated, experts)

    def quantise(self, weight: Tensor, format: Format, group: int | None) -> Quantised:
        """For W8A8, a Hadamard rotation first evens out both the weights and the inputs."""
        may_rotate = self._int8_inputs and format == "int8"
        return round_to_nearest(weight, format, group, may_rotate=may_rotate)

    def pack_lora(
        self,
        linear: Linear,
        earlier: Lora | None,
        adapter: int,
        modules: Sequence[LoraModule],
        dtype: torch.dtype,
    ) -> Lora:
        return self._repacker.pack_lora(earlier, adapter, modules, dtype)

    def pack_norm(self, weight: Tensor, bias: Tensor | None, eps: float) -> Norm:
        bias = None if bias is None else bias.to(torch.float32, copy=True)
        return Norm(weight.to(torch.float32, copy=True), bias, eps)

    def allocate_cache(
        self, layers: int, blocks: int, block_size: int, heads: Heads, dtype: torch.dtype
    ) -> list[KVCache]:
        return reserve_cache(self.device, layers, blocks, block_size, heads, dtype)

    def embed(
        self, ids: Tensor, table: Linear, add_to: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        rows = ids.shape[0]
        accumulate = add_to is not None
        out = self.empty(rows, table.inputs) if add_to is None else add_to
        ids_ptr, out_ptr = int_ptr(ids, rows), float_ptr(out, rows, table.inputs)
        self._launch(jobs.EMBED, *jobs.matrix(table), ids_ptr, out_ptr, rows, accumulate, scale)
        return out

    def norm_qkv(self, hidden: Tensor, qkv: QKV, cache: KVCache, batch: Batch) -> Tensor:
        normed = self.add_norm(hidden, None, qkv.norm) if qkv.norm else hidden
        projected = self.project(normed, qkv.linear)
        return self.rope_cache(*qkv.split(projected, cache.heads), qkv, cache, batch)

    def rope_cache(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        qkv: QKV,
        cache: KVCache,
        batch: Batch,
    ) -> Tensor:
        rows = queries.shape[0]
        heads = cache.heads
        out = self.empty(rows, heads.query * heads.size)
        norms = qkv.query_norm, qkv.key_norm
        query_width, key_width = (norm.weight.shape[0] if norm else 0 for norm in norms)
        num_positions, rope_width = (0, 0) if qkv.rope is None else qkv.rope.shape
        self._launch(
            jobs.ROPE_CACHE,
            *jobs.kv_cache(cache),
            *jobs.strided(queries, rows, heads.query, heads.size),
            *jobs.strided(keys, rows, heads.kv, heads.size),
            *jobs.strided(values, rows, heads.kv, heads.size),
            *jobs.norm(qkv.query_norm, query_width),
            *jobs.norm(qkv.key_norm, key_width),
            *jobs.norm(qkv.value_norm, heads.size),
            float_ptr(qkv.rope, num_positions, rope_width),
            float_ptr(qkv.query_scales, num_positions),
            int_ptr(batch.positions, rows),
            int_ptr(batch.slots, rows),
            out.data_ptr(),
            rows,
            query_width,
            key_width,
            rope_width,
            qkv.interleaved,
        )
        return out

    def attention(
        self, queries: Tensor, cache: KVCache, batch: Batch, scale: float, window: int | None = None
    ) -> Tensor:
        return self.attention_with_sinks(queries, cache, batch, scale, window, sinks=None)

    def attention_with_sinks(
        self,
        queries: Tensor,
        cache: KVCache,
        batch: Batch,
        scale: float,
        window: int | None,
        sinks: Tensor | None,
    ) -> Tensor:
        num_seqs = batch.context_lens.shape[0]
        out = self.empty(queries.shape[0], queries.shape[1])
        self._launch(
            jobs.ATTENTION,
            *jobs.kv_cache(cache),
            float_ptr(queries, batch.positions.shape[0], cache.heads.query * cache.heads.size),
            int_ptr(batch.query_starts, num_seqs + 1),
            int_ptr(batch.context_lens, num_seqs),
            int_ptr(batch.table_starts, num_seqs),
            int_ptr(batch.block_ids, batch.block_ids.shape[0]),
            float_ptr(sinks, cache.heads.query),
            out.data_ptr(),
            num_seqs,
            min(window or NO_WINDOW, NO_WINDOW),
            batch.causal,
            scale,
        )
        return out

    def causal_conv(self, x: Tensor, conv: Conv, cache: StateCache, batch: Batch) -> Tensor:
        rows = x.shape[0]
        taps, channels = conv.weight.shape
        out = self.empty(rows, channels)
        self._launch(
            jobs.CAUSAL_CONV,
            *jobs.states(cache, batch, rows),
            *jobs.strided(x[:, None], rows, 1, channels),
            float_ptr(conv.weight, taps, channels),
            float_ptr(conv.bias, channels),
            out.data_ptr(),
            taps,
            channels,
            jobs.ACTIVATIONS[conv.activation],
        )
        return out

    def gated_delta_rule(
        self, qkv: Tensor, gates: Tensor, rule: DeltaRule, cache: StateCache, batch: Batch
    ) -> Tensor:
        rows = qkv.shape[0]
        shape = rule.shape
        out = self.empty(rows, shape.value_width)
        self._launch(
            jobs.GATED_DELTA_RULE,
            *jobs.states(cache, batch, rows),
            float_ptr(qkv, rows, shape.qkv_width),
            float_ptr(gates, rows, 2 * shape.value_heads),
            float_ptr(rule.rates, shape.value_heads),
            float_ptr(rule.biases, shape.value_heads),
            out.data_ptr(),
            *astuple(shape),
            rule.state_offset,
        )
        return out

    def project_heads(self, x: Tensor, linear: Linear) -> Tensor:
        """Rows are sorted by head for a grouped matmul, and then put back."""
        rows, num_heads = x.shape[0], linear.experts
        order = np.arange(rows * num_heads, dtype=np.int32)
        by_head = self._table(order.reshape(rows, num_heads).T)
        by_row = self._table(order.reshape(num_heads, rows).T)
        starts = self._table(rows * np.arange(num_heads + 1, dtype=np.int32))
        inputs = self._gather(x.view(-1, linear.inputs), by_head.data_ptr(), len(order))
        outputs = self._matmul(inputs, linear, expert_starts=starts)
        out = self.empty(rows, num_heads * linear.outputs)
        pointers = outputs.data_ptr(), by_row.data_ptr(), out.data_ptr()
        self._launch(jobs.GATHER, *pointers, *outputs.shape)
        return out

    def _table(self, values: NDArray[np.int32]) -> Tensor:
        """Integers that a kernel reads, kept for as long as its graph."""
        table = torch.from_numpy(values.flatten())
        if self._graph:
            self._graph.keep_alive.append(table)
        return table

    def project(self, x: Tensor, linear: Linear, add_to: Tensor | None = None) -> Tensor:
        return self._matmul(x, linear, add_to=add_to)

    def add_lora(self, out: Tensor, x: Tensor, lora: Lora, adapters: Tensor) -> None:
        rows, inputs = x.shape
        self._launch(
            jobs.LORA,
            lora.table.data_ptr(),
            float_ptr(x, rows, inputs),
            float_ptr(adapters, rows, 1),
            float_ptr(out, rows, out.shape[1]),
            len(lora.table),
            rows,
            inputs,
            out.shape[1],
            jobs.DTYPES[lora.weights[0].dtype],
        )

    def project_activate(self, x: Tensor, linear: Linear, activation: Activation) -> Tensor:
        return self._matmul(x, linear, activation)

    def _matmul(
        self,
        x: Tensor,
        linear: Linear,
        activation: Activation | None = None,
        add_to: Tensor | None = None,
        expert_starts: Tensor | None = None,
    ) -> Tensor:
        if linear.experts > 1 and expert_starts is None:
            raise ValueError("Experts' matrices need a router.")
        rows = x.shape[0]
        width = linear.outputs * (2 if linear.gated and not activation else 1)
        out = self.empty(rows, width) if add_to is None else add_to
        gates_in_place = bool(linear.parts and linear.gated and activation)
        first_column = 0
        for index, part in enumerate(linear.parts or [linear]):
            is_gate, is_up = (gates_in_place and index == i for i in (0, 1))
            self._launch(
                jobs.matmul_kernel(part, self._int8_inputs),
                *jobs.matrix(part),
                width,
                first_column,
                is_up,
                float_ptr(x, rows, linear.inputs),
                float_ptr(out, rows, width),
                NULL if expert_starts is None else expert_starts.data_ptr(),
                rows,
                jobs.ACTIVATIONS[None if is_gate else activation],
                add_to is not None,
            )
            first_column += 0 if is_gate else part.outputs
        return out

    def add_norm(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        out = self.empty(hidden.shape[0], hidden.shape[1])
        self._add_norm(hidden, update, norm, out.data_ptr())
        return out

    def add(self, hidden: Tensor, update: Tensor) -> None:
        self._add_norm(hidden, update, norm=None, out=NULL)

    def _add_norm(self, hidden: Tensor, update: Tensor | None, norm: Norm | None, out: int) -> None:
        rows, width = hidden.shape
        hidden_ptr, update_ptr = float_ptr(hidden, rows, width), float_ptr(update, rows, width)
        self._launch(
            jobs.ADD_NORM, *jobs.norm(norm, width), hidden_ptr, update_ptr, out, rows, width
        )

    def multiply(self, x: Tensor, gates: Tensor, activation: Activation | None = None) -> Tensor:
        rows, num_heads, size = x.shape
        is_broadcast = gates.shape[2] == 1
        out = self.empty(rows, num_heads * size)
        self._launch(
            jobs.MULTIPLY,
            *jobs.strided(x, rows, num_heads, size),
            *jobs.strided(gates, rows, num_heads, 1 if is_broadcast else size),
            out.data_ptr(),
            *x.shape,
            is_broadcast,
            jobs.ACTIVATIONS[activation],
        )
        return out

    def scale(self, x: Tensor, factor: float, soft_cap: float | None = None) -> None:
        self._launch(jobs.SCALE, float_ptr(x, *x.shape), *x.shape, factor, soft_cap or 0)

    def experts(
        self,
        x: Tensor,
        router: Router,
        first: Linear,
        second: Linear,
        activation: Activation,
        router_input: Tensor | None = None,
    ) -> Tensor:
        rows, width = x.shape
        top_k = router.chosen
        logits = self.project(x if router_input is None else router_input, router.linear)
        weights = self.empty(rows, top_k)
        # The kernels use these three as int32. They are float32 here, as is all of a graph's pool.
        sorted_rows = self.empty(rows, top_k)
        sorted_tokens = self.empty(rows, top_k)
        starts = self.empty(1, first.experts + 1)
        self._launch(
            jobs.ROUTE,
            *(table.data_ptr() for table in (logits, weights, sorted_rows, sorted_tokens, starts)),
            float_ptr(router.choice_bias, logits.shape[1]),
            float_ptr(router.scales, logits.shape[1]),
            *logits.shape,
            top_k,
            router.normalise,
            router.first,
            first.experts,
            router.groups,
            router.chosen_groups,
        )
        by_expert = self._gather(x, sorted_tokens.data_ptr(), rows * top_k)
        activated = self._matmul(by_expert, first, activation, expert_starts=starts)
        expert_out = self._matmul(activated, second, expert_starts=starts)
        out = self.empty(rows, width)
        self._launch(
            jobs.COMBINE,
            float_ptr(expert_out, rows * top_k, width),
            *(table.data_ptr() for table in (weights, sorted_rows, out)),
            rows,
            top_k,
            width,
        )
        return out

    def take_rows(self, x: Tensor, rows: list[int]) -> Tensor:
        if not 0 <= rows[0] <= rows[-1] < len(x):
            raise ValueError(f"There are only {len(x)} rows.")
        indices = self._table(np.array(rows, np.int32))
        return self._gather(x, indices.data_ptr(), len(rows))

    def _gather(self, x: Tensor, indices_ptr: int, rows: int) -> Tensor:
        out = self.empty(rows, x.shape[1])
        self._launch(jobs.GATHER, float_ptr(x, *x.shape), indices_ptr, out.data_ptr(), *out.shape)
        return out

    def log_softmax(self, logits: Tensor) -> Tensor:
        out = torch.empty_like(logits)
        logits_ptr = float_ptr(logits, *out.shape)
        self._launch(jobs.LOG_SOFTMAX, logits_ptr, NULL, out.data_ptr(), *out.shape)
        return out

    def sample(self, logits: Tensor, draws: list[RowSampling]) -> list[int]:
        params = array("f", [value for draw in draws for value in draw])
        tokens = array("i", [0] * len(draws))
        logits_ptr = float_ptr(logits, len(draws), logits.shape[1])
        params_ptr, tokens_ptr = jobs.array_ptr(params), jobs.array_ptr(tokens)
        self._launch(jobs.SAMPLE, logits_ptr, params_ptr, tokens_ptr, *logits.shape)
        return tokens.tolist()

    def probe_bandwidth(self, data: Tensor) -> int:
        """Bandwidth probe: reads nearly all of a float32 buffer, and returns the bytes read."""
        sums = self.empty(4 * self.threads, 1)  # One for each task.
        floats_per_step = len(sums) * self._isa.lanes * jobs.PROBE_ACCUMULATORS
        steps = len(data) // floats_per_step
        data_ptr = float_ptr(data, len(data))
        self._launch(jobs.PROBE_BANDWIDTH, data_ptr, sums.data_ptr(), len(sums), steps)
        return steps * floats_per_step * data.itemsize

    def probe_flops(self, steps: int = 1 << 20) -> int:
        """FLOPS probe: keeps every multiplier busy for a moment, and returns the operations."""
        return self._isa.probe(self.arithmetic, self.threads, steps)
