"""GPTQ (Frantar et al., 2022): round one input at a time, and let the others make up for it."""

import torch
from torch import Tensor

from minivllm.loader.scheme import Scheme
from minivllm_kernels.quantised import Quantised, even_groups

DAMPING = 0.05  # Of the Hessian's mean diagonal. It keeps a small calibration set from overfitting.
LEAST_SCALE = 1e-7  # float16 has little below it.
_SHRINKS = [1 - step / 20 for step in range(8)]
_COLUMNS_AT_ONCE = 64


def gptq(weight: Tensor, hessian: Tensor, scheme: Scheme) -> Quantised:
    """Inputs go from the most active to the least. Groups are fixed first, so none has to move."""
    half, group_of = 1 << scheme.bits - 1, even_groups(weight.shape[1], scheme.group)
    scales = _scales(weight, hessian.diag(), half, scheme.group or weight.shape[1])
    order = hessian.diag().argsort(descending=True)
    columns, steps = weight.T[order], scales.T[group_of.to(order.device)[order]]
    spread = _spread(hessian[order][:, order])
    levels = torch.empty_like(columns)
    for start in range(0, len(columns), _COLUMNS_AT_ONCE):
        end = min(start + _COLUMNS_AT_ONCE, len(columns))
        for i in range(start, end):
            levels[i] = (columns[i] / steps[i]).round_().clamp_(-half, half - 1)
            columns[i].addcmul_(levels[i], steps[i], value=-1)  # From here on, its error.
            columns[i + 1 : end].addr_(spread[i, i + 1 : end], columns[i], alpha=-1)
        columns[end:].addmm_(spread[start:end, end:].T, columns[start:end], alpha=-1)
    qweight = (levels[order.argsort()].T + half).byte()
    return Quantised(scheme.format, qweight, scales, torch.full_like(scales, half).byte(), group_of)


def _spread(hessian: Tensor) -> Tensor:
    """Row i: how much of input i's error each later input takes over."""
    damped = hessian.double()
    damped.diagonal().add_(DAMPING * damped.diag().mean() + 1e-12)
    upper = torch.linalg.cholesky(torch.linalg.cholesky(damped).cholesky_inverse(), upper=True)
    return (upper / upper.diag()[:, None]).float()


def _scales(weight: Tensor, activity: Tensor, half: int, group: int) -> Tensor:
    """Symmetric, as the fast kernels of other engines need. There is one more level below zero
    than above, so a scale's sign gives that side to the group's largest weight."""
    grouped, importance = weight.unflatten(1, (-1, group)), activity.view(-1, group)
    largest = grouped.gather(2, grouped.abs().argmax(2, keepdim=True))
    tried, errors = [], []
    for shrink in _SHRINKS:
        scales = -largest * shrink / half
        scales = scales.abs().clamp(min=LEAST_SCALE).copysign(scales).half().float()
        rounded = (grouped / scales).round_().clamp_(-half, half - 1).mul_(scales)
        tried.append(scales[..., 0])
        errors.append(rounded.sub_(grouped).square_().mul_(importance).sum(2))
    return torch.stack(tried).gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]
