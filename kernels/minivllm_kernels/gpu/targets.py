"""The cards that kernels can be compiled for with none at hand."""

from typing import NamedTuple


class Target(NamedTuple):
    vendor: str
    arch: int | str
    warp: int
    shared_bytes: int  # These two are what one program may use.
    registers: int


TARGETS = {
    "sm_80": Target("cuda", 80, 32, 163 << 10, 1 << 16),
    "sm_90": Target("cuda", 90, 32, 227 << 10, 1 << 16),
    "sm_100": Target("cuda", 100, 32, 227 << 10, 1 << 16),
    "gfx942": Target("hip", "gfx942", 64, 64 << 10, 1 << 17),
}
