"""The record of a comparison: totals, sites, stacks and gates."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, TypeVar

from minivllm.errors import InputError
from minivllm.records.record import Record, new_record
from minivllm_bench.memdiff.gates import RECORD_HISTORY, GrowthGate, Totals
from minivllm_bench.memdiff.holders import holder_warnings, site_details, uncounted_growth
from minivllm_bench.memdiff.resident import oom_cause, resident_summary
from minivllm_bench.memdiff.series import recording_warnings
from minivllm_bench.memdiff.sites import LocatedStack, Location, StacksBySnapshot, locate_stacks
from minivllm_bench.memdiff.snapshot import DeviceMemory, Snapshot
from minivllm_bench.memdiff.timeline import site_timelines

Key = TypeVar("Key", bound=Hashable)
Row = dict[str, Any]

MAX_STACKS = 400  # In the flame graph. Those that changed less are merged into one.
MAX_OOMS_LISTED = 20
STEADY_PARTS = 6  # Noise alone would rise through this many parts of a series once in 720 times.
_COMPARED = (
    *("reserved_bytes", "allocated_bytes", "requested_bytes", "peak_bytes"),
    *("stranded_bytes", "largest_free_bytes", "live_blocks", "fragmentation"),
    "resident_bytes",
)


@dataclass(frozen=True)
class DiffOptions:
    group_by: str = "line"
    own_code: Sequence[str] = ()
    device: int | None = None
    gates: Sequence[GrowthGate] = ()
    top: int = 10  # Sites that a report shows.


@dataclass
class _Usage:
    """The bytes of one site or stack, by the index of the snapshot."""

    at_end: Counter[int] = field(default_factory=Counter)
    at_peak: Counter[int] = field(default_factory=Counter)
    last_stack_ids: set[int] = field(default_factory=set)  # Its stacks in the last snapshot.

    def change_and_size(self, last: int) -> tuple[int, int]:
        change = max(abs(sizes[last] - sizes[0]) for sizes in (self.at_end, self.at_peak))
        return change, max(*self.at_end.values(), *self.at_peak.values())


def compare_snapshots(snapshots: Sequence[Snapshot], options: DiffOptions) -> Record:
    """Compares the first snapshot with the last. Those between show which sites grow steadily."""
    if options.device is not None:
        snapshots = [_one_device(snapshot, options.device) for snapshot in snapshots]
    stacks = locate_stacks(snapshots, options.own_code)
    summaries = list(map(_summary, snapshots, stacks))
    before, after = summaries[0], summaries[-1]
    gates = [gate.judge(before, after) for gate in options.gates]
    outcomes = [gate["outcome"] for gate in gates]
    sites = _site_rows(snapshots, stacks, options.group_by)
    uncounted = uncounted_growth(snapshots[0], snapshots[-1])
    record = new_record(
        "memdiff",
        outcome=max(outcomes, key=("passed", "failed", "refused").index, default=None),
        gates=gates,
        before=before,
        after=after,
        delta={key: _difference(before[key], after[key]) for key in _COMPARED},
        between=summaries[1:-1],
        group_by=options.group_by,
        top=options.top,
        device=options.device,
        sites=[row for row, _ in sites],
        uncounted=uncounted,
        stacks=_stack_rows(snapshots, stacks),
        site_timelines=site_timelines(
            {"before": (snapshots[0], stacks[0]), "after": (snapshots[-1], stacks[-1])},
            options.group_by,
        ),
        warnings=list(dict.fromkeys(_warnings(snapshots, summaries, options.own_code))),
    )
    record["warnings"] += holder_warnings(snapshots, uncounted)
    return record


def _one_device(snapshot: Snapshot, index: int) -> Snapshot:
    if index not in snapshot.devices:
        known = ", ".join(map(str, snapshot.devices)) or "none"
        raise InputError(f"{snapshot.name} has nothing on device {index}. Its devices: {known}.")
    return replace(snapshot, devices={index: snapshot.devices[index]})


def _difference(before: Any, after: Any) -> Any:
    return None if before is None or after is None else after - before


def _totals(devices: Sequence[DeviceMemory], traced: bool) -> Totals:
    reserved = sum(device.reserved for device in devices)
    stranded = sum(device.stranded for device in devices)
    return {
        "reserved_bytes": reserved,
        "allocated_bytes": sum(device.allocated for device in devices),
        "requested_bytes": sum(device.requested for device in devices),
        "peak_bytes": sum(device.peak for device in devices) if traced else None,
        "stranded_bytes": stranded,
        "fragmentation": stranded / (reserved or 1),
        "largest_free_bytes": max((device.largest_free for device in devices), default=0),
        "live_blocks": sum(device.live_blocks for device in devices),
    }


def _summary(snapshot: Snapshot, stacks: list[LocatedStack]) -> Totals:
    devices = snapshot.devices
    seconds = (snapshot.metadata or {}).get("seconds")
    ooms = [(index, oom) for index, device in devices.items() for oom in device.ooms]
    return {
        "file": snapshot.name,
        **_totals(list(devices.values()), snapshot.traced),
        **resident_summary(snapshot, stacks),
        "on_cpu": snapshot.on_cpu,
        **({"seconds": seconds} if type(seconds) in (int, float) else {}),
        "peak_doubts": [
            f"the trace of device {index} in {snapshot.name} {device.peak_warning}"
            for index, device in devices.items()
            if device.peak_warning and snapshot.traced
        ],
        "devices": [
            {"device": index, **_totals([device], snapshot.traced), "timeline": device.timeline}
            for index, device in devices.items()
        ],
        "out_of_memory_count": len(ooms),
        "out_of_memory": [
            {
                "device": index,
                "size_bytes": oom.size,
                "device_free_bytes": oom.device_free,
                "site": str(stacks[oom.stack_id].site),
                **oom_cause(oom, snapshot),
            }
            for index, oom in ooms[-MAX_OOMS_LISTED:]
        ],
        "engines": snapshot.metadata["engines"] if snapshot.metadata else [],
    }


def _usage_by(
    key: Callable[[LocatedStack], Key], snapshots: Sequence[Snapshot], stacks: StacksBySnapshot
) -> dict[Key, _Usage]:
    groups: dict[Key, _Usage] = defaultdict(_Usage)
    for index, snapshot in enumerate(snapshots):
        for device in snapshot.devices.values():
            for stack_id in device.at_end.keys() | device.at_peak.keys():
                if device.at_end[stack_id] or device.at_peak[stack_id]:
                    usage = groups[key(stacks[index][stack_id])]
                    usage.at_end[index] += device.at_end[stack_id]
                    usage.at_peak[index] += device.at_peak[stack_id]
                    if index == len(snapshots) - 1:
                        usage.last_stack_ids.add(stack_id)
    return groups


def _growth(usage: _Usage, snapshots: Sequence[Snapshot]) -> Row:
    last = len(snapshots) - 1
    before_peak = usage.at_peak[0] if snapshots[0].traced else None
    after_peak = usage.at_peak[last] if snapshots[last].traced else None
    return {
        "before_bytes": usage.at_end[0],
        "after_bytes": usage.at_end[last],
        "delta_bytes": usage.at_end[last] - usage.at_end[0],
        "before_peak_bytes": before_peak,
        "after_peak_bytes": after_peak,
        "delta_peak_bytes": _difference(before_peak, after_peak),
    }


def _site_rows(
    snapshots: Sequence[Snapshot], stacks: StacksBySnapshot, group_by: str
) -> list[tuple[Row, set[int]]]:
    """Each site's row, and the ids of its stacks in the last snapshot."""
    rows = []
    groups = _usage_by(lambda stack: stack.grouped(group_by), snapshots, stacks)
    details = site_details(snapshots, stacks, group_by)
    for group, usage in groups.items():
        site, frames = group.site, group.frames
        where = {"site": str(site), "file": site.file, "line": site.line, "function": site.function}
        row: Row = where | _growth(usage, snapshots) | details.get(group, {"count": 0})
        if group_by == "stack":
            row["stack"] = list(map(str, frames))
        if len(snapshots) > 2:
            row["series_bytes"] = [usage.at_end[index] for index in range(len(snapshots))]
            row["steady"] = _grows_steadily(row["series_bytes"])
        rows.append((row, usage.last_stack_ids))
    return sorted(rows, key=lambda pair: _largest_growth_first(pair[0]))


def _largest_growth_first(row: Row) -> tuple[int, int, str]:
    return -row["delta_bytes"], -(row["delta_peak_bytes"] or 0), row["site"]


def _grows_steadily(series: Sequence[int]) -> bool:
    """Whether the series never falls and mostly rises, unlike a cache that fills once."""
    steps = [after - before for before, after in pairwise(series)]
    if min(steps) >= 0 and 2 * sum(step > 0 for step in steps) > len(steps):
        return True
    if len(series) < 2 * STEADY_PARTS or series[-1] <= series[0]:
        return False
    # Snapshots by the clock also catch a step's passing tensors, but a leak lifts the low points.
    edges = [len(series) * part // STEADY_PARTS for part in range(STEADY_PARTS + 1)]
    lows = [min(series[start:end]) for start, end in pairwise(edges)]
    return all(before < after for before, after in pairwise(lows))


def _stack_rows(snapshots: Sequence[Snapshot], stacks: StacksBySnapshot) -> list[Row]:
    groups = _usage_by(lambda stack: stack.frames, snapshots, stacks)
    last = len(snapshots) - 1
    ranked = sorted(groups.items(), key=lambda group: group[1].change_and_size(last))[::-1]
    if len(ranked) > MAX_STACKS:
        rest = _Usage()
        for _, usage in ranked[MAX_STACKS:]:
            rest.at_end.update(usage.at_end)
            rest.at_peak.update(usage.at_peak)
        ranked[MAX_STACKS:] = [((Location(None, None, "smaller stacks"),), rest)]
    return [{"frames": list(map(str, key)), **_growth(usage, snapshots)} for key, usage in ranked]


def _own_warnings(snapshot: Snapshot, summary: Totals) -> Iterator[str]:
    for warning in summary["peak_doubts"]:
        yield f"A peak may be wrong: {warning}."
    if len(snapshot.stacks) == 1 and summary["allocated_bytes"] and not snapshot.metadata:
        yield f"{snapshot.name} has no stack frames. {RECORD_HISTORY}."
    if num_orphaned := sum(engine["orphaned_blocks"] for engine in summary["engines"]):
        yield f"{snapshot.name}: {num_orphaned:,} KV block(s) are held by no live request."


def _warnings(
    snapshots: Sequence[Snapshot], summaries: list[Totals], own_code: Sequence[str]
) -> Iterator[str]:
    by_snapshot = [list(_own_warnings(*pair)) for pair in zip(snapshots, summaries, strict=True)]
    # A long series would repeat one warning for each of its snapshots.
    between = [warnings for warnings in by_snapshot[1:-1] if warnings]
    for warnings in (by_snapshot[0], *between[:1], by_snapshot[-1]):
        yield from warnings
    if len(between) > 1:
        yield f"{len(between) - 1:,} more snapshot(s) between the first and the last have warnings."
    yield from recording_warnings(snapshots, [one["allocated_bytes"] for one in summaries])
    if (snapshots[-1].metadata or {}).get("unfollowed_steps"):
        yield "Steps were short, so sites come from a sample of them. --exact records every one."
    compared_peak = max(summaries[0]["peak_bytes"] or 0, summaries[-1]["peak_bytes"] or 0)
    highest = max(summaries, key=lambda summary: summary["peak_bytes"] or 0)
    if (highest["peak_bytes"] or 0) > compared_peak:
        yield f"{highest['file']} has a higher peak than the two that are compared."
    if len({snapshot.on_cpu for snapshot in snapshots}) > 1:
        yield "Some snapshots are of a CPU and some of a GPU, which allocate differently."
    files = {file.replace("\\", "/") for snapshot in snapshots for file in snapshot.files}
    for text in own_code:
        if not any(text.replace("\\", "/") in file for file in files):
            yield f"No frame's path holds {text!r}, which --own-code names."
