"""The decoder with what lies between one attention and the next given to torch.compile.

Attention reads a ragged batch and stays with the back end. Weights are arguments of the compiled
pieces, so every layer shares them, and the token count turns dynamic once it has varied.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from minivllm.errors import InputError
from minivllm.model.decoder import Decoder, Layer
from minivllm_kernels.reference import ReferenceBackend

MOST_GRAPHS = 64


@dataclass(frozen=True)
class CompiledDecoder(Decoder):
    def after_attention(self, layer: Layer, hidden: Tensor, attended: Tensor) -> None:
        self._after_attention(layer, hidden, attended)

    @cached_property
    def _after_attention(self) -> Any:
        # The compiler fuses plain torch, not a back end's own kernels.
        plain = ReferenceBackend(self.ops.device, self.ops.threads)
        return _compile(replace(uncompiled(self), ops=plain).after_attention)


def compile_decoder(decoder: Decoder) -> Decoder:
    """For a back end whose weights are plain matrices."""
    ops: Any = decoder.ops
    if decoder.spec.experts:
        raise InputError("torch.compile cannot follow a mixture's routing. Drop --compile.")
    if ops.name == "reference":  # Triton has a kernel of its own for this piece.
        ops.rotated_qkv = _compile(ops.rotated_qkv)
    return CompiledDecoder(**_parts(decoder))


def uncompiled(decoder: Decoder) -> Decoder:
    return Decoder(**_parts(decoder))


def _parts(decoder: Decoder) -> dict[str, Any]:
    return {field.name: getattr(decoder, field.name) for field in fields(Decoder)}


def _compile(function: Any) -> Any:
    # Each model needs up to three graphs of a piece: for one token, for a first size, and for any.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, MOST_GRAPHS)
    return torch.compile(function, fullgraph=True)
