"""A back end whose operations are timed, each under the name of its place in the model."""

from typing import Any

from torch import Tensor

from minivllm.model.decoder import Decoder
from minivllm.profiling.spans import SpanLog
from minivllm_kernels.interface import Linear, Norm


class TimedOps:
    """Stands in for a decoder's back end only while a profile is taken."""

    def __init__(self, decoder: Decoder, log: SpanLog) -> None:
        self._ops = ops = decoder.ops
        self.norm_qkv = log.timed("qkv", ops.norm_qkv)
        self.attention = log.timed("attention", ops.attention)
        self.project_activate = log.timed("mlp_in", ops.project_activate)
        self.log_softmax = log.timed("log_softmax", ops.log_softmax)
        self.take_rows = log.timed("take_rows", ops.take_rows)
        self.sample = log.timed("sample", ops.sample)
        self.experts = log.timed("experts", ops.experts)
        self.add = log.timed("add_norm", ops.add)
        self._embed = log.timed("embed", ops.embed)
        self._norms = [log.timed(name, ops.add_norm) for name in ("add_norm", "logits")]
        self._final_norm = decoder.final_norm
        self._projections = {id(decoder.head): log.timed("logits", ops.project)}
        for layer in decoder.layers:
            for name in ("attention_out", "mlp_out"):
                self._projections[id(getattr(layer, name))] = log.timed(name, ops.project)

    def embed(
        self, ids: Tensor, table: Linear, add_to: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        return self._embed(ids, table, add_to, scale)

    def project(self, x: Tensor, linear: Linear, add_to: Tensor | None = None) -> Tensor:
        return self._projections[id(linear)](x, linear, add_to)

    def add_norm(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        return self._norms[norm is self._final_norm](hidden, update, norm)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)
