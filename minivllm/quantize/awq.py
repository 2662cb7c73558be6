"""AWQ (Lin et al., 2023): scale up the weights of salient inputs, so that rounding harms them less.

The norm or matrix that produces those inputs is scaled down to match, which keeps the layer's
function unchanged.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from minivllm.model.layer import Layer
from minivllm.model.spec import ModelSpec
from minivllm.quantize.gptq import MIN_SCALE
from minivllm_kernels.operands import Linear, Norm
from minivllm_kernels.quantised import Quantised, sequential_groups

_ALPHAS = [step / 10 for step in range(10)]  # A channel's scale is its inputs' RMS to this power.
_CLIP_RATIOS = [1 - step / 20 for step in range(10)]
_MAX_SEARCH_ROWS = 1024


def apply_channel_scales(
    spec: ModelSpec,
    layer: Layer,
    hessians: dict[str, Tensor],
    names: Collection[str],
    group_size: int,
) -> None:
    """Scales the matrices called `names`, and their Hessians, in place."""
    assert layer.mlp_norm and layer.qkv.norm
    heads = spec.heads
    by_head = (heads.kv, heads.group, heads.size)
    # What produces each matrix's inputs. Later matrices go first, since they change earlier ones.
    producers: dict[str, tuple[Linear | Norm, slice]] = {
        "mlp_out": (layer.mlp_in, slice(spec.mlp_size, None)),  # The rows of up_proj.
        "attention_out": (layer.qkv.linear, slice(-heads.kv * heads.size, None)),  # Of v_proj.
        "mlp_in": (layer.mlp_norm, slice(None)),
        "qkv": (layer.qkv.norm, slice(None)),
    }
    if not spec.gated:
        del producers["mlp_out"]  # A scale cannot pass through the activation function.
    for name, (producer, rows) in producers.items():
        if name not in names:
            continue
        weight, hessian = layer.linears[name].weight, hessians[name]
        salience = hessian.diag()
        if name == "attention_out":  # A group's query heads share their values, and so a scale.
            salience = salience.view(by_head).mean(1, keepdim=True).expand(by_head).flatten()
        scales = search_channel_scales(weight, hessian, salience, group_size)
        weight *= scales
        hessian /= scales * scales[:, None]
        if name == "attention_out":
            scales = scales.view(by_head)[:, 0].flatten()
        producer.weight[rows] /= scales[:, None] if isinstance(producer, Linear) else scales
        if producer.bias is not None:
            producer.bias[rows] /= scales


def search_channel_scales(
    weight: Tensor, hessian: Tensor, salience: Tensor, group_size: int
) -> Tensor:
    """A grid search over alpha. `salience` is each input's sum of squares."""
    rms = salience.sqrt().clamp(min=1e-3 * float(salience.mean().sqrt()) + 1e-12)
    rms = rms / rms.log().mean().exp()  # The scales have a geometric mean of 1.
    weight = weight[:: len(weight) // _MAX_SEARCH_ROWS + 1]

    def output_error(channel_scales: Tensor) -> float:
        grouped = (weight * channel_scales).unflatten(1, (-1, group_size))
        levels, scales, _ = _round_int4(grouped, clip_ratio=1)
        delta = levels.mul_(scales).flatten(1).div_(channel_scales).sub_(weight)
        return float((delta @ hessian).mul_(delta).sum())

    return min((rms**alpha for alpha in _ALPHAS), key=output_error)


def clip_and_round(weight: Tensor, hessian: Tensor, group_size: int) -> Quantised:
    """Clips each group's range by the ratio that least harms its share of the output."""
    grouped = weight.unflatten(1, (-1, group_size))  # [outputs, groups, group size]
    blocks = hessian.view(grouped.shape[1], group_size, -1, group_size)
    group_hessians = blocks.diagonal(dim1=0, dim2=2).permute(2, 0, 1)  # [groups, size, size]
    errors = []
    for ratio in _CLIP_RATIOS:
        levels, scales, _ = _round_int4(grouped, ratio)
        delta = levels.mul_(scales).sub_(grouped).transpose(0, 1)
        errors.append((delta @ group_hessians).mul_(delta).sum(2).T)
    best_ratios = weight.new_tensor(_CLIP_RATIOS)[torch.stack(errors).argmin(0)]
    levels, scales, zeros = _round_int4(grouped, best_ratios[..., None])
    qweight = (levels + zeros).flatten(1).byte()
    g_idx = sequential_groups(weight.shape[1], group_size)
    return Quantised("int4", qweight, scales[..., 0], zeros[..., 0].byte(), g_idx)


def _round_int4(grouped: Tensor, clip_ratio: float | Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns qweight - zeros, the scales and the zero points, all as floats."""
    low = grouped.amin(2, keepdim=True).clamp(max=0) * clip_ratio
    high = grouped.amax(2, keepdim=True).clamp(min=0) * clip_ratio
    scales = ((high - low) / 15).clamp(min=MIN_SCALE).half().float()
    zeros = (-low / scales).round().clamp(0, 15)
    return (grouped / scales).round_().clamp_(-zeros, 15 - zeros), scales, zeros
