"""A back end that compares each operation's result with transformers'."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from torch import Tensor

from minivllm.model.decoder import Decoder
from minivllm_bench.diagnostics.verify.reference import Point, Reference
from minivllm_kernels.interface import QKV, Activation, Batch, KVCache, Linear, Norm


class Tap:
    """With `guided`, each operation starts from the reference's values, so its error is its own.

    Otherwise errors build up, as they do in the engine.
    """

    def __init__(
        self, decoder: Decoder, reference: Reference, guided: bool, rescaled: Collection[str]
    ) -> None:
        self._ops, self._values, self._guided = decoder.ops, reference.values, guided
        self._rescaled = rescaled  # Results that a quantiser may have changed on purpose.
        self._points: dict[int, Point] = {id(decoder.head): (None, "logits")}
        self._points[id(decoder.final_norm)] = None, "final_norm"
        for index, layer in enumerate(decoder.layers):
            parts = layer.linears | {"mlp_norm": layer.mlp_norm, "rope": layer.qkv}
            parts |= {name: getattr(layer, name) for name in ("attention_out_norm", "mlp_out_norm")}
            self._points |= {id(part): (index, name) for name, part in parts.items()}
        self._layer: int | None = None
        self.rows = slice(0)  # The tokens of this step.
        self._totals: dict[Point, float] = defaultdict(float)  # In the order of their running.

    def errors(self, tokens: int) -> dict[Point, float]:
        """Each token's error over the size of its reference, averaged."""
        return {point: total / tokens for point, total in self._totals.items()}

    def check(self, point: Point, value: Tensor) -> Tensor:
        if point[1] not in self._rescaled:
            due = self._due(point, value)
            error = (value.float() - due).norm(dim=1) / due.norm(dim=1).clamp(min=1e-12)
            self._totals[point] += float(error.sum())
            if self._guided:
                value.copy_(due)
        return value

    def _due(self, point: Point, like: Tensor) -> Tensor:
        return self._values[point][self.rows].to(like.device)

    def norm_qkv(self, hidden: Tensor, qkv: QKV, cache: KVCache, batch: Batch) -> Tensor:
        layer = self._layer = self._points[id(qkv)][0]
        if layer == 0:
            self.check((None, "embed"), hidden)
        # The fused operation shows only its queries, so its first two parts also run alone.
        normed = self.check((layer, "attention_norm"), self._ops.add_norm(hidden, None, qkv.norm))
        self.check((layer, "qkv"), self._ops.project(normed, qkv.linear))
        return self.check((layer, "rope"), self._ops.norm_qkv(hidden, qkv, cache, batch))

    def attention(self, *arguments: Any) -> Tensor:
        return self.check((self._layer, "attention"), self._ops.attention(*arguments))

    def add_norm(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        return self.check(self._points[id(norm)], self._ops.add_norm(hidden, update, norm))

    def experts(self, *arguments: Any) -> Tensor:
        return self.check((self._layer, "experts"), self._ops.experts(*arguments))

    def add(self, hidden: Tensor, update: Tensor) -> None:
        self._ops.add(hidden, update)
        self.check((self._layer, "output"), hidden)

    def project_activate(self, x: Tensor, linear: Linear, activation: Activation) -> Tensor:
        result = self._ops.project_activate(x, linear, activation)
        return self.check(self._points[id(linear)], result)

    def project(self, x: Tensor, linear: Linear, add_to: Tensor | None = None) -> Tensor:
        result = self.check(self._points[id(linear)], self._ops.project(x, linear))
        if add_to is None:
            return result
        return self.check((self._layer, "output"), self._ops.project(x, linear, add_to))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)
