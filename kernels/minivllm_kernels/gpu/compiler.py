"""A Triton back end that compiles each launch for a named card, and runs nothing."""

from __future__ import annotations

import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from minivllm_kernels.errors import InputError
from minivllm_kernels.gpu.backend import TritonBackend
from minivllm_kernels.gpu.targets import TARGETS, Target

_TYPES = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int32: "*i32",
    torch.uint8: "*u8",
    int: "i32",
    float: "fp32",
}
_MATRIX_INSTRUCTIONS = re.compile(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma|v_mfma)")


class Variant(NamedTuple):
    kernel: str
    constants: dict[str, Any]
    absent: list[str]  # Arguments that are None, which changes the code too.
    registers: int | None = None
    spill_bytes: int | None = None
    shared_bytes: int | None = None
    matrix_instruction: str | None = None
    error: str | None = None


class Compiler(TritonBackend):
    """Its tensors have shapes and no memory. With `warm`, launches also enter Triton's cache."""

    def __init__(self, target: str, warm: bool = False) -> None:
        super().__init__(torch.device("meta"), 1)
        self._target, self._warm = TARGETS[target], warm
        self.arch = self._target.arch
        self.variants: dict[str, Variant] = {}

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        named = dict(zip(kernel.arg_names, arguments, strict=False))
        types = {name: _type_of(value) for name, value in named.items()}
        key = repr((kernel.__name__, types, constants))
        if key in self.variants:
            return
        variant = Variant(kernel.__name__, constants, [name for name in named if not types[name]])
        try:
            variant = _inspect(variant, self._compile(kernel, types, constants), self._target)
            if self._warm:
                stand_ins = [one.dtype if isinstance(one, Tensor) else one for one in arguments]
                kernel.warmup(*stand_ins, grid=grid, **constants, enable_fp_fusion=True)
        except Exception as error:  # Triton and the assemblers raise many kinds.
            variant = variant._replace(error=" ".join(str(error).split())[-300:] or repr(error))
        self.variants[key] = variant

    def _compile(self, kernel: Any, types: dict[str, str | None], constants: dict[str, Any]) -> Any:
        options = {name: value for name, value in constants.items() if name not in kernel.arg_names}
        fixed = {name: constants.get(name) for name in kernel.arg_names if not types.get(name)}
        signature = {name: types.get(name) or "constexpr" for name in kernel.arg_names}
        # As at run time: torch aligns its tensors, but a batch's lie end to end in one.
        aligned = {
            (index,): [["tt.divisibility", 16]]
            for index, kind in enumerate(signature.values())
            if kind.startswith("*") and kind != "*i32"
        }
        target = GPUTarget(self._target.vendor, self._target.arch, self._target.warp)
        source = ASTSource(kernel, signature, fixed, aligned)
        return triton.compile(source, target=target, options=options | {"enable_fp_fusion": True})


def _type_of(value: Any) -> str | None:
    return None if value is None else _TYPES[getattr(value, "dtype", type(value))]


def _inspect(variant: Variant, compiled: Any, target: Target) -> Variant:
    if target.vendor == "cuda":
        assembly = compiled.asm["ptx"]
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        registers, spills = _number(r"REG:(\d+)", usage), _number(r"STACK:(\d+)", usage)
    else:
        assembly = compiled.asm["amdgcn"]
        registers = _number(r"\.vgpr_count:\s*(\d+)", assembly)
        spills = _number(r"\.private_segment_fixed_size:\s*(\d+)", assembly)
    matrix, shared = _MATRIX_INSTRUCTIONS.search(assembly), compiled.metadata.shared
    threads, error = compiled.metadata.num_warps * target.warp, None
    if shared > target.shared_bytes:
        error = f"It needs {shared:,} bytes of shared memory, of {target.shared_bytes:,}."
    elif registers * threads > target.registers:
        error = f"It needs {registers * threads:,} registers, of {target.registers:,}."
    return variant._replace(
        registers=registers,
        spill_bytes=spills,
        shared_bytes=shared,
        matrix_instruction=matrix[1] if matrix else None,
        error=error,
    )


def _number(pattern: str, text: str) -> int:
    if not (match := re.search(pattern, text)):
        raise InputError(f"The compiler's output has no {pattern}")
    return int(match[1])
