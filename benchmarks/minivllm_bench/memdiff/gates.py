"""Limits on growth, as sizes or percentages."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from minivllm.errors import InputError
from minivllm.utils.units import format_size, parse_size

Totals = dict[str, Any]  # The record's figures for a snapshot, or for one of its devices.

RECORD_HISTORY = "Call torch.cuda.memory._record_memory_history() before the work"
RECORD_EXACT = "Run minivllm record with --exact"
_PEAK = "peak_bytes"
_RESIDENT = "resident_bytes"  # Of the process, so no device has its own.
_PERCENTAGE = re.compile(r"(\d{1,9}(?:\.\d{0,9})?|\.\d{1,9})\s*%")


@dataclass(frozen=True)
class GrowthGate:
    metric: str  # A key of the totals.
    limit: str  # As the user wrote it.
    size: int = 0
    fraction: Fraction | None = None  # Of the first snapshot. If set, it replaces `size`.

    @classmethod
    def parse(cls, flag: str, metric: str, limit: str) -> GrowthGate:
        if match := _PERCENTAGE.fullmatch(limit.strip()):
            return cls(metric, limit, fraction=Fraction(match[1]) / 100)
        # A bare 0.05 is more likely a fraction than a twentieth of a byte.
        if not re.fullmatch(r"\s*\d*\.\d*\s*", limit):
            with contextlib.suppress(InputError, OverflowError):
                return cls(metric, limit, size=parse_size(limit))
        raise InputError(
            f"{flag} must be a size such as 10MiB or a percentage such as 5%, not {limit!r}."
        )

    def judge(self, before: Totals, after: Totals) -> dict[str, Any]:
        """The total must be within the limit, and so must each device that both sides have."""
        verdict = {"metric": self.metric, "limit": self.limit}
        what = self.metric.removesuffix("_bytes").capitalize() + " memory"
        if reason := self._why_unknown(before, after):
            unknown = {"limit_bytes": None, "growth_bytes": None, "outcome": "refused"}
            return verdict | unknown | {"reason": f"{what} cannot be judged: {reason}."}

        results = [self._compare(what, before, after)]
        earlier = {totals["device"]: totals for totals in before["devices"]}
        for totals in after["devices"]:
            index = totals["device"]
            if index in earlier and len(earlier) > 1 and self.metric != _RESIDENT:
                results.append(self._compare(f"{what} on device {index}", earlier[index], totals))
        verdict |= next((result for result in results if result["outcome"] == "failed"), results[0])
        # An allocation that failed is in no total, so it fails a peak gate by itself.
        if self.metric == _PEAK and after["out_of_memory_count"] > before["out_of_memory_count"]:
            return verdict | {"outcome": "failed", "reason": f"{after['file']} ran out of memory."}
        return verdict

    def _why_unknown(self, before: Totals, after: Totals) -> str | None:
        if self.metric == _RESIDENT:
            lacking = (side["file"] for side in (before, after) if not side[_RESIDENT])
            advice = "Record it on Linux, with `minivllm record` or memory_snapshot"
            return next((f"{file} does not have it. {advice}" for file in lacking), None)
        if before["on_cpu"] != after["on_cpu"]:
            return "one snapshot is of a CPU and the other of a GPU"
        for side in (before, after):
            # `minivllm record` leaves no trace, and a clean program may end with no tensor.
            is_ours = side["on_cpu"] and side[_RESIDENT]
            if not (side["reserved_bytes"] or is_ours) and side["peak_bytes"] is None:
                return f"{side['file']} holds no memory and no trace, so the work ran elsewhere"
            if side[self.metric] is None:
                advice = RECORD_EXACT if side["on_cpu"] else RECORD_HISTORY
                return f"{side['file']} has no trace. {advice}"
            if self.metric == _PEAK and side["peak_doubts"]:
                return side["peak_doubts"][0]
        if self.fraction is not None and before[self.metric] == 0 < after[self.metric]:
            return "it starts at zero, which has no percentage. Give a size"
        return None

    def _compare(self, what: str, before: Totals, after: Totals) -> dict[str, Any]:
        growth = after[self.metric] - before[self.metric]
        limit = self.size if self.fraction is None else int(before[self.metric] * self.fraction)
        failed = growth > limit
        direction = "grew" if growth > 0 else "fell"
        change = f"{direction} by {format_size(abs(growth))}" if growth else "did not change"
        relation = "past" if failed else "within"
        return {
            "limit_bytes": limit,
            "growth_bytes": growth,
            "outcome": "failed" if failed else "passed",
            "reason": f"{what} {change}, {relation} the limit of {self.limit}.",
        }
