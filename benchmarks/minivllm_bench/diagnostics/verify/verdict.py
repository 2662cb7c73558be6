"""Finds the first operation that is wrong, and words each limit that was exceeded."""

import math
import statistics
from collections.abc import Iterator

from minivllm.records.record import Record
from minivllm_bench.diagnostics.verify.reference import Activations, Location

Errors = dict[Location, float]  # The mean relative error of a token, in the order of running.

ATTENTION_SLACK = 2  # Attention reads the engine's own KV, and its softmax enlarges that error.
MAX_NORM_ERROR = 0.04  # Norms are never quantised.
# An operation is an outlier at this multiple of its median over the layers. Sound layers of SmolLM2
# and GPT-2 stay within 2.3, attention apart. A 4-bit zero point that is off by one gives about 3.
OUTLIER_RATIO = 2.7
MIN_OUTLIER_LAYERS = 8
MIN_OUTLIER_SHARE = 0.2  # An error under this share of the limit is never an outlier.
# If rescaled operations were skipped, the error of each key may come from as early as its value.
_EARLIEST_CAUSE = {"rope": "attention_norm", "attention_out": "qkv", "mlp_out": "mlp_norm"}


def first_fault(
    accumulated: Errors,
    isolated: Errors,
    expected: Activations,
    max_error: float,
    adaptive: bool,
    alike: bool = True,
) -> Record | None:
    """With `adaptive`, norms get a lower limit, and so do outliers if the layers are `alike`."""
    for (layer, operation), error in isolated.items():
        limit = _adapted_limit(operation, isolated, max_error, alike) if adaptive else max_error
        if operation in ("attention", "latent_attention"):
            limit *= ATTENTION_SLACK
        if not expected[layer, operation].isfinite().all():
            kind = "is not finite in transformers"
        elif not math.isfinite(error + accumulated[layer, operation]):
            kind = "is not finite"
        elif error > limit:
            kind = "diverges"
        else:
            continue
        earliest = _EARLIEST_CAUSE.get(operation, "")
        was_skipped = (layer, earliest) in expected.keys() - isolated.keys()
        return {
            "layer": layer,
            "operation": operation,
            "since": earliest if was_skipped else None,
            "kind": kind,
            "error": finite_or_none(error),
            "limit": limit,
        }
    return None


def _adapted_limit(operation: str, isolated: Errors, limit: float, alike: bool) -> float:
    by_layer = [error for (_, name), error in isolated.items() if name == operation]
    by_layer = list(filter(math.isfinite, by_layer))
    if alike and len(by_layer) >= MIN_OUTLIER_LAYERS:
        outlier_limit = max(OUTLIER_RATIO * statistics.median(by_layer), MIN_OUTLIER_SHARE * limit)
        limit = min(limit, outlier_limit)
    return min(limit, MAX_NORM_ERROR) if operation.endswith("norm") else limit


def finite_or_none(value: float) -> float | None:
    return value if math.isfinite(value) else None


def failures(
    fault: Record | None, figures: Record, limits: Record, determinism: list[Record]
) -> Iterator[str]:
    if fault:
        yield _describe(fault)
    if figures["kl"] is None:
        yield "The logits are not finite."
        return
    if figures["kl"] > limits["max_kl"]:
        yield f"The mean KL is {figures['kl']:.3g}, above the limit of {limits['max_kl']:g}."
    change = math.inf if figures["perplexity_change"] is None else figures["perplexity_change"]
    max_change = limits["max_perplexity_change"]
    if max_change is not None and change > max_change:
        yield f"The change in perplexity is {change:.3g}, above the limit of {max_change:g}."
    agreement = figures["top1_agreement"]
    if agreement < (limits["min_top1"] or 0):
        yield f"Top-1 agreement is {agreement:.3g}, below the limit of {limits['min_top1']:g}."
    for check in determinism:
        if not check["identical"]:
            yield f"A request's log-probabilities change when it is {check['way']}."


def _describe(fault: Record) -> str:
    layer = "" if fault["layer"] is None else f" of layer {fault['layer']}"
    text = f"{fault['operation']}{layer} {fault['kind']}"
    if fault["kind"] == "diverges":
        text += f": its error is {fault['error']:.3g}, above the limit of {fault['limit']:.3g}"
    if fault["since"]:
        text += f". The cause may be as early as {fault['since']}"
    return text + "."
