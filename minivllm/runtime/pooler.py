"""Turns a step's hidden states into embeddings or scores, as the sampler does logits to tokens."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minivllm.core.step import POOLED_TOKEN, Span, StepResult
from minivllm.model.spec import PoolingSpec

NOT_FINITE = "The model's output is not finite. Try --dtype float32, or check its weights."


def token_types(spans: Sequence[Span], device: torch.device) -> Tensor:
    """1 for the tokens of a pair's second text, and 0 for all others."""
    types = np.zeros(sum(len(span.tokens) for span in spans), np.int32)
    for span, end in zip(spans, _ends(spans), strict=True):
        types[end - span.num_second_tokens : end] = 1
    return torch.from_numpy(types).to(device)


def pooled_rows(pooling: PoolingSpec, spans: Sequence[Span]) -> list[int] | None:
    """The row of each span that is pooled, or None if all are."""
    if pooling.mode == "cls":
        return [0, *_ends(spans)[:-1]]
    return [end - 1 for end in _ends(spans)] if pooling.mode == "lasttoken" else None


def pool_spans(
    pooling: PoolingSpec, outputs: Tensor, spans: Sequence[Span], result: StepResult
) -> None:
    """`outputs` has the `pooled_rows`. NumPy takes each text alone, so its batch changes no bit."""
    rows = outputs.cpu().float().numpy()
    for index, (span, end) in enumerate(zip(spans, _ends(spans), strict=True)):
        if not span.reaches_end:
            continue
        if pooling.mode in ("cls", "lasttoken"):
            pooled = rows[index].copy()  # The next step overwrites `outputs`.
        else:
            pooled = _reduce(pooling, rows[end - len(span.tokens) : end])
        if np.isfinite(pooled).all():
            result.tokens[span.request_id] = [POOLED_TOKEN]
            result.pooled[span.request_id] = pooled
        else:
            result.errors[span.request_id] = NOT_FINITE


def _reduce(pooling: PoolingSpec, rows: NDArray[np.float32]) -> NDArray[np.float32]:
    if pooling.mode == "max":
        return rows.max(axis=0)
    if pooling.mode == "weightedmean":
        return np.average(rows, axis=0, weights=np.arange(1, len(rows) + 1, dtype=np.float32))
    return rows.sum(axis=0) / (len(rows) if pooling.mode == "mean" else len(rows) ** 0.5)


def _ends(spans: Sequence[Span]) -> list[int]:
    return list(accumulate(len(span.tokens) for span in spans))
