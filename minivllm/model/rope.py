"""RoPE's table of cosines and sines. Every kind of scaling divides some frequencies by a factor."""

import math

import numpy as np
import torch
from torch import Tensor

from minivllm.model.settings import ORIGINAL_LEN
from minivllm.model.spec import RopeSpec

_CHUNK_ROWS = 4096  # Bounds the float64 temporaries of a long context.


def frequencies(rope: RopeSpec, head_size: int, positions: int = 0) -> Tensor:
    """inv_freq: radians per position for each pair of features, in float32 as in training."""
    size = rope.size or head_size
    inv_freq = 1.0 / rope.theta ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    if rope.kind == "default":
        return inv_freq
    if rope.kind == "proportional":  # The slowest pairs do not turn at all.
        inv_freq[int((rope.scaling["partial_rotary_factor"] or 1) * size // 2) :] = 0
        return inv_freq / rope.scaling.get("factor", 1)
    if rope.kind == "longrope":
        # Cached keys rule out changing factors part-way, so the longest allowed sequence decides.
        is_long = positions > rope.scaling[ORIGINAL_LEN]
        return inv_freq / torch.tensor(rope.scaling["long_factor" if is_long else "short_factor"])
    ramp = _interpolation_ramp(rope, inv_freq)
    return inv_freq / rope.scaling["factor"] * ramp + inv_freq * (1 - ramp)


def rope_table(rope: RopeSpec, head_size: int, positions: int) -> Tensor:
    """float32 [positions, features that it turns]: the cosines, then the sines."""
    inv_freq = frequencies(rope, head_size, positions).numpy()
    factor = _attention_factor(rope) if rope.kind in ("yarn", "longrope") else 1.0

    # NumPy uses one thread, so the table's bits cannot depend on how the work was divided.
    table = np.empty((positions, 2 * len(inv_freq)), np.float32)
    for start in range(0, positions, _CHUNK_ROWS):
        rows = np.arange(start, min(start + _CHUNK_ROWS, positions))
        angles = np.outer(rows.astype(np.float32), inv_freq).astype(np.float64)
        table[rows] = factor * np.hstack([np.cos(angles), np.sin(angles)])
    return torch.from_numpy(table)


def query_scales(rope: RopeSpec, positions: int) -> Tensor | None:
    """Llama 4's attention temperature, which rises each time the original context is passed."""
    if not (beta := rope.scaling.get("llama_4_scaling_beta")):
        return None
    passes = np.arange(positions) // rope.scaling[ORIGINAL_LEN]
    return torch.from_numpy((1 + beta * np.log1p(passes)).astype(np.float32))


def _interpolation_ramp(rope: RopeSpec, inv_freq: Tensor) -> Tensor:
    """0 for a frequency that is kept, 1 for one that is fully scaled, and a ramp between."""
    if rope.kind == "linear":
        return torch.ones_like(inv_freq)
    params = rope.scaling
    if rope.kind == "llama3":  # The ramp runs over the rotations within the original context.
        rotations = inv_freq * params[ORIGINAL_LEN] / (2 * math.pi)
        low, high = params["low_freq_factor"], params["high_freq_factor"]
        return ((high - rotations) / float(high - low or 1e-9)).clamp(0, 1)

    pairs = len(inv_freq)  # YaRN's ramp runs over the pairs of features.

    def correction_dim(rotations: float) -> float:
        return pairs * math.log(params[ORIGINAL_LEN] / (2 * math.pi * rotations), rope.theta)

    low = correction_dim(params.get("beta_fast") or 32)
    high = correction_dim(params.get("beta_slow") or 1)
    if params.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    return ((torch.arange(pairs, dtype=torch.float32) - low) / (high - low or 1e-3)).clamp(0, 1)


def _attention_factor(rope: RopeSpec) -> float:
    """YaRN and LongRoPE sharpen attention in a longer context, by scaling queries and keys."""
    params = rope.scaling
    if params.get("attention_factor") is not None:
        return float(params["attention_factor"])
    if rope.kind == "longrope":
        return math.sqrt(1 + math.log(max(params["factor"], 1), params[ORIGINAL_LEN]))
    slope = 0.1 * math.log(max(params["factor"], 1))
    if params.get("mscale") and params.get("mscale_all_dim"):
        return float((1 + slope * params["mscale"]) / (1 + slope * params["mscale_all_dim"]))
    return 1 + slope
