"""The record of a comparison: totals, sites, stacks and gates."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, TypeVar

from minivllm.errors import InputError
from minivllm.records.record import Record, new_record
from minivllm_bench.memdiff.gates import Gate
from minivllm_bench.memdiff.sites import Named, Place, name_stacks
from minivllm_bench.memdiff.snapshot import Device, Snapshot

Key = TypeVar("Key", bound=Hashable)

MOST_STACKS = 400  # In the flame graph. The others become one.
MOST_FAILURES = 20
_COMPARED = (
    *("reserved_bytes", "allocated_bytes", "requested_bytes", "peak_bytes"),
    *("stranded_bytes", "largest_free_bytes", "live_blocks", "fragmentation"),
)


@dataclass(frozen=True)
class Comparison:
    group_by: str = "line"
    own_code: Sequence[str] = ()
    device: int | None = None
    gates: Sequence[Gate] = ()
    top: int = 10  # Sites that a report shows.


@dataclass
class _Bytes:
    """Of one site or stack, by the number of the snapshot."""

    at_end: Counter[int] = field(default_factory=Counter)
    at_peak: Counter[int] = field(default_factory=Counter)


def compare_snapshots(snapshots: Sequence[Snapshot], options: Comparison) -> Record:
    """The first against the last. Those between show which sites grow steadily."""
    if options.device is not None:
        snapshots = [_one_device(snapshot, options.device) for snapshot in snapshots]
    names = name_stacks(snapshots, options.own_code)
    described = [_describe(*pair) for pair in zip(snapshots, names, strict=True)]
    before, after = described[0], described[-1]
    gates = [gate.judge(before, after) for gate in options.gates]
    outcomes = {gate["outcome"] for gate in gates}
    return new_record(
        "memdiff",
        outcome=next((one for one in ("refused", "failed", "passed") if one in outcomes), None),
        gates=gates,
        before=before,
        after=after,
        delta={key: _difference(before[key], after[key]) for key in _COMPARED},
        between=described[1:-1],
        group_by=options.group_by,
        top=options.top,
        device=options.device,
        sites=_sites(snapshots, names, options.group_by),
        stacks=_stacks(snapshots, names),
        warnings=_warnings(snapshots, described, options.own_code),
    )


def _one_device(snapshot: Snapshot, index: int) -> Snapshot:
    if index not in snapshot.devices:
        known = ", ".join(map(str, snapshot.devices)) or "none"
        raise InputError(f"{snapshot.name} has nothing on device {index}. Its devices: {known}.")
    return replace(snapshot, devices={index: snapshot.devices[index]})


def _difference(before: Any, after: Any) -> Any:
    return None if before is None or after is None else after - before


def _totals(devices: Sequence[Device], traced: bool) -> dict[str, Any]:
    totals: dict[str, Any] = {
        f"{name}_bytes": sum(getattr(device, name) for device in devices)
        for name in ("reserved", "allocated", "requested", "peak", "stranded")
    }
    return totals | {
        "peak_bytes": totals["peak_bytes"] if traced else None,
        "fragmentation": totals["stranded_bytes"] / (totals["reserved_bytes"] or 1),
        "largest_free_bytes": max((device.largest_free for device in devices), default=0),
        "live_blocks": sum(device.live_blocks for device in devices),
    }


def _describe(snapshot: Snapshot, names: list[Named]) -> dict[str, Any]:
    devices = snapshot.devices
    failures = [(index, one) for index, device in devices.items() for one in device.failures]
    return {
        "file": snapshot.name,
        **_totals(list(devices.values()), snapshot.traced),
        "on_cpu": snapshot.on_cpu,
        "peak_doubts": [
            f"the trace of device {index} in {snapshot.name} {device.doubt}"
            for index, device in devices.items()
            if device.doubt and snapshot.traced
        ],
        "devices": [
            {"device": index, **_totals([device], snapshot.traced), "timeline": device.timeline}
            for index, device in devices.items()
        ],
        "out_of_memory_count": len(failures),
        "out_of_memory": [
            {
                "device": index,
                "size_bytes": failure.size,
                "device_free_bytes": failure.device_free,
                "site": str(names[failure.stack].site),
            }
            for index, failure in failures[-MOST_FAILURES:]
        ],
        "engines": snapshot.accounts["engines"] if snapshot.accounts else [],
    }


def _group(
    snapshots: Sequence[Snapshot], names: list[list[Named]], key: Callable[[Named], Key]
) -> dict[Key, _Bytes]:
    groups: dict[Key, _Bytes] = defaultdict(_Bytes)
    for index, (snapshot, named) in enumerate(zip(snapshots, names, strict=True)):
        for device in snapshot.devices.values():
            for stack in device.at_end.keys() | device.at_peak.keys():
                if device.at_end[stack] or device.at_peak[stack]:
                    group = groups[key(named[stack])]
                    group.at_end[index] += device.at_end[stack]
                    group.at_peak[index] += device.at_peak[stack]
    return groups


def _figures(group: _Bytes, snapshots: Sequence[Snapshot]) -> dict[str, Any]:
    ends = (0, len(snapshots) - 1)
    before, after = (group.at_end[index] for index in ends)
    peaks = [group.at_peak[index] if snapshots[index].traced else None for index in ends]
    return {
        "before_bytes": before,
        "after_bytes": after,
        "delta_bytes": after - before,
        "before_peak_bytes": peaks[0],
        "after_peak_bytes": peaks[1],
        "delta_peak_bytes": _difference(*peaks),
    }


def _sites(
    snapshots: Sequence[Snapshot], names: list[list[Named]], group_by: str
) -> list[dict[str, Any]]:
    rows = []
    for (site, stack), group in _group(snapshots, names, lambda one: one.key(group_by)).items():
        row = {"site": str(site), "file": site.file, "line": site.line, "function": site.function}
        row |= _figures(group, snapshots)
        if group_by == "stack":
            row["stack"] = list(map(str, stack))  # type: ignore[assignment]
        if len(snapshots) > 2:
            series = [group.at_end[index] for index in range(len(snapshots))]
            row |= {"series_bytes": series, "steady": grows_steadily(series)}  # type: ignore[dict-item]
        rows.append(row)
    return sorted(rows, key=_by_growth)


def _by_growth(row: dict[str, Any]) -> tuple[int, int, str]:
    return -row["delta_bytes"], -(row["delta_peak_bytes"] or 0), row["site"]


def grows_steadily(series: Sequence[int]) -> bool:
    """It never falls, and rises in most intervals. A cache that fills once does not."""
    steps = [after - before for before, after in pairwise(series)]
    return min(steps) >= 0 and 2 * sum(step > 0 for step in steps) > len(steps)


def _stacks(snapshots: Sequence[Snapshot], names: list[list[Named]]) -> list[dict[str, Any]]:
    def weight(item: tuple[Any, _Bytes]) -> int:
        return max(*item[1].at_end.values(), *item[1].at_peak.values())

    groups = sorted(_group(snapshots, names, lambda one: one.stack).items(), key=weight)[::-1]
    kept, rest = groups[:MOST_STACKS], _Bytes()
    for _, group in groups[MOST_STACKS:]:
        rest.at_end.update(group.at_end)
        rest.at_peak.update(group.at_peak)
    if groups[MOST_STACKS:]:
        kept.append(((Place(None, None, "smaller stacks"),), rest))
    return [{"frames": list(map(str, stack)), **_figures(one, snapshots)} for stack, one in kept]


def _warnings(
    snapshots: Sequence[Snapshot], described: list[dict[str, Any]], own_code: Sequence[str]
) -> list[str]:
    found = []
    for snapshot, side in zip(snapshots, described, strict=True):
        found += [f"A peak may be too low: {doubt}." for doubt in side["peak_doubts"]]
        if len(snapshot.stacks) == 1 and side["allocated_bytes"] and not snapshot.accounts:
            found.append(
                f"{snapshot.name} has no stack frames. "
                "Call torch.cuda.memory._record_memory_history() before the work."
            )
        if orphans := sum(engine["orphaned_blocks"] for engine in side["engines"]):
            found.append(f"{snapshot.name}: {orphans:,} KV block(s) are held by no live request.")
    highest = max(described[0]["peak_bytes"] or 0, described[-1]["peak_bytes"] or 0)
    for side in described[1:-1]:
        if (side["peak_bytes"] or 0) > highest:
            found.append(f"{side['file']} has a higher peak than the two that are compared.")
    if len({one.on_cpu for one in snapshots}) > 1:
        found.append("Some snapshots are of a CPU and some of a GPU, which allocate differently.")
    files = {frame.file for one in snapshots for stack in one.stacks for frame in stack.frames}
    for text in own_code:
        if not any(text.replace("\\", "/") in file.replace("\\", "/") for file in files):
            found.append(f"No frame's path holds {text!r}, which --own-code names.")
    return list(dict.fromkeys(found))
