"""Sizes and formats. This module imports no torch, so that memory can be planned without it."""

from dataclasses import dataclass
from typing import ClassVar, Literal

# swiglu_oai is gpt-oss's: gate * sigmoid(SWIGLU_ALPHA * gate) * (up + 1), with both clamped.
Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "sigmoid", "swiglu_oai"]
Format = Literal["int8", "int4", "fp8"]

SWIGLU_ALPHA = 1.702
SWIGLU_LIMIT = 7.0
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
    is_latent: ClassVar[bool] = False

    @property
    def planes(self) -> int:
        """The vectors that are cached for each token: a key and a value for each KV head."""
        return self.kv if self.is_latent else 2 * self.kv

    @property
    def group(self) -> int:
        """Query heads that share one KV head."""
        return self.query // self.kv

    def scales_bytes(self, block_size: int, itemsize: int) -> int:
        """A block of 8-bit entries starts with a float32 scale for each key and each value."""
        return 4 * self.planes * block_size if itemsize == 1 else 0

    def block_bytes(self, block_size: int, itemsize: int) -> int:
        """One layer's keys and values for one block, padded so that the next is aligned."""
        entries = self.planes * block_size * self.size * itemsize
        return round_up(self.scales_bytes(block_size, itemsize) + entries, BLOCK_ALIGNMENT)


@dataclass(frozen=True)
class LatentHeads(Heads):
    """Latent attention has one KV head, whose key is also its value and is cached once.

    A key is a normed latent, and then the features that RoPE turns.
    """

    is_latent: ClassVar[bool] = True


@dataclass(frozen=True)
class DeltaHeads:
    """The heads of a gated delta rule. Value heads share key heads, which queries have too."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def qkv_width(self) -> int:
        return 2 * self.key_width + self.value_width
