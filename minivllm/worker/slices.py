"""Which rows and columns of each tensor a rank holds.

As in Megatron, a mixer's and an MLP's first matrix is cut by outputs, and its last by inputs.
Whatever is not listed here is whole on every rank.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from minivllm.model.layer_spec import LatentSpec, Matrix, RecurrentSpec
from minivllm.model.shard import Shard

Part = tuple[int, range]  # The size of a run of rows or columns, and the rank's share of it.


class Slice(NamedTuple):
    module: str  # Or the whole name of a tensor that is no matrix, and is cut by rows alone.
    shape: tuple[int, int]  # The whole matrix's [outputs, inputs].
    rows: Sequence[range]
    columns: range
    is_row_parallel: bool = False  # Ranks add up their results, so only one may add the bias.
    is_vocabulary: bool = False


def slices(shard: Shard) -> Iterator[tuple[str, Slice]]:
    """Every tensor that is cut, by the name that the shard's own spec gives it."""
    spec, names = shard.whole, shard.whole.names
    tokens = range(spec.vocab_size)[shard.vocabulary.start : shard.vocabulary.stop]
    shape = spec.vocab_size, spec.embedding_width
    for table in (names.embedding, names.head):
        yield table, Slice(table, shape, [tokens], range(shape[1]), is_vocabulary=True)
    if shard.layout.tensor == 1:  # A pipeline stage holds whole layers.
        return
    for local_layer, layer in enumerate(shard.layers):
        local_prefix, prefix = names.layer.format(local_layer), names.layer.format(layer)
        for part in (*_mixer(shard, layer), *_plain_mlps(shard, layer)):
            yield local_prefix + part.module, part._replace(module=prefix + part.module)
        for part in _expert(shard) if spec.layers[layer].experts else ():
            for local_expert, expert in enumerate(shard.experts):
                whole = part._replace(module=prefix + part.module.format(expert))
                yield local_prefix + part.module.format(local_expert), whole


def _mixer(shard: Shard, layer: int) -> list[Slice]:
    spec = shard.whole
    matrices = spec.layers[layer].matrices
    if spec.recurrent and layer in spec.recurrent.layers:
        return _recurrent(shard, spec.recurrent)
    if spec.latent:
        return _latent(shard, spec.latent, matrices["query"])
    names, heads = spec.names, spec.heads
    queries = _heads(heads.query, shard.query_heads, heads.size * (1 + spec.attention_gates))
    keys = _heads(heads.kv, shard.kv_heads, heads.size)
    attended = _heads(heads.query, shard.query_heads, heads.size)
    sinks = _by_outputs([names.sinks], [(heads.query, shard.query_heads)]) if names.sinks else []
    return [
        *_by_outputs(names.qkv, [queries, keys, keys], spec.hidden_size),
        _by_inputs(names.attention_out, spec.hidden_size, attended),
        *sinks,
    ]


def _latent(shard: Shard, latent: LatentSpec, query: Matrix) -> list[Slice]:
    """Every rank computes and caches the whole latent."""
    spec, names = shard.whole, shard.whole.names

    def heads(size: int) -> Part:
        return _heads(spec.heads.query, shard.query_heads, size)

    return [
        *_by_outputs(list(query.modules), [heads(latent.query_size)], query.inputs),
        *_by_outputs([names.kv_up], [heads(latent.plain_size + latent.value_size)], latent.kv_rank),
        _by_inputs(names.attention_out, spec.hidden_size, heads(latent.value_size)),
    ]


def _recurrent(shard: Shard, recurrent: RecurrentSpec) -> list[Slice]:
    names, hidden, delta = shard.whole.names, shard.whole.hidden_size, recurrent.delta

    def cut(*sizes: int) -> list[Part]:
        return [(size, shard.cut(size)) for size in sizes]

    if delta is None:
        [channels] = cut(recurrent.channels)
        return [
            *_by_outputs(names.recurrent_in, [channels] * 3, hidden),
            *_by_outputs([names.conv + ".weight", names.conv + ".bias"], [channels] * 2),
            _by_inputs(names.recurrent_out, hidden, channels),
        ]
    keys, values, heads = cut(delta.key_width, delta.value_width, delta.value_heads)
    qkv, out_gates = names.recurrent_in
    return [
        *_by_outputs([qkv], [keys, keys, values], hidden),
        *_by_outputs([out_gates, *names.delta_gates], [values, heads, heads], hidden),
        *_by_outputs([names.conv + ".weight"], [keys, keys, values]),
        *_by_outputs([names.decay_log_rates, names.decay_biases], [heads] * 2),
        _by_inputs(names.recurrent_out, hidden, values),
    ]


def _plain_mlps(shard: Shard, layer: int) -> list[Slice]:
    """A dense layer's MLP, or a mixture's shared expert."""
    layer_spec = shard.whole.layers[layer]
    role = "shared" if layer_spec.experts else "mlp"
    if not (second := layer_spec.matrices.get(f"{role}_out")):
        return []
    first = list(layer_spec.matrices[f"{role}_in"].modules)
    return _mlp(shard, first, *second.modules, part=(second.inputs, shard.cut_mlp(second.inputs)))


def _expert(shard: Shard) -> list[Slice]:
    spec = shard.whole
    parts = _mlp(shard, spec.names.mlp_in, spec.names.mlp_out, part=(spec.mlp_size, shard.mlp))
    if shard.layout.expert_parallel:  # One rank has all of an expert, and so adds its bias.
        return [part._replace(is_row_parallel=False) for part in parts]
    return parts


def _mlp(shard: Shard, first: Sequence[str], second: str, *, part: Part) -> list[Slice]:
    spec = shard.whole
    return [
        *_by_outputs(first, [part] * (2 if spec.gated else 1), spec.hidden_size),
        _by_inputs(second, spec.hidden_size, part),
    ]


def _heads(count: int, held: range, size: int) -> Part:
    return count * size, range(held.start * size, held.stop * size)


def _by_inputs(name: str, outputs: int, part: Part) -> Slice:
    inputs, columns = part
    return Slice(name, (outputs, inputs), [range(outputs)], columns, is_row_parallel=True)


def _by_outputs(names: Sequence[str], parts: list[Part], inputs: int = 0) -> list[Slice]:
    """A module for each part, or one that stacks them all."""
    if len(names) == len(parts):
        return [
            Slice(name, (outputs, inputs), [rows], range(inputs))
            for name, (outputs, rows) in zip(names, parts, strict=True)
        ]
    ranges = []
    offset = 0
    for outputs, rows in parts:
        ranges.append(range(offset + rows.start, offset + rows.stop))
        offset += outputs
    return [Slice(names[0], (offset, inputs), ranges, range(inputs))]
