"""Which operation is at fault, and which limits were passed."""

import math
import statistics
from collections import defaultdict

from minivllm.records.record import Record
from minivllm_bench.diagnostics.verify.reference import Point, Reference

ATTENTION_SLACK = 2  # It reads our own keys and values, and a softmax enlarges their error.
NORM_LIMIT = 0.04  # Norms are never quantised.
# Attention apart, sound layers of SmolLM2 and GPT-2 stay within 2.3 times the median, and a 4-bit
# zero point that is off by one gives about 3.
OUTLIER, LEAST_LAYERS, LEAST_SHARE = 2.7, 8, 0.2
# With activations rescaled, an operation also answers for those that could not be compared.
_SPANS = {"rope": "attention_norm", "attention_out": "qkv", "mlp_out": "mlp_norm"}


def first_fault(
    built_up: dict[Point, float],
    own: dict[Point, float],
    reference: Reference,
    limit: float,
    strict: bool,
) -> Record | None:
    """If `strict`, an operation that stands out from its kind gets a lower limit."""
    alike: dict[str, list[float]] = defaultdict(list)
    for (_, operation), error in own.items():
        alike[operation] += [error] if math.isfinite(error) else []
    for (layer, operation), error in own.items():
        allowed = limit
        if strict and len(alike[operation]) >= LEAST_LAYERS:
            allowed = min(
                allowed, max(LEAST_SHARE * allowed, OUTLIER * statistics.median(alike[operation]))
            )
        if operation == "attention":
            allowed *= ATTENTION_SLACK
        if strict and operation.endswith("norm"):
            allowed = min(allowed, NORM_LIMIT)
        if not reference.values[layer, operation].isfinite().all():
            kind = "is not finite in transformers"
        elif not math.isfinite(error + built_up[layer, operation]):
            kind = "is not finite"
        elif error > allowed:
            kind = "diverges"
        else:
            continue
        unseen = operation in _SPANS and (layer, _SPANS[operation]) not in own
        return {
            "layer": layer,
            "operation": operation,
            "since": _SPANS[operation] if unseen else None,
            "kind": kind,
            "error": error if math.isfinite(error) else None,
            "limit": allowed,
        }
    return None


def failures(
    fault: Record | None, figures: Record, limits: Record, determinism: list[Record]
) -> list[str]:
    found = [_describe(fault)] if fault else []
    if figures["kl"] is None:
        return [*found, "The logits are not finite."]
    for key, limit, name in (
        ("kl", "max_kl", "The mean KL"),
        ("perplexity_change", "max_perplexity_change", "The change in perplexity"),
        ("top1_agreement", "min_top1", "Top-1 agreement"),
    ):
        value = math.inf if figures[key] is None else figures[key]
        sign = -1 if limit.startswith("min") else 1
        if limits[limit] is not None and sign * value > sign * limits[limit]:
            found.append(f"{name} is {value:.3g}, past {limits[limit]:g}.")
    differing = [one["way"] for one in determinism if not one["identical"]]
    return found + [f"A {way} request gives other bits." for way in differing]


def _describe(fault: Record) -> str:
    text = fault["operation"] + ("" if fault["layer"] is None else f" of layer {fault['layer']}")
    text += f" {fault['kind']}"
    if fault["kind"] == "diverges":
        text += f": its error is {fault['error']:.3g}, past {fault['limit']:.3g}"
    return text + (f". The cause may be as early as {fault['since']}." if fault["since"] else ".")
