"""Replays a device's trace to find its peak, and who held the memory then."""

from itertools import accumulate

from minivllm_bench.memdiff.fields import Entry, text, whole
from minivllm_bench.memdiff.snapshot import NO_FRAMES, Device, OutOfMemory
from minivllm_bench.memdiff.stacks import StackTable

LiveBlocks = dict[int, tuple[int, int]]  # By address: requested bytes, and stack.

TIMELINE_SLICES = 300


def replay(events: list[Entry], final: LiveBlocks, device: Device, stacks: StackTable) -> None:
    """Fills in the device's peak, timeline and failures."""
    changes: list[int] = []
    owners: list[tuple[int, int | None]] = []  # Address, and stack; None for a free.
    for event in events:
        action = text(event, "action", "an event")
        if action in ("alloc", "free_completed", "oom"):
            size = whole(event, "size", "an event")
            if action == "free_completed":
                changes.append(-size)
                owners.append((whole(event, "addr", "an event"), None))
                continue
            stack = stacks.number(event.get("frames"), size)
            if action == "alloc":
                changes.append(size)
                owners.append((whole(event, "addr", "an event"), stack))
            else:
                free = whole(event, "device_free", "an event") if "device_free" in event else None
                device.failures.append(OutOfMemory(size, free, stack))

    # The trace is a ring that may have lost its start, so totals are anchored at its end.
    totals = list(accumulate(changes, initial=device.requested - sum(changes)))
    device.events, device.peak = len(events), max(totals)
    device.timeline = _outline(totals) if events else []

    made: LiveBlocks = {}
    for (address, owner), change in zip(owners[: totals.index(device.peak)], changes, strict=False):
        if owner is None:
            made.pop(address, None)
        else:
            made[address] = change, owner
    traced = {address for address, _ in owners}
    older = [block for address, block in final.items() if address not in traced]
    for size, stack in (*older, *made.values()):
        device.at_peak[stack] += size
    # What remains was made before the trace began and freed during it.
    device.at_peak[NO_FRAMES] += device.peak - device.at_peak.total()
    if min(totals) < 0:
        device.doubt = "allocates more than is ever freed or held"
    elif not events:
        device.doubt = "is missing"


def _outline(totals: list[int]) -> list[tuple[int, int]]:
    """The lowest and highest point of each slice, so that no spike is lost."""
    width = -(-len(totals) // TIMELINE_SLICES)
    kept = {0, len(totals) - 1}
    for start in range(0, len(totals), width):
        part = totals[start : start + width]
        kept |= {start + part.index(min(part)), start + part.index(max(part))}
    return [(index, totals[index]) for index in sorted(kept)]
