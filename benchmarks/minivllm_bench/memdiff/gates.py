"""Limits on growth, as sizes or percentages."""

from __future__ import annotations

import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from minivllm.errors import InputError
from minivllm.utils.units import format_size, parse_size

Side = dict[str, Any]  # The totals of a snapshot, or of one of its devices.

_PERCENTAGE = re.compile(r"(\d{1,9}(?:\.\d{0,9})?|\.\d{1,9})\s*%")


@dataclass(frozen=True)
class Gate:
    metric: str  # A key of the totals.
    limit: str  # As the user wrote it.
    size: int | None
    share: Fraction | None

    @classmethod
    def parse(cls, flag: str, metric: str, limit: str) -> Gate:
        if match := _PERCENTAGE.fullmatch(limit.strip()):
            return cls(metric, limit, None, Fraction(match[1]) / 100)
        try:
            # A bare 0.05 is more likely a share than a twentieth of a byte.
            if re.fullmatch(r"\s*\d*\.\d*\s*", limit):
                raise ValueError
            return cls(metric, limit, parse_size(limit), None)
        except (ValueError, OverflowError):
            raise InputError(
                f"{flag} must be a size such as 10MiB or a percentage such as 5%, not {limit!r}."
            ) from None

    def judge(self, before: Side, after: Side) -> dict[str, Any]:
        """The total must be within the limit, and so must each device that both sides have."""
        verdict = {"metric": self.metric, "limit": self.limit}
        what = self.metric.removesuffix("_bytes").capitalize() + " memory"
        if obstacle := self._obstacle(before, after):
            unknown = {"limit_bytes": None, "growth_bytes": None, "outcome": "refused"}
            return verdict | unknown | {"reason": f"{what} cannot be judged: {obstacle}."}

        earlier = {one["device"]: one for one in before["devices"]}
        parts = [self._compare(what, before, after)] + [
            self._compare(f"{what} on device {one['device']}", earlier[one["device"]], one)
            for one in after["devices"]
            if one["device"] in earlier and len(earlier) > 1
        ]
        verdict |= next((part for part in parts if part["outcome"] == "failed"), parts[0])
        if self._of_peak and after["out_of_memory_count"] > before["out_of_memory_count"]:
            # What could not be allocated is in no total.
            return verdict | {"outcome": "failed", "reason": f"{after['file']} ran out of memory."}
        return verdict

    @property
    def _of_peak(self) -> bool:
        return self.metric == "peak_bytes"

    def _obstacle(self, before: Side, after: Side) -> str | None:
        if before["on_cpu"] != after["on_cpu"]:
            return "one snapshot is of a CPU and the other of a GPU"
        for side in (before, after):
            if not side["reserved_bytes"] and side["peak_bytes"] is None:
                return f"{side['file']} holds no memory and no trace, so the work ran elsewhere"
            if side[self.metric] is None:
                return (
                    f"{side['file']} has no trace. "
                    "Call torch.cuda.memory._record_memory_history() before the work"
                )
            if self._of_peak and side["peak_doubts"]:
                return side["peak_doubts"][0]
        if self.share is not None and before[self.metric] == 0 < after[self.metric]:
            return "it starts at zero, which has no percentage. Give a size"
        return None

    def _compare(self, what: str, before: Side, after: Side) -> dict[str, Any]:
        start, growth = before[self.metric], after[self.metric] - before[self.metric]
        limit = self.size if self.size is not None else int(start * (self.share or 0))
        change = f"{'grew' if growth > 0 else 'fell'} by {format_size(abs(growth))}"
        return {
            "limit_bytes": limit,
            "growth_bytes": growth,
            "outcome": "failed" if growth > limit else "passed",
            "reason": f"{what} {change if growth else 'did not change'}, "
            f"{'past' if growth > limit else 'within'} the limit of {self.limit}.",
        }
