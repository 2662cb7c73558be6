"""A step's kernel calls, recorded so that one call to C runs them all."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class _Loan:
    buffer: Tensor
    borrower: Callable[[], Tensor | None] = lambda: None


class CpuGraph:
    """Recorded jobs hold raw addresses, so activations come from buffers that are never freed.

    A buffer is lent again once its last tensor has gone, in this recording or a later one. So an
    output lasts only until the next replay.
    """

    def __init__(self) -> None:
        self.jobs: list[bytes | Callable[[], None]] = []
        self.kept: list[object] = []  # All that the jobs point into, besides their inputs.
        self._loans: dict[tuple[int, int], list[_Loan]] = defaultdict(list)

    def rewind(self) -> None:
        self.jobs, self.kept = [], []

    def empty(self, rows: int, width: int) -> Tensor:
        shape = 1 << (rows - 1).bit_length(), width
        loans = self._loans[shape]
        loan = next((one for one in loans if one.borrower() is None), None)
        if loan is None:
            loans.append(loan := _Loan(torch.empty(shape, dtype=torch.float32, device="cpu")))
        tensor = loan.buffer[:rows]
        loan.borrower = weakref.ref(tensor)
        self.kept.append(loan.buffer)
        return tensor
