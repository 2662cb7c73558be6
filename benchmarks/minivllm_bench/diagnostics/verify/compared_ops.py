"""Wraps a back end, and compares the output of each operation with that of transformers."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from torch import Tensor

from minivllm.model.decoder import Decoder
from minivllm_bench.diagnostics.verify.reference import Activations, Location
from minivllm_kernels.interface import QKV, Activation, Batch, KVCache, Linear, Norm


class ComparedOps:
    """With `isolate`, each output is replaced by the expected one, so errors do not accumulate."""

    def __init__(
        self, decoder: Decoder, expected: Activations, skipped: Collection[str], isolate: bool
    ) -> None:
        self.rows = slice(0)  # The positions of this step's tokens.
        self.total_errors: dict[Location, float] = defaultdict(float)  # In the order of running.
        self._ops = decoder.ops
        self._expected = expected
        self._skipped = skipped
        self._isolate = isolate
        self._layer: int | None = None
        # An operation is recognised by the id of its weights.
        self._locations: dict[int, Location] = {id(decoder.head): (None, "logits")}
        self._locations[id(decoder.final_norm)] = None, "final_norm"
        for index, layer in enumerate(decoder.layers):
            self._locations |= {id(weights): (index, name) for name, weights in vars(layer).items()}
            self._locations[id(layer.qkv)] = index, "qkv"

    def norm_qkv(self, hidden: Tensor, qkv: QKV, cache: KVCache, batch: Batch) -> Tensor:
        layer, _ = self._locations[id(qkv)]
        self._layer = layer
        if layer == 0:
            self._compare((None, "embed"), hidden)
        # The fused operation returns only its queries, so its norm and matmul also run alone.
        assert qkv.norm
        normed = self._ops.add_norm(hidden, None, qkv.norm)
        self._compare((layer, "attention_norm"), normed)
        self._compare((layer, "qkv"), self._ops.project(normed, qkv.linear))
        return self._compare((layer, "rope"), self._ops.norm_qkv(hidden, qkv, cache, batch))

    def attention(self, *args: Any) -> Tensor:
        return self._compare((self._layer, "attention"), self._ops.attention(*args))

    def add_norm(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        return self._compare(self._locations[id(norm)], self._ops.add_norm(hidden, update, norm))

    def experts(self, *args: Any) -> Tensor:
        return self._compare((self._layer, "experts"), self._ops.experts(*args))

    def add(self, hidden: Tensor, update: Tensor) -> None:
        self._ops.add(hidden, update)
        self._compare((self._layer, "output"), hidden)

    def project_activate(self, x: Tensor, linear: Linear, activation: Activation) -> Tensor:
        output = self._ops.project_activate(x, linear, activation)
        return self._compare(self._locations[id(linear)], output)

    def project(self, x: Tensor, linear: Linear, add_to: Tensor | None = None) -> Tensor:
        output = self._compare(self._locations[id(linear)], self._ops.project(x, linear))
        if add_to is None:
            return output
        return self._compare((self._layer, "output"), self._ops.project(x, linear, add_to))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def _compare(self, location: Location, output: Tensor) -> Tensor:
        """A token's error is the norm of its difference, over the norm of its expected value."""
        _, operation = location
        if operation not in self._skipped:
            expected = self._expected[location][self.rows].to(output.device)
            errors = (output.float() - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-12)
            self.total_errors[location] += float(errors.sum())
            if self._isolate:
                output.copy_(expected)
        return output
