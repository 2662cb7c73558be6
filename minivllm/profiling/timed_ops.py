"""Wraps a back end, and times each operation under the name of its place in the model."""

from typing import Any

from torch import Tensor

from minivllm.model.decoder import Decoder
from minivllm.profiling.intervals import IntervalLog
from minivllm_kernels.interface import Linear, Norm


class TimedOps:
    def __init__(self, decoder: Decoder, log: IntervalLog) -> None:
        self._ops = ops = decoder.ops
        for name in ("embed", "attention", "experts", "take_rows", "log_softmax", "sample"):
            setattr(self, name, log.timed(name, getattr(ops, name)))
        self.norm_qkv = log.timed("qkv", ops.norm_qkv)
        self.project_activate = log.timed("mlp_in", ops.project_activate)
        self.add = log.timed("add_norm", ops.add)
        # Norms and matmuls are told apart by their weights.
        self._layer_norm = log.timed("add_norm", ops.add_norm)
        self._norms = {id(decoder.final_norm): log.timed("logits", ops.add_norm)}
        self._matmuls = {id(decoder.head): log.timed("logits", ops.project)}
        for layer in decoder.layers:
            self._matmuls[id(layer.attention_out)] = log.timed("attention_out", ops.project)
            self._matmuls[id(layer.mlp_out)] = log.timed("mlp_out", ops.project)

    def project(self, x: Tensor, linear: Linear, add_to: Tensor | None = None) -> Tensor:
        return self._matmuls[id(linear)](x, linear, add_to)

    def add_norm(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        return self._norms.get(id(norm), self._layer_norm)(hidden, update, norm)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)
