"""Python's own objects and NumPy's arrays, as segments: one for each stack that holds any."""

import sys
import tracemalloc
from typing import Any

from minivllm.snapshots.buffers import segment
from minivllm.snapshots.schema import OBJECTS
from minivllm.snapshots.stacks import OUR_FOLDER

Places = tuple[tuple[str, int], ...]  # Files and lines, innermost first.

DEPTH = 8  # Frames that tracemalloc keeps for an allocation.
_FIRST_ADDRESS = 1 << 62  # Past every real address.


def python_segments() -> list[dict[str, Any]]:
    # The interpreter's cache of attribute names holds strings that come and go.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    segments = []
    address = _FIRST_ADDRESS
    for group in tracemalloc.take_snapshot().statistics("traceback"):
        innermost_first = list(reversed(group.traceback))
        if any(frame.filename.startswith(OUR_FOLDER) for frame in innermost_first):
            continue
        frames = [
            {"filename": frame.filename, "line": frame.lineno, "name": OBJECTS}
            for frame in innermost_first
        ]
        segments.append(segment(address, group.size, frames))
        address += group.size
    return segments


def addresses_by_stack(segments: list[dict[str, Any]]) -> dict[Places, int]:
    """Those of `python_segments`."""
    return {
        tuple((frame["filename"], frame["line"]) for frame in one["frames"]): one["address"]
        for one in segments
        if one.get("frames") and one["frames"][0]["name"] == OBJECTS
    }


def traced_stack(value: object) -> Places:
    frames = tracemalloc.get_object_traceback(value) or ()
    return tuple((frame.filename, frame.lineno) for frame in reversed(frames))
