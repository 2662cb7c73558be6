"""GPTQ (Frantar et al., 2022): round one column at a time, and let later ones absorb its error."""

import torch
from torch import Tensor

from minivllm.loader.scheme import Scheme
from minivllm_kernels.quantised import Quantised, sequential_groups

DAMPING = 0.05  # Of the Hessian's mean diagonal. It keeps a small calibration set from overfitting.
MIN_SCALE = 1e-7  # Scales are stored in float16, which has almost nothing smaller.
_CLIP_RATIOS = [1 - step / 20 for step in range(8)]
_BLOCK_COLUMNS = 64  # The columns past a block are updated once for the whole block.


def gptq(weight: Tensor, hessian: Tensor, scheme: Scheme) -> Quantised:
    """Uses activation order with static groups, so that the stored columns keep their order."""
    inputs = weight.shape[1]
    zero = 2 ** (scheme.bits - 1)
    g_idx = sequential_groups(inputs, scheme.group)
    scales = _search_scales(weight, hessian.diag(), zero, scheme.group or inputs)
    perm = hessian.diag().argsort(descending=True)
    columns = weight.T[perm]  # [inputs, outputs]
    column_scales = scales.T[g_idx.to(perm.device)[perm]]
    feedback = _error_feedback(hessian[perm][:, perm])
    levels = torch.empty_like(columns)
    for start in range(0, inputs, _BLOCK_COLUMNS):
        end = min(start + _BLOCK_COLUMNS, inputs)
        for i in range(start, end):
            levels[i] = (columns[i] / column_scales[i]).round_().clamp_(-zero, zero - 1)
            columns[i].addcmul_(levels[i], column_scales[i], value=-1)  # It now holds its error.
            columns[i + 1 : end].addr_(feedback[i, i + 1 : end], columns[i], alpha=-1)
        columns[end:].addmm_(feedback[start:end, end:].T, columns[start:end], alpha=-1)
    qweight = (levels[perm.argsort()].T + zero).byte()
    return Quantised(scheme.format, qweight, scales, torch.full_like(scales, zero).byte(), g_idx)


def _error_feedback(hessian: Tensor) -> Tensor:
    """The inverse Hessian's Cholesky factor: entry [i, j] is column j's share of i's error."""
    damped = hessian.double()
    damped.diagonal().add_(DAMPING * damped.diag().mean() + 1e-12)
    upper = torch.linalg.cholesky(torch.linalg.cholesky(damped).cholesky_inverse(), upper=True)
    return (upper / upper.diag()[:, None]).float()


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
