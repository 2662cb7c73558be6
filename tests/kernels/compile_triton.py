"""Compiles each launch of the Triton back end for the GPU named on the command line.

A process of its own, because one that interprets kernels cannot compile them.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from minivllm.core.step import Span
from minivllm.runtime.inputs import InputBuffer
from minivllm_kernels.gpu.backend import TritonBackend
from minivllm_kernels.interface import QKV
from minivllm_kernels.shapes import Heads

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
TYPES = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int32: "*i32",
    int: "i32",
    float: "fp32",
}


class Compiler(TritonBackend):
    def launch(self, kernel, grid, *arguments, **constants):
        options = {
            key: constants.pop(key) for key in ("num_warps", "num_stages") if key in constants
        }
        signature, aligned = {}, {}
        for index, (name, value) in enumerate(zip(kernel.arg_names, arguments, strict=False)):
            if value is None:
                constants[name] = None
                continue
            signature[name] = TYPES[getattr(value, "dtype", type(value))]
            if signature[name] not in ("*i32", "i32", "fp32"):
                aligned[index,] = [["tt.divisibility", 16]]
        signature = {name: signature.get(name, "constexpr") for name in kernel.arg_names}
        source = ASTSource(kernel, signature, constants, aligned)
        compiled = triton.compile(source, target=TARGETS[sys.argv[1]], options=options)
        binary = compiled.asm.get("cubin") or compiled.asm["hsaco"]
        print(json.dumps([kernel.__name__, len(binary), compiled.metadata.shared]))


def run_layer(ops, dtype, heads, layer_norm, head_norm):
    width = 512

    def ones(*shape):
        return torch.ones(shape, dtype=dtype)

    norm = ops.pack_norm(ones(width), ones(width) if layer_norm else None, 1e-5)
    outputs = (heads.query + 2 * heads.kv) * heads.size
    qkv = QKV(
        norm,
        ops.pack_linear(ones(outputs, width), ones(outputs) if layer_norm else None),
        *[ops.pack_norm(ones(heads.size), None, 1e-5) if head_norm else None] * 2,
        None if layer_norm else torch.ones(64, heads.size),
    )
    [cache] = ops.allocate_cache(1, 4, 24, heads, dtype)
    for lengths in ([1], [1] * 300 + [40]):
        spans = [Span(0, 0, (0,) * length, (0, 1)) for length in lengths]
        batch = InputBuffer(ops.device, 24, 512, 512, 2).load(spans)
        hidden = ones(sum(lengths), width)
        ops.attention(ops.norm_qkv(hidden, qkv, cache, batch), cache, batch, 1.0)
    ops.add_norm(hidden, hidden, norm)
    mlp = ops.pack_linear(ones(64, width), None, gated=not layer_norm)
    ops.project_activate(hidden, mlp, "gelu_tanh" if layer_norm else "silu")


if __name__ == "__main__":
    compiler = Compiler(torch.device("cpu"), 1)
    run_layer(compiler, torch.bfloat16, Heads(8, 2, 128), layer_norm=False, head_norm=True)
    run_layer(compiler, torch.float16, Heads(2, 2, 64), layer_norm=True, head_norm=False)
