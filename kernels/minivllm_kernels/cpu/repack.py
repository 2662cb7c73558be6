"""Repacks matrices into the layouts of csrc/matmul.h and csrc/qweight.h, once, at load.

A panel is two halves of `lanes` outputs each, stored input by input, so that a matmul reads memory
sequentially. In a gated matrix the halves are matching outputs of gate and up.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from minivllm_kernels.interface import Linear, QuantState
from minivllm_kernels.memory import reserve
from minivllm_kernels.quantised import Quantised
from minivllm_kernels.shapes import BLOCK_ALIGNMENT, num_outputs, round_up

_ARENA_BYTES = 64 << 20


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
        if bias is not None:
            column = bias[:, None].to(torch.float32, copy=True)
            bias = self._split_into_panels(column, gated).contiguous()
        outputs = num_outputs(rows, gated, experts)
        return Linear(self._copy_to_arena(panels), bias, inputs, outputs, gated, experts=experts)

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

    def _split_into_panels(self, matrix: Tensor, gated: bool, experts: int = 1) -> Tensor:
        """[panel, half, lane, input], with zeros past each expert's last output."""
        if gated:
            gate_up = _pad_rows(matrix.unflatten(0, (experts, 2, -1)), self._lanes)
            return gate_up.unflatten(2, (-1, self._lanes)).transpose(1, 2).flatten(0, 1)
        padded = _pad_rows(matrix.unflatten(0, (experts, -1)), 2 * self._lanes)
        return padded.unflatten(1, (-1, 2, self._lanes)).flatten(0, 1)

    def _copy_to_arena(self, tensor: Tensor) -> Tensor:
        if tensor.nbytes > len(self._arena):
            self._arena = reserve(max(tensor.nbytes, _ARENA_BYTES), torch.device("cpu"))
        memory = self._arena[: tensor.nbytes]
        self._arena = self._arena[round_up(tensor.nbytes, BLOCK_ALIGNMENT) :]
        return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)


def _pad_rows(matrix: Tensor, multiple: int) -> Tensor:
    missing = -matrix.shape[-2] % multiple
    return F.pad(matrix, (0, 0, 0, missing)) if missing else matrix
