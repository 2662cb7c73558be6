"""Lays matrices out for csrc/matmul.h and csrc/qweight.h, once, at load.

A panel is two halves of `lanes` outputs each, stored input by input, so that a product reads
memory straight through. In a gated matrix the halves are matching outputs of gate and up.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from minivllm_kernels.interface import Linear, Packing
from minivllm_kernels.memory import reserve
from minivllm_kernels.quantised import Quantised
from minivllm_kernels.shapes import BLOCK_ALIGNMENT, round_up

_ARENA_BYTES = 64 << 20


class Packer:
    """Packs matrices end to end in large arenas, where huge pages can hold them."""

    def __init__(self, lanes: int, in_pairs: bool) -> None:
        self._lanes, self._in_pairs = lanes, in_pairs
        self._spare = torch.empty(0, dtype=torch.uint8)

    def pack(self, weight: Tensor, bias: Tensor | None, gated: bool, experts: int) -> Linear:
        rows, inputs = weight.shape
        halves = self._halves(weight, gated, experts)
        if weight.dtype != torch.bfloat16:
            panels = halves.permute(0, 3, 1, 2)
        elif self._in_pairs:
            even = F.pad(halves, (0, 1)) if inputs % 2 else halves
            panels = even.unflatten(3, (-1, 2)).permute(0, 3, 1, 2, 4)
        else:
            panels = halves.permute(0, 3, 2, 1)
        bias, outputs = self._bias(bias, gated), rows // experts >> gated
        return Linear(self._keep(panels), bias, inputs, outputs, gated, None, experts)

    def pack_quantised(
        self, matrix: Quantised, bias: Tensor | None, gated: bool, experts: int
    ) -> Linear:
        (rows, inputs), (qweight, group, order) = matrix.qweight.shape, matrix.in_groups()
        packing = Packing(
            matrix.format, group, qweight.shape[1], order, torch.float32, rotated=matrix.rotated
        )
        if matrix.format == "int4":
            low, high = qweight.unflatten(1, (-1, 2, 4)).unbind(2)
            qweight, group = (low | high << 4).flatten(1), group // 2
        words = qweight.contiguous().view(torch.int32).split(group // 4, dim=1)
        # A scale of 16 bits loses nothing to its zero point, and one of 32 keeps 16 digits of 24.
        headers = matrix.scales.view(torch.int32) & ~255 | matrix.zeros
        steps = [step for i, part in enumerate(words) for step in (headers[:, i : i + 1], part)]
        panels = self._halves(torch.cat(steps, dim=1), gated, experts).permute(0, 3, 1, 2)
        bias, outputs = self._bias(bias, gated), rows // experts >> gated
        return Linear(self._keep(panels), bias, inputs, outputs, gated, packing, experts)

    def _keep(self, panels: Tensor) -> Tensor:
        return self._take(panels.nbytes).view(panels.dtype).view(panels.shape).copy_(panels)

    def _bias(self, bias: Tensor | None, gated: bool) -> Tensor | None:
        if bias is None:
            return None
        return self._halves(bias[:, None].to(torch.float32, copy=True), gated).contiguous()

    def _halves(self, matrix: Tensor, gated: bool, experts: int = 1) -> Tensor:
        """[panel, half, lane, input], with zeros past each expert's last output."""
        if gated:
            both = _pad_rows(matrix.unflatten(0, (experts, 2, -1)), self._lanes)
            return both.unflatten(2, (-1, self._lanes)).transpose(1, 2).flatten(0, 1)
        padded = _pad_rows(matrix.unflatten(0, (experts, -1)), 2 * self._lanes)
        return padded.unflatten(1, (-1, 2, self._lanes)).flatten(0, 1)

    def _take(self, size: int) -> Tensor:
        if size > len(self._spare):
            self._spare = reserve(max(size, _ARENA_BYTES), torch.device("cpu"))
        taken, self._spare = self._spare[:size], self._spare[round_up(size, BLOCK_ALIGNMENT) :]
        return taken


def _pad_rows(matrix: Tensor, multiple: int) -> Tensor:
    missing = -matrix.shape[-2] % multiple
    return F.pad(matrix, (0, 0, 0, missing)) if missing else matrix
