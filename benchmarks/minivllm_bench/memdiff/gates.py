"""Limits on growth, as sizes or percentages."""

from __future__ import annotations

import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from minivllm.units import format_size, parse_size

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
            raise ValueError(
                f"{flag} must be a size such as 10MiB or a percentage such as 5%, not {limit!r}."
            ) from None

    def judge(self, before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
        verdict = {"metric": self.metric, "limit": self.limit}
        what = self.metric.removesuffix("_bytes").capitalize()

        def refused(reason: str) -> dict[str, Any]:
            unknown = {"limit_bytes": None, "growth_bytes": None, "outcome": "refused"}
            return verdict | unknown | {"reason": f"{what} memory cannot be judged: {reason}."}

        for side in (before, after):
            if side[self.metric] is None:
                return refused(
                    f"{side['file']} has no trace. "
                    "Call torch.cuda.memory._record_memory_history() before the work"
                )
        start, growth = before[self.metric], after[self.metric] - before[self.metric]
        if self.share is not None and start == 0 and growth > 0:
            return refused("it starts at zero, which has no percentage. Give a size")
        limit = self.size if self.size is not None else int(start * (self.share or 0))
        change = f"{'grew' if growth > 0 else 'fell'} by {format_size(abs(growth))}"
        return verdict | {
            "limit_bytes": limit,
            "growth_bytes": growth,
            "outcome": "failed" if growth > limit else "passed",
            "reason": f"{what} memory {change if growth else 'did not change'}, "
            f"{'past' if growth > limit else 'within'} the limit of {self.limit}.",
        }
