"""From the plain data of a PyTorch snapshot, old or new, to a Snapshot."""

from collections import Counter, defaultdict
from typing import Any

from minivllm.errors import InputError
from minivllm.snapshots.schema import ACCOUNTS_KEY, ACCOUNTS_VERSION, ENGINE_COUNTS
from minivllm_bench.memdiff.fields import Entry, Malformed, entries, text, whole
from minivllm_bench.memdiff.replay import LiveBlocks, replay
from minivllm_bench.memdiff.snapshot import Device, Snapshot
from minivllm_bench.memdiff.stacks import StackTable

MAX_DEVICES, MAX_REPEATS = 1024, 16
_STATES = ("active_allocated", "active_pending_free", "active_awaiting_free", "inactive")


def parse(root: Any, name: str) -> Snapshot:
    try:
        return _Parser(name).parse(root)
    except Malformed as error:
        raise InputError(f"{name} is not a usable memory snapshot: {error}.") from None


class _Parser:
    def __init__(self, name: str) -> None:
        self._name = name
        self._stacks = StackTable()
        self._devices: dict[int, Device] = defaultdict(Device)
        self._live: dict[int, LiveBlocks] = defaultdict(dict)
        self._visits: Counter[int] = Counter()

    def parse(self, root: Any) -> Snapshot:
        if isinstance(root, list) and root:  # Before PyTorch 2.0 there were only segments.
            root = {"segments": root}
        if type(root) is not dict or "segments" not in root:
            raise Malformed("it has no segments. Make one with torch.cuda.memory._dump_snapshot")
        for segment in entries(root["segments"], "segments"):
            if segment is root:
                raise Malformed("it holds itself")
            self._add_segment(segment)

        traces = root.get("device_traces") or []
        if not isinstance(traces, list | tuple) or len(traces) > MAX_DEVICES:
            raise Malformed("device_traces should be a list for each device")
        accounts = _accounts(root[ACCOUNTS_KEY]) if ACCOUNTS_KEY in root else None
        for index in sorted({*self._devices, *(i for i, trace in enumerate(traces) if trace)}):
            events = self._visit(traces[index], "events") if index < len(traces) else []
            replay(events, self._live[index], self._devices[index], self._stacks)
            if accounts and accounts["trace_is_cut"]:
                self._devices[index].doubt = "lost its start; record with a larger max_events"
        table, devices = self._stacks, dict(sorted(self._devices.items()))
        # Marks alone may mean that allocations were not traced. In our own files they always are.
        traced = any(len(one.timeline) > 1 or (accounts and one.events) for one in devices.values())
        return Snapshot(self._name, devices, table.stacks, table.sizes, accounts, traced)

    def _visit(self, value: Any, what: str) -> list[Entry]:
        """A pickle can name one list many times, which would multiply the work."""
        self._visits[id(value)] += 1
        if value and self._visits[id(value)] > MAX_REPEATS:
            raise Malformed(f"one list of {what} appears again and again")
        return entries(value, what)

    def _add_segment(self, segment: Entry) -> None:
        index = whole(segment, "device", "a segment", 0)
        if index >= MAX_DEVICES:
            raise Malformed(f"a segment is on device {index}")
        device, live = self._devices[index], self._live[index]
        reserved = whole(segment, "total_size", "a segment")
        start = address = whole(segment, "address", "a segment", 0)
        free, in_use = 0, False
        for block in self._visit(segment.get("blocks"), "blocks"):
            if block is segment:
                raise Malformed("a segment holds itself")
            size, state = whole(block, "size", "a block"), text(block, "state", "a block")
            if state not in _STATES:
                raise Malformed(f"a block is in the unknown state {state[:40]!r}")
            if state == "inactive":
                free += size
                device.largest_free = max(device.largest_free, size)
            else:
                in_use = True
                requested, stack = self._request(block, size)
                if requested > size:
                    raise Malformed("a block is smaller than what was requested of it")
                live[whole(block, "address", "a block", address)] = requested, stack
                device.requested += requested
                if state == "active_allocated":
                    device.allocated += size
                    device.at_end[stack] += size
                    device.live_blocks += 1
            address += size
        if address - start > reserved:
            raise Malformed("the blocks of a segment add up to more than the segment")
        device.reserved += reserved
        device.stranded += free if in_use else 0

    def _request(self, block: Entry, size: int) -> tuple[int, int]:
        """The bytes that were asked for, and the stack that asked."""
        origin = block
        if history := block.get("history"):  # The older layout. The newest use comes first.
            [origin] = entries(history[:1] if type(history) is list else history, "history")[:1]
            size = whole(origin, "real_size", "a block's history", size)
        requested = whole(block, "requested_size", "a block", size)
        return requested, self._stacks.number(origin.get("frames"), requested)


def _accounts(stored: Any) -> dict[str, Any]:
    [accounts] = entries([stored], "accounts")
    version = whole(accounts, "schema_version", "its minivllm part")
    if version != ACCOUNTS_VERSION:
        raise Malformed(f"its schema_version is {version}. Upgrade minivllm")
    return {
        "device": text(accounts, "device", "its minivllm part"),
        "trace_is_cut": accounts.get("trace_is_cut") is True,
        "engines": [
            {name: whole(engine, name, "an engine") for name in ENGINE_COUNTS}
            for engine in entries(accounts.get("engines"), "engines")
        ],
    }
