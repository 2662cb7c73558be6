"""The largest gap between a profile and the machine's limit, in plain words."""

from collections.abc import Iterator, Mapping
from typing import Any

OPERATION_WORDS = {
    "embed": "the embedding",
    "qkv": "the QKV projection",
    "attention": "attention",
    "attention_out": "attention's output projection",
    "add_norm": "the residual norm",
    "mlp_in": "the MLP's first projection",
    "mlp_out": "the MLP's second projection",
    "take_rows": "picking the rows to sample",
    "logits": "the output head",
    "log_softmax": "computing log-probabilities",
    "sample": "sampling",
    "other": "kernels outside any operation",
}
_HOST_WORDS = {
    "schedule": "scheduling",
    "draft": "drafting",
    "prepare": "preparing inputs",
    "detokenise": "detokenising",
}
_RESOURCES = {"arithmetic": "arithmetic", "bandwidth": "memory bandwidth"}


def largest_gap(summary: Mapping[str, Any]) -> dict[str, Any] | None:
    """None if no step ran, or if no kernel was timed."""
    stages = summary["stages"]
    if not any(stage["kernels"] for stage in stages.values()):
        return None
    busy = sum(stage["seconds"] for stage in stages.values())
    seconds, what, stage, why = max(
        (gap, what, name, why) for name, one in stages.items() for gap, what, why in _gaps(one)
    )
    text = (
        f"The largest gap to the limit is in {stage}: {why}. "
        f"Closing it would save {_time(seconds)}, or {seconds / busy:.0%} of the engine's time."
    )
    return {"stage": stage, "what": what, "seconds": seconds, "share": seconds / busy, "text": text}


def _gaps(stage: Mapping[str, Any]) -> Iterator[tuple[float, str, str]]:
    for row in stage["kernels"]:
        words, seconds, share = (
            OPERATION_WORDS[row["operation"]],
            row["seconds"],
            row["share_of_limit"],
        )
        why = f"{words} took {_time(seconds)}"
        if share is not None:
            why += f", at {share:.0%} of what this machine's {_RESOURCES[row['bound_by']]} allows"
        yield seconds * (1 - (share or 0)), row["operation"], why
    if between := stage["between_kernels_seconds"]:
        why = f"{_time(between)} passed between kernels, in launching them"
        yield between, "between_kernels", why
    for phase, words in _HOST_WORDS.items():
        seconds = stage["phases"].get(phase, 0)
        yield seconds, phase, f"{words} took {_time(seconds)}, with no kernel running"


def _time(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"
