"""Runs both sides on one text, and judges the difference."""

import math
from contextlib import closing
from copy import copy
from dataclasses import asdict, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from minivllm.config.engine_config import EngineConfig
from minivllm.core.step import Span
from minivllm.engine.create import create_engine
from minivllm.engine.llm_engine import LLMEngine
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.weights import StoredWeights
from minivllm.quantize.divergence import Divergence
from minivllm.records.environment import versions
from minivllm.records.record import Record, new_record
from minivllm.runtime.compiled import uncompiled
from minivllm.runtime.executor import local_runner
from minivllm.runtime.memory import on_device
from minivllm.runtime.model_runner import ModelRunner
from minivllm.text.corpus import read_corpus
from minivllm.utils.progress import progress
from minivllm_bench.diagnostics.verify import verdict
from minivllm_bench.diagnostics.verify.determinism import check_determinism
from minivllm_bench.diagnostics.verify.options import VerifyOptions
from minivllm_bench.diagnostics.verify.reference import Point, Reference, run_reference
from minivllm_bench.diagnostics.verify.tap import Tap

DEFAULT_TEXT = Path(__file__).with_name("default.txt")
DECODED_TOKENS = 8  # The last go through one at a time, as outputs do.
# AWQ and SmoothQuant move scales between these results and the matrices that take them.
_RESCALED = ("attention_norm", "qkv", "attention", "mlp_norm", "mlp_in")
_RESCALING = "The quantiser may have rescaled activations, so fewer operations are compared."
_SAME_WEIGHTS = (
    "transformers ran this checkpoint's own weights, widened. "
    "Give --reference to see what quantising cost."
)


def verify(config: EngineConfig, options: VerifyOptions) -> Record:
    if config.load_format == "dummy":
        raise InputError("transformers cannot make the same dummy weights. Verify a saved model.")
    other = Checkpoint(options.reference) if options.reference else None
    with closing(create_engine(replace(config, kv_store=None))) as engine:
        return _compare(engine, other, options)


def _compare(engine: LLMEngine, other: Checkpoint | None, options: VerifyOptions) -> Record:
    ours, config = engine.checkpoint, engine.config
    if other and _shape(other) != _shape(ours):
        raise InputError(f"{other.name} has another shape than {ours.name}. Give its original.")
    text, pool = (
        Path(options.text or DEFAULT_TEXT),
        config.num_kv_blocks * config.block_size,
    )
    wanted = min(options.max_tokens, engine.factory.max_len - 1, pool)
    tokens = read_corpus(text, engine.tokenizer, ours.spec.vocab_size, wanted)
    if len(tokens) < 2:
        raise InputError(f"{text} has fewer than two tokens. Give more text.")

    # Two checkpoints that were quantised alike are taken for copies of one.
    same_weights = (other or ours).stored_scheme == ours.stored_scheme is not None
    rescaled = other and not same_weights and _are_rescaled(ours, other)
    scheme = ours.scheme(config) or (other or ours).stored_scheme
    limits = options.limits(config, None if same_weights else scheme)
    with (
        torch.inference_mode(),
        on_device(torch.device("cpu" if config.has_workers else config.device)),
        progress("Comparing") as report,
    ):
        reference, passes = run_reference(other or ours, tokens, config.sliding_window), []
        for guided in () if config.has_workers else (False, True):
            report(1 + guided, 4)
            passes.append(_trace(engine, reference, tokens, guided, _RESCALED if rescaled else ()))
        report(3, 4)
        figures = _compare_logits(engine, reference, tokens)
    built_up, own = passes or ({}, {})
    found = verdict.first_fault(
        built_up, own, reference, limits["max_error"] or 0, not options.max_error
    )
    finite = not (found and found["kind"] != "diverges")
    determinism = check_determinism(engine, tokens) if options.determinism and finite else None
    failures = verdict.failures(found, figures, limits, determinism or [])
    notes = [_SAME_WEIGHTS] * (same_weights and not other) + [_RESCALING] * bool(rescaled)
    notes += ["Across ranks, only the logits are compared."] * bool(config.has_workers)
    return new_record(
        "verify",
        model_id=config.model,
        reference_id=(other or ours).name,
        setting=engine.describe(),
        text=options.text,
        tokens=len(tokens),
        outcome="failed" if failures else "passed",
        failures=failures,
        first_fault=found,
        limits=limits,
        **figures,
        weight_bytes=engine.executor.weight_bytes,
        layers=[
            {
                "layer": layer,
                "error": _finite(built_up[layer, "output"]) if layer is not None else None,
                "operations": {
                    name: _finite(error) for (at, name), error in own.items() if at == layer
                },
            }
            for layer in (*range(ours.spec.num_layers), None)
            if own
        ],
        determinism=determinism,
        notes=notes,
        options=asdict(config),
        versions=versions(),
    )


def _shape(checkpoint: Checkpoint) -> tuple[object, ...]:
    spec = checkpoint.spec
    return spec.family, spec.num_layers, spec.vocab_size, spec.heads, spec.matrices


def _are_rescaled(*pair: Checkpoint) -> bool:
    methods = {one.stored_scheme.method for one in pair if one.stored_scheme}
    if "compressed-tensors" not in methods or "awq" in methods:
        return "awq" in methods
    # Its config does not say. But one norm that differs is damage, and several are a method.
    spec, (ours, theirs) = pair[0].spec, map(StoredWeights, pair)
    norms = [
        spec.names.layer.format(i) + spec.names.attention_norm + ".weight"
        for i in range(spec.num_layers)
    ]
    return (
        sum(
            not ours.tensor(name).float().allclose(theirs.tensor(name).float(), rtol=0.01)
            for name in norms
        )
        > 1
    )


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _spans(engine: LLMEngine, tokens: list[int]) -> list[Span]:
    """The text in the chunks that the engine would cut."""
    scheduler, prompt = engine.core.scheduler, max(1, len(tokens) - DECODED_TOKENS)
    layout = engine.checkpoint.spec.cache_layout(engine.config, engine.config.block_size, 1)
    blocks = layout.spread(reversed(range(scheduler.kv.blocks_for(len(tokens)))))
    starts = [*range(0, prompt, scheduler.token_budget), *range(prompt, len(tokens) + 1)]
    return [Span(0, start, tuple(tokens[start:end]), blocks) for start, end in pairwise(starts)]


def _trace(
    engine: LLMEngine,
    reference: Reference,
    tokens: list[int],
    guided: bool,
    rescaled: tuple[str, ...],
) -> dict[Point, float]:
    runner = copy(local_runner(engine.executor))
    tap: Any = Tap(runner.decoder, reference, guided, rescaled)
    runner.decoder = replace(uncompiled(runner.decoder), ops=tap)
    for span in _spans(engine, tokens):
        tap.rows = slice(span.start, span.end)
        runner.logits(runner.inputs.load([span]))
    return tap.errors(len(tokens))


def _span_logits(runner: ModelRunner, span: Span) -> Any:
    return runner.span_logits(span).float().cpu().numpy()


def _compare_logits(engine: LLMEngine, reference: Reference, tokens: list[int]) -> Record:
    divergence = Divergence()
    for span in _spans(engine, tokens):
        following = tokens[span.start + 1 : span.end + 1]
        logits = engine.executor.collective_rpc(_span_logits, span)[-1]  # The last stage has them.
        divergence.add(torch.from_numpy(logits), reference.logits[span.start :], following)
    return divergence.summary()
