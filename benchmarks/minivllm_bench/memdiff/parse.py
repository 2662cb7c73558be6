"""From the plain data of a PyTorch snapshot, old or new, to a Snapshot."""

from collections import Counter, defaultdict
from typing import Any

from minivllm.errors import InputError
from minivllm.snapshots.schema import ENGINE_COUNTS, METADATA_KEY, METADATA_VERSION
from minivllm_bench.memdiff.fields import (
    Entry,
    MalformedError,
    as_entries,
    as_plain,
    get_int,
    get_str,
    read_events,
)
from minivllm_bench.memdiff.holders import name_by_holder, read_holders
from minivllm_bench.memdiff.invariants import Heap
from minivllm_bench.memdiff.replay import replay
from minivllm_bench.memdiff.resident import ooms_with_totals, parse_resident
from minivllm_bench.memdiff.snapshot import DeviceMemory, Snapshot
from minivllm_bench.memdiff.stacks import StackTable

MAX_DEVICES = 1024
MAX_VISITS = 16  # To one list.
_STATES = ("active_allocated", "active_pending_free", "active_awaiting_free", "inactive")


def parse(root: Any, name: str) -> Snapshot:
    try:
        return _Parser().parse(root, name)
    except MalformedError as error:
        raise InputError(f"{name} is not a usable memory snapshot: {error}.") from None
    except RecursionError:  # From comparing two frames.
        raise InputError(f"{name} is not a usable memory snapshot: a frame holds itself.") from None


class _Parser:
    def __init__(self) -> None:
        self._stacks = StackTable()
        self._devices: dict[int, DeviceMemory] = defaultdict(DeviceMemory)
        self._heaps: dict[int, Heap] = defaultdict(Heap)
        self._visits: Counter[int] = Counter()

    def parse(self, root: Any, name: str) -> Snapshot:
        if isinstance(root, list) and root:  # Before PyTorch 2.0 there were only segments.
            root = {"segments": root}
        if type(root) is not dict or "segments" not in root:
            raise MalformedError("it has no segments. Use torch.cuda.memory._dump_snapshot")
        for segment in as_entries(root["segments"], "segments"):
            if segment is root:
                raise MalformedError("it holds itself")
            self._add_segment(segment)

        traces = root.get("device_traces") or []
        if not isinstance(traces, list | tuple) or len(traces) > MAX_DEVICES:
            raise MalformedError("device_traces should be a list for each device")
        metadata = _metadata(root[METADATA_KEY]) if METADATA_KEY in root else None
        if metadata:
            metadata["resident"] = parse_resident(root[METADATA_KEY].get("resident"), self._stacks)
            metadata |= read_holders(metadata)
            name_by_holder(metadata["holders"], self._devices, self._stacks)
        # By default `minivllm record` writes no event but that of running out of memory.
        is_untraced = metadata is not None and metadata.get("has_trace") is False
        indices = {*self._devices, *(index for index, trace in enumerate(traces) if trace)}
        devices = {index: self._devices[index] for index in sorted(indices)}
        for index, device in devices.items():
            trace = self._visit(traces[index], "events") if index < len(traces) else []
            events = read_events(trace)
            replay(trace, events, device, self._stacks)
            device.ooms = ooms_with_totals(trace, device)
            if not trace or is_untraced:
                device.peak_warning = "is missing"
            elif contradiction := self._heaps[index].contradiction(events):
                device.peak_warning = f"contradicts its segments: {contradiction}"
            elif metadata and metadata["trace_is_cut"]:
                device.peak_warning = "lost its start; record with a larger max_events"
        # PyTorch may write marker events without tracing allocations. Our recorder always traces.
        traced = not is_untraced and any(
            len(device.timeline) > 1 or (metadata and device.num_events)
            for device in devices.values()
        )
        return Snapshot(name, devices, self._stacks.stacks, self._stacks.sizes, metadata, traced)

    def _visit(self, value: Any, what: str) -> list[Entry]:
        """A pickle can refer to one list many times, which would multiply the work."""
        self._visits[id(value)] += 1
        if value and self._visits[id(value)] > MAX_VISITS:
            raise MalformedError(f"one list of {what} appears again and again")
        return as_entries(value, what)

    def _add_segment(self, segment: Entry) -> None:
        index = get_int(segment, "device", "a segment", default=0)
        if index >= MAX_DEVICES:
            raise MalformedError(f"a segment is on device {index}")
        device = self._devices[index]
        reserved = get_int(segment, "total_size", "a segment")
        start = get_int(segment, "address", "a segment", default=0)
        if not segment.get("is_expandable"):  # Such a one is mapped in parts, and never allocated.
            self._heaps[index].add_segment(start, reserved)
        offset = 0
        free_bytes = 0
        in_use = False
        for block in self._visit(segment.get("blocks"), "blocks"):
            if block is segment:
                raise MalformedError("a segment holds itself")
            size = get_int(block, "size", "a block")
            state = get_str(block, "state", "a block")
            if state not in _STATES:
                raise MalformedError(f"a block is in the unknown state {state[:40]!r}")
            if state == "inactive":
                free_bytes += size
                device.largest_free = max(device.largest_free, size)
            else:
                in_use = True
                requested, stack_id = self._request(block, size)
                address = get_int(block, "address", "a block", default=start + offset)
                device.blocks[address] = requested, stack_id
                self._heaps[index].add_block(address, requested, state == "active_allocated")
                device.requested += requested
                if state == "active_allocated":
                    device.allocated += size
                    device.at_end[stack_id] += size
                    device.live_blocks += 1
            offset += size
        if offset > reserved:
            raise MalformedError("the blocks of a segment add up to more than the segment")
        device.reserved += reserved
        if in_use:
            device.stranded += free_bytes

    def _request(self, block: Entry, size: int) -> tuple[int, int]:
        """The bytes that were asked for, and the id of the stack that asked."""
        allocation = block
        if history := block.get("history"):  # The older layout. The newest use comes first.
            allocation = as_entries(history[:1] if type(history) is list else history, "history")[0]
        real_size = get_int(allocation, "real_size", "a block's history", size) if history else size
        requested = get_int(block, "requested_size", "a block", default=real_size)
        if requested > size:
            raise MalformedError("a block is smaller than what was requested of it")
        return requested, self._stacks.intern(allocation.get("frames"), requested)


def _metadata(stored: Any) -> dict[str, Any]:
    [metadata] = as_entries([stored], "minivllm parts")
    version = get_int(metadata, "schema_version", "its minivllm part")
    if version != METADATA_VERSION:
        raise MalformedError(f"its schema_version is {version}. Upgrade minivllm")
    return as_plain(metadata, "its minivllm part") | {
        "device": get_str(metadata, "device", "its minivllm part"),
        "trace_is_cut": metadata.get("trace_is_cut") is True,
        "engines": [
            {name: get_int(engine, name, "an engine") for name in ENGINE_COUNTS}
            for engine in as_entries(metadata.get("engines"), "engines")
        ],
    }
