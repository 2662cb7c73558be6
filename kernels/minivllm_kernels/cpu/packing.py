"""Lays matrices out for csrc/matmul.h, once, at load.

A panel is two halves of `lanes` outputs each, stored input by input, so that a product reads
memory straight through. In a gated matrix the halves are matching outputs of gate and up.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from minivllm_kernels.interface import Linear
from minivllm_kernels.memory import reserve
from minivllm_kernels.shapes import BLOCK_ALIGNMENT, round_up

_ARENA_BYTES = 64 << 20


class Packer:
    """Packs matrices end to end in large arenas, where huge pages can hold them."""

    def __init__(self, lanes: int, in_pairs: bool) -> None:
        self._lanes, self._in_pairs = lanes, in_pairs
        self._spare = torch.empty(0, dtype=torch.uint8)

    def pack(self, weight: Tensor, bias: Tensor | None, gated: bool) -> Linear:
        rows, inputs = weight.shape
        halves = self._halves(weight, gated)
        if weight.dtype != torch.bfloat16:
            panels = halves.permute(0, 3, 1, 2)
        elif self._in_pairs:
            even = F.pad(halves, (0, 1)) if inputs % 2 else halves
            panels = even.unflatten(3, (-1, 2)).permute(0, 3, 1, 2, 4)
        else:
            panels = halves.permute(0, 3, 2, 1)
        packed = self._take(panels.nbytes).view(weight.dtype).view(panels.shape).copy_(panels)
        if bias is not None:
            bias = self._halves(bias[:, None].to(torch.float32, copy=True), gated).contiguous()
        return Linear(packed, bias, inputs, rows // 2 if gated else rows, gated)

    def _halves(self, matrix: Tensor, gated: bool) -> Tensor:
        """[panel, half, lane, input], with zeros past the last output."""
        if gated:
            both = _pad_rows(matrix.unflatten(0, (2, -1)), self._lanes)
            return both.unflatten(1, (-1, self._lanes)).transpose(0, 1)
        return _pad_rows(matrix, 2 * self._lanes).unflatten(0, (-1, 2, self._lanes))

    def _take(self, size: int) -> Tensor:
        if size > len(self._spare):
            self._spare = reserve(max(size, _ARENA_BYTES), torch.device("cpu"))
        taken, self._spare = self._spare[:size], self._spare[round_up(size, BLOCK_ALIGNMENT) :]
        return taken


def _pad_rows(matrix: Tensor, multiple: int) -> Tensor:
    missing = -matrix.shape[-2] % multiple
    return F.pad(matrix, (0, 0, 0, missing)) if missing else matrix
