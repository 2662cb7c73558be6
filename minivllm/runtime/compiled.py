"""The decoder under torch.compile, which gets the code between one attention and the next.

Attention reads a ragged batch and stays with the back end. Weights are arguments of the compiled
pieces, so every layer shares them, and the token count turns dynamic once it has varied.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from minivllm.model.decoder import Decoder
from minivllm.model.layer import Layer
from minivllm_kernels.reference import ReferenceBackend

MAX_GRAPHS = 64


@dataclass(frozen=True)
class CompiledDecoder(Decoder):
    def after_attention(self, layer: Layer, hidden: Tensor, attended: Tensor) -> Tensor:
        return self._after_attention(layer, hidden, attended)

    @cached_property
    def _after_attention(self) -> Any:
        # The compiler fuses plain torch, not a back end's own kernels.
        plain = ReferenceBackend(self.ops.device, self.ops.threads)
        return _compile(replace(uncompiled(self), ops=plain).after_attention)


def compile_decoder(decoder: Decoder) -> Decoder:
    ops: Any = decoder.ops
    if (
        type(decoder.ops) is ReferenceBackend
    ):  # A subclass may have a kernel of its own for this piece.
        ops.rotated_qkv = _compile(ops.rotated_qkv)
    return CompiledDecoder(**decoder.as_fields())


def uncompiled(decoder: Decoder) -> Decoder:
    return Decoder(**decoder.as_fields())


def _compile(function: Any) -> Any:
    # Each model needs up to three graphs of a piece: for one token, for a first size, and for any.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, MAX_GRAPHS)
    return torch.compile(function, fullgraph=True)
