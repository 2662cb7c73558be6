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
    operation: str  # The torch operation or autograd node that allocated, if known.


NO_FRAMES = 0  # The id of the empty stack.
LiveBlocks = dict[int, tuple[int, int]]  # By address: requested bytes, and stack id.


class OutOfMemory(NamedTuple):
    size: int
    device_free: int | None
    stack_id: int
    live: int = 0  # The requested and the reserved bytes at that moment.
    reserved: int = 0


@dataclass
class DeviceMemory:
    """Sizes are in bytes. A stack id is an index into `Snapshot.stacks`."""

    reserved: int = 0
    allocated: int = 0
    requested: int = 0
    stranded: int = 0  # Free, but in a segment that a live block keeps from being given back.
    largest_free: int = 0
    live_blocks: int = 0
    blocks: LiveBlocks = field(default_factory=dict)
    peak: int = 0
    at_end: Counter[int] = field(default_factory=Counter)  # By stack id. Sums to `allocated`.
    at_peak: Counter[int] = field(default_factory=Counter)  # By stack id. Sums to `peak`.
    num_events: int = 0
    peak_warning: str | None = None  # Why the true peak may be another.
    timeline: list[tuple[int, int]] = field(default_factory=list)  # Event, and requested bytes.
    # For each point of the timeline, the bytes that stacks gained since the point before.
    timeline_changes: list[dict[int, int]] = field(default_factory=list)
    ooms: list[OutOfMemory] = field(default_factory=list)


@dataclass
class Snapshot:
    name: str
    devices: dict[int, DeviceMemory]
    stacks: list[Stack]
    sizes: list[set[int]]  # Some of the sizes that each stack asked for.
    # What our recorder adds to PyTorch's schema. A key that `parse` does not check is
    # plain data of any shape.
    metadata: dict[str, Any] | None
    traced: bool  # Whether allocations were traced. If not, there is no peak.

    def drop_detail(self) -> None:
        """Forgets what only the first and the last of a series need."""
        for device in self.devices.values():
            device.blocks, device.timeline_changes = {}, []
        if self.metadata:
            self.metadata |= {"holders": [], "shapes": []}

    @property
    def files(self) -> set[str]:
        return {frame.file for stack in self.stacks for frame in stack.frames}

    @property
    def on_cpu(self) -> bool:
        return bool(self.metadata and self.metadata["device"] == "cpu")
