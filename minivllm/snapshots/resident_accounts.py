"""Adds the process's resident memory to each snapshot, and with `native` what malloc holds."""

from typing import Any

from minivllm.snapshots.native import NativeHistory
from minivllm.snapshots.resident import Reading, Resident, reachable_tensors
from minivllm.snapshots.resident_heaps import Range

_BYTES_PER_EVENT = 60  # A CPU's trace keeps two tuples, a block and four integers for five events.


def account(
    reading: Reading,
    snapshot: dict[str, Any],
    on_cpu: bool,
    native: NativeHistory | None,
    python_heap: bool,
) -> Resident | None:
    """Returns the snapshot's `resident`, and gives it a segment for each stack that memray saw."""
    if on_cpu:
        tensors = [(segment["address"], segment["total_size"]) for segment in snapshot["segments"]]
        trace = [event for events in snapshot["device_traces"] for event in events]
    else:
        tensors, trace = reachable_tensors(), []
    trace_bytes = _BYTES_PER_EVENT * len(trace)
    if native is None:
        return reading.split(tensors, trace_bytes)

    traced: set[Range] = {(event.get("addr", 0), event["size"]) for event in trace}
    counted = {address for address, _ in tensors}
    if python_heap:
        counted |= reading.python_addresses()
    memory = native.snapshot(traced, counted)
    snapshot["segments"] += memory.segments
    resident = reading.split(tensors, trace_bytes + memory.own_bytes, memory.ranges)
    return resident and resident | {"scratch": memory.scratch}
