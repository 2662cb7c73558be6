"""The operations on Triton kernels. Plain matmuls, gates, routing and sampling stay with torch."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from minivllm_kernels.ggml import BLOCK_TYPES
from minivllm_kernels.gpu.attention import attention_kernel, merge_kernel
from minivllm_kernels.gpu.matmul import matmul_kernel
from minivllm_kernels.gpu.pointwise import activate_kernel, add_norm_kernel
from minivllm_kernels.gpu.qkv import qkv_kernel
from minivllm_kernels.gpu.recurrent import causal_conv_kernel, gated_delta_rule_kernel
from minivllm_kernels.gpu.rope import rope_cache_kernel
from minivllm_kernels.interface import Capabilities
from minivllm_kernels.operands import QKV, Batch, Conv, DeltaRule, KVCache, Linear, Norm, StateCache
from minivllm_kernels.quantised import FP8, block_k
from minivllm_kernels.reference import ReferenceBackend, permute_inputs
from minivllm_kernels.shapes import NO_WINDOW, Activation, Heads, ceil_div

Grid = tuple[int, ...]

MIN_DOT = 16  # The shortest side that tl.dot takes.
MAX_FUSED_QKV_TOKENS = 16  # With more tokens, the vendor's matmul is faster than the fused kernel.
MAX_SPLITS = 32
STATE_TILE = 2048  # The floats of a delta rule's state that one program keeps in registers.
TARGET_PROGRAMS = 512  # Decode splits contexts until it has this many, which fill a large GPU.


class TritonBackend(ReferenceBackend):
    name = "triton"

    def __init__(self, device: torch.device, threads: int) -> None:
        super().__init__(device, threads)
        self.capabilities = Capabilities(graphs="cuda" if device.type == "cuda" else None)

    @cached_property
    def arch(self) -> int | str | None:
        """An NVIDIA GPU's compute capability, such as 90."""
        if self.device.type != "cuda" or torch.version.hip:
            return None
        major, minor = torch.cuda.get_device_capability(self.device)
        return 10 * major + minor

    def describe(self) -> str:
        return super().describe() if self.device.type == "cuda" else "interpreted"

    def launch(self, kernel: Any, grid: Grid, args: tuple[Any, ...], **constants: Any) -> None:
        """Every launch passes here, so that a subclass can compile the kernel instead."""
        kernel[grid](*args, **constants, enable_fp_fusion=True)

    def project(self, x: Tensor, linear: Linear, add_to: Tensor | None = None) -> Tensor:
        if linear.parts:
            return super().project(x, linear, add_to)
        if linear.packing:
            return self._matmul(x, linear, starts=None, add_to=add_to)
        if add_to is not None and linear.bias is None:
            return add_to.addmm_(x, linear.weight.T)
        return super().project(x, linear, add_to)

    def grouped_matmul(self, x: Tensor, linear: Linear, starts: Tensor) -> Tensor:
        if linear.parts:
            return super().grouped_matmul(x, linear, starts)
        return self._matmul(x, linear, starts, add_to=None)

    def _matmul(
        self, x: Tensor, linear: Linear, starts: Tensor | None, add_to: Tensor | None
    ) -> Tensor:
        x = permute_inputs(x, linear)
        tokens, width = x.shape
        outputs = len(linear.weight) // linear.experts
        out = x.new_empty(tokens, outputs) if add_to is None else add_to
        # Few tokens get narrow tiles: more programs keep more loads in flight.
        tile_m, tile_n = (MIN_DOT, 32) if tokens <= MIN_DOT * linear.experts else (64, 64)
        m_tiles = ceil_div(tokens, tile_m) if starts is None else tokens // tile_m + linear.experts
        quant = linear.packing
        scales, zeros = (quant.scales, quant.zeros) if quant else (None, None)
        block = BLOCK_TYPES.get(quant.format) if quant else None
        run = block_k(quant.group_size) if quant else 128 // x.itemsize
        self.launch(
            matmul_kernel,
            grid=(m_tiles, ceil_div(outputs, tile_n)),
            args=(x, linear.weight, scales, zeros, linear.bias, starts, out, tokens),
            FORMAT=quant.format if quant else None,
            WIDTH=width,
            OUTPUTS=outputs,
            EXPERTS=linear.experts,
            GROUP=quant.group_size if quant else None,
            BLOCK_BYTES=block.nbytes if block else None,
            RUN=32 if block else run,
            ADD=add_to is not None,
            TOKENS=tile_m,
            OUTPUT_TILE=tile_n,
        )
        return out

    def add_norm(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        tokens, width = hidden.shape
        out = torch.empty_like(hidden)
        block = next_power_of_2(width)
        args = (hidden, update, norm.weight, norm.bias, out, norm.eps)
        num_warps = 8 if block >= 2048 else 4
        self.launch(add_norm_kernel, (tokens,), args, WIDTH=width, BLOCK=block, num_warps=num_warps)
        return out

    def activate(self, projected: Tensor, linear: Linear, activation: Activation) -> Tensor:
        out = projected.new_empty(len(projected), linear.outputs)
        block = 1024
        self.launch(
            activate_kernel,
            grid=(len(out), ceil_div(linear.outputs, block)),
            args=(projected, out),
            WIDTH=linear.outputs,
            GATED=linear.gated,
            ACTIVATION=activation,
            BLOCK=block,
        )
        return out

    def norm_qkv(self, hidden: Tensor, qkv: QKV, cache: KVCache, batch: Batch) -> Tensor:
        tokens = hidden.shape[0]
        heads = cache.heads
        if qkv.norm is None or not _suits_qkv_kernel(qkv, heads):
            normed = self.add_norm(hidden, None, qkv.norm) if qkv.norm else hidden
            projected = self.project(normed, qkv.linear)
            return self.rope_cache(*qkv.split(projected, heads), qkv, cache, batch)
        pairs = max(MIN_DOT // 2, next_power_of_2(heads.size // 2))
        weights: tuple[Tensor | None, ...]
        if tokens <= MAX_FUSED_QKV_TOKENS and qkv.linear.is_plain:
            source = hidden
            weights = (qkv.norm.weight, qkv.norm.bias, qkv.linear.weight, qkv.linear.bias)
            if qkv.query_norm is None and not cache.is_quantised:
                pairs = min(pairs, 16)  # More programs keep more loads in flight.
        else:  # The kernel only applies RoPE and writes the cache.
            source = self.project(self.add_norm(hidden, None, qkv.norm), qkv.linear)
            weights = (None, None, None, None)
        queries = hidden.new_empty(tokens, heads.query * heads.size)
        num_heads = heads.query + 2 * heads.kv
        self.launch(
            qkv_kernel,
            grid=(ceil_div(tokens, MIN_DOT), num_heads, ceil_div(heads.size, 2 * pairs)),
            args=(
                source,
                *weights,
                qkv.query_norm.weight if qkv.query_norm else None,
                qkv.key_norm.weight if qkv.key_norm else None,
                qkv.rope,
                batch.positions,
                batch.slots,
                queries,
                *_entries_and_scales(cache),
                tokens,
                qkv.norm.eps,
            ),
            **_cache_layout(cache),
            WIDTH=source.shape[1],
            QUERY_HEADS=heads.query,
            TOKENS=MIN_DOT,
            PAIRS=pairs,
            DEPTH=min(256, 8192 // (pairs * hidden.itemsize)),
        )
        return queries

    def rope_cache(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        qkv: QKV,
        cache: KVCache,
        batch: Batch,
    ) -> Tensor:
        """One launch for each of the three."""
        size = cache.heads.size
        features = next_power_of_2(size)

        def rotate(
            x: Tensor, norm: Norm | None, rope: Tensor | None, *target: Tensor | None, plane: int
        ) -> None:
            tokens, num_heads, _ = x.shape
            weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
            norm_width = len(norm.weight) if norm else 0
            rope_width = 0 if rope is None else rope.shape[1]
            rows = next_power_of_2(num_heads)
            if norm_width <= size:
                rows = min(rows, ceil_div(1024, features))
            self.launch(
                rope_cache_kernel,
                grid=(tokens, ceil_div(num_heads, rows)),
                args=(x, weight, rope, batch.positions, *target, eps),
                **_cache_layout(cache),
                TOKEN_STRIDE=x.stride(0),
                HEAD_STRIDE=x.stride(1),
                HEADS=num_heads,
                NORM_WIDTH=norm_width,
                ROPE_START=size - rope_width if cache.heads.is_latent else 0,
                ROPE_WIDTH=rope_width,
                INTERLEAVED=qkv.interleaved,
                PLANE=plane,
                ROWS=rows,
                FEATURES=features,
                num_warps=8 if rows * features >= 2048 else 4,
            )

        out = queries.new_empty(len(queries), cache.heads.query * size)
        rotate(queries, qkv.query_norm, qkv.rope, qkv.query_scales, None, out, None, plane=0)
        to_cache = None, batch.slots, *_entries_and_scales(cache)
        if keys is not None:
            rotate(keys, qkv.key_norm, qkv.rope, *to_cache, plane=0)
        if values is not None:
            rotate(values, qkv.value_norm, None, *to_cache, plane=1)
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
        """One launch for the leading sequences that decode, and one for those that prefill."""
        heads = cache.heads
        decodes = range(batch.num_single)
        prefills = range(batch.num_single, batch.context_lens.shape[0])
        out = torch.empty_like(queries)
        features, tail = max(MIN_DOT, next_power_of_2(heads.size)), 0
        if heads.is_latent and MIN_DOT < heads.size < features:
            features //= 2
            tail = max(MIN_DOT, next_power_of_2(heads.size - features))
        # Tiles shrink as their entries widen, to stay within shared memory.
        row_bytes = features * max(queries.itemsize, cache.blocks.itemsize)
        keys = max(MIN_DOT, min(64, 16384 // row_bytes))
        own_heads = min(heads.group, keys)  # A larger group is sliced among programs.
        slices = ceil_div(heads.group, own_heads)
        group_rows = max(MIN_DOT, next_power_of_2(own_heads))
        shape = _cache_layout(cache) | {"GROUP": heads.group, "LATENT": heads.is_latent}
        shape |= {"HEADS": own_heads, "FEATURES": features, "TAIL": tail, "CAUSAL": batch.causal}

        def attend(grid: Grid, seqs: range, out: Tensor, lse: Tensor | None, **tile: int) -> None:
            args = (
                queries,
                *_entries_and_scales(cache),
                batch.query_starts,
                batch.context_lens,
                batch.table_starts,
                batch.block_ids,
                sinks,
                out,
                lse,
                seqs.start,
                seqs.stop,
                scale * math.log2(math.e),
                min(window or NO_WINDOW, NO_WINDOW),
            )
            self.launch(attention_kernel, (*grid, slices), args, **shape, **tile)

        if decodes:
            programs = len(decodes) * heads.kv
            splits = min(MAX_SPLITS, TARGET_PROGRAMS // (programs * slices))
            tile = {"SINGLE": True, "TOKENS": 1, "ROWS": group_rows, "KEYS": keys}
            if splits > 1:
                lse = queries.new_empty((len(decodes) * heads.query, splits), dtype=torch.float32)
                partials = lse.new_empty((*lse.shape, heads.size))
                attend((programs, splits), decodes, partials, lse, **tile)
                columns = min(features, 128)
                self.launch(
                    merge_kernel,
                    grid=(len(lse), ceil_div(heads.size, columns)),
                    args=(partials, lse, out, splits),
                    SIZE=heads.size,
                    SPLITS=MAX_SPLITS,
                    FEATURES=columns,
                )
            else:
                attend((programs, 1), decodes, out, lse=None, **tile)
        if prefills:
            tokens = keys // own_heads
            query_blocks = (queries.shape[0] - len(decodes)) // tokens + len(prefills)
            tile = {"SINGLE": False, "TOKENS": tokens, "ROWS": keys, "KEYS": keys}
            # These two settings avoid register spills, as `minivllm build` shows.
            if self.arch == 80 and features > 64:
                tile["KEYS"] = max(MIN_DOT, keys // 2)
            elif self.arch == 100:
                tile["maxnreg"] = 255
            attend((query_blocks * heads.kv, 1), prefills, out, lse=None, **tile)
        return out

    def causal_conv(self, x: Tensor, conv: Conv, cache: StateCache, batch: Batch) -> Tensor:
        taps, channels = conv.weight.shape
        out = x.new_empty(x.shape)
        columns = 256
        self.launch(
            causal_conv_kernel,
            grid=(len(batch.context_lens), ceil_div(channels, columns)),
            args=(x, conv.weight, conv.bias, out, *_states(cache, batch)),
            PAGE=cache.pages.shape[1],
            PAGE_STRIDE=cache.pages.stride(0),
            X_STRIDE=x.stride(0),
            TAPS=taps,
            CHANNELS=channels,
            ACTIVATION=conv.activation,
            ROWS=next_power_of_2(taps),
            COLUMNS=columns,
        )
        return out

    def gated_delta_rule(
        self, qkv: Tensor, gates: Tensor, rule: DeltaRule, cache: StateCache, batch: Batch
    ) -> Tensor:
        shape = rule.shape
        out = qkv.new_empty(len(qkv), shape.value_width)
        rows = next_power_of_2(shape.key_size)
        columns = min(next_power_of_2(shape.value_size), ceil_div(STATE_TILE, rows))
        self.launch(
            gated_delta_rule_kernel,
            grid=(len(batch.context_lens), shape.value_heads, ceil_div(shape.value_size, columns)),
            args=(qkv, gates, rule.rates, rule.biases, out, *_states(cache, batch)),
            PAGE=cache.pages.shape[1],
            PAGE_STRIDE=cache.pages.stride(0),
            STATE_OFFSET=rule.state_offset,
            KEY_HEADS=shape.key_heads,
            VALUE_HEADS=shape.value_heads,
            KEY_SIZE=shape.key_size,
            VALUE_SIZE=shape.value_size,
            ROWS=rows,
            COLUMNS=columns,
        )
        return out


def _suits_qkv_kernel(qkv: QKV, heads: Heads) -> bool:
    """It needs queries, keys and values, whose norms and RoPE take whole heads or are absent."""
    norm_widths = {len(norm.weight) if norm else 0 for norm in (qkv.query_norm, qkv.key_norm)}
    return (
        qkv.linear.outputs == (heads.query + 2 * heads.kv) * heads.size
        and norm_widths in ({0}, {heads.size})
        and (qkv.rope is None or qkv.rope.shape[1] == heads.size)
        and not (qkv.interleaved or qkv.value_norm or qkv.has_gates)
        and qkv.query_scales is None
    )


def _states(cache: StateCache, batch: Batch) -> tuple[Tensor | int, ...]:
    sequences = batch.query_starts, batch.context_lens, batch.table_starts
    return cache.pages, cache.first_page, *sequences, batch.slots, batch.block_ids


def _entries_and_scales(cache: KVCache) -> tuple[Tensor, Tensor | None]:
    if cache.is_quantised:
        return cache.blocks.view(torch.uint8), cache.blocks.view(torch.float32)
    return cache.blocks, None


def _cache_layout(cache: KVCache) -> dict[str, int]:
    return {
        "KV_HEADS": cache.heads.kv,
        "SIZE": cache.heads.size,
        "BLOCK_SIZE": cache.block_size,
        "BLOCK_STRIDE": cache.blocks.stride(0),
        "SCALES_BYTES": cache.heads.scales_bytes(cache.block_size, cache.blocks.itemsize),
        "FLOAT8": cache.blocks.dtype == FP8,
    }
