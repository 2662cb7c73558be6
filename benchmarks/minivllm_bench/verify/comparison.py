"""Runs both sides on one text, and judges the difference."""

from __future__ import annotations

import math
from dataclasses import asdict, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from minivllm.assembly import Assembly, assemble
from minivllm.config import EngineConfig
from minivllm.core.step import Span
from minivllm.environment import versions
from minivllm.model.checkpoint import Checkpoint
from minivllm.progress import progress
from minivllm.quantize.divergence import Divergence
from minivllm.records import Record, new_record
from minivllm.runtime.compiled import uncompiled
from minivllm.runtime.executor import on_device
from minivllm.text.corpus import read_corpus
from minivllm_bench.verify.determinism import check_determinism
from minivllm_bench.verify.options import VerifyOptions
from minivllm_bench.verify.reference import Point, Reference, run_reference
from minivllm_bench.verify.tap import Tap

DEFAULT_TEXT = Path(__file__).with_name("default.txt")
ATTENTION_SLACK = 2  # It reads our own keys and values, and a softmax enlarges their error.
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
        raise ValueError("transformers cannot make the same dummy weights. Verify a saved model.")
    other = Checkpoint(options.reference) if options.reference else None
    parts = assemble(config)
    ours, config = parts.checkpoint, parts.config
    if other and _shape(other) != _shape(ours):
        raise ValueError(f"{other.name} has another shape than {ours.name}. Give its original.")
    text, wanted = (
        Path(options.text or DEFAULT_TEXT),
        min(options.max_tokens, parts.engine.max_len - 1),
    )
    wanted = min(wanted, (config.num_kv_blocks or 0) * config.tokens_per_block)
    tokens = read_corpus(text, parts.tokenizer, ours.spec.vocab_size, wanted)
    if len(tokens) < 2:
        raise ValueError(f"{text} has fewer than two tokens. Give more text.")

    same_weights = ours.stored_scheme and not other
    rescaled = other and ours.stored_scheme and ours.stored_scheme.method not in ("gptq", "fp8")
    limits = options.limits(config, None if same_weights else ours.scheme(config))
    with (
        torch.inference_mode(),
        on_device(parts.executor.decoder.ops.device),
        progress("Comparing") as report,
    ):
        reference, passes = run_reference(other or ours, tokens, config.sliding_window), []
        for guided in (False, True):
            report(1 + guided, 4)
            passes.append(_trace(parts, reference, tokens, guided, _RESCALED if rescaled else ()))
        report(3, 4)
        figures = _compare_logits(parts, reference, tokens)
    built_up, own = passes
    found = _first_fault(built_up, own, reference, limits["max_error"] or 0)
    finite = not (found and found["kind"] != "diverges")
    determinism = (
        check_determinism(parts.engine, tokens) if options.determinism and finite else None
    )
    failures = _failures(found, figures, limits, determinism or [])
    notes = [_SAME_WEIGHTS] * bool(same_weights) + [_RESCALING] * bool(rescaled)
    return new_record(
        "verify",
        model_id=config.model,
        reference_id=(other or ours).name,
        setting=parts.backend,
        text=options.text,
        tokens=len(tokens),
        outcome="failed" if failures else "passed",
        failures=failures,
        first_fault=found,
        limits=limits,
        **figures,
        weight_bytes=parts.executor.decoder.weight_bytes,
        layers=[
            {
                "layer": layer,
                "error": _finite(built_up[layer, "output"]) if layer is not None else None,
                "operations": {
                    name: _finite(error) for (at, name), error in own.items() if at == layer
                },
            }
            for layer in (*range(ours.spec.num_layers), None)
        ],
        determinism=determinism,
        notes=notes,
        options=asdict(config),
        versions=versions(),
    )


def _shape(checkpoint: Checkpoint) -> tuple[object, ...]:
    spec = checkpoint.spec
    return spec.family, spec.num_layers, spec.vocab_size, spec.heads, spec.matrices


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _spans(parts: Assembly, tokens: list[int]) -> list[Span]:
    """The text in the chunks that the engine would cut."""
    scheduler, prompt = parts.engine.scheduler, max(1, len(tokens) - DECODED_TOKENS)
    blocks = tuple(reversed(range(scheduler.kv.blocks_for(len(tokens)))))
    starts = [*range(0, prompt, scheduler.token_budget), *range(prompt, len(tokens) + 1)]
    return [Span(0, start, tuple(tokens[start:end]), blocks) for start, end in pairwise(starts)]


def _trace(
    parts: Assembly,
    reference: Reference,
    tokens: list[int],
    guided: bool,
    rescaled: tuple[str, ...],
) -> dict[Point, float]:
    executor = parts.executor
    tap: Any = Tap(executor.decoder, reference, guided, rescaled)
    decoder = replace(uncompiled(executor.decoder), ops=tap)
    for span in _spans(parts, tokens):
        tap.rows = slice(span.start, span.end)
        decoder.logits(decoder.forward(executor.inputs.load([span]), executor.caches))
    return tap.errors(len(tokens))


def _compare_logits(parts: Assembly, reference: Reference, tokens: list[int]) -> Record:
    divergence = Divergence()
    for span in _spans(parts, tokens):
        following = tokens[span.start + 1 : span.end + 1]
        divergence.add(parts.executor.logits_of(span), reference.logits[span.start :], following)
    return divergence.summary()


def _first_fault(
    built_up: dict[Point, float], own: dict[Point, float], reference: Reference, limit: float
) -> Record | None:
    for point, error in own.items():
        if not reference.values[point].isfinite().all():
            kind = "is not finite in transformers"
        elif not math.isfinite(error + built_up[point]):
            kind = "is not finite"
        elif error > limit * (ATTENTION_SLACK if point[1] == "attention" else 1):
            kind = "diverges"
        else:
            continue
        return {"layer": point[0], "operation": point[1], "kind": kind, "error": _finite(error)}
    return None


def _failures(
    fault: Record | None, figures: Record, limits: Record, determinism: list[Record]
) -> list[str]:
    failures = []
    if fault:
        layer = "" if fault["layer"] is None else f" of layer {fault['layer']}"
        size = (
            f": its error is {fault['error']:.3g}, past {limits['max_error']:g}"
            if fault["kind"] == "diverges"
            else ""
        )
        failures.append(f"{fault['operation']}{layer} {fault['kind']}{size}.")
    if figures["kl"] is None:
        return [*failures, "The logits are not finite."]
    for key, limit, name in (
        ("kl", "max_kl", "The mean KL"),
        ("perplexity_change", "max_perplexity_change", "The change in perplexity"),
        ("top1_agreement", "min_top1", "Top-1 agreement"),
    ):
        value, sign = (
            math.inf if figures[key] is None else figures[key],
            -1 if limit.startswith("min") else 1,
        )
        if limits[limit] is not None and sign * value > sign * limits[limit]:
            failures.append(f"{name} is {value:.3g}, past {limits[limit]:g}.")
    failures += [
        f"A {one['way']} request gives other bits." for one in determinism if not one["identical"]
    ]
    return failures
