"""Norms and RoPE in plain torch, in float32."""

import torch
from torch import Tensor

from minivllm_kernels.operands import QKV, Norm
from minivllm_kernels.shapes import Heads


def normalise(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    y = x.float()
    if norm.bias is not None:
        y = y - y.mean(-1, keepdim=True)
    y = y * (y.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.weight
    return (y if norm.bias is None else y + norm.bias).to(x.dtype)


def rotate(
    queries: Tensor,
    keys: Tensor | None,
    values: Tensor | None,
    qkv: QKV,
    heads: Heads,
    positions: Tensor,
) -> tuple[Tensor, Tensor | None]:
    """Queries [tokens, heads * size], and what is cached: [tokens, KV heads, 2 or 1, size]."""
    queries = _apply_rope(_normalise_heads(queries, qkv.query_norm, heads), qkv, heads, positions)
    if qkv.query_scales is not None:
        queries = (queries * qkv.query_scales[positions, None, None]).to(queries.dtype)
    queries = queries.flatten(1).contiguous()
    if keys is None:
        return queries, None
    planes = [_apply_rope(_normalise_heads(keys, qkv.key_norm, heads), qkv, heads, positions)]
    if values is not None:
        planes.append(normalise(values, qkv.value_norm))
    return queries, torch.stack(planes, dim=2)


def _normalise_heads(x: Tensor, norm: Norm | None, heads: Heads) -> Tensor:
    if norm is None:
        return x
    width = len(norm.weight)
    if heads.is_latent:
        return torch.cat([normalise(x[..., :width], norm), x[..., width:]], dim=-1)
    return normalise(x.reshape(len(x), -1, width), norm).reshape(x.shape)


def _apply_rope(x: Tensor, qkv: QKV, heads: Heads, positions: Tensor) -> Tensor:
    if qkv.rope is None:
        return x
    width = qkv.rope.shape[1]
    first = heads.size - width if heads.is_latent else 0
    cos, sin = qkv.rope[positions, None].chunk(2, dim=-1)  # [tokens, 1, width / 2]
    pair_dim, shape = (-1, (-1, 2)) if qkv.interleaved else (-2, (2, -1))
    x1, x2 = x[..., first : first + width].float().unflatten(-1, shape).unbind(pair_dim)
    turned = torch.stack([x1 * cos - x2 * sin, x2 * cos + x1 * sin], pair_dim).flatten(-2)
    return torch.cat([x[..., :first], turned.to(x.dtype), x[..., first + width :]], dim=-1)
