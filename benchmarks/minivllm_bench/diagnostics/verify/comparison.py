"""Runs the engine and transformers on one text, and makes a record of their differences."""

from contextlib import closing
from copy import copy
from dataclasses import asdict, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minivllm.cache_spec import CacheLayout
from minivllm.config.engine_config import ITEM_BYTES, EngineConfig
from minivllm.core.step import Span, StateTables
from minivllm.engine.create import create_engine
from minivllm.engine.length_history import resolve_block_size
from minivllm.engine.llm_engine import LLMEngine
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.weights import StoredWeights
from minivllm.quantize.divergence import Divergence
from minivllm.records.environment import versions
from minivllm.records.record import Record, new_record
from minivllm.runtime.executor import local_runner
from minivllm.runtime.memory import on_device
from minivllm.runtime.model_runner import ModelRunner
from minivllm.text.corpus import read_corpus
from minivllm.utils.progress import progress
from minivllm_bench.diagnostics.verify.compared_ops import ComparedDecoder, ComparedOps
from minivllm_bench.diagnostics.verify.determinism import check_determinism
from minivllm_bench.diagnostics.verify.options import VerifyOptions
from minivllm_bench.diagnostics.verify.reference import run_reference
from minivllm_bench.diagnostics.verify.verdict import Errors, failures, finite_or_none, first_fault
from minivllm_kernels.shapes import ceil_div

DEFAULT_TEXT = Path(__file__).with_name("default.txt")
DECODED_TOKENS = 8  # The text's last tokens run one at a time, through the decode kernels.
# AWQ and SmoothQuant move scales between these outputs and the matrices that read them.
_RESCALED_OPERATIONS = (
    *("attention_norm", "qkv", "attention", "output_gate", "query_norm", "latent_attention"),
    *("mlp_norm", "mlp_in", "experts_norm", "shared_expert_in"),
)
_SAME_WEIGHTS_NOTE = "Both sides ran the quantised weights. To see their loss, give --reference."


def verify(config: EngineConfig, options: VerifyOptions) -> Record:
    if config.load_format == "dummy":
        raise InputError("transformers cannot load our dummy weights. Drop --load-format dummy.")
    reference = Checkpoint(options.reference) if options.reference else None
    # These requests are not real traffic, so they stay out of the KV store and the length history.
    block_size = resolve_block_size(config)
    config = replace(config, kv_store=None, length_history=None, block_size=block_size)
    with closing(create_engine(config)) as engine:
        return _compare(engine, reference or engine.checkpoint, options)


def _compare(engine: LLMEngine, reference: Checkpoint, options: VerifyOptions) -> Record:
    config = engine.config
    checkpoint = engine.checkpoint
    if _shape(reference) != _shape(checkpoint):
        raise InputError(f"{reference.name} is not shaped as the model. Name the model's original.")
    tokens = _read_tokens(engine, options)
    spans = _split_into_steps(engine, tokens)

    notes = []
    schemes = [scheme for scheme in (checkpoint.scheme(config), reference.stored_scheme) if scheme]
    skipped: tuple[str, ...] = ()
    if _are_quantised_copies(checkpoint, reference):
        schemes = []
        if not options.reference:
            notes.append(_SAME_WEIGHTS_NOTE)
    elif _is_rescaled(checkpoint, reference):
        skipped = _RESCALED_OPERATIONS
        notes.append("The quantiser may have rescaled activations, so fewer are compared.")
    limits = options.limits(config, schemes)

    accumulated: Errors = {}
    isolated: Errors = {}
    with torch.inference_mode(), progress("Comparing with transformers", unit="passes") as report:
        expected = run_reference(reference, tokens, config.sliding_window)
        if config.has_workers:
            notes.append("The model ran in worker processes, so only its logits are compared.")
        else:
            runner = local_runner(engine.executor)
            compared_ops = partial(ComparedOps, runner.decoder, expected, skipped)
            report(1, 4)
            accumulated = _operation_errors(runner, spans, compared_ops(isolate=False))
            report(2, 4)
            isolated = _operation_errors(runner, spans, compared_ops(isolate=True))
        report(3, 4)
        figures = _compare_logits(engine, spans, tokens, expected[None, "logits"])

    adaptive = not options.max_error
    # Where layers differ in type, an error far above the others' is no sign of a fault.
    alike = not any(scheme.block_share for scheme in schemes)
    fault = first_fault(accumulated, isolated, expected, limits["max_error"] or 0, adaptive, alike)
    is_finite = fault is None or fault["kind"] == "diverges"
    determinism = check_determinism(engine, tokens) if options.determinism and is_finite else None
    messages = list(failures(fault, figures, limits, determinism or []))
    return new_record(
        "verify",
        model_id=config.model,
        reference_id=reference.name,
        reference_revision=reference.commit,
        setting=engine.describe(),
        text=options.text,
        tokens=len(tokens),
        outcome="failed" if messages else "passed",
        failures=messages,
        first_fault=fault,
        limits=limits,
        **figures,
        weight_bytes=engine.executor.weight_bytes,
        **_sizes(checkpoint),
        **_sizes(reference, "reference_"),
        layers=_layer_rows(checkpoint.spec.num_layers, accumulated, isolated) if isolated else [],
        determinism=determinism,
        notes=notes,
        options=asdict(config),
        versions=versions(),
    )


def _shape(checkpoint: Checkpoint) -> tuple[object, ...]:
    spec = checkpoint.spec
    family = spec.family.replace("mistral", "llama")  # GGUF stores Mistral as Llama.
    family = family.removesuffix("_text")  # One side may have a vision tower.
    matrices = [layer.matrices for layer in spec.layers]
    return family, spec.vocab_size, spec.heads, matrices


def _sizes(checkpoint: Checkpoint, prefix: str = "") -> Record:
    nbytes = sum(path.stat().st_size for path in checkpoint.weight_files())
    bits = 8 * nbytes / checkpoint.spec.parameters
    return {prefix + "file_bytes": nbytes, prefix + "bits_per_weight": bits}


def _are_quantised_copies(checkpoint: Checkpoint, reference: Checkpoint) -> bool:
    """Damage changes a few layers of a copy. Another run of a quantiser changes them all."""
    if not checkpoint.stored_scheme or checkpoint.stored_scheme != reference.stored_scheme:
        return False
    if checkpoint is reference:
        return True
    spec = checkpoint.spec
    sides = [StoredWeights(checkpoint), StoredWeights(reference)]
    for layer in range(spec.num_layers):
        matrix = next(iter(spec.layers[layer].matrices.values()))
        module, rows = next(iter(matrix.modules.items()))
        name = spec.names.layer.format(layer) + module
        actual, expected = (side.quantised(name, rows, matrix.inputs) for side in sides)
        if actual and expected and actual.dequantize().equal(expected.dequantize()):
            return True
    return False


def _is_rescaled(checkpoint: Checkpoint, reference: Checkpoint) -> bool:
    methods = {side.stored_scheme.method for side in (checkpoint, reference) if side.stored_scheme}
    if "awq" in methods or "compressed-tensors" not in methods:
        return "awq" in methods
    # compressed-tensors does not say. One changed norm is damage, but several mean rescaling.
    names = checkpoint.spec.names
    if not names.attention_norm:
        return False
    actual, expected = map(StoredWeights, (checkpoint, reference))
    num_changed = 0
    for layer in range(checkpoint.spec.num_layers):
        key = f"{names.layer.format(layer)}{names.attention_norm}.weight"
        if not actual.tensor(key).float().allclose(expected.tensor(key).float(), rtol=0.01):
            num_changed += 1
    return num_changed > 1


def _read_tokens(engine: LLMEngine, options: VerifyOptions) -> list[int]:
    path = Path(options.text or DEFAULT_TEXT)
    layout = _cache_layout(engine)
    num_blocks = engine.config.num_kv_blocks - ceil_div(layout.blocks_per_state, len(layout.groups))
    pool_tokens = num_blocks * engine.config.block_size
    max_tokens = min(options.max_tokens, engine.factory.max_len - 1, pool_tokens)
    tokens = read_corpus(path, engine.tokenizer, engine.factory.vocab_size, max_tokens)
    if len(tokens) < 2:
        raise InputError(f"{path} has fewer than two tokens. Give more text.")
    return tokens


def _split_into_steps(engine: LLMEngine, tokens: list[int]) -> list[Span]:
    """The text in the chunks that the scheduler would cut, on blocks that are not in order."""
    scheduler = engine.core.scheduler
    layout = _cache_layout(engine)
    num_blocks = scheduler.kv.blocks_for(len(tokens))
    tables = layout.tables_for_groups(reversed(range(num_blocks)))
    state = tuple(num_blocks * len(tables) + page for page in range(layout.blocks_per_state))
    states = StateTables(state, state) if state else None
    prompt_len = max(1, len(tokens) - DECODED_TOKENS)
    cuts = [*range(0, prompt_len, scheduler.token_budget), *range(prompt_len, len(tokens) + 1)]
    return [
        Span(0, start, tuple(tokens[start:end]), tables, states=states)
        for start, end in pairwise(cuts)
    ]


def _cache_layout(engine: LLMEngine) -> CacheLayout:
    config = engine.config
    itemsize = ITEM_BYTES[config.kv_cache_dtype]
    return engine.checkpoint.spec.cache_layout(config, config.block_size, itemsize)


def _operation_errors(runner: ModelRunner, spans: list[Span], ops: Any) -> Errors:
    runner = copy(runner)
    runner.decoder = ComparedDecoder(**runner.decoder.as_fields() | {"ops": ops})
    with on_device(ops.device):
        for span in spans:
            ops.rows = slice(span.start, span.end)
            runner.logits(runner.inputs.load([span]))
    return {location: total / spans[-1].end for location, total in ops.total_errors.items()}


def _compare_logits(
    engine: LLMEngine, spans: list[Span], tokens: list[int], expected: Tensor
) -> Record:
    divergence = Divergence()
    for span in spans:
        logits = engine.executor.collective_rpc(_span_logits, span)[-1]  # The last stage has them.
        next_tokens = tokens[span.start + 1 : span.end + 1]
        divergence.add(torch.from_numpy(logits), expected[span.start :], next_tokens)
    return divergence.summary()


def _span_logits(runner: ModelRunner, span: Span) -> Any:
    return runner.span_logits(span).float().cpu().numpy()


def _layer_rows(num_layers: int, accumulated: Errors, isolated: Errors) -> list[Record]:
    """A row for each layer, and a last one for the embedding and the head."""
    rows: dict[int | None, Record] = {}
    for layer in (*range(num_layers), None):
        error = None if layer is None else finite_or_none(accumulated[layer, "output"])
        rows[layer] = {"layer": layer, "error": error, "operations": {}}
    for (layer, operation), error in isolated.items():
        rows[layer]["operations"][operation] = finite_or_none(error)
    return list(rows.values())
