"""The tokens that each of a trace's hash_ids stands for: 512 in Mooncake's, 16 in Alibaba's."""

import numpy as np
from numpy.typing import NDArray

MOONCAKE_BLOCK = 512
MIN_FIT = 0.9  # The share of requests that a size must explain. Real logs have a few odd rows.


def tokens_per_id(input_lens: NDArray[np.int64], num_ids: NDArray[np.int64]) -> int | None:
    """None if the lengths do not say. A prompt's last, partial block may have an id or not."""
    lens, counts = input_lens[num_ids > 0], num_ids[num_ids > 0]
    # Ids may cover only the start of a prompt, but never more than all of it.
    may_be_mooncakes = (counts <= np.ceil(lens / MOONCAKE_BLOCK)).all()
    if may_be_mooncakes and len(np.unique(counts)) < 2:  # The ids do not grow with the prompt.
        return MOONCAKE_BLOCK
    powers_of_two = [2**power for power in range(16, -1, -1)]
    bounds = [int(np.ceil(lens / counts).max()), int((lens // counts).min())]

    def fit(size: int) -> float:
        return float(np.mean((lens // size <= counts) & (counts <= np.ceil(lens / size))))

    # Of sizes that fit equally well, the more usual comes first.
    best = max(filter(None, [MOONCAKE_BLOCK, *powers_of_two, *bounds]), key=fit)
    if fit(best) >= MIN_FIT:
        return best
    return MOONCAKE_BLOCK if may_be_mooncakes else None
