"""What is kept of a snapshot: its totals, and its bytes by call stack."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Frame(NamedTuple):
    file: str  # Empty for native code.
    line: int
    function: str


class Stack(NamedTuple):
    frames: tuple[Frame, ...]  # Python's, innermost first.
    operation: str  # The native function that says most about the allocation, if any does.


NO_FRAMES = 0  # Where the empty stack is in `Snapshot.stacks`.


class OutOfMemory(NamedTuple):
    size: int
    device_free: int | None
    stack: int


@dataclass
class Device:
    """Stacks are named by their place in `Snapshot.stacks`."""

    reserved: int = 0
    allocated: int = 0
    requested: int = 0
    stranded: int = 0  # Free, but in a segment that a live block keeps from being given back.
    largest_free: int = 0
    live_blocks: int = 0
    peak: int = 0
    at_end: Counter[int] = field(default_factory=Counter)  # Adds up to `allocated`.
    at_peak: Counter[int] = field(default_factory=Counter)  # Adds up to `peak`.
    events: int = 0
    doubt: str | None = None  # Why the true peak may be higher.
    timeline: list[tuple[int, int]] = field(default_factory=list)  # Event, and requested bytes.
    failures: list[OutOfMemory] = field(default_factory=list)


@dataclass
class Snapshot:
    name: str
    devices: dict[int, Device]
    stacks: list[Stack]
    sizes: list[set[int]]  # Some of the sizes that each stack asked for.
    accounts: dict[str, Any] | None  # Only our own snapshots have them.
    traced: bool  # Whether it has a peak at all.

    @property
    def on_cpu(self) -> bool:
        return bool(self.accounts and self.accounts["device"] == "cpu")
