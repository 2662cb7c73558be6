"""Sizes of the KV cache. No torch here, so that memory can be planned without it."""

from dataclasses import dataclass

BLOCK_ALIGNMENT = 128  # Bytes: a GPU cache line, and two of a CPU's.


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


@dataclass(frozen=True)
class Heads:
    query: int
    kv: int
    size: int

    @property
    def group(self) -> int:
        """Query heads that share one KV head."""
        return self.query // self.kv

    def block_bytes(self, block_size: int, itemsize: int) -> int:
        """One layer's keys and values for one block, padded so that the next is aligned."""
        return round_up(2 * self.kv * block_size * self.size * itemsize, BLOCK_ALIGNMENT)
