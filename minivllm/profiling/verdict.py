"""Finds where a profile loses the most time against the roofline, and says so."""

from collections.abc import Iterator, Mapping
from typing import Any

_OPERATION_WORDS = {
    "embed": "the embedding",
    "qkv": "the QKV projection",
    "attention": "attention",
    "attention_out": "attention's output projection",
    "add_norm": "the residual norm",
    "mlp_in": "the MLP's first projection",
    "mlp_out": "the MLP's second projection",
    "experts": "the mixture of experts",
    "recurrent_in": "the recurrent layers' input projection",
    "causal_conv": "the causal convolution",
    "delta_rule": "the gated delta rule",
    "recurrent_out": "the recurrent layers' output projection",
    "latent_up": "latent attention's absorbed up-projections",
    "shared_expert": "the shared expert",
    "per_layer_input": "projecting the per-layer embeddings",
    "gating": "elementwise gating",
    "scale": "scaling and soft-capping",
    "lora": "the LoRA adapters",
    "take_rows": "picking the rows to sample",
    "logits": "the output head",
    "log_softmax": "computing log-probabilities",
    "sample": "sampling",
    "other": "kernels outside any operation",
}
_HOST_PHASE_WORDS = {
    "schedule": "scheduling",
    "draft": "drafting",
    "prepare": "preparing inputs",
    "sample": "sampling",
    "detokenise": "detokenising",
}
_RESOURCE_WORDS = {"arithmetic": "arithmetic", "bandwidth": "memory bandwidth"}


def largest_gap(summary: Mapping[str, Any]) -> dict[str, Any] | None:
    """None if no step ran, or if no kernel was timed."""
    stages = summary["stages"]
    if not any(stage["kernels"] for stage in stages.values()):
        return None
    gaps = [(*gap, name) for name in stages for gap in _gaps(stages[name])]
    outside = summary.get("other_seconds", 0)
    why = f"{_format_time(outside)} passed with a request open and no step running"
    seconds, what, why, stage = max(*gaps, (outside, "outside_steps", why, ""))
    share = seconds / (outside + sum(stages[name]["seconds"] for name in stages))
    where = f"in {stage}" if stage else "outside steps"
    text = (
        f"The largest gap to the roofline is {where}: {why}. "
        f"Closing it would save {_format_time(seconds)}, or {share:.0%} of the engine's time."
    )
    return {"stage": stage or None, "what": what, "seconds": seconds, "share": share, "text": text}


def _gaps(stage: Mapping[str, Any]) -> Iterator[tuple[float, str, str]]:
    """For each part of a stage: the seconds that it lost, its name, and the reason in words."""
    for row in stage["kernels"]:
        share = row["share_of_limit"]
        why = f"{_OPERATION_WORDS[row['operation']]} took {_format_time(row['seconds'])}"
        if share is not None:
            resource = _RESOURCE_WORDS[row["bound_by"]]
            why += f", at {share:.0%} of what this machine's {resource} allows"
        yield row["seconds"] * (1 - (share or 0)), row["operation"], why
    sampling = stage.get("host_sampling_seconds") or 0
    if seconds := (stage["between_kernels_seconds"] or 0) - sampling:
        why = f"{_format_time(seconds)} passed between the model's kernels, in launching them"
        yield seconds, "between_kernels", why
    host_seconds = {**stage["phases"], "sample": sampling}
    for phase, words in _HOST_PHASE_WORDS.items():
        seconds = host_seconds.get(phase, 0)
        yield seconds, phase, f"{words} took {_format_time(seconds)}, with no kernel running"


def _format_time(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"
