"""Sizes and formats. This module imports no torch, so that memory can be planned without it."""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["silu", "gelu_tanh", "relu"]
Format = Literal["int8", "int4", "fp8"]

NO_WINDOW = 1 << 30  # A sliding window that is longer than any context.
BLOCK_ALIGNMENT = 128  # Bytes: a GPU cache line, and two of a CPU's.


def holds_integers(format: str | None) -> bool:
    """Whether weights of this format, or of this block type, can meet inputs that are int8."""
    return format not in (None, "fp8")


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def num_outputs(rows: int, gated: bool, experts: int) -> int:
    """The outputs of one expert, given the rows of all. Each gated output takes two rows."""
    return rows // experts // (2 if gated else 1)


@dataclass(frozen=True)
class Heads:
    """The numbers of query heads and of KV heads, and the size of each head."""

    query: int
    kv: int
    size: int

    @property
    def group(self) -> int:
        """Query heads that share one KV head."""
        return self.query // self.kv

    def scales_bytes(self, block_size: int, itemsize: int) -> int:
        """A block of 8-bit entries starts with a float32 scale for each key and each value."""
        return 4 * 2 * self.kv * block_size if itemsize == 1 else 0

    def block_bytes(self, block_size: int, itemsize: int) -> int:
        """One layer's keys and values for one block, padded so that the next is aligned."""
        entries = 2 * self.kv * block_size * self.size * itemsize
        return round_up(self.scales_bytes(block_size, itemsize) + entries, BLOCK_ALIGNMENT)
