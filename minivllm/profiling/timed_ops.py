"""Wraps a back end, and times each operation under the name of its place in the model."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from minivllm.model.decoder import Decoder
from minivllm.model.mixers import Attention, GatedDeltaNet, LatentAttention
from minivllm.profiling.intervals import IntervalLog
from minivllm.profiling.roofline import operation_of
from minivllm_kernels.operands import Linear, Norm
from minivllm_kernels.shapes import Activation

_OPERATION_OF_METHOD = {
    **{name: name for name in ("embed", "attention", "experts", "causal_conv", "scale")},
    **{name: name for name in ("take_rows", "log_softmax", "sample")},
    "norm_qkv": "qkv",
    "rope_cache": "qkv",
    "attention_with_sinks": "attention",
    "gated_delta_rule": "delta_rule",
    "project_heads": "latent_up",
    "multiply": "gating",
    "activate": "gating",
    "add_lora": "lora",
    "add": "add_norm",
}


class TimedOps:
    def __init__(self, decoder: Decoder, log: IntervalLog) -> None:
        self._ops = ops = decoder.ops
        for method, name in _OPERATION_OF_METHOD.items():
            setattr(self, method, log.timed(name, getattr(ops, method)))
        # Norms and matmuls are told apart by their weights.
        names = {id(weights): name for name, weights in _weights_by_operation(decoder)}
        self._layer_norm = log.timed("add_norm", ops.add_norm)
        self._norms, self._matmuls, self._activated = (
            {key: log.timed(name, method) for key, name in names.items()}
            for method in (ops.add_norm, ops.project, ops.project_activate)
        )

    def project(self, x: Tensor, linear: Linear, add_to: Tensor | None = None) -> Tensor:
        return self._matmuls[id(linear)](x, linear, add_to)

    def project_activate(self, x: Tensor, linear: Linear, activation: Activation) -> Tensor:
        return self._activated[id(linear)](x, linear, activation)

    def add_norm(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        return self._norms.get(id(norm), self._layer_norm)(hidden, update, norm)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)


def _weights_by_operation(decoder: Decoder) -> Iterator[tuple[str, Linear | Norm | None]]:
    """Every matrix, and the norms that belong to another operation than `add_norm`."""
    yield "embed", decoder.project_in
    yield from (("logits", one) for one in (decoder.final_norm, decoder.project_out, decoder.head))
    if per_layer := decoder.per_layer_embedding:
        yield from (("per_layer_input", one) for one in (per_layer.projection, per_layer.norm))
    for spec, layer in zip(decoder.spec.layers, decoder.layers, strict=True):
        yield from ((operation_of(role, spec), one) for role, one in layer.linears.items())
        yield "shared_expert", layer.shared.gate if layer.shared else None
        mixer = layer.mixer
        if isinstance(mixer, Attention | LatentAttention):
            yield "qkv", mixer.qkv.norm
        else:
            yield "recurrent_in", mixer.norm
        if isinstance(mixer, LatentAttention):
            yield "qkv", mixer.query_norm
        if isinstance(mixer, GatedDeltaNet):
            yield "recurrent_in", mixer.gates
            yield "gating", mixer.head_norm
