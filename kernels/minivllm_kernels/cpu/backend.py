"""The operations on the C kernels. Weights keep their width; activations and sums are float32."""

import os
from array import array
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from minivllm_kernels.cpu import _native, jobs
from minivllm_kernels.cpu.graph import CpuGraph
from minivllm_kernels.cpu.jobs import floats, ints
from minivllm_kernels.cpu.packing import Packer
from minivllm_kernels.errors import InputError
from minivllm_kernels.interface import (
    QKV,
    Activation,
    Backend,
    Batch,
    Capabilities,
    Draw,
    KVCache,
    Linear,
    Norm,
    Router,
)
from minivllm_kernels.memory import reserve_cache
from minivllm_kernels.quantised import Quantised, round_to_nearest
from minivllm_kernels.shapes import NO_WINDOW, Format, Heads

PAIRED_ISA = "avx512_bf16"  # It rounds the inputs of a bfloat16 matrix to bfloat16 too.


class CpuBackend(Backend):
    """No step calls a threaded torch operation: its pool and ours would fight for the cores."""

    name = "cpu"
    capabilities = Capabilities(
        graphs="cpu",
        arithmetic=("float32", "bfloat16", "int8"),
        native_timers=True,
        torch_compile=False,
    )

    def __init__(self, device: torch.device, threads: int, isa: str | None = None) -> None:
        super().__init__(device, threads)
        lanes = dict(_native.instruction_sets())
        self.isa = isa or os.environ.get("MINIVLLM_CPU_ISA") or next(iter(lanes))
        if self.isa not in lanes:
            raise InputError(
                f"This processor cannot run the {self.isa!r} kernels. "
                f"Unset MINIVLLM_CPU_ISA, or set it to one of: {', '.join(lanes)}."
            )
        self._isa_number = list(lanes).index(self.isa)
        self._lanes = lanes[self.isa]
        self._packer = Packer(self._lanes, self.isa == PAIRED_ISA)
        self._tape: CpuGraph | None = None
        self._rounds_inputs = False  # Of a matrix of integers, to int8.
        self.log: bytearray | None = None  # While set, each kernel appends a `struct timing`.

    def _run(self, kernel: jobs.Kernel, *fields: float) -> None:
        job = kernel.job.pack(kernel.number, *fields)
        if self._tape:
            self._tape.jobs.append(job)
        else:
            self._execute(job)

    def _execute(self, program: bytes) -> None:
        _native.run(self._isa_number, self.threads, program, self.log)

    def _empty(self, rows: int, width: int) -> Tensor:
        if self._tape:
            return self._tape.empty(rows, width)
        return torch.empty(rows, width, dtype=torch.float32, device=self.device)

    def capture(self, tape: CpuGraph, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Runs nothing now. The result runs the same kernels on whatever their inputs then hold."""
        tape.rewind()
        try:
            self._tape = tape
            output = run()[:]  # Another tensor, so that the tape's loan ends.
        finally:
            self._tape = None
        programs: list[Callable[[], None]] = []
        for is_native, run_of_jobs in groupby(tape.jobs, lambda job: isinstance(job, bytes)):
            listed: list[Any] = list(run_of_jobs)
            programs += [partial(self._execute, b"".join(listed))] if is_native else listed
        return partial(_replay, programs, output, tape.kept)

    def empty(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        return self._empty(rows, width)

    def between_kernels(self, work: Callable[[], None]) -> None:
        if self._tape:
            self._tape.jobs.append(work)
        else:
            work()

    def with_arithmetic(self, arithmetic: str, weights: torch.dtype) -> Backend:
        if arithmetic == "int8":
            rest = self.with_arithmetic("auto", weights)
            assert isinstance(rest, CpuBackend)
            rounding = CpuBackend(self.device, self.threads, rest.isa)
            rounding._rounds_inputs = True
            return rounding
        fits = weights == torch.bfloat16 and PAIRED_ISA in dict(_native.instruction_sets())
        if arithmetic == "bfloat16":
            if (forced := os.environ.get("MINIVLLM_CPU_ISA") or PAIRED_ISA) != PAIRED_ISA:
                raise InputError(
                    f"The {forced} kernels have no bfloat16 arithmetic. Unset MINIVLLM_CPU_ISA."
                )
            if not fits:
                raise InputError(
                    "bfloat16 arithmetic needs bfloat16 weights and a processor with AVX-512 BF16. "
                    "Leave --arithmetic unset."
                )
            return CpuBackend(self.device, self.threads, PAIRED_ISA)
        if self.isa == PAIRED_ISA and not (fits and arithmetic == "auto"):
            return CpuBackend(self.device, self.threads, "avx512_vnni")
        return self

    @property
    def arithmetic(self) -> str:
        if self._rounds_inputs:
            return "int8"
        return "bfloat16" if self.isa == PAIRED_ISA else "float32"

    def describe(self) -> str:
        return f"{self.isa}, {self.threads} thread{'s' * (self.threads > 1)}"

    def default_dtype(self, checkpoint: torch.dtype) -> torch.dtype:
        return checkpoint

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        return torch.float32

    def default_cache_dtype(self, weights: torch.dtype) -> torch.dtype:
        # Keys and values are made in float32, and float16 keeps three more of their bits.
        return torch.float16 if weights == torch.bfloat16 and self.isa != PAIRED_ISA else weights

    def pack_linear(
        self, weight: Tensor, bias: Tensor | None, gated: bool = False, experts: int = 1
    ) -> Linear:
        return self._packer.pack(weight, bias, gated, experts)

    def pack_quantised(
        self,
        matrix: Quantised,
        bias: Tensor | None,
        dtype: torch.dtype,
        gated: bool = False,
        experts: int = 1,
    ) -> Linear:
        if not self._rounds_inputs:
            matrix.refuse_rotated()
        return self._packer.pack_quantised(matrix, bias, gated, experts)

    def quantise(self, weight: Tensor, format: Format, group: int | None) -> Quantised:
        """Where inputs are rounded too, a rotation first evens out both them and the weights."""
        may_rotate = self._rounds_inputs and format == "int8"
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
        out = self._empty(rows, table.inputs) if add_to is None else add_to
        buffers = ints(ids, rows), floats(out, rows, table.inputs)
        self._run(jobs.EMBED, *jobs.matrix(table), *buffers, rows, add_to is not None, scale)
        return out

    def norm_qkv(self, hidden: Tensor, qkv: QKV, cache: KVCache, batch: Batch) -> Tensor:
        rows, heads = hidden.shape[0], cache.heads
        projected = self.project(self.add_norm(hidden, None, qkv.norm), qkv.linear)
        queries = self._empty(rows, heads.query * heads.size)
        self._run(
            jobs.ROPE_CACHE,
            *jobs.cache(cache),
            *jobs.norm(qkv.query_norm, heads.size),
            *jobs.norm(qkv.key_norm, heads.size),
            floats(projected, rows, (heads.query + 2 * heads.kv) * heads.size),
            0 if qkv.rope is None else floats(qkv.rope, qkv.rope.shape[0], heads.size),
            ints(batch.positions, rows),
            ints(batch.slots, rows),
            queries.data_ptr(),
            rows,
        )
        return queries

    def attention(
        self, queries: Tensor, cache: KVCache, batch: Batch, scale: float, window: int | None = None
    ) -> Tensor:
        sequences = batch.context_lens.shape[0]
        out = self._empty(*queries.shape)
        self._run(
            jobs.ATTENTION,
            *jobs.cache(cache),
            floats(queries, batch.positions.shape[0], cache.heads.query * cache.heads.size),
            ints(batch.query_starts, sequences + 1),
            ints(batch.context_lens, sequences),
            ints(batch.table_starts, sequences),
            ints(batch.block_ids, batch.block_ids.shape[0]),
            out.data_ptr(),
            sequences,
            min(window or NO_WINDOW, NO_WINDOW),
            scale,
        )
        return out

    def project(self, x: Tensor, linear: Linear, add_to: Tensor | None = None) -> Tensor:
        return self._matmul(x, linear, None, add_to)

    def project_activate(self, x: Tensor, linear: Linear, activation: Activation) -> Tensor:
        return self._matmul(x, linear, activation, None)

    def _matmul(
        self,
        x: Tensor,
        linear: Linear,
        activation: Activation | None,
        add_to: Tensor | None,
        starts: int = 0,
    ) -> Tensor:
        if linear.experts > 1 and not starts:
            raise ValueError("Experts' matrices need a router.")
        rows = x.shape[0]
        out = self._empty(rows, linear.outputs) if add_to is None else add_to
        buffers = floats(x, rows, linear.inputs), floats(out, rows, linear.outputs)
        finish = jobs.ACTIVATIONS[activation], add_to is not None
        integers = self._rounds_inputs and linear.packing and linear.packing.format != "fp8"
        kernel = jobs.INTEGER_MATMUL if integers else jobs.MATMUL
        self._run(kernel, *jobs.matrix(linear), *buffers, starts, rows, *finish)
        return out

    def add_norm(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        rows, width = hidden.shape
        out = self._empty(rows, width)
        buffers = floats(hidden, rows, width), floats(update, rows, width), out.data_ptr()
        self._run(jobs.ADD_NORM, *jobs.norm(norm, width), *buffers, rows, width)
        return out

    def add(self, hidden: Tensor, update: Tensor) -> None:
        buffers = floats(hidden, *update.shape), floats(update, *hidden.shape), 0
        self._run(jobs.ADD_NORM, *jobs.norm(None, 0), *buffers, *hidden.shape)

    def experts(
        self, x: Tensor, router: Router, first: Linear, second: Linear, activation: Activation
    ) -> Tensor:
        (rows, width), chosen = x.shape, router.chosen
        logits = self.project(x, router.linear)
        # All but the first of these hold int32. They are floats here, as a tape lends only those.
        tables = [*(self._empty(rows, chosen) for _ in range(3)), self._empty(1, first.experts + 1)]
        weights, places, sources, starts = (table.data_ptr() for table in tables)
        shape = *logits.shape, chosen, router.normalise, router.first, first.experts
        self._run(jobs.ROUTE, logits.data_ptr(), weights, places, sources, starts, *shape)
        by_expert = self._empty(rows * chosen, width)
        self._run(jobs.GATHER, x.data_ptr(), sources, by_expert.data_ptr(), *by_expert.shape)
        activated = self._matmul(by_expert, first, activation, None, starts)
        parts, out = self._matmul(activated, second, None, None, starts), self._empty(rows, width)
        buffers = floats(parts, rows * chosen, width), weights, places, out.data_ptr()
        self._run(jobs.COMBINE, *buffers, rows, chosen, width)
        return out

    def take_rows(self, x: Tensor, rows: list[int]) -> Tensor:
        if not 0 <= rows[0] <= rows[-1] < len(x):
            raise ValueError(f"There are only {len(x)} rows.")
        picks, out = array("i", rows), self._empty(len(rows), x.shape[1])
        if self._tape:
            self._tape.kept.append(picks)
        self._run(
            jobs.GATHER, floats(x, *x.shape), jobs.address_of(picks), out.data_ptr(), *out.shape
        )
        return out

    def log_softmax(self, logits: Tensor) -> Tensor:
        out = torch.empty_like(logits)
        self._run(jobs.LOG_SOFTMAX, floats(logits, *out.shape), 0, out.data_ptr(), *out.shape)
        return out

    def sample(self, logits: Tensor, draws: list[Draw]) -> list[int]:
        shape = len(draws), logits.shape[1]
        settings = array("f", [setting for draw in draws for setting in draw])
        tokens = array("i", [0] * len(draws))
        buffers = floats(logits, *shape), jobs.address_of(settings), jobs.address_of(tokens)
        self._run(jobs.SAMPLE, *buffers, *shape)
        return tokens.tolist()

    def stream(self, data: Tensor) -> int:
        """Read nearly all of a float32 buffer as fast as memory allows. Returns the bytes read."""
        sums = self._empty(4 * self.threads, 1)
        steps = len(data) // (len(sums) * self._lanes * jobs.PROBE_CHAINS)
        self._run(jobs.STREAM, floats(data, len(data)), sums.data_ptr(), len(sums), steps)
        return 4 * len(sums) * steps * self._lanes * jobs.PROBE_CHAINS

    def multiply(self, steps: int = 1 << 20) -> int:
        """Keep every multiplier busy for a few milliseconds. Returns the operations done."""
        sums = self._empty(4 * self.threads, 1)
        kernel = jobs.DOT if self._rounds_inputs else jobs.MULTIPLY
        self._run(kernel, 0, sums.data_ptr(), len(sums), steps)
        in_a_lane = {"float32": 1, "bfloat16": 2, "int8": 4}[self.arithmetic]
        return 2 * in_a_lane * len(sums) * steps * self._lanes * jobs.PROBE_CHAINS


def _replay(programs: list[Callable[[], None]], output: Tensor, kept: list[object]) -> Tensor:
    for program in programs:
        program()
    return output
