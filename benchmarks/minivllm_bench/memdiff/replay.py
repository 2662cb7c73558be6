"""Replays a device's trace to find its peak, and who held the memory over time."""

import math
from collections import defaultdict
from itertools import accumulate, pairwise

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
    peak_event = totals.index(device.peak)  # It is one of the timeline's points.
    events = [event for event, _ in device.timeline] or [0]
    gains = _gains_by_stack(changes, events, device.blocks, totals[0])
    for gained in gains[: events.index(peak_event) + 1]:
        device.at_peak.update(gained)
    device.timeline_changes = gains


def _gains_by_stack(
    changes: list[Change], events: list[int], final: LiveBlocks, first_total: int
) -> list[dict[int, int]]:
    """What each stack held at the first of the events, and gained from each to the next."""
    traced = {address for address, _, _ in changes}
    gained: dict[int, int] = defaultdict(int)
    for address in final.keys() - traced:
        size, owner = final[address]
        gained[owner] += size
    # The rest was allocated before the trace began, and freed during it.
    gained[NO_FRAMES] += first_total - sum(gained.values())
    live: LiveBlocks = {}
    gains = []
    for start, end in pairwise([0, *events]):
        for address, size, stack_id in changes[start:end]:
            # Unless the trace contradicts itself, a block is here only if it is being freed.
            old_size, owner = live.pop(address, (0, NO_FRAMES))
            gained[owner] -= old_size
            gained[NO_FRAMES] += old_size
            if stack_id is None:
                gained[NO_FRAMES] += size
            else:
                gained[stack_id] += size
                live[address] = size, stack_id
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
