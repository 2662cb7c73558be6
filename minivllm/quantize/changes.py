"""What a method makes of each layer, under the checkpoint's own names."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from torch import Tensor

from minivllm.loader.loader import Loader
from minivllm.loader.scheme import Scheme
from minivllm.loader.weights import Weights
from minivllm.model.decoder import Layer
from minivllm.quantize.awq import rescale, round_clipped
from minivllm.quantize.calibration import listen
from minivllm.quantize.gptq import gptq
from minivllm.quantize.options import Place
from minivllm_kernels.quantised import Quantised, Region, round_to_nearest
from minivllm_kernels.reference import ReferenceBackend


@dataclass
class Changes:
    matrices: dict[str, Quantised] = field(default_factory=dict)  # By module.
    tensors: dict[str, Tensor] = field(default_factory=dict)  # Those that were only rescaled.

    def __or__(self, other: Changes) -> Changes:
        return Changes(self.matrices | other.matrices, self.tensors | other.tensors)


class Changed:
    """Weights with changes laid over them."""

    def __init__(self, base: Weights, changes: Changes) -> None:
        self.dtype, self.holds = base.dtype, base.holds
        self._base, self._changes = base, changes

    def read(self, name: str, *shape: int) -> Tensor:
        changed = self._changes.tensors.get(name)
        return self._base.read(name, *shape) if changed is None else changed

    def quantised(
        self, module: str, outputs: int, inputs: int, region: Region | None = None
    ) -> Quantised | None:
        return self._changes.matrices.get(module)


def quantise_layers(
    loader: Loader, scheme: Scheme, windows: list[list[int]], skipped: Collection[Place]
) -> Iterator[Changes]:
    spec = loader.spec
    if scheme.layout == "packed":  # Rounding to nearest needs no calibration.
        plain = replace(loader, ops=ReferenceBackend(loader.ops.device, loader.ops.threads))
        layers = (
            (plain.layer(index, None), dict[str, Tensor]()) for index in range(spec.num_layers)
        )
    else:
        layers = (one for one in listen(loader, windows))
    for index, (layer, hessians) in enumerate(layers):
        prefix, changes = spec.names.layer.format(index), Changes()
        places = [place for place in spec.matrices if (index, place) not in skipped]
        if scheme.method == "awq" and places:
            assert scheme.group
            rescale(spec, layer, hessians, places, scheme.group)
            for name, tensor in _rescaled(loader, layer, places):
                changes.tensors[prefix + name] = tensor.to("cpu", loader.dtype).contiguous()
        for place in places:
            matrix = _quantise(
                layer.linears[place].weight, hessians.get(place), scheme, loader
            ).cpu()
            start = 0
            for module, rows in spec.matrices[place].modules.items():
                changes.matrices[prefix + module] = matrix.rows(slice(start, start + rows))
                start += rows
        yield changes


def _quantise(weight: Tensor, hessian: Tensor | None, scheme: Scheme, loader: Loader) -> Quantised:
    if hessian is None:
        return round_to_nearest(weight, scheme.format, scheme.group, loader.dtype)
    assert scheme.group
    if scheme.method == "awq":
        return round_clipped(weight, hessian, scheme.group)
    return gptq(weight, hessian, scheme)


def _rescaled(loader: Loader, layer: Layer, places: list[str]) -> Iterator[tuple[str, Tensor]]:
    names = loader.spec.names
    for name, norm in ((names.attention_norm, layer.qkv.norm), (names.mlp_norm, layer.mlp_norm)):
        yield name + ".weight", norm.weight - loader.spec.norm_offset
        if norm.bias is not None:
            yield name + ".bias", norm.bias
    for place, matrix in loader.spec.matrices.items():
        linear, rows = layer.linears[place], list(matrix.modules.values())
        if linear.bias is not None:
            for module, part in zip(matrix.modules, linear.bias.split(rows), strict=True):
                yield module + ".bias", part.clone()
        if place not in places:
            for module, part in zip(matrix.modules, linear.weight.split(rows), strict=True):
                yield module + ".weight", (part.T if names.transposed else part).clone()
