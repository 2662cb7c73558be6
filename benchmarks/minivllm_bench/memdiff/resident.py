"""A snapshot's resident memory, and why an allocation in it failed."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from minivllm.snapshots.resident_parts import RESIDENT_PARTS, RESIDENT_TOTALS
from minivllm_bench.memdiff.fields import Entry, MalformedError, as_entries, get_int
from minivllm_bench.memdiff.sites import LocatedStack
from minivllm_bench.memdiff.snapshot import DeviceMemory, OutOfMemory, Snapshot
from minivllm_bench.memdiff.stacks import StackTable

Resident = dict[str, Any]

MAX_SCRATCH_STACKS = 1000
MAX_SCRATCH_SITES = 20
_MIN_FREED_SHARE = 0.1  # malloc always keeps a little, which is no cause of running out.
_RESERVED = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
_LIVE = {"alloc": 1, "free_completed": -1}


def parse_resident(stored: Any, stacks: StackTable) -> Resident | None:
    if stored is None:
        return None
    what = "its resident memory"
    [resident] = as_entries([stored], "resident parts")
    [parts] = as_entries([resident.get("parts")], "resident parts")
    result: Resident = {key: get_int(resident, key, what) for key in RESIDENT_TOTALS}
    result["parts"] = {name: get_int(parts, name, what, default=0) for name in RESIDENT_PARTS}
    if (unnamed := result["total_bytes"] - sum(result["parts"].values())) < 0:
        raise MalformedError("the parts of its resident memory add up to more than the whole")
    result["parts"]["rest"] += unnamed  # A later version may have more parts.
    result["native"] = resident.get("native") is True
    result["scratch"] = []
    for block in as_entries(resident.get("scratch", []), "scratch blocks")[:MAX_SCRATCH_STACKS]:
        size = get_int(block, "size", "a scratch block")
        result["scratch"].append((size, stacks.intern(block.get("frames"), size)))
    return result


def resident_summary(snapshot: Snapshot, stacks: Sequence[LocatedStack]) -> dict[str, Any]:
    """The keys that a snapshot's totals get. Each site has its largest scratch block."""
    resident = snapshot.metadata and snapshot.metadata.get("resident")
    if not resident:
        return {"resident_bytes": None, "resident": None}
    largest: Counter[str] = Counter()
    for size, stack_id in resident["scratch"]:
        site = str(stacks[stack_id].site)
        largest[site] = max(largest[site], size)
    sites = largest.most_common(MAX_SCRATCH_SITES)
    scratch = [{"site": site, "size_bytes": size} for site, size in sites]
    return {"resident_bytes": resident["total_bytes"], "resident": resident | {"scratch": scratch}}


def ooms_with_totals(trace: list[Entry], device: DeviceMemory) -> list[OutOfMemory]:
    """Adds what was live and reserved at each failure, by undoing the trace from its end."""

    def totals() -> Iterator[tuple[int, int]]:
        live, reserved = device.requested, device.reserved
        for event in reversed(trace):
            action = event["action"]
            if action == "oom":
                yield max(0, live), max(0, live, reserved)
            elif action in _LIVE:
                live -= _LIVE[action] * event["size"]
            elif action in _RESERVED:
                reserved -= _RESERVED[action] * get_int(event, "size", "an event", default=0)

    pairs = zip(reversed(device.ooms), totals(), strict=False)
    return [oom._replace(live=live, reserved=reserved) for oom, (live, reserved) in pairs][::-1]


def oom_cause(oom: OutOfMemory, snapshot: Snapshot) -> dict[str, Any]:
    """Fragmentation, if the request would have fitted in the free memory had that been whole."""
    kept = oom.reserved - oom.live
    fits = kept > 0 and kept + (oom.device_free or 0) >= oom.size
    if resident := snapshot.on_cpu and snapshot.metadata and snapshot.metadata.get("resident"):
        kept = resident["parts"]["freed"]
        fits = kept >= max(oom.size, _MIN_FREED_SHARE * resident["total_bytes"]) and oom.size > 0
    cause = "fragmentation" if fits else "live data"
    return {"cause": cause, "live_bytes": oom.live, "kept_free_bytes": kept}
