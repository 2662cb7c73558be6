"""Compares two records of `bench counts`. They have no noise, so any difference is real."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from minivllm.errors import InputError
from minivllm.records.metrics import worse_sign
from minivllm.records.reader import validate
from minivllm.records.record import Record, is_record, new_record, read_json
from minivllm.records.schemas.counts import COUNTS, KERNEL_COUNTS, CountsRecord
from minivllm_bench.stats.compare import WORKLOADS_DIFFER, RegressionGate, differences

AnyMapping = Mapping[str, Any]

# The calls of a step rise when the same work takes fewer steps, so their total is gated instead.
GATED = tuple(name for name in COUNTS if name != "python_calls_per_step")


def read_counts(a: Path, b: Path) -> list[CountsRecord] | None:
    """Both records, or None if neither file holds counts."""
    first, second = _counts_in(a), _counts_in(b)
    if first and second:
        return [validate(first, CountsRecord, str(a)), validate(second, CountsRecord, str(b))]
    if first or second:
        counted, other = (a, b) if first else (b, a)
        if not other.is_dir():
            read_json(other)  # A missing or broken file is reported as that.
        raise InputError(f"{counted} holds counts and {other} does not. Give two files of counts.")
    return None


def _counts_in(path: Path) -> Record | None:
    if not path.is_file():  # A pipe can be read only once.
        return None
    try:
        content = read_json(path)
    except InputError:  # It may hold several timed results, whose reader names any fault.
        return None
    return content if is_record(content) and content["kind"] == "bench.counts" else None


def compare_counts(
    a_record: AnyMapping, b_record: AnyMapping, gate: RegressionGate, names: Sequence[str]
) -> Record:
    """`names` are those of the two sides, such as their files."""
    if unknown := [name for name in gate.metrics if name not in COUNTS]:
        raise InputError(f"{unknown[0]} is not a count. Choose from: {', '.join(COUNTS)}.")
    a, b = _aspects(a_record), _aspects(b_record)
    differing = {aspect: differences(a[aspect], b[aspect]) for aspect in a}
    refusal = WORKLOADS_DIFFER if differing["workload"] else None

    gated = gate.metrics or GATED
    warnings = []
    if changed := [name for name in ("python", "torch") if name in differing["versions"]]:
        gated = gate.metrics or [name for name in GATED if name != "python_calls"]
        warnings.append(
            f"The versions of {' and '.join(changed)} differ, so Python calls and torch's kernels "
            "may differ for the same code. Python calls are gated only if --metric names them."
        )

    a_counts, b_counts = a_record["counts"], b_record["counts"]
    rows = [_judge(name, a_counts[name], b_counts[name], gate.max_regression) for name in COUNTS]
    for row in rows:
        if refusal or row["name"] not in gated:
            row["gate"] = None
    outcome = "failed" if any(row["gate"] == "failed" for row in rows) else "passed"
    return new_record(
        "bench.compare",
        compared="counts",
        outcome="refused" if refusal else outcome,
        refusal=refusal,
        max_regression=gate.max_regression,
        pace_adjusted=False,
        confidence=1.0,
        a=_side(a_record, names[0]),
        b=_side(b_record, names[1]),
        differences=differing,
        warnings=warnings,
        metrics=rows,
        causes=[] if refusal else _causes(a_counts, b_counts),
    )


def _aspects(record: AnyMapping) -> dict[str, AnyMapping]:
    facts = ("requests", "input_tokens", "output_tokens", "max_concurrency", "fingerprint")
    return {
        "workload": {key: record["workload"][key] for key in facts},
        "model": {"model": record["model_id"]},
        "hardware": record.get("hardware", {}),
        "options": {key: value for key, value in record["options"].items() if key != "model"},
        "versions": record["versions"],
    }


def _side(record: AnyMapping, name: str) -> Record:
    facts = {key: record.get(key) for key in ("label", "setting", "git")}
    return {"name": name, **facts, "samples": 1, "failed": 0}


def _judge(name: str, a: float, b: float, max_regression: float) -> Record:
    regression = worse_sign(name) * (b - a)
    change = (b - a) / a if a else None if b else 0.0  # A rise from zero has no percentage.
    return {
        "name": name,
        "a": a,
        "b": b,
        "change": change,
        "low": change,
        "high": change,
        "verdict": "no difference" if a == b else "worse" if regression > 0 else "better",
        "gate": "failed" if regression > max_regression * a else "passed",
        "machine_change": 0.0,
    }


def _causes(a: AnyMapping, b: AnyMapping) -> list[Record]:
    """The causes of one metric add up to its change."""
    causes = [
        {"name": name, "metric": metric, "difference": difference, "change": difference / total}
        for name, metric, difference in _parts(a, b)
        if difference and (total := a[metric] or b[metric])
    ]
    return sorted(causes, key=lambda cause: (-abs(cause["change"]), cause["name"]))


def _parts(a: AnyMapping, b: AnyMapping) -> Iterator[tuple[str, str, int]]:
    """The name of each part of a metric, that metric, and how much more of it B has."""
    lost_hits = a["cache_hit_tokens"] - b["cache_hit_tokens"]
    recomputed = b["tokens_recomputed"] - a["tokens_recomputed"]
    computed = b["tokens_computed"] - a["tokens_computed"]
    yield "prefix cache misses", "tokens_computed", lost_hits
    yield "recomputed tokens", "tokens_computed", recomputed
    yield "other tokens", "tokens_computed", computed - lost_hits - recomputed
    # With other tokens, graphs need buffers of other shapes. That is an effect, and no cause.
    metrics = [name for name in KERNEL_COUNTS if not (computed and name.startswith("alloc"))]
    for name in a["kernels"] | b["kernels"]:
        before, after = a["kernels"].get(name, {}), b["kernels"].get(name, {})
        for metric in metrics:
            yield name, metric, after.get(metric, 0) - before.get(metric, 0)
    for name in a["functions"] | b["functions"]:
        yield name, "python_calls", b["functions"].get(name, 0) - a["functions"].get(name, 0)
