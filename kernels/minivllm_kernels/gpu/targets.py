"""The GPUs that `minivllm build` can compile for, whether or not one is present."""

from typing import NamedTuple


class Target(NamedTuple):
    vendor: str
    arch: int | str
    warp_size: int
    max_shared_bytes: int  # The limits are those of one thread block.
    max_registers: int


TARGETS = {
    "sm_80": Target("cuda", 80, 32, 163 << 10, 1 << 16),
    "sm_90": Target("cuda", 90, 32, 227 << 10, 1 << 16),
    "sm_100": Target("cuda", 100, 32, 227 << 10, 1 << 16),
    "gfx942": Target("hip", "gfx942", 64, 64 << 10, 1 << 17),
}
