"""Quantises each layer into a patch: the tensors that replace the checkpoint's, by their names."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import cast

import torch
from torch import Tensor

from minivllm.loader.loader import Loader
from minivllm.loader.scheme import Scheme
from minivllm.loader.weights import Weights
from minivllm.model.layer import Layer
from minivllm.model.layer_spec import Matrix
from minivllm.model.spec import ModelSpec
from minivllm.quantize.awq import apply_channel_scales, clip_and_round
from minivllm.quantize.calibration import collect_hessians
from minivllm.quantize.gptq import gptq
from minivllm.quantize.options import MatrixId
from minivllm_kernels.ggml import BlockMatrix
from minivllm_kernels.quantised import Quantised, Region, concat_rows, round_to_nearest
from minivllm_kernels.reference import ReferenceBackend


@dataclass
class Patch:
    matrices: dict[str, Quantised | BlockMatrix] = field(default_factory=dict)  # By module.
    tensors: dict[str, Tensor] = field(default_factory=dict)  # Those that AWQ only rescaled.


class PatchedWeights:
    def __init__(self, base: Weights, patch: Patch) -> None:
        self.dtype = base.dtype
        self.holds = base.holds
        self._base = base
        self._patch = patch

    def read(self, name: str, *shape: int) -> Tensor:
        patched = self._patch.tensors.get(name)
        return self._base.read(name, *shape) if patched is None else patched

    def quantised(
        self, module: str, outputs: int, inputs: int, region: Region | None = None
    ) -> Quantised | BlockMatrix | None:
        return self._patch.matrices.get(module)


def quantise_layers(
    loader: Loader, scheme: Scheme, sequences: list[list[int]], skipped: Collection[MatrixId]
) -> Iterator[Patch]:
    spec = loader.spec
    layers: Iterator[tuple[Layer, dict[str, Tensor]]]
    if scheme.method in ("awq", "gptq"):
        layers = collect_hessians(loader, sequences)
    else:  # Rounding to nearest needs only the matrices, unpacked.
        plain = replace(loader, ops=ReferenceBackend(loader.ops.device, loader.ops.threads))
        layers = ((plain.layer(index, rope=None), {}) for index in range(spec.num_layers))
    for index, (layer, hessians) in enumerate(layers):
        patch = Patch()
        prefix = spec.names.layer.format(index)
        shapes = spec.layers[index].matrices
        names = [name for name in shapes if (index, name) not in skipped]
        if scheme.method == "awq" and names:
            assert scheme.group
            apply_channel_scales(spec, layer, hessians, names, scheme.group)
            for key, tensor in _rescaled_tensors(spec, index, layer, names):
                patch.tensors[prefix + key] = tensor.to("cpu", loader.dtype).contiguous()
        for name in names:
            matrix = _quantise(layer.linears[name].weight, hessians.get(name), scheme, loader.dtype)
            patch.matrices |= split_modules(matrix.map_rows(Tensor.cpu), prefix, shapes[name])
        yield patch


def split_modules(
    fused: Quantised | BlockMatrix, prefix: str, shape: Matrix
) -> dict[str, Quantised | BlockMatrix]:
    bounds = pairwise(accumulate(shape.modules.values(), initial=0))
    return {
        prefix + module: fused.map_rows(itemgetter(slice(*rows)))
        for module, rows in zip(shape.modules, bounds, strict=True)
    }


def merge(patches: Iterable[Patch]) -> Patch:
    merged = Patch()
    for patch in patches:
        merged.matrices |= patch.matrices
        merged.tensors |= patch.tensors
    return merged


def _quantise(
    weight: Tensor, hessian: Tensor | None, scheme: Scheme, scale_dtype: torch.dtype
) -> Quantised:
    if hessian is None:
        return round_to_nearest(weight, scheme.format, scheme.group, scale_dtype)
    assert scheme.group
    if scheme.method == "awq":
        return clip_and_round(weight, hessian, scheme.group)
    hessians = hessian.view(-1, *hessian.shape[-2:])  # Each expert has its own.
    by_expert = zip(weight.chunk(len(hessians)), hessians, strict=True)
    return cast(Quantised, concat_rows([gptq(rows, own, scheme) for rows, own in by_expert]))


def _rescaled_tensors(
    spec: ModelSpec, index: int, layer: Layer, quantised: Collection[str]
) -> Iterator[tuple[str, Tensor]]:
    """All else that AWQ may have scaled: the norms, the biases and the skipped matrices."""
    names = spec.names
    for module, norm in ((names.attention_norm, layer.qkv.norm), (names.mlp_norm, layer.mlp_norm)):
        assert norm
        yield module + ".weight", norm.weight - spec.norm_offset
        if norm.bias is not None:
            yield module + ".bias", norm.bias
    for name, matrix in spec.layers[index].matrices.items():
        linear = layer.linears[name]
        sizes = list(matrix.modules.values())
        if linear.bias is not None:
            for module, bias in zip(matrix.modules, linear.bias.split(sizes), strict=True):
                yield module + ".bias", bias.clone()
        if name not in quantised:
            for module, weight in zip(matrix.modules, linear.weight.split(sizes), strict=True):
                yield module + ".weight", (weight.T if names.transposed else weight).clone()
