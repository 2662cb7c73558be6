"""Predicts the resident memory of an engine on a CPU, with no weights loaded."""

from importlib import import_module

from minivllm.config.engine_config import EngineConfig
from minivllm.engine.create import open_checkpoint
from minivllm.records.record import Record
from minivllm.runtime import memory, resolve
from minivllm.text.tokenizer import Tokenizer
from minivllm_bench.harness.sizing import Sizing, extra_width

_FIRST_USE_BYTES = 16 << 20  # Pages of libraries' code, and heap, that loading and running touch.


def process_bytes(config: EngineConfig) -> tuple[int, int]:
    """What a process holds with the engine's code, and with the tokenizer too. Call it first."""
    import_module("minivllm.runtime.startup")
    with_code = memory.process_memory("cpu")["resident_bytes"]
    checkpoint = open_checkpoint(config, may_pool=True)
    tokenizer = Tokenizer(checkpoint.path) if checkpoint.has_tokenizer else None  # noqa: F841
    return with_code, memory.process_memory("cpu")["resident_bytes"]


def predict_peak(
    config: EngineConfig, sizing: Sizing, num_blocks: int, process: tuple[int, int]
) -> Record:
    """Of all the engine's processes on this machine, each of which counts its libraries."""
    with_code, with_tokenizer = process
    num_ranks = sizing.num_ranks
    spec = sizing.shard.spec
    rope_sizes = {
        id(layer.rope): layer.rope.size or layer.heads.size
        for layer in spec.layers
        if layer.rope and layer.heads
    }
    rope_bytes = 4 * sizing.max_model_len * sum(rope_sizes.values())
    workers = num_ranks * with_code if config.has_workers else 0
    base = with_tokenizer + workers + num_ranks * _FIRST_USE_BYTES
    parts = {
        "process": base,
        "weights": num_ranks * (sizing.weight_bytes + sizing.draft_bytes + rope_bytes),
        "kv_pool": num_ranks * num_blocks * sizing.block_bytes,
        "activations": num_ranks * _activation_bytes(config, sizing, num_blocks),
    }
    loading = base + num_ranks * _loading_bytes(sizing)
    return {
        "peak_bytes": max(loading, sum(parts.values())),
        "started_bytes": base + parts["weights"],
        "loading_bytes": loading,
        "parts": parts,
    }


def _activation_bytes(config: EngineConfig, sizing: Sizing, num_blocks: int) -> int:
    spec = sizing.shard.spec
    num_tokens = resolve.token_budget(config, sizing.ops.device)
    num_tokens = min(num_tokens, num_blocks * sizing.block_size)
    all_heads = (spec.heads, *spec.own_heads.values())
    attention = max((2 * heads.query + 2 * heads.kv) * heads.size for heads in all_heads)
    mlp = max(
        layer.experts.chosen * (layer.mlp_size + 2 * spec.hidden_size)
        if layer.experts
        else layer.mlp_size
        for layer in spec.layers
    )
    # Buffers are kept for each power of two of rows, which comes to twice the largest.
    activations = 2 * num_tokens * (2 * spec.hidden_size + attention + mlp + extra_width(spec))
    num_rows = min(config.max_logit_rows, num_tokens, num_blocks)
    return 4 * (activations + num_rows * spec.vocab_size)


def _loading_bytes(sizing: Sizing) -> int:
    """A matrix is read whole, and then copied. The embedding goes first, and the layers last."""
    spec = sizing.shard.spec
    itemsize = sizing.dtype.itemsize
    table = spec.vocab_size * max(spec.embedding_width, spec.num_layers * spec.per_layer_size)
    matrix = max(matrix.entries for layer in spec.layers for matrix in layer.matrices.values())
    if sizing.scheme and sizing.scheme.embedding_format:
        at_table = (spec.parameters - spec.layer_parameters) + table * (itemsize + 2)
    else:
        at_table = (spec.parameters - spec.layer_parameters + table) * itemsize
    return max(at_table, sizing.weight_bytes + 2 * matrix * itemsize)
