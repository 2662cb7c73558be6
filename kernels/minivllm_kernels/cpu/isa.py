"""The instruction sets that the C kernels were compiled for: their peak rates, and the fastest."""

import logging
import os
import time
from array import array
from functools import cache
from typing import NamedTuple

import torch

from minivllm_kernels.cpu import _native, jobs
from minivllm_kernels.errors import InputError

logger = logging.getLogger("minivllm.kernels")

VARIABLE = "MINIVLLM_CPU_ISA"
# bfloat16 has at least twice the rate of float32, or no more, so noise does not sway that choice.
MIN_GAIN = 1.4

_WITHOUT_BF16 = {"amx_bf16": "amx_int8", "avx512_bf16": "avx512_vnni", "neon_bf16": "neon_i8mm"}
_OPS_PER_LANE = {"float32": 2, "bfloat16": 4, "int8": 8}  # Of one vector instruction.
# A matrix instruction does the work of this many vector ones.
_MATRIX_FACTORS = {"amx_bf16": 256, "amx_int8": 256, "neon_bf16": 2, "neon_i8mm": 2}
_AMX_CYCLES = 32  # An AMX instruction takes about as long as this many vector ones.
_CHECK_FAULTS = {  # By `enum check_result`.
    1: "the system did not grant AMX's registers, as Linux before 5.16 and some sandboxes do not",
    2: "AMX's product differed from the vector kernels' at start-up",
}


class Isa(NamedTuple):
    name: str
    number: int  # Its place in the C module's list.
    lanes: int

    @property
    def has_bf16(self) -> bool:
        """Whether it rounds the inputs of a bfloat16 matrix to bfloat16 too."""
        return self.name in _WITHOUT_BF16

    @property
    def has_int16(self) -> bool:
        return self.name in ("avx2", "avx2_vnni", "avx512_vnni")

    @property
    def is_amx(self) -> bool:
        return self.name.startswith("amx")

    def without_bf16(self, for_int8: bool) -> "Isa":
        """The same kernels for other types, with no rounding to bfloat16."""
        if self.name == "amx_bf16" and not for_int8:
            return listed()["avx512_vnni"]
        return listed()[_WITHOUT_BF16.get(self.name, self.name)]

    def run(self, threads: int, program: bytes, log: bytearray | None = None) -> None:
        _native.run(self.number, threads, program, log)

    def probe(self, arithmetic: str, threads: int, steps: int) -> int:
        """Keeps every multiplier busy for a moment, and returns the operations."""
        sums = array("f", [0] * 4 * threads)  # One for each task.
        kernel = jobs.PROBE_INT8_OPS if arithmetic == "int8" else jobs.PROBE_FLOPS
        factor = 1 if arithmetic == "float32" else _MATRIX_FACTORS.get(self.name, 1)
        if self.is_amx and factor > 1:
            steps //= _AMX_CYCLES
        fields = jobs.NULL, jobs.array_ptr(sums), len(sums), steps
        self.run(threads, kernel.job.pack(kernel.number, *fields))
        instructions = steps * len(sums) * jobs.PROBE_ACCUMULATORS
        return instructions * self.lanes * _OPS_PER_LANE[arithmetic] * factor

    def why_unusable(self, threads: int) -> str | None:
        """AMX needs the system's permission, and must agree with the vectors on every thread."""
        if not self.is_amx:
            return None
        results = array("i", [0] * threads)
        self.run(threads, jobs.CHECK_AMX.job.pack(jobs.CHECK_AMX.number, jobs.array_ptr(results)))
        return _CHECK_FAULTS.get(max(results))


def listed() -> dict[str, Isa]:
    """Those that this processor has, newest first."""
    sets = enumerate(_native.instruction_sets())
    return {name: Isa(name, number, lanes) for number, (name, lanes) in sets}


def forced() -> str | None:
    return os.environ.get(VARIABLE) or None


def named(name: str, threads: int) -> Isa:
    if name not in listed():
        raise InputError(
            f"This processor cannot run the {name!r} kernels. "
            f"Unset {VARIABLE}, or set it to one of: {', '.join(listed())}."
        )
    if fault := listed()[name].why_unusable(threads):
        raise InputError(f"The {name} kernels cannot run: {fault}. Unset {VARIABLE}.")
    return listed()[name]


def usable(threads: int) -> list[Isa]:
    sets = list(listed().values())
    if fault := sets[0].why_unusable(threads):
        _warn_once(f"Running on the slower AVX-512 kernels: {fault}.")
        return [isa for isa in sets if not isa.is_amx]
    return sets


def fastest(threads: int) -> Isa:
    """Some processors multiply bfloat16 no faster than float32, and then rounding gains nothing."""
    newest = usable(threads)[0]
    if not newest.has_bf16 or newest.is_amx:
        return newest
    plain = newest.without_bf16(for_int8=True)
    return newest if gain((newest, "bfloat16"), (plain, "float32")) >= MIN_GAIN else plain


def for_arithmetic(isa: Isa, arithmetic: str, weights: torch.dtype, threads: int) -> Isa:
    """The set that multiplies such weights in this arithmetic: `isa`, or one of its kin."""
    if arithmetic != "bfloat16":
        may_round = weights == torch.bfloat16 and arithmetic != "float32"
        return isa if may_round else isa.without_bf16(for_int8=arithmetic == "int8")
    if forced() and not isa.has_bf16:
        raise InputError(f"The {isa.name} kernels have no bfloat16 arithmetic. Unset {VARIABLE}.")
    isa = isa if isa.has_bf16 else usable(threads)[0]
    if weights != torch.bfloat16 or not isa.has_bf16:
        remedy = "Add --dtype bfloat16" if isa.has_bf16 else "Leave --arithmetic unset"
        raise InputError(
            "bfloat16 arithmetic needs bfloat16 weights, and a processor with AMX, "
            f"AVX-512 BF16 or Arm's BF16. {remedy}."
        )
    return isa


@cache
def gain(unit: tuple[Isa, str], baseline: tuple[Isa, str]) -> float:
    """The ratio of two peak rates. The two take turns, so that both meet the same noise."""
    best = {unit: 0.0, baseline: 0.0}
    for _ in range(20):
        for isa, arithmetic in best:
            start = time.perf_counter()
            rate = isa.probe(arithmetic, threads=1, steps=1 << 12) / (time.perf_counter() - start)
            best[isa, arithmetic] = max(best[isa, arithmetic], rate)
    return best[unit] / best[baseline]


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)
