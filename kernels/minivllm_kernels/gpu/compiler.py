"""A Triton back end that compiles each launch for a target GPU, and runs nothing."""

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

from minivllm_kernels.gpu.backend import Grid, TritonBackend
from minivllm_kernels.gpu.targets import TARGETS, Target
from minivllm_kernels.quantised import Quantised
from minivllm_kernels.shapes import Format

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
    """One specialisation of a kernel, and what compiling it showed."""

    kernel: str
    constants: dict[str, Any]
    absent: list[str]  # The arguments that are None. Triton specialises on those too.
    registers: int | None = None
    spill_bytes: int | None = None
    shared_bytes: int | None = None
    matrix_instruction: str | None = None
    error: str | None = None


class Compiler(TritonBackend):
    """Works on meta tensors. With `warm`, it also leaves each kernel in Triton's cache."""

    def __init__(self, target: str, warm: bool = False) -> None:
        super().__init__(torch.device("meta"), 1)
        self._target = TARGETS[target]
        self._warm = warm
        self.arch = self._target.arch
        self.variants: dict[str, Variant] = {}
        self._quantised: dict[object, Quantised] = {}

    def quantise(self, weight: Tensor, format: Format, group: int | None) -> Quantised:
        """Once for each shape, since a layer may have hundreds of experts."""
        key = weight.shape, format, group
        if key not in self._quantised:
            self._quantised[key] = super().quantise(weight, format, group)
        return self._quantised[key]

    def launch(self, kernel: Any, grid: Grid, args: tuple[Any, ...], **constants: Any) -> None:
        types = dict(zip(kernel.arg_names, map(_type_of, args), strict=False))
        key = repr((kernel.__name__, types, constants))
        if key in self.variants:
            return
        variant = Variant(kernel.__name__, constants, [name for name in types if not types[name]])
        try:
            variant = _inspect(variant, self._compile(kernel, types, constants), self._target)
            if self._warm:
                mocks = [arg.dtype if isinstance(arg, Tensor) else arg for arg in args]
                kernel.warmup(*mocks, grid=grid, **constants, enable_fp_fusion=True)
        except Exception as error:  # Triton and the assemblers raise many types.
            variant = variant._replace(error=" ".join(str(error).split())[-300:] or repr(error))
        self.variants[key] = variant

    def _compile(self, kernel: Any, types: dict[str, str | None], constants: dict[str, Any]) -> Any:
        options = {name: value for name, value in constants.items() if name not in kernel.arg_names}
        constexprs = {name: constants.get(name) for name in kernel.arg_names if not types.get(name)}
        signature = {name: types.get(name) or "constexpr" for name in kernel.arg_names}
        # As at run time, every pointer is aligned except a batch's int32 views of one buffer.
        aligned = {
            (index,): [["tt.divisibility", 16]]
            for index, kind in enumerate(signature.values())
            if kind.startswith("*") and kind != "*i32"
        }
        target = GPUTarget(self._target.vendor, self._target.arch, self._target.warp_size)
        source = ASTSource(kernel, signature, constexprs, aligned)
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
        registers = _number(r"REG:(\d+)", usage)
        spills = _number(r"STACK:(\d+)", usage)
    else:
        assembly = compiled.asm["amdgcn"]
        registers = _number(r"\.vgpr_count:\s*(\d+)", assembly)
        spills = _number(r"\.private_segment_fixed_size:\s*(\d+)", assembly)
    matrix = _MATRIX_INSTRUCTIONS.search(assembly)
    shared = compiled.metadata.shared
    total_registers = registers * compiled.metadata.num_warps * target.warp_size
    error = None
    if shared > target.max_shared_bytes:
        error = f"needs {shared:,} bytes of shared memory; the GPU has {target.max_shared_bytes:,}."
    elif total_registers > target.max_registers:
        error = f"needs {total_registers:,} registers; the GPU has {target.max_registers:,}."
    return variant._replace(
        registers=registers,
        spill_bytes=spills,
        shared_bytes=shared,
        matrix_instruction=matrix[1] if matrix else None,
        error=error,
    )


def _number(pattern: str, text: str) -> int:
    match = re.search(pattern, text)
    if not match:
        raise RuntimeError(f"The compiler's output has no {pattern}")
    return int(match[1])
