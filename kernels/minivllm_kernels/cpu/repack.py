"""Repacks matrices into the layouts of matmul.h, qweight.h and ggml.h in csrc, once, at load.

A panel is two halves of `lanes` outputs each, stored input by input, so that a matmul reads memory
sequentially. In a gated matrix the halves are matching outputs of gate and up.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from minivllm_kernels.ggml import BLOCK_TYPES, BlockMatrix
from minivllm_kernels.memory import reserve
from minivllm_kernels.operands import Linear, Lora, LoraModule, QuantState
from minivllm_kernels.quantised import Quantised
from minivllm_kernels.shapes import BLOCK_ALIGNMENT, num_outputs, round_up

_ARENA_BYTES = 64 << 20
_CHUNK_ENTRIES = 1 << 20  # So many weights are unpacked at once, and stay in the cache.
_INT16_LENGTH = 46000  # See matmul_int16.h.


class Repacker:
    """Lays matrices end to end in large arenas, which the system can back with huge pages."""

    def __init__(self, lanes: int, has_bf16_dot: bool) -> None:
        self._lanes = lanes
        self._has_bf16_dot = has_bf16_dot
        self._arena = torch.empty(0, dtype=torch.uint8)  # What is left of the current one.

    def pack(self, weight: Tensor, bias: Tensor | None, gated: bool, experts: int) -> Linear:
        rows, inputs = weight.shape
        panels = self._split_into_panels(weight, gated, experts)
        if weight.dtype != torch.bfloat16:
            panels = panels.permute(0, 3, 1, 2)  # [panel, input, half, lane]
        elif self._has_bf16_dot:
            even = F.pad(panels, (0, 1)) if inputs % 2 else panels
            pairs = even.unflatten(3, (-1, 2))
            panels = pairs.permute(0, 3, 1, 2, 4)  # [panel, pair, half, lane, 2]
        else:
            panels = panels.permute(0, 3, 2, 1)  # [panel, input, lane, half]
        bias = self._pack_bias(bias, gated, experts)
        outputs = num_outputs(rows, gated, experts)
        return Linear(self._copy_to_arena(panels), bias, inputs, outputs, gated, experts=experts)

    def pack_int16(self, weight: Tensor, bias: Tensor | None, gated: bool, experts: int) -> Linear:
        inputs = weight.shape[1]
        weight = F.pad(weight.float(), (0, inputs % 2))
        for_largest = weight.abs().amax(1, keepdim=True).clamp(min=1e-30) / 32767
        scales = for_largest.maximum(weight.norm(dim=1, keepdim=True) / _INT16_LENGTH)
        pairs = (weight / scales).round().to(torch.int16).contiguous().view(torch.int32)
        linear = self.pack(torch.cat([scales.view(torch.int32), pairs], 1), bias, gated, experts)
        return replace(linear, weight=linear.weight.view(torch.int16), inputs=inputs)

    def pack_lora(
        self, earlier: Lora | None, adapter: int, modules: Sequence[LoraModule], dtype: torch.dtype
    ) -> Lora:
        """The table has a `struct lora_module` in each row."""
        # A decode step waits for these bytes, and float16 keeps three more bits than bfloat16.
        dtype = dtype if dtype == torch.float32 else torch.float16
        weights = list(earlier.weights) if earlier else []
        rows = earlier.table.tolist() if earlier else []
        for one in modules:
            a = self._pack_lora_a(one.a.to(dtype))
            b = self.pack(one.b.to(dtype), None, gated=False, experts=1).weight
            weights += [a, b]
            sizes = len(one.a), one.first_output, len(one.b)
            rows.append([a.data_ptr(), b.data_ptr(), adapter, *sizes])
        return Lora(tuple(weights), torch.tensor(rows, dtype=torch.int64))

    def _pack_lora_a(self, a: Tensor) -> Tensor:
        """As lora.h reads it."""
        rank, inputs = a.shape
        padded = F.pad(a, (0, inputs % 2, 0, -rank % self._lanes))
        return self._copy_to_arena(padded.unflatten(0, (-1, self._lanes)).transpose(1, 2))

    def pack_quantised(
        self, matrix: Quantised, bias: Tensor | None, gated: bool, experts: int
    ) -> Linear:
        """Turns each row into int32 words, and packs those as a plain matrix's inputs are."""
        qweight, group_size, perm = matrix.sort_by_group()
        quant = QuantState(
            matrix.format, group_size, qweight.shape[1], perm, torch.float32, rotated=matrix.rotated
        )
        words_per_group = group_size // (8 if matrix.format == "int4" else 4)
        if matrix.format == "int4":
            low, high = qweight.unflatten(1, (-1, 2, 4)).unbind(2)
            qweight = (low | (high << 4)).flatten(1)
        groups = qweight.contiguous().view(torch.int32).split(words_per_group, dim=1)
        # The zero point replaces a scale's lowest byte. A scale that came from 16 bits loses
        # nothing, and one from float32 keeps 16 of its 24 significant bits.
        headers = (matrix.scales.view(torch.int32) & ~255) | matrix.zeros
        words = []
        for index, group in enumerate(groups):
            words += [headers[:, index : index + 1], group]
        linear = self.pack(torch.cat(words, dim=1), bias, gated, experts)
        return replace(linear, inputs=len(matrix.g_idx), packing=quant)

    def pack_blocks(
        self, matrix: BlockMatrix, bias: Tensor | None, gated: bool, experts: int
    ) -> Linear:
        numbers = torch.arange(len(matrix.data))[:, None]
        # Padding repeats the first row. Its outputs are never stored.
        panel_rows = self._split_into_panels(numbers, gated, experts).flatten(1)
        step = max(1, _CHUNK_ENTRIES // (2 * self._lanes * matrix.inputs))
        weight = None
        for start in range(0, len(panel_rows), step):
            rows = panel_rows[start : start + step]
            chunk = replace(matrix, data=matrix.data.index_select(0, rows.flatten()))
            fields = [_side_by_side(field, rows.shape) for field in _block_fields(chunk)]
            panels = torch.cat(fields, dim=2).flatten(1)
            if weight is None:
                weight = self._allocate(len(panel_rows) * panels.shape[1])
            weight.view(len(panel_rows), -1)[start : start + step] = panels
        assert weight is not None
        group_size = BLOCK_TYPES[matrix.type].group_size
        quant = QuantState(matrix.type, group_size, matrix.inputs, matrix.perm, torch.float32)
        bias = self._pack_bias(bias, gated, experts)
        outputs = num_outputs(len(matrix.data), gated, experts)
        return Linear(weight, bias, matrix.inputs, outputs, gated, quant, experts)

    def _pack_bias(self, bias: Tensor | None, gated: bool, experts: int) -> Tensor | None:
        if bias is None:
            return None
        column = bias[:, None].to(torch.float32, copy=True)
        return self._split_into_panels(column, gated, experts).contiguous()

    def _split_into_panels(self, matrix: Tensor, gated: bool, experts: int = 1) -> Tensor:
        """[panel, half, lane, input], with zeros past each expert's last output."""
        if gated:
            gate_up = _pad_rows(matrix.unflatten(0, (experts, 2, -1)), self._lanes)
            return gate_up.unflatten(2, (-1, self._lanes)).transpose(1, 2).flatten(0, 1)
        padded = _pad_rows(matrix.unflatten(0, (experts, -1)), 2 * self._lanes)
        return padded.unflatten(1, (-1, 2, self._lanes)).flatten(0, 1)

    def _copy_to_arena(self, tensor: Tensor) -> Tensor:
        return self._allocate(tensor.nbytes).view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def _allocate(self, nbytes: int) -> Tensor:
        if nbytes > len(self._arena):
            self._arena = reserve(max(nbytes, _ARENA_BYTES), torch.device("cpu"))
        memory = self._arena[:nbytes]
        self._arena = self._arena[round_up(nbytes, BLOCK_ALIGNMENT) :]
        return memory


def _block_fields(matrix: BlockMatrix) -> list[Tensor]:
    """The fields of ggml.h, in order. Each is [output, block, item]."""
    block = BLOCK_TYPES[matrix.type]
    codes, *header = matrix.fields()
    words = codes.view(torch.int32).unflatten(2, (-1, block.group_size // 4))
    if block.bits < 8:
        low = words & 0x0F0F0F0F if block.bits > 4 else words
        steps = [low[..., 0::2] | (low[..., 1::2] << 4)]
        if block.bits > 4:
            shifts = torch.arange(0, 8, block.bits - 4, dtype=torch.int32)
            high = ((words ^ low) >> 4) << shifts
            steps.append(high.sum(-1, keepdim=True, dtype=torch.int32))
        words = torch.cat(steps, dim=-1)
    return [field for field in header if field is not None] + [words.flatten(2)]


def _side_by_side(field: Tensor, panels: torch.Size) -> Tensor:
    """[output, block, item] -> [panel, block, the bytes of [item, output]]"""
    by_panel = field.unflatten(0, panels).permute(0, 2, 3, 1).contiguous()
    return by_panel.view(torch.uint8).flatten(2)


def _pad_rows(matrix: Tensor, multiple: int) -> Tensor:
    missing = -matrix.shape[-2] % multiple
    return F.pad(matrix, (0, 0, 0, missing)) if missing else matrix
