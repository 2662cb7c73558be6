"""Replays a device's trace to find its peak, and who held the memory then."""

import math
from collections import Counter
from itertools import accumulate

from minivllm_bench.memdiff.fields import Entry, get_int, get_str
from minivllm_bench.memdiff.snapshot import NO_FRAMES, DeviceMemory, LiveBlocks, OutOfMemory
from minivllm_bench.memdiff.stacks import StackTable

Change = tuple[int, int, int | None]  # Address, bytes gained, and stack id or None for a free.

TIMELINE_SLICES = 300


def replay(trace: list[Entry], device: DeviceMemory, stacks: StackTable) -> None:
    """Fills in the device's peak, timeline and out-of-memory events."""
    changes: list[Change] = []
    for event in trace:
        action = get_str(event, "action", "an event")
        if action not in ("alloc", "free_completed", "oom"):
            continue
        size = get_int(event, "size", "an event")
        if action == "free_completed":
            changes.append((get_int(event, "addr", "an event"), -size, None))
            continue
        stack_id = stacks.intern(event.get("frames"), size)
        if action == "alloc":
            changes.append((get_int(event, "addr", "an event"), size, stack_id))
        else:
            free = get_int(event, "device_free", "an event") if "device_free" in event else None
            device.ooms.append(OutOfMemory(size, free, stack_id))

    # The trace is a ring buffer that may have lost its start, so totals are anchored at its end.
    sizes = [size for _, size, _ in changes]
    totals = list(accumulate(sizes, initial=device.requested - sum(sizes)))
    device.num_events = len(trace)
    device.timeline = _downsample(totals) if trace else []
    device.peak = max(totals)
    device.at_peak = _bytes_by_stack(changes, totals.index(device.peak), device.blocks)
    # The rest of the peak was allocated before the trace began, and freed during it.
    device.at_peak[NO_FRAMES] += device.peak - device.at_peak.total()


def _bytes_by_stack(changes: list[Change], num_applied: int, final: LiveBlocks) -> Counter[int]:
    """What each stack is known to hold after the first `num_applied` changes."""
    traced = {address for address, _, _ in changes}
    live = {address: block for address, block in final.items() if address not in traced}
    for address, size, stack_id in changes[:num_applied]:
        if stack_id is None:
            live.pop(address, None)
        else:
            live[address] = size, stack_id
    held: Counter[int] = Counter()
    for size, stack_id in live.values():
        held[stack_id] += size
    return held


def _downsample(totals: list[int]) -> list[tuple[int, int]]:
    """The lowest and highest point of each slice, so that no spike is lost."""
    width = math.ceil(len(totals) / TIMELINE_SLICES)
    kept = {0, len(totals) - 1}
    for start in range(0, len(totals), width):
        window = totals[start : start + width]
        kept |= {start + window.index(min(window)), start + window.index(max(window))}
    return [(index, totals[index]) for index in sorted(kept)]
