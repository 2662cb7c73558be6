"""Rounds a matrix to one of ggml's block types: a search for the scales, and then GPTQ."""

import torch
from torch import Tensor

from minivllm.quantize.gptq import Feedback, error_feedback, round_columns
from minivllm_kernels.ggml import BLOCK_TYPES, BlockMatrix, BlockType, Fields
from minivllm_kernels.quantised import MIN_AMAX, sequential_groups

# Shares of an input's own square and of the median one. Less would overfit the calibration text.
OWN_DAMPING, MEDIAN_DAMPING = 0.5, 0.3
_EXTRA_LEVELS = (-0.5, 0, 0.33, 0.66, 1, 1.5, 2)  # Each widens a group's range by so many levels.
_SEARCH_ENTRIES = 1 << 16  # The temporaries of this many weights stay in the processor's cache.
_CHUNK_ROWS = 4096  # Bounds the float temporaries of an embedding.


def damped_feedback(hessian: Tensor) -> Feedback:
    """It avoids the mean input, since a few can be thousands of times the rest."""
    diagonal = hessian.diag()
    return error_feedback(hessian, OWN_DAMPING * diagonal + MEDIAN_DAMPING * diagonal.median())


def round_to_blocks(weight: Tensor, feedback: Feedback, type: str) -> tuple[BlockMatrix, float]:
    """Returns the matrix, and the squared error of its outputs."""
    block = BLOCK_TYPES[type]
    inputs = weight.shape[1]
    g_idx = sequential_groups(inputs, block.group_size)
    allowed = range(-block.zero, 2**block.bits - block.zero)
    sub_levels = range(64) if block.has_offset else range(-128, 128)
    chunks, total_error = [], 0.0
    for rows in weight.split(_CHUNK_ROWS):
        rows = rows.float()
        pieces = rows.split(_SEARCH_ENTRIES // inputs + 1)
        fits = torch.cat([_search_grid(piece, feedback.costs, block) for piece in pieces], 1)
        scales, offsets = fits.unflatten(2, (-1, block.size // block.group_size))
        if block.size > block.group_size:  # A K-quant's offsets are never above zero.
            scales, offsets = scales + offsets.clamp(min=0) / allowed[-1], offsets.clamp(max=0)
        scale, sub_scales, scales = _as_stored(scales, sub_levels)
        offset, sub_offsets, offsets = _as_stored(offsets, sub_levels)
        shifted = rows - offsets.repeat_interleave(block.group_size, 1)
        scales = scales.where(scales != 0, MIN_AMAX)
        levels, error = round_columns(shifted, scales, g_idx, allowed, feedback)
        codes = (levels + block.zero).byte().unflatten(1, (-1, block.size))
        chunks.append(_pack(type, Fields(codes, scale, offset, sub_scales, sub_offsets)))
        total_error += error
    return BlockMatrix(type, torch.cat(chunks), inputs), total_error


def _search_grid(weight: Tensor, costs: Tensor, block: BlockType) -> Tensor:
    """Each group's scale and offset, as [2, outputs, groups].

    It rounds on several grids, fits each to its levels by least squares, and keeps the best.
    """
    grouped = weight.T.contiguous().unflatten(0, (-1, block.group_size))  # [groups, size, outputs]
    costs = costs.view(-1, 1, block.group_size)
    costs = costs / costs.sum(2, keepdim=True)  # So `costs @ x` is each group's weighted mean.
    low, high = grouped.amin(1, keepdim=True), grouped.amax(1, keepdim=True)
    top = 2**block.bits - 1 - block.zero
    mean = costs @ grouped if block.has_offset else torch.zeros_like(low)
    # A symmetric type has one more level below zero. The scale's sign gives it to the largest.
    span = high - low if block.has_offset else -high.where(high > -low, low)
    unit = (grouped - (high + low) / 2 if block.has_offset else grouped) / span
    unit, centred = unit.nan_to_num_(0, 0, 0), grouped - mean
    best, best_gain = torch.stack([span, mean]), torch.full_like(low, -1)
    for extra in _EXTRA_LEVELS if block.bits < 8 else (0,):
        if block.has_offset:
            levels = (unit * (top + extra)).add_(top / 2).round_().clamp_(0, top)
            mean_level = costs @ levels
            levels -= mean_level
        else:
            levels = (unit * (block.zero + extra)).round_().clamp_(-block.zero, top)
            mean_level = mean
        covariance = costs @ (levels * centred)
        scales = covariance / (costs @ levels.square_()).clamp(min=MIN_AMAX)
        gain = scales * covariance  # The fall in the squared error.
        best = torch.stack([scales, mean - scales * mean_level]).where(gain > best_gain, best)
        best_gain = gain.maximum(best_gain)
    return best[:, :, 0].mT


def _as_stored(values: Tensor, allowed: range) -> tuple[Tensor, Tensor, Tensor]:
    """[outputs, blocks, groups] as each block's float16, each group's integer, and the products."""
    if values.shape[2] == 1:
        return (
            values.half(),
            torch.ones_like(values, dtype=torch.int8),
            values[..., 0].half().float(),
        )
    largest = values.gather(2, values.abs().argmax(2, keepdim=True))
    of_block = (largest / allowed[-1]).half()
    of_group = (values / of_block).nan_to_num_(0, 0, 0).round_().clamp_(allowed[0], allowed[-1])
    return of_block, of_group.to(torch.int8), (of_block.float() * of_group).flatten(1)


def _pack(type: str, fields: Fields) -> Tensor:
    """The inverse of `BlockMatrix.fields`."""
    codes, scales, offsets, sub_scales, sub_offsets = fields
    assert offsets is not None and sub_scales is not None and sub_offsets is not None
    block = BLOCK_TYPES[type]
    low, high = codes & 15, codes >> 4
    match type:
        case "Q8_0":
            parts = [scales, codes ^ 128]
        case "Q6_K":
            parts = [_join_bits(low, 4, run=64), _join_bits(high, 2, run=32), sub_scales, scales]
        case "Q4_K" | "Q5_K":
            fifth_bits = [_join_bits(high, 1, run=32)] if block.bits == 5 else []
            pairs = _six_bit_pairs(sub_scales.byte(), sub_offsets.byte())
            parts = [scales, -offsets, pairs, *fifth_bits, _join_bits(low, 4, run=32)]
        case _:
            fifth_bits = [_join_bits(high, 1, run=1)] if block.bits == 5 else []
            header = [scales, offsets] if block.has_offset else [scales]
            parts = [*header, *fifth_bits, _join_bits(low, 4, run=16)]
    as_bytes = [part.flatten().view(torch.uint8).view(*codes.shape[:2], -1) for part in parts]
    return torch.cat(as_bytes, 2).flatten(1)


def _join_bits(codes: Tensor, bits: int, run: int) -> Tensor:
    """Each run of bytes takes a run of codes in its lowest `bits`, then the next, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)
    runs = codes.unflatten(-1, (-1, len(shifts), run)) << shifts[:, None]
    return runs.sum(-2, dtype=torch.uint8).flatten(-2)


def _six_bit_pairs(scales: Tensor, offsets: Tensor) -> Tensor:
    """The last four of each lend their top two bits to the bytes of the first four."""
    firsts = [values[..., :4] | (values[..., 4:] >> 4 << 6) for values in (scales, offsets)]
    return torch.cat([*firsts, (scales[..., 4:] & 15) | (offsets[..., 4:] << 4)], -1)
