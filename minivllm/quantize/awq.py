"""AWQ (Lin et al., 2023): enlarge the weights of active inputs, so that rounding harms them less.

Whatever makes those inputs is shrunk to match, so the layer's function does not change.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from minivllm.model.decoder import Layer
from minivllm.model.spec import ModelSpec
from minivllm.quantize.gptq import LEAST_SCALE
from minivllm_kernels.interface import Linear, Norm
from minivllm_kernels.quantised import Quantised, even_groups

_POWERS = [step / 10 for step in range(10)]
_SHRINKS = [1 - step / 20 for step in range(10)]
_ROWS_JUDGED = 1024


def rescale(
    spec: ModelSpec, layer: Layer, hessians: dict[str, Tensor], places: Collection[str], group: int
) -> None:
    """Edits the layer and its Hessians. Later matrices go first, as they change earlier ones."""
    heads, kv = spec.heads, spec.heads.kv * spec.heads.size
    sources: dict[str, tuple[Linear | Norm, slice]] = {
        "mlp_out": (layer.mlp_in, slice(spec.mlp_size, None)),
        "attention_out": (layer.qkv.linear, slice(-kv, None)),
        "mlp_in": (layer.mlp_norm, slice(None)),
        "qkv": (layer.qkv.norm, slice(None)),
    }
    for place, (source, rows) in sources.items():
        if place not in places or (place == "mlp_out" and not spec.gated):
            continue  # With no gate, the activation stands between the two matrices.
        weight, hessian = layer.linears[place].weight, hessians[place]
        activity = hessian.diag()
        if place == "attention_out":  # The query heads of a group share their values.
            by_head = activity.view(heads.kv, heads.group, heads.size)
            activity = by_head.mean(1, keepdim=True).expand_as(by_head).flatten()
        gains = _best_gains(weight, hessian, activity, group)
        weight *= gains
        hessian /= gains * gains[:, None]
        if place == "attention_out":
            gains = gains.view(heads.kv, heads.group, heads.size)[:, 0].flatten()
        source.weight[rows] /= gains[:, None] if isinstance(source, Linear) else gains
        if source.bias is not None:
            source.bias[rows] /= gains


def _best_gains(weight: Tensor, hessian: Tensor, activity: Tensor, group: int) -> Tensor:
    size = activity.sqrt().clamp(min=1e-3 * float(activity.mean().sqrt()) + 1e-12)
    size = size / size.log().mean().exp()
    weight = weight[:: len(weight) // _ROWS_JUDGED + 1]

    def cost(gains: Tensor) -> float:
        levels, scales, _ = _levels((weight * gains).unflatten(1, (-1, group)), 1)
        change = levels.mul_(scales).flatten(1).div_(gains).sub_(weight)
        return float((change @ hessian).mul_(change).sum())

    return min((size**power for power in _POWERS), key=cost)


def round_clipped(weight: Tensor, hessian: Tensor, group: int) -> Quantised:
    """Each group gives up as much of its range as lowers the error of its share of the output."""
    grouped = weight.unflatten(1, (-1, group))
    count = grouped.shape[1]
    blocks = hessian.view(count, group, count, group).diagonal(0, 0, 2).permute(2, 0, 1)
    errors = []
    for shrink in _SHRINKS:
        levels, scales, _ = _levels(grouped, shrink)
        change = levels.mul_(scales).sub_(grouped).transpose(0, 1)
        errors.append((change @ blocks).mul_(change).sum(2).T)
    shrinks = weight.new_tensor(_SHRINKS)[torch.stack(errors).argmin(0)]
    levels, scales, zeros = _levels(grouped, shrinks[..., None])
    qweight, group_of = (levels + zeros).flatten(1).byte(), even_groups(weight.shape[1], group)
    return Quantised("int4", qweight, scales[..., 0], zeros[..., 0].byte(), group_of)


def _levels(grouped: Tensor, shrink: float | Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Codes less their zero point, scales, and zero points."""
    low = grouped.amin(2, keepdim=True).clamp(max=0) * shrink
    high = grouped.amax(2, keepdim=True).clamp(min=0) * shrink
    scales = ((high - low) / 15).clamp(min=LEAST_SCALE).half().float()
    zeros = (-low / scales).round().clamp(0, 15)
    return (grouped / scales).round_().clamp_(-zeros, 15 - zeros), scales, zeros
