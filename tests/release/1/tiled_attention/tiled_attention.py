"""A custom attention operation, a model family and a policy. docs/extending.md walks through it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from minivllm.extend import (
    Batch,
    KVCache,
    ModelSpec,
    Policy,
    ReferenceBackend,
    Request,
    contexts,
    llama_spec,
)

TILE = 128  # Keys at a time.


class TiledBackend(ReferenceBackend):
    """Attention by a running softmax, which never holds a whole row of scores."""

    name = "tiled"

    def describe(self) -> str:
        return f"tiles of {TILE} keys, {super().describe()}"

    def attention(
        self, queries: Tensor, cache: KVCache, batch: Batch, scale: float, window: int | None = None
    ) -> Tensor:
        out, heads = torch.zeros_like(queries), cache.heads
        for rows, keys, values, visible in contexts(cache, batch, window):
            asking = scale * queries[rows].float().view(-1, heads.kv, heads.group, heads.size)
            peak = torch.full_like(asking[..., :1], -1e30)
            total, mixed = torch.zeros_like(peak), torch.zeros_like(asking)
            for start in range(0, len(keys), TILE):
                tile = slice(start, start + TILE)
                scores = torch.einsum("qhgd,khd->qhgk", asking, keys[tile])
                scores.masked_fill_(~visible[:, None, None, tile], -math.inf)
                new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
                weights, fade = (scores - new_peak).exp(), (peak - new_peak).exp()
                total = total * fade + weights.sum(-1, keepdim=True)
                mixed = mixed * fade + torch.einsum("qhgk,khd->qhgd", weights, values[tile])
                peak = new_peak
            out[rows] = (mixed / total).flatten(1)
        return out


def seed_oss(config: Mapping[str, Any]) -> ModelSpec:
    """Llama, but for a setting of its own for the bias after attention."""
    spec = llama_spec({"attention_bias": True, "head_dim": 128, **config})
    return replace(spec, out_bias=bool(config.get("attention_out_bias")))


class ShortPromptsFirst(Policy):
    def rank(self, request: Request) -> float:
        return request.num_prompt
