"""Runs a step in which each token may have a LoRA adapter, beside the unchanged base weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from minivllm.core.step import Span
from minivllm.loader.adapter import DELTA_GATES, Adapter
from minivllm.model.decoder import Decoder
from minivllm.model.mixers import GatedDeltaNet
from minivllm_kernels.interface import Backend
from minivllm_kernels.operands import QKV, Batch, KVCache, Linear, Lora, LoraModule
from minivllm_kernels.shapes import Activation

NO_ADAPTER = 0


@dataclass(frozen=True)
class Adapters:
    """The adapters that a rank has loaded."""

    # [tokens, 1]: the number of each token's adapter. As floats, `take_rows` can take them.
    of_tokens: Tensor
    numbers: dict[bytes | None, int] = field(default_factory=lambda: {None: NO_ADAPTER})
    loras: dict[int, Lora] = field(default_factory=dict)  # By the id of the base matrix.

    def with_adapter(self, adapter: Adapter, decoder: Decoder, dtype: torch.dtype) -> "Adapters":
        number = len(self.numbers)
        loras = self.loras.copy()
        for (index, role), arrays in adapter.modules.items():
            modules = [LoraModule(torch.tensor(a), torch.tensor(b), at) for a, b, at in arrays]
            layer = decoder.layers[index]
            if role == DELTA_GATES and isinstance(layer.mixer, GatedDeltaNet):
                linear = layer.mixer.gates
            else:
                linear = layer.linears[role]
            earlier = loras.get(id(linear))
            loras[id(linear)] = decoder.ops.pack_lora(linear, earlier, number, modules, dtype)
        return Adapters(self.of_tokens, self.numbers | {adapter.digest: number}, loras)

    def fill(self, spans: Sequence[Span]) -> None:
        """A graph reads the same tensor in every step. Padding keeps what an earlier step left."""
        numbers = [self.numbers[span.adapter] for span in spans for _ in span.tokens]
        self.of_tokens[: len(numbers), 0] = torch.tensor(numbers, dtype=torch.float32)

    def apply(self, decoder: Decoder, num_tokens: int) -> Decoder:
        """The decoder for one forward pass."""
        ops: Any = LoraOps(decoder.ops, self.loras, self.of_tokens[:num_tokens])
        return replace(decoder, ops=ops)


class LoraOps:
    """Wraps a back end. It takes apart each fused operation whose matrix has an adapter."""

    def __init__(self, ops: Backend, loras: dict[int, Lora], of_tokens: Tensor) -> None:
        self._ops = ops
        self._loras = loras
        self._of_rows = self._of_tokens = of_tokens

    def project(self, x: Tensor, linear: Linear, add_to: Tensor | None = None) -> Tensor:
        out = self._ops.project(x, linear, add_to)
        if lora := self._loras.get(id(linear)):
            self._ops.add_lora(out, x, lora, self._of_rows)
        return out

    def project_activate(self, x: Tensor, linear: Linear, activation: Activation) -> Tensor:
        if id(linear) not in self._loras:
            return self._ops.project_activate(x, linear, activation)
        return self._ops.activate(self.project(x, linear), linear, activation)

    def norm_qkv(self, hidden: Tensor, qkv: QKV, cache: KVCache, batch: Batch) -> Tensor:
        if id(qkv.linear) not in self._loras:
            return self._ops.norm_qkv(hidden, qkv, cache, batch)
        normed = self._ops.add_norm(hidden, None, qkv.norm) if qkv.norm else hidden
        projected = self.project(normed, qkv.linear)
        return self._ops.rope_cache(*qkv.split(projected, cache.heads), qkv, cache, batch)

    def take_rows(self, x: Tensor, rows: list[int]) -> Tensor:
        """From here on, the decoder computes only these rows."""
        if self._of_rows is self._of_tokens:
            self._of_rows = self._ops.take_rows(self._of_tokens, rows)
        return self._ops.take_rows(x, rows)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)
