"""Who holds the memory of each site, as the snapshots' own search found."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from minivllm.utils.units import format_size
from minivllm_bench.memdiff.fields import Entry, MalformedError, as_entries, get_int, get_str
from minivllm_bench.memdiff.sites import LocatedStack, StacksBySnapshot
from minivllm_bench.memdiff.snapshot import NO_FRAMES, DeviceMemory, Snapshot, Stack
from minivllm_bench.memdiff.stacks import StackTable

Row = dict[str, Any]
Steps = tuple[str, ...]  # A chain without its lengths, which is the same in every snapshot.

MAX_STEPS = 32
MAX_OTHER_HOLDERS = 5
MAX_UNCOUNTED = 20
_NOUNS = {"tensors": "tensors", "arrays": "NumPy arrays", "objects": "Python objects"}


class Holder(NamedTuple):
    kind: str  # A key of `_NOUNS`.
    device: int
    steps: Steps
    lengths: list[int | None]  # Of the steps that are containers.
    addresses: list[int]  # Of its blocks. It has none if the totals leave it out.
    num_bytes: int
    num_items: int

    def __str__(self) -> str:
        steps = zip(self.steps, self.lengths, strict=True)
        return " → ".join(text if n is None else f"{text} of {n:,}" for text, n in steps)


class Shape(NamedTuple):
    device: int
    shape: tuple[int, ...]
    dtype: str
    addresses: list[int]


def read_holders(metadata: Entry) -> Entry:
    """These keys of a snapshot's metadata, checked. An older snapshot has none of them."""
    return {
        "holders": list(map(_holder, as_entries(metadata.get("holders", []), "holders"))),
        "shapes": list(map(_shape, as_entries(metadata.get("shapes", []), "shapes"))),
        "source": list(map(_source, as_entries(metadata.get("source", []), "source files"))),
        "was_searched": "holders" in metadata,
        "search_gave_up": metadata.get("search_gave_up") is True,
        "arrays_are_counted": metadata.get("arrays_are_counted") is True,
    }


def _list(entry: Entry, key: str, *types: type) -> list[Any]:
    items = entry.get(key)
    if type(items) is not list or not set(map(type, items)) <= set(types):
        raise MalformedError(f"its minivllm part has a damaged list of {key}")
    return items


def _holder(entry: Entry) -> Holder:
    kind = get_str(entry, "kind", "a holder")
    steps, lengths = _list(entry, "steps", str), _list(entry, "lengths", int, type(None))
    if kind not in _NOUNS or not 0 < len(steps) == len(lengths) <= MAX_STEPS:
        raise MalformedError("a holder has no known kind, or no chain")
    device, size, count = (get_int(entry, key, "a holder") for key in ("device", "bytes", "count"))
    return Holder(kind, device, tuple(steps), lengths, _list(entry, "addresses", int), size, count)


def _shape(entry: Entry) -> Shape:
    device, dtype = get_int(entry, "device", "a shape"), get_str(entry, "dtype", "a shape")
    shape = tuple(_list(entry, "shape", int)[:64])
    return Shape(device, shape, dtype, _list(entry, "addresses", int))


def _source(entry: Entry) -> Entry:
    lines = entry.get("lines")
    if type(lines) is not dict or not set(map(type, lines.values())) <= {str}:
        raise MalformedError("a source file has no lines of text")
    filename = get_str(entry, "filename", "a source file")
    return {"filename": filename, "lines": lines, "helpers": _list(entry, "helpers", str)}


def name_by_holder(
    holders: list[Holder], devices: dict[int, DeviceMemory], stacks: StackTable
) -> None:
    """Gives the blocks that have no frames a site for each variable that holds any."""
    ids: dict[str, int] = {}
    for holder in holders:
        name = f"{_NOUNS[holder.kind]} held by {holder.steps[0]}"
        device = devices.get(holder.device, DeviceMemory())
        for address in holder.addresses:
            size, stack_id = device.blocks.get(address, (0, None))
            if stack_id != NO_FRAMES or size > device.at_end[NO_FRAMES]:
                continue
            if name not in ids:
                ids[name] = len(stacks.stacks)
                stacks.stacks.append(Stack((), name))
                stacks.sizes.append(set())
            device.blocks[address] = size, ids[name]
            device.at_end[NO_FRAMES] -= size
            device.at_end[ids[name]] += size


def _stored(snapshot: Snapshot, key: str) -> Any:
    return snapshot.metadata[key] if snapshot.metadata else []


class _Site:
    """What one snapshot says of one site."""

    def __init__(self) -> None:
        self.count = 0
        self.bytes: Counter[Steps] = Counter()
        self.holders: dict[Steps, Holder] = {}
        self.shapes: Counter[tuple[tuple[int, ...], str]] = Counter()  # Their bytes.
        self.sources: set[str] = set()


def _sites(snapshot: Snapshot, stacks: list[LocatedStack], group_by: str) -> dict[Any, _Site]:
    sites: dict[Any, _Site] = defaultdict(_Site)
    by_stack = [sites[stack.grouped(group_by)] for stack in stacks]
    for stack, site in zip(stacks, by_stack, strict=True):
        site.sources.add(stack.source)

    def blocks(owner: Holder | Shape) -> Iterator[tuple[_Site, int]]:
        live = snapshot.devices[owner.device].blocks if owner.device in snapshot.devices else {}
        found = (live[address] for address in owner.addresses if address in live)
        return ((by_stack[stack_id], size) for size, stack_id in found)

    for device in snapshot.devices.values():
        for _, stack_id in device.blocks.values():
            by_stack[stack_id].count += 1
    for holder in _stored(snapshot, "holders"):
        for site, size in blocks(holder):
            site.bytes[holder.steps] += size
            site.holders[holder.steps] = holder
            if holder.kind == "arrays":  # All of a holder's arrays are one block.
                site.count += holder.num_items - 1
    for shape in _stored(snapshot, "shapes"):
        for site, size in blocks(shape):
            site.shapes[shape.shape, shape.dtype] += size
    return sites


def site_details(
    snapshots: Sequence[Snapshot], stacks: StacksBySnapshot, group_by: str
) -> dict[LocatedStack, Row]:
    """The keys that each site's row gains, by its group."""
    first, last = (_sites(snapshots[index], stacks[index], group_by) for index in (0, -1))
    details = {}
    for group, site in last.items():
        row: Row = {"count": site.count}
        if site.shapes:
            [((shape, dtype), _)] = (site.shapes - first[group].shapes or site.shapes).most_common(
                1
            )
            row |= {"shape": list(shape), "dtype": dtype}
        if group.site.line and (source := max(site.sources)):
            row["source"] = source
        grown = [
            {"held_by": str(site.holders[steps]), "bytes": site.bytes[steps], "delta_bytes": delta}
            for steps, delta in (site.bytes - first[group].bytes).most_common(1 + MAX_OTHER_HOLDERS)
        ]
        if grown:
            row |= {"held_by": grown[0]["held_by"], "other_holders": grown[1:]}
        details[group] = row
    return details


def uncounted_growth(first: Snapshot, last: Snapshot) -> list[Row]:
    """Containers of Python objects, and arrays, that grew and that the totals leave out."""
    if not _stored(first, "was_searched"):
        return []
    earlier = {(one.kind, one.device, one.steps): one for one in _stored(first, "holders")}
    holders: list[Holder] = _stored(last, "holders")
    # A list of tensors or arrays is in the chain of those already.
    named = {
        one.steps[:end] for one in holders if one.kind != "objects" for end in range(len(one.steps))
    }
    rows: list[Row] = []
    for holder in holders:
        old = earlier.get((holder.kind, holder.device, holder.steps))
        old_bytes, old_count = (old.num_bytes, old.num_items) if old else (0, 0)
        grew = holder.num_bytes > old_bytes and (
            holder.kind == "arrays" or holder.num_items > old_count
        )
        is_counted = holder.kind == "arrays" and _stored(last, "arrays_are_counted")
        if grew and not (holder.addresses or is_counted or holder.steps in named):
            rows.append(
                {"held_by": str(holder), "kind": holder.kind, "count": holder.num_items}
                | {"delta_count": holder.num_items - old_count}
                | {"delta_bytes": holder.num_bytes - old_bytes}
            )
    return sorted(rows, key=lambda row: -row["delta_bytes"])[:MAX_UNCOUNTED]


def holder_warnings(snapshots: Sequence[Snapshot], uncounted: list[Row]) -> Iterator[str]:
    for snapshot in (snapshots[0], snapshots[-1]):
        if _stored(snapshot, "search_gave_up"):
            yield (
                f"The search for holders gave up in {snapshot.name}, at its limit of time. "
                "Some holders and NumPy arrays may be missing."
            )
    arrays = sum(row["delta_bytes"] for row in uncounted if row["kind"] == "arrays")
    if arrays >= 1 << 20:
        yield (
            f"NumPy arrays grew by {format_size(arrays)}, which the totals and gates leave out. "
            "On a CPU, `minivllm record` or memory_snapshot(arrays=True) counts them."
        )
