"""A trace's memory over time, split by site."""

from collections import defaultdict
from collections.abc import Sequence
from heapq import nlargest
from itertools import accumulate
from typing import Any

from minivllm_bench.memdiff.sites import LocatedStack
from minivllm_bench.memdiff.snapshot import DeviceMemory, Snapshot

MAX_SITES = 7  # More bands than this cannot be told apart in a plot.
MAX_CANDIDATES = 200  # They are chosen among this many of the largest sites.


def site_timelines(
    sides: dict[str, tuple[Snapshot, list[LocatedStack]]], group_by: str
) -> list[dict[str, Any]]:
    """For each side's device with the highest peak. All sides have the same sites, in one order."""
    timelines: dict[str, dict[str, Any]] = {}
    held: dict[str, dict[str, list[int]]] = {}
    for side, (snapshot, stacks) in sides.items():
        traced = [pair for pair in snapshot.devices.items() if len(pair[1].timeline) > 1]
        if traced:
            index, device = max(traced, key=lambda pair: pair[1].peak)
            timelines[side] = {"snapshot": side, "device": index, "timeline": device.timeline}
            held[side] = _bytes_by_site(device, stacks, group_by)

    def swing_and_size(site: str) -> tuple[int, int, str]:
        sizes = [size for by_site in held.values() for size in by_site.get(site, [0])]
        return max(sizes) - min(sizes), max(sizes), site

    sites = sorted({site for side in held for site in held[side]}, key=swing_and_size, reverse=True)
    for side, timeline in timelines.items():
        zeros = [0] * len(timeline["timeline"])
        timeline["sites"] = [
            {"site": site, "bytes": held[side].get(site, zeros)} for site in sites[:MAX_SITES]
        ]
    return list(timelines.values())


def _bytes_by_site(
    device: DeviceMemory, stacks: Sequence[LocatedStack], group_by: str
) -> dict[str, list[int]]:
    names = [str(stack.grouped(group_by).site) for stack in stacks]
    changes: dict[str, dict[int, int]] = defaultdict(lambda: defaultdict(int))
    for point, by_stack in enumerate(device.timeline_changes):
        for stack_id, size in by_stack.items():
            changes[names[stack_id]][point] += size

    def highest(site: str) -> int:
        return max(accumulate(changes[site].values()))

    points = range(len(device.timeline))
    return {
        site: list(accumulate(changes[site].get(point, 0) for point in points))
        for site in nlargest(MAX_CANDIDATES, changes, key=highest)
    }
