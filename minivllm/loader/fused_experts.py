"""Finds one expert's matrix in a checkpoint that keeps all of a layer's in one tensor."""

import re
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from minivllm.errors import InputError

_EXPERT = re.compile(r"(.*experts)\.(\d+)\.(gate|up|down)_proj")


class FusedExpert(NamedTuple):
    tensor: str  # The name of the fused weights. That of their bias or their scales adds a suffix.
    expert: int
    projection: str
    interleaved: bool  # As in gpt-oss: gate and up alternate, and floats are [inputs, outputs].

    def take(self, read: Callable[[str], Tensor], suffix: str = "") -> Tensor:
        """The expert's rows of the tensor with this suffix."""
        fused = read(self.tensor + suffix)
        if self.expert >= len(fused):
            raise InputError(f"{self.tensor} has {len(fused)} experts, and config.json has more.")
        rows = fused[self.expert]
        if self.interleaved and not suffix:
            rows = rows.T
        if self.projection == "down":
            return rows
        half = int(self.projection == "up")
        return rows[half::2] if self.interleaved else rows.chunk(2)[half]


def locate_expert(module: str, interleaved: bool) -> FusedExpert | None:
    """Where a module such as `experts.3.up_proj` would be, if the checkpoint were fused."""
    if not (match := _EXPERT.fullmatch(module)):
        return None
    experts, index, projection = match.groups()
    tensor = "down_proj" if projection == "down" else "gate_up_proj"
    return FusedExpert(f"{experts}.{tensor}", int(index), projection, interleaved)
