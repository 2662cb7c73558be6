"""The shapes of a layer's matrices, and the checkpoint's modules that each is stacked from."""

from __future__ import annotations

from typing import TYPE_CHECKING

from minivllm.model.layer_spec import LatentSpec, Matrix, RecurrentSpec
from minivllm_kernels.shapes import Heads

if TYPE_CHECKING:
    from minivllm.model.spec import ModelSpec


def of_attention(spec: ModelSpec, heads: Heads, num_projections: int) -> dict[str, Matrix]:
    """The projections are those of queries, keys and values, or the first one or two of these."""
    names, hidden = spec.names, spec.hidden_size
    query_size = heads.query * heads.size
    kv_size = heads.kv * heads.size
    sizes = [query_size * (2 if spec.attention_gates else 1), kv_size, kv_size]
    qkv = _modules(names.qkv[:num_projections], sizes[:num_projections])
    return {
        "qkv": Matrix(qkv, hidden, spec.qkv_bias),
        "attention_out": Matrix({names.attention_out: hidden}, query_size, spec.out_bias),
    }


def of_latent_attention(spec: ModelSpec, latent: LatentSpec) -> dict[str, Matrix]:
    names, hidden, num_heads = spec.names, spec.hidden_size, spec.heads.query
    query_size = num_heads * latent.query_size
    if rank := latent.query_rank:
        queries = {
            "query_down": Matrix({names.query_down: rank}, hidden, spec.qkv_bias),
            "query": Matrix({names.query_up: query_size}, rank, has_bias=False),
        }
    else:
        queries = {"query": Matrix({names.qkv[0]: query_size}, hidden, has_bias=False)}
    values_size = num_heads * latent.value_size
    return queries | {
        "qkv": Matrix({names.kv_down: latent.cached_size}, hidden, spec.qkv_bias),
        "attention_out": Matrix({names.attention_out: hidden}, values_size, spec.out_bias),
    }


def of_recurrent(spec: ModelSpec, recurrent: RecurrentSpec) -> dict[str, Matrix]:
    """The projection gives the convolution's input, with the gates that go around it."""
    names, hidden = spec.names, spec.hidden_size
    width = recurrent.delta.value_width if recurrent.delta else recurrent.channels
    sizes = [recurrent.channels, width] if recurrent.delta else [width] * 3
    return {
        "recurrent_in": Matrix(_modules(names.recurrent_in, sizes), hidden, recurrent.bias),
        "attention_out": Matrix({names.recurrent_out: hidden}, width, recurrent.bias),
    }


def of_mlp(
    spec: ModelSpec, role: str, first: tuple[str, ...], second: str, size: int, experts: int = 1
) -> dict[str, Matrix]:
    hidden = spec.hidden_size
    mlp_in = _modules(first, [size] * (2 if spec.gated else 1), experts)
    mlp_out = _modules((second,), [hidden], experts)
    return {
        f"{role}_in": Matrix(mlp_in, hidden, spec.mlp_bias, spec.gated, experts),
        f"{role}_out": Matrix(mlp_out, size, spec.mlp_bias, experts=experts),
    }


def of_per_layer_input(spec: ModelSpec) -> dict[str, Matrix]:
    names, hidden, size = spec.names, spec.hidden_size, spec.per_layer_size
    return {
        "per_layer_in": Matrix({names.per_layer_in: size}, hidden, has_bias=False),
        "per_layer_out": Matrix({names.per_layer_out: hidden}, size, has_bias=False),
    }


def _modules(names: tuple[str, ...], sizes: list[int], num_experts: int = 1) -> dict[str, int]:
    """Each module's rows. A checkpoint has either a module for each size, or one for all."""
    rows = sizes if len(names) > 1 else [sum(sizes)]
    return {
        name.format(expert): size
        for expert in range(num_experts)
        for name, size in zip(names, rows, strict=True)
    }
