"""The fastest arithmetic that the processor offers for some weights, and why it may be idle."""

import torch

from minivllm_kernels.cpu import isa
from minivllm_kernels.cpu.backend import CpuBackend


def fastest_unit(ops: CpuBackend, weights: torch.dtype, are_integers: bool) -> CpuBackend:
    """The back end that no option or variable holds back."""
    free = CpuBackend(ops.device, ops.threads, isa.fastest(ops.threads).name)
    return free.with_arithmetic("int8" if are_integers else "auto", weights)


def idle_unit(ops: CpuBackend, weights: torch.dtype, are_integers: bool) -> str:
    """A sentence on a faster unit that `ops` leaves idle, or an empty string if there is none."""
    newest = next(iter(isa.listed().values()))
    if fault := newest.why_unusable(ops.threads):
        return f"AMX is idle, and is not counted in the limit: {fault}."

    best = fastest_unit(ops, weights, are_integers)
    if sentence := _describe_gain(best, ops):
        if isa.forced() and isa.forced() != isa.fastest(ops.threads).name:
            return f"{sentence}, because {isa.VARIABLE} is {isa.forced()}."
        return f"{sentence}, because --arithmetic or --kv-cache-dtype asks for {ops.arithmetic}."
    if not are_integers and weights != torch.bfloat16:
        for_bf16 = fastest_unit(ops, torch.bfloat16, are_integers=False)
        if for_bf16.arithmetic == "bfloat16" and (sentence := _describe_gain(for_bf16, ops)):
            return f"{sentence}, because it takes only bfloat16 weights. Try --dtype bfloat16."
    return ""


def _describe_gain(faster: CpuBackend, ops: CpuBackend) -> str | None:
    units = [(isa.listed()[one.isa], one.arithmetic) for one in (faster, ops)]
    gain = isa.gain(*units)
    if gain < isa.MIN_GAIN:
        return None
    return (
        f"{faster.arithmetic} arithmetic on {faster.isa} has {gain:.1f} times the peak rate of "
        f"{ops.arithmetic} on {ops.isa}. It is idle"
    )
