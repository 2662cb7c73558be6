"""The fastest arithmetic that the processor offers for some weights, and why it may be idle."""

import torch

from minivllm_kernels.cpu import isa
from minivllm_kernels.cpu.backend import CpuBackend

AMX_INT8_INPUTS = 64  # One tile instruction sums this many, which must share a scale.


def fastest_unit(ops: CpuBackend, weights: torch.dtype, are_integers: bool) -> CpuBackend:
    """The back end that no option or variable holds back."""
    free = CpuBackend(ops.device, ops.threads, isa.fastest(ops.threads).name)
    return free.with_arithmetic("int8" if are_integers else "auto", weights)


def idle_unit(
    ops: CpuBackend, weights: torch.dtype, are_integers: bool, group: int | None = None
) -> str:
    """A sentence on a faster unit that `ops` leaves idle, or an empty string if there is none.

    `group` is the number of inputs that share a scale, if the weights are quantised in groups.
    """
    newest = next(iter(isa.listed().values()))
    if fault := newest.why_unusable(ops.threads):
        return f"AMX is idle, and is not counted in the peak rate: {fault}."

    best = fastest_unit(ops, weights, are_integers)
    if sentence := _describe_gain(best, ops):
        if isa.forced() and isa.forced() != isa.fastest(ops.threads).name:
            return f"{sentence}, because {isa.VARIABLE} is {isa.forced()}."
        return f"{sentence}, because --arithmetic or --kv-cache-dtype asks for {ops.arithmetic}."
    if group:
        return _idle_for_group(ops, weights, are_integers, group)
    if not are_integers and weights != torch.bfloat16:
        for_bf16 = fastest_unit(ops, torch.bfloat16, are_integers=False)
        if for_bf16.arithmetic == "bfloat16" and (sentence := _describe_gain(for_bf16, ops)):
            return f"{sentence}, because it takes only bfloat16 weights. Try --dtype bfloat16."
    return ""


def _idle_for_group(ops: CpuBackend, weights: torch.dtype, are_integers: bool, group: int) -> str:
    """Some groups send a matmul to slower kernels than the back end's name suggests."""
    if not are_integers:
        used = ops.with_arithmetic("float32", weights)
        cause = "it takes fp8 weights only with one scale for each output"
    elif isa.listed()[ops.isa].is_amx and group % AMX_INT8_INPUTS:
        used = CpuBackend(ops.device, ops.threads, "avx512_vnni", int8_inputs=True)
        cause = f"it takes only groups that are multiples of {AMX_INT8_INPUTS}"
    else:
        return ""
    sentence = _describe_gain(ops, used) if used.isa != ops.isa else None
    return f"{sentence}, because {cause}, and these have groups of {group}." if sentence else ""


def _describe_gain(faster: CpuBackend, ops: CpuBackend) -> str | None:
    units = [(isa.listed()[one.isa], one.arithmetic) for one in (faster, ops)]
    gain = isa.gain(*units)
    if gain < isa.MIN_GAIN:
        return None
    return (
        f"{faster.arithmetic} arithmetic on {faster.isa} has {gain:.1f} times the peak rate of "
        f"{ops.arithmetic} on {ops.isa}. It is idle"
    )
