"""The operations on Triton kernels. Large products, embedding and sampling stay with torch."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from minivllm_kernels.gpu.attention import attention_kernel, merge_kernel
from minivllm_kernels.gpu.pointwise import activate_kernel, add_norm_kernel
from minivllm_kernels.gpu.product import product_kernel
from minivllm_kernels.gpu.qkv import qkv_kernel
from minivllm_kernels.interface import QKV, Activation, Batch, Capabilities, KVCache, Linear, Norm
from minivllm_kernels.quantised import FP8, run_of
from minivllm_kernels.reference import ReferenceBackend, in_columns
from minivllm_kernels.shapes import NO_WINDOW, ceil_div

MIN_DOT = 16  # The shortest side that tl.dot takes.
FUSED_QKV_TOKENS = 16  # Past this many, the vendor's matrix product is faster.
MAX_SPLITS = 32
BUSY_PROGRAMS = 512  # Enough to fill a large card; fewer, and contexts are split.


class TritonBackend(ReferenceBackend):
    name = "triton"

    def __init__(self, device: torch.device, threads: int) -> None:
        super().__init__(device, threads)
        self.capabilities = Capabilities(graphs="cuda" if device.type == "cuda" else None)

    @cached_property
    def arch(self) -> int | str | None:
        """An NVIDIA card's compute capability, such as 90."""
        if self.device.type != "cuda" or torch.version.hip:
            return None
        major, minor = torch.cuda.get_device_capability(self.device)
        return 10 * major + minor

    def describe(self) -> str:
        return super().describe() if self.device.type == "cuda" else "interpreted"

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        """Every launch passes here, so that a subclass can compile or time it instead."""
        kernel[grid](*arguments, **constants, enable_fp_fusion=True)

    def project(self, x: Tensor, linear: Linear, add_to: Tensor | None = None) -> Tensor:
        if linear.packing:
            return self._product(x, linear, None, add_to)
        if add_to is not None and linear.bias is None:
            return add_to.addmm_(x, linear.weight.T)
        return super().project(x, linear, add_to)

    def project_grouped(self, x: Tensor, linear: Linear, starts: Tensor) -> Tensor:
        return self._product(x, linear, starts, None)

    def _product(
        self, x: Tensor, linear: Linear, starts: Tensor | None, add_to: Tensor | None
    ) -> Tensor:
        x, packing = in_columns(x, linear), linear.packing
        tokens, outputs = len(x), len(linear.weight) // linear.experts
        out = x.new_empty(tokens, outputs) if add_to is None else add_to
        # Few tokens get narrow tiles: more programs keep more loads in flight.
        rows, columns = (MIN_DOT, 32) if tokens <= MIN_DOT * linear.experts else (64, 64)
        runs = ceil_div(tokens, rows) if starts is None else tokens // rows + linear.experts
        scaling = (packing.scales, packing.zeros) if packing else (None, None)
        self.launch(
            product_kernel,
            (runs, ceil_div(outputs, columns)),
            *(x, linear.weight, *scaling, linear.bias, starts, out, tokens),
            FORMAT=packing and packing.format,
            WIDTH=x.shape[1],
            OUTPUTS=outputs,
            EXPERTS=linear.experts,
            GROUP=packing and packing.group,
            RUN=run_of(packing.group) if packing else 128 // x.itemsize,
            ADD=add_to is not None,
            TOKENS=rows,
            OUTPUT_TILE=columns,
        )
        return out

    def add_norm(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        tokens, width = hidden.shape
        out = torch.empty_like(hidden)
        block = next_power_of_2(width)
        self.launch(
            add_norm_kernel,
            (tokens,),
            *(hidden, update, norm.weight, norm.bias, out, norm.eps),
            WIDTH=width,
            BLOCK=block,
            num_warps=8 if block >= 2048 else 4,
        )
        return out

    def activate(self, projected: Tensor, linear: Linear, activation: Activation) -> Tensor:
        out = projected.new_empty(len(projected), linear.outputs)
        block = 1024
        self.launch(
            activate_kernel,
            (len(out), ceil_div(linear.outputs, block)),
            *(projected, out),
            WIDTH=linear.outputs,
            GATED=linear.gated,
            ACTIVATION=activation,
            BLOCK=block,
        )
        return out

    def norm_qkv(self, hidden: Tensor, qkv: QKV, cache: KVCache, batch: Batch) -> Tensor:
        tokens, heads = hidden.shape[0], cache.heads
        pairs = max(MIN_DOT // 2, next_power_of_2(heads.size // 2))
        inputs: tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]
        if tokens <= FUSED_QKV_TOKENS and not qkv.linear.packing:
            inputs = hidden, qkv.norm.weight, qkv.norm.bias, qkv.linear.weight, qkv.linear.bias
            if qkv.query_norm is None and cache.blocks.itemsize > 1:
                pairs = min(pairs, 16)  # More programs, to keep more loads in flight.
        else:
            projected = self.project(self.add_norm(hidden, None, qkv.norm), qkv.linear)
            inputs = projected, None, None, None, None
        queries = hidden.new_empty(tokens, heads.query * heads.size)
        self.launch(
            qkv_kernel,
            (
                ceil_div(tokens, MIN_DOT),
                heads.query + 2 * heads.kv,
                ceil_div(heads.size, 2 * pairs),
            ),
            *inputs,
            *(norm.weight if norm else None for norm in (qkv.query_norm, qkv.key_norm)),
            *(qkv.rope, batch.positions, batch.slots, queries, *_pool(cache), tokens, qkv.norm.eps),
            **_cache_layout(cache),
            WIDTH=inputs[0].shape[1],
            QUERY_HEADS=heads.query,
            TOKENS=MIN_DOT,
            PAIRS=pairs,
            DEPTH=min(256, 8192 // (pairs * hidden.itemsize)),
        )
        return queries

    def attention(
        self, queries: Tensor, cache: KVCache, batch: Batch, scale: float, window: int | None = None
    ) -> Tensor:
        heads, single, sequences = cache.heads, batch.num_single, batch.context_lens.shape[0]
        out = torch.empty_like(queries)
        features = max(MIN_DOT, next_power_of_2(heads.size))
        group_rows = max(MIN_DOT, next_power_of_2(heads.group))
        # Tiles shrink as their entries widen, to stay within shared memory.
        row_bytes = features * max(queries.itemsize, cache.blocks.itemsize)
        keys = max(MIN_DOT, min(64, 16384 // row_bytes))

        def attend(grid: tuple[int, int], *arguments: Tensor | int | None, **tile: int) -> None:
            self.launch(
                attention_kernel,
                grid,
                *(queries, *_pool(cache), batch.query_starts, batch.context_lens),
                *(batch.table_starts, batch.block_ids, *arguments, scale * math.log2(math.e)),
                min(window or NO_WINDOW, NO_WINDOW),
                **_cache_layout(cache),
                GROUP=heads.group,
                FEATURES=features,
                **tile,
            )

        if single:
            programs = single * heads.kv
            splits = min(MAX_SPLITS, BUSY_PROGRAMS // programs)
            tile = {"SINGLE": True, "TOKENS": 1, "ROWS": group_rows, "KEYS": keys}
            if splits > 1:
                logs = queries.new_empty((single * heads.query, splits), dtype=torch.float32)
                parts = logs.new_empty((*logs.shape, heads.size))
                attend((programs, splits), parts, logs, 0, single, **tile)
                self.launch(
                    merge_kernel,
                    (len(logs),),
                    *(parts, logs, out, splits),
                    SIZE=heads.size,
                    SPLITS=MAX_SPLITS,
                    FEATURES=features,
                )
            else:
                attend((programs, 1), out, None, 0, single, **tile)
        if single < sequences:
            rows = max(group_rows, keys)
            tokens = rows // heads.group
            runs = (queries.shape[0] - single) // tokens + sequences - single
            tile = {"SINGLE": False, "TOKENS": tokens, "ROWS": rows, "KEYS": keys}
            # These keep it from spilling, as `minivllm build` shows.
            if self.arch == 80 and features > 64:
                tile["KEYS"] = max(MIN_DOT, keys // 2)
            elif self.arch == 100:
                tile["maxnreg"] = 255
            attend((runs * heads.kv, 1), out, None, single, sequences, **tile)
        return out


def _pool(cache: KVCache) -> tuple[Tensor, Tensor | None]:
    """Its entries, and its scales if it has them."""
    if cache.blocks.itemsize > 1:
        return cache.blocks, None
    return cache.blocks.view(torch.uint8), cache.blocks.view(torch.float32)


def _cache_layout(cache: KVCache) -> dict[str, int]:
    return {
        "KV_HEADS": cache.heads.kv,
        "SIZE": cache.heads.size,
        "BLOCK_SIZE": cache.block_size,
        "BLOCK_STRIDE": cache.blocks.stride(0),
        "SCALES_BYTES": cache.heads.scales_bytes(cache.block_size, cache.blocks.itemsize),
        "FLOAT8": cache.blocks.dtype == FP8,
    }
