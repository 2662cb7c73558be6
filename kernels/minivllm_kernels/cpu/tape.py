"""A step's kernel calls, recorded so that one call to C runs them all."""

from __future__ import annotations

import weakref
from collections import defaultdict

import torch
from torch import Tensor


class Tape:
    """Recorded jobs hold raw addresses, so activations come from buffers that are never freed.

    A buffer is lent again once its last tensor has gone, in this recording or a later one. So an
    output lasts only until the next replay.
    """

    def __init__(self) -> None:
        self.jobs: list[bytes] = []
        self.kept: list[object] = []  # Whatever else the jobs point into.
        self._loans: dict[tuple[int, int], list[tuple[Tensor, weakref.ref[Tensor]]]]
        self._loans = defaultdict(list)

    def empty(self, rows: int, width: int) -> Tensor:
        shape = 1 << (rows - 1).bit_length(), width
        loans = self._loans[shape]
        spare = next((index for index, (_, loan) in enumerate(loans) if loan() is None), None)
        if spare is None:
            buffer = torch.empty(shape, dtype=torch.float32, device="cpu")
        else:
            buffer, _ = loans.pop(spare)
        tensor = buffer[:rows]
        loans.append((buffer, weakref.ref(tensor)))
        return tensor

    def cut(self) -> tuple[bytes, list[object]]:
        """The jobs so far as a program, and what must live as long as it does."""
        cut = b"".join(self.jobs), self.kept
        self.jobs, self.kept = [], []
        return cut
