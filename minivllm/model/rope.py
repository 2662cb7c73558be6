"""The table of rotations. Every kind of scaling slows some frequencies down by a factor."""

import math

import numpy as np
import torch
from torch import Tensor

from minivllm.model.spec import RopeSpec

_ROWS_AT_ONCE = 4096  # Bounds the float64 temporaries of a long context.


def frequencies(rope: RopeSpec, head_size: int, positions: int = 0) -> Tensor:
    """Radians a position, for each pair of features. In float32, as models were trained."""
    plain = 1.0 / rope.theta ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size)
    if rope.kind == "default":
        return plain
    if rope.kind == "longrope":  # Cached keys rule out a change part-way, so the limit decides.
        is_long = positions > rope.scaling["original_max_position_embeddings"]
        return plain / torch.tensor(rope.scaling["long_factor" if is_long else "short_factor"])
    slowed = _share_slowed(rope, plain)
    return plain / rope.scaling["factor"] * slowed + plain * (1 - slowed)


def rope_table(rope: RopeSpec, head_size: int, positions: int) -> Tensor:
    """float32 [positions, head_size]: the cosines, then the sines."""
    speeds = frequencies(rope, head_size, positions).numpy()
    gain = _gain(rope) if rope.kind in ("yarn", "longrope") else 1.0

    # NumPy has one thread, so the table cannot depend on how the work was divided.
    table = np.empty((positions, head_size), np.float32)
    for start in range(0, positions, _ROWS_AT_ONCE):
        rows = np.arange(start, min(start + _ROWS_AT_ONCE, positions))
        angles = np.outer(rows.astype(np.float32), speeds).astype(np.float64)
        table[rows] = gain * np.hstack([np.cos(angles), np.sin(angles)])
    return torch.from_numpy(table)


def _share_slowed(rope: RopeSpec, plain: Tensor) -> Tensor:
    """0 for a frequency that is kept, 1 for one that is fully slowed, and a ramp between."""
    if rope.kind == "linear":
        return torch.ones_like(plain)
    settings, pairs = rope.scaling, len(plain)
    trained = settings["original_max_position_embeddings"]
    if rope.kind == "llama3":  # The ramp runs over turns within the trained context.
        turns = plain * trained / (2 * math.pi)
        few, many = settings["low_freq_factor"], settings["high_freq_factor"]
        return ((many - turns) / float(many - few or 1e-9)).clamp(0, 1)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(trained / (2 * math.pi * times), rope.theta)

    first = pair_that_turns(settings.get("beta_fast") or 32)
    last = pair_that_turns(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return ((torch.arange(pairs, dtype=torch.float32) - first) / (last - first or 1e-3)).clamp(0, 1)


def _gain(rope: RopeSpec) -> float:
    """Two kinds sharpen attention as the context stretches, by scaling queries and keys."""
    settings = rope.scaling
    if settings.get("attention_factor") is not None:
        return float(settings["attention_factor"])
    if rope.kind == "longrope":
        trained = settings["original_max_position_embeddings"]
        return math.sqrt(1 + math.log(max(settings["factor"], 1), trained))
    stretch = 0.1 * math.log(max(settings["factor"], 1))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return float(
            (1 + stretch * settings["mscale"]) / (1 + stretch * settings["mscale_all_dim"])
        )
    return 1 + stretch
