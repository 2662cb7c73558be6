"""The reports of `bench counts`, and of `bench compare` on two of its records."""

from collections.abc import Mapping
from typing import Any

from minivllm.records.metrics import worse_sign
from minivllm.records.schemas.counts import (
    COUNTS,
    KERNEL_COUNTS,
    CountCause,
    CountChange,
    CountsComparison,
    CountsRecord,
)
from minivllm_reports.document import Chart, Detail, Document, Mark, Quantity, Row, Series, Table
from minivllm_reports.quantities import count, counted, metric_value, size_change
from minivllm_reports.views import workload
from minivllm_reports.views.common import code_name, engine_facts, list_differences, titled

BLIND_SPOT = "Counts cannot see a slower kernel: time that with `minivllm bench ab`."
MAX_DETAIL_ROWS = 20
MAX_CHANGES = 3
MAX_CAUSES = 3
# The conclusion has the other main counts.
_SHOWN = ("cache_hit_tokens", "preemptions", "peak_kv_blocks", "operations", "bytes", "allocations")


def view(record: CountsRecord) -> Document:
    counts: Mapping[str, Any] = record["counts"]
    kernels = sorted(counts["kernels"].items(), key=lambda item: -item[1]["bytes"])
    functions = sorted(counts["functions"].items(), key=lambda item: -item[1])[:MAX_DETAIL_ROWS]
    totals = {name: metric_value(name, counts[name]) for name in COUNTS}
    kernel_rows: list[Row] = [
        {"kernel": name} | {key: metric_value(key, kernel[key]) for key in KERNEL_COUNTS}
        for name, kernel in kernels
    ]
    function_rows: list[Row] = [{"function": name, "calls": count(n)} for name, n in functions]
    bars = [Series(name, [], [one["bytes"] / 2**20]) for name, one in kernels[:10] if one["bytes"]]
    facts = engine_facts(record)
    return Document(
        titled("Counts", record["label"]),
        facts={key: facts[key] for key in ("Model", "Engine")}
        | {"Workload": workload.summary(record["workload"])},
        tables=[
            Table.of_columns("Count", {"total": {name: totals[name] for name in _SHOWN}}),
            Table.of_columns("Every count", {"total": totals}).as_detail(),
            Table.of("By kernel", kernel_rows).as_detail(),
            Table.of("Most called functions", function_rows).as_detail(),
        ],
        charts=[Chart("bars", "Bytes by kernel", "read and written (MiB)", "", bars)],
        notes=_notes(record),
        conclusion=(
            f"{counts['steps']:,} steps computed {counts['tokens_computed']:,} tokens, with "
            f"{counts['kernel_launches']:,} kernel launches and "
            f"{counts['python_calls_per_step']:,.0f} Python calls a step."
        ),
    )


def _notes(record: CountsRecord) -> list[str]:
    notes = [BLIND_SPOT, *workload.notes(record["workload"])]
    if not record["counts"]["cache_hit_tokens"]:
        notes.append("Nothing hit the prefix cache, so a lost hit cannot show. See --prefix-len.")
    options = record["workload"]["options"]
    if options["request_rate"] or options["trace_times"]:
        notes.append(Detail("Requests arrived by a clock of steps and tokens, not by real time."))
    if any(name.startswith("triton.") for name in record["counts"]["kernels"]):
        notes.append(
            "Triton's kernels ran with no CUDA graphs. Their operations, and their bytes in the "
            "KV pool, are not counted."
        )
    return notes


def comparison_view(record: CountsComparison) -> Document:
    changed = [metric for metric in record["metrics"] if metric["a"] != metric["b"]]
    # The sort is stable, so the counts that explain the others stay first.
    shown = sorted(changed, key=lambda metric: metric["gate"] != "failed")[:MAX_CHANGES]
    title = "Changed" if len(shown) == len(changed) else f"{len(shown)} of {len(changed)} changed"
    causes = [_cause_row(cause) for cause in record["causes"]]
    document = Document(
        "Counts of B against A",
        facts={"A": _side_fact(record["a"]), "B": _side_fact(record["b"])},
        tables=[
            Table.of(title, [_row(metric) for metric in shown]),
            Table.of("Largest causes", causes[:MAX_CAUSES]),
            Table.of("Every count", [_row(metric) for metric in record["metrics"]]).as_detail(),
            Table.of("Next causes", causes[MAX_CAUSES:][:MAX_DETAIL_ROWS]).as_detail(),
        ],
        notes=[BLIND_SPOT],
        warnings=list(record["warnings"]),
        conclusion=_conclusion(record),
    )
    if bars := [_bar(metric) for metric in changed if metric["change"] is not None]:
        percent = 100 * record["max_regression"]
        limit = Mark("x", percent, f"limit, {percent:g}%")
        label = "regression (%): right is worse"
        document.charts.append(Chart("bars", "Counts that changed", label, "", bars, [limit]))
    for aspect, sentence in list_differences(record["differences"]).items():
        remarks = document.warnings if aspect in ("workload", "model") else document.notes
        remarks.append(sentence)
    return document


def _difference(name: str, value: float) -> Quantity:
    if name.endswith("bytes"):
        return size_change(value)
    return Quantity(value, f"{round(value, 2):+,}")


def _change(value: float | None) -> Quantity:
    """However small a change is, it is not written as zero."""
    if value is None:
        return Quantity(None, "from 0")
    is_tiny = 0 < abs(value) < 0.001
    return Quantity(value, f"{100 * value:+.1g}%" if is_tiny else f"{value:+.1%}")


def _side_fact(side: Mapping[str, Any]) -> str:
    details = [side["name"], side["label"], code_name(side.get("git")), side["setting"]]
    return "; ".join(filter(None, details))


def _row(metric: CountChange) -> Row:
    name = metric["name"]
    return {
        "": name,
        "A": metric_value(name, metric["a"]),
        "B": metric_value(name, metric["b"]),
        "change": _change(metric["change"]),
        "verdict": metric["verdict"],
        "gate": metric["gate"] or "",
    }


def _cause_row(cause: CountCause) -> Row:
    return {
        "": cause["name"],
        "count": cause["metric"],
        "B less A": _difference(cause["metric"], cause["difference"]),
        "share of A": _change(cause["change"]),
    }


def _bar(metric: CountChange) -> Series:
    name = metric["name"]
    return Series(name, [], [worse_sign(name) * 100 * (metric["change"] or 0)])


def _conclusion(record: CountsComparison) -> str:
    if record["outcome"] == "refused":
        return f"Refused. {record['refusal']}"
    failed = [metric for metric in record["metrics"] if metric["gate"] == "failed"]
    if not failed:
        if all(metric["a"] == metric["b"] for metric in record["metrics"]):
            return "Passed: every count is equal."
        return f"Passed: no gated count is worse by more than {100 * record['max_regression']:g}%."
    # Counts are listed from the scheduler's down, so the first explains those after it.
    first, *others = failed
    name = first["name"]
    verb = "rose" if first["b"] > first["a"] else "fell"
    difference = _difference(name, abs(first["b"] - first["a"])).text.removeprefix("+")
    sentence = f"Failed: {name} {verb} by {difference} ({_change(first['change']).text})"
    causes = (one for one in record["causes"] if one["metric"] == name and one["change"] > 0)
    if cause := next(causes, None):
        sentence += f", most of all in {cause['name']}"
    if others:
        sentence += f"; {counted(len(others), 'other count')} failed too"
    return f"{sentence}."
