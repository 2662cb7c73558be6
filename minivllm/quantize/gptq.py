"""GPTQ (Frantar et al., 2022): round one column at a time, and let later ones absorb its error."""

from typing import NamedTuple

import torch
from torch import Tensor

from minivllm.loader.scheme import Scheme
from minivllm_kernels.quantised import Quantised, sequential_groups

DAMPING = 0.05  # Of the Hessian's mean diagonal. It keeps a small calibration set from overfitting.
MIN_SCALE = 1e-7  # Scales are stored in float16, which has almost nothing smaller.
_CLIP_RATIOS = [1 - step / 20 for step in range(8)]
_BLOCK_COLUMNS = 64  # The columns past a block are updated once for the whole block.


class Feedback(NamedTuple):
    """The inverse Hessian's Cholesky factor, in activation order."""

    perm: Tensor  # The inputs, from the most active to the least.
    shares: Tensor | None  # Entry [i, j] is column j's share of column i's error, if any.
    costs: Tensor  # By input: what is left of a squared error once later columns have absorbed it.


def gptq(weight: Tensor, hessian: Tensor, scheme: Scheme) -> Quantised:
    """Uses activation order with static groups, so that the stored columns keep their order."""
    inputs = weight.shape[1]
    zero = 2 ** (scheme.bits - 1)
    g_idx = sequential_groups(inputs, scheme.group)
    scales = _search_scales(weight, hessian.diag(), zero, scheme.group or inputs)
    feedback = error_feedback(hessian, DAMPING * hessian.diag().double().mean())
    levels, _ = round_columns(weight, scales, g_idx, range(-zero, zero), feedback)
    qweight = (levels + zero).byte()
    return Quantised(scheme.format, qweight, scales, torch.full_like(scales, zero).byte(), g_idx)


def error_feedback(hessian: Tensor, damping: Tensor) -> Feedback:
    """`damping` is added to the Hessian's diagonal."""
    perm = hessian.diag().argsort(descending=True)
    damped = hessian.to(torch.float64, copy=True)
    damped.diagonal().add_(damping + 1e-12)
    inverse = torch.linalg.cholesky(damped[perm][:, perm]).cholesky_inverse()
    upper = torch.linalg.cholesky(inverse, upper=True)
    costs = upper.diag()[perm.argsort()] ** -2
    return Feedback(perm, (upper / upper.diag()[:, None]).float(), costs.float())


def no_feedback(weight: Tensor) -> Feedback:
    """Plain rounding, for a matrix that has no Hessian."""
    inputs = weight.shape[1]
    costs = torch.ones(inputs, device=weight.device)
    return Feedback(torch.arange(inputs, device=weight.device), None, costs)


def round_columns(
    weight: Tensor, scales: Tensor, g_idx: Tensor, allowed: range, feedback: Feedback
) -> tuple[Tensor, float]:
    """Returns each weight as a multiple of its scale, and the squared error of the outputs."""
    perm, shares, costs = feedback
    if shares is None:
        scales = scales[:, g_idx.to(perm.device)]
        levels = (weight / scales).round_().clamp_(allowed[0], allowed[-1])
        return levels, float((weight - levels * scales).square_().sum(0) @ costs)
    columns = weight.T[perm]  # [inputs, outputs]
    column_scales = scales.T[g_idx.to(perm.device)[perm]]
    levels = torch.empty_like(columns)
    for start in range(0, len(columns), _BLOCK_COLUMNS):
        end = min(start + _BLOCK_COLUMNS, len(columns))
        for i in range(start, end):
            levels[i] = (columns[i] / column_scales[i]).round_().clamp_(allowed[0], allowed[-1])
            columns[i].addcmul_(levels[i], column_scales[i], value=-1)  # It now holds its error.
            columns[i + 1 : end].addr_(shares[i, i + 1 : end], columns[i], alpha=-1)
        columns[end:].addmm_(shares[start:end, end:].T, columns[start:end], alpha=-1)
    return levels[perm.argsort()].T, float(columns.square_().sum(1) @ costs[perm])


def _search_scales(weight: Tensor, salience: Tensor, zero: int, group_size: int) -> Tensor:
    """Symmetric scales, as other engines' fast kernels need, clipped for the least weighted error.

    There is one more level below zero than above. A scale's sign gives it to the largest weight.
    """
    grouped = weight.unflatten(1, (-1, group_size))
    largest = grouped.gather(2, grouped.abs().argmax(2, keepdim=True))
    candidates, errors = [], []
    for ratio in _CLIP_RATIOS:
        scales = -largest * ratio / zero
        scales = scales.abs().clamp(min=MIN_SCALE).copysign(scales).half().float()
        rounded = (grouped / scales).round_().clamp_(-zero, zero - 1).mul_(scales)
        candidates.append(scales[..., 0])
        errors.append(rounded.sub_(grouped).square_().mul_(salience.view(-1, group_size)).sum(2))
    return torch.stack(candidates).gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]
