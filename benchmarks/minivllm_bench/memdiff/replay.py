"""Replays a device's trace to find its peak, and who held the memory over time."""

import math
from collections import defaultdict
from itertools import accumulate, pairwise

from minivllm_bench.memdiff.fields import Entry, Event, get_int
from minivllm_bench.memdiff.snapshot import NO_FRAMES, DeviceMemory, LiveBlocks, OutOfMemory
from minivllm_bench.memdiff.stacks import StackTable

Change = tuple[int, int, int | None]  # Address, bytes gained, and stack id or None for a free.

TIMELINE_SLICES = 300


def replay(
    trace: list[Entry], events: list[Event], device: DeviceMemory, stacks: StackTable
) -> None:
    """Fills in the device's peak, timeline and out-of-memory events."""
    changes: list[Change] = []
    for entry, (action, address, size) in zip(trace, events, strict=True):
        if action == "alloc":
            changes.append((address, size, stacks.intern(entry.get("frames"), size)))
        elif action == "free_completed":
            changes.append((address, -size, None))
        elif action == "oom":
            size = get_int(entry, "size", "an event")
            free = get_int(entry, "device_free", "an event") if "device_free" in entry else None
            device.ooms.append(OutOfMemory(size, free, stacks.intern(entry.get("frames"), size)))

    # The trace is a ring buffer that may have lost its start, so totals are anchored at its end.
    sizes = [size for _, size, _ in changes]
    totals = list(accumulate(sizes, initial=device.requested - sum(sizes)))
    device.num_events = len(trace)
    device.timeline = _downsample(totals) if trace else []
    device.peak = max(totals)
    points = [point for point, _ in device.timeline] or [0]
    device.timeline_changes = _gains_by_stack(changes, points, device.blocks, totals)
    # The peak is the highest of its slice, so it is one of the points.
    for gained in device.timeline_changes[: points.index(totals.index(device.peak)) + 1]:
        device.at_peak.update(gained)


def _gains_by_stack(
    changes: list[Change], points: list[int], final: LiveBlocks, totals: list[int]
) -> list[dict[int, int]]:
    """What each stack held at the first of the points, and gained from each to the next."""
    gained: dict[int, int] = defaultdict(int)
    for address in set(final).difference(address for address, _, _ in changes):
        size, owner = final[address]
        gained[owner] += size
    explained = 0
    live: LiveBlocks = {}
    gains = []
    for start, end in pairwise([0, *points]):
        for address, size, stack_id in changes[start:end]:
            old_size, owner = live.pop(address, (0, NO_FRAMES))
            gained[owner] -= old_size
            if stack_id is not None:
                gained[stack_id] += size
                live[address] = size, stack_id
        # The rest was allocated before the trace began, and freed during it.
        gained[NO_FRAMES] += totals[end] - explained - sum(gained.values())
        explained = totals[end]
        gains.append({stack_id: size for stack_id, size in gained.items() if size})
        gained.clear()
    return gains


def _downsample(totals: list[int]) -> list[tuple[int, int]]:
    """The lowest and highest point of each slice, so that no spike is lost."""
    width = math.ceil(len(totals) / TIMELINE_SLICES)
    kept = {0, len(totals) - 1}
    for start in range(0, len(totals), width):
        window = totals[start : start + width]
        kept |= {start + window.index(min(window)), start + window.index(max(window))}
    return [(index, totals[index]) for index in sorted(kept)]
