"""The operations on the C kernels. Weights keep their type; activations and sums are float32."""

from array import array
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from minivllm_kernels.cpu import isa as isas
from minivllm_kernels.cpu import jobs
from minivllm_kernels.cpu.graph import CpuGraph
from minivllm_kernels.cpu.jobs import NULL, float_ptr, int_ptr
from minivllm_kernels.cpu.repack import Repacker
from minivllm_kernels.errors import InputError
from minivllm_kernels.ggml import BLOCK_TYPES, BlockMatrix
from minivllm_kernels.interface import (
    QKV,
    Activation,
    Backend,
    Batch,
    Capabilities,
    KVCache,
    Linear,
    Norm,
    Router,
    RowSampling,
)
from minivllm_kernels.memory import reserve_cache
from minivllm_kernels.quantised import Quantised, round_to_nearest
from minivllm_kernels.shapes import NO_WINDOW, Format, Heads, holds_integers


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
        calls: list[Callable[[], None]] = []
        for is_job, neighbours in groupby(graph.nodes, lambda node: isinstance(node, bytes)):
            nodes: list[Any] = list(neighbours)
            calls += [partial(self._execute, b"".join(nodes))] if is_job else nodes
        return partial(_replay, calls, output, graph.keep_alive)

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
        isa = self._isa_for(arithmetic, weights)
        if isa == self._isa and arithmetic != "int8":
            return self
        return CpuBackend(self.device, self.threads, isa.name, int8_inputs=arithmetic == "int8")

    def _isa_for(self, arithmetic: str, weights: torch.dtype) -> isas.Isa:
        if arithmetic != "bfloat16":
            may_round = weights == torch.bfloat16 and arithmetic != "float32"
            return self._isa if may_round else self._isa.without_bf16(arithmetic == "int8")
        if isas.forced() and not self._isa.has_bf16:
            raise InputError(
                f"The {self.isa} kernels have no bfloat16 arithmetic. Unset {isas.VARIABLE}."
            )
        isa = self._isa if self._isa.has_bf16 else isas.usable(self.threads)[0]
        if weights != torch.bfloat16 or not isa.has_bf16:
            raise InputError(
                "bfloat16 arithmetic needs bfloat16 weights, and a processor with AMX, "
                "AVX-512 BF16 or Arm's BF16. Leave --arithmetic unset."
            )
        return isa

    @property
    def arithmetic(self) -> str:
        if self._int8_inputs:
            return "int8"
        return "bfloat16" if self._isa.has_bf16 else "float32"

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
        rows = hidden.shape[0]
        heads = cache.heads
        projected = self.project(self.add_norm(hidden, None, qkv.norm), qkv.linear)
        queries = self.empty(rows, heads.query * heads.size)
        self._launch(
            jobs.ROPE_CACHE,
            *jobs.kv_cache(cache),
            *jobs.norm(qkv.query_norm, heads.size),
            *jobs.norm(qkv.key_norm, heads.size),
            float_ptr(projected, rows, (heads.query + 2 * heads.kv) * heads.size),
            NULL if qkv.rope is None else float_ptr(qkv.rope, qkv.rope.shape[0], heads.size),
            int_ptr(batch.positions, rows),
            int_ptr(batch.slots, rows),
            queries.data_ptr(),
            rows,
        )
        return queries

    def attention(
        self, queries: Tensor, cache: KVCache, batch: Batch, scale: float, window: int | None = None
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
            out.data_ptr(),
            num_seqs,
            min(window or NO_WINDOW, NO_WINDOW),
            scale,
        )
        return out

    def project(self, x: Tensor, linear: Linear, add_to: Tensor | None = None) -> Tensor:
        return self._matmul(x, linear, add_to=add_to)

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
        out = self.empty(rows, linear.outputs) if add_to is None else add_to
        first_column = 0
        for index, part in enumerate(linear.parts or [linear]):
            is_gate, is_up = (bool(linear.parts) and linear.gated and index == i for i in (0, 1))
            self._launch(
                self._matmul_kernel(part),
                *jobs.matrix(part),
                linear.outputs,
                first_column,
                is_up,
                float_ptr(x, rows, linear.inputs),
                float_ptr(out, rows, linear.outputs),
                NULL if expert_starts is None else expert_starts.data_ptr(),
                rows,
                jobs.ACTIVATIONS[None if is_gate else activation],
                add_to is not None,
            )
            first_column += 0 if is_gate else part.outputs
        return out

    def _matmul_kernel(self, linear: Linear) -> jobs.Kernel:
        format = linear.packing.format if linear.packing else None
        if not (self._int8_inputs and holds_integers(format)):
            return jobs.MATMUL
        return jobs.BLOCK_MATMUL if format in BLOCK_TYPES else jobs.INT8_MATMUL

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

    def experts(
        self, x: Tensor, router: Router, first: Linear, second: Linear, activation: Activation
    ) -> Tensor:
        rows, width = x.shape
        top_k = router.chosen
        logits = self.project(x, router.linear)
        weights = self.empty(rows, top_k)
        # The kernels use these three as int32. They are float32 here, as is all of a graph's pool.
        sorted_rows = self.empty(rows, top_k)
        sorted_tokens = self.empty(rows, top_k)
        starts = self.empty(1, first.experts + 1)
        self._launch(
            jobs.ROUTE,
            *(table.data_ptr() for table in (logits, weights, sorted_rows, sorted_tokens, starts)),
            *logits.shape,
            top_k,
            router.normalise,
            router.first,
            first.experts,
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
        indices = array("i", rows)
        if self._graph:
            self._graph.keep_alive.append(indices)
        return self._gather(x, jobs.array_ptr(indices), len(rows))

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


def _replay(calls: list[Callable[[], None]], output: Tensor, keep_alive: list[object]) -> Tensor:
    for call in calls:
        call()
    return output
