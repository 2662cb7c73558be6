"""The report of `tune scheduler`."""

from collections.abc import Mapping, Sequence
from typing import Any

from minivllm.records.schemas.tune import (
    SchedulerCandidate,
    SchedulerRecord,
    SchedulerSettings,
)
from minivllm_reports.document import Chart, Document, Mark, Row, Series, Table
from minivllm_reports.quantities import (
    count,
    number,
    percent,
)
from minivllm_reports.views.tune import (
    advise,
    has_arrivals,
    rate_unit,
    role_highlights,
    roles_of,
    simulated_document,
    speed_column,
    with_role,
)

_MAX_ROWS = 6
_SHORT_NAMES = {
    "max_num_seqs": " seqs",
    "max_num_batched_tokens": " tokens",
    "scheduling_policy": "",
}


def view(record: SchedulerRecord) -> Document:
    best = record["recommended"]
    present, chosen = _scheduler_name(record["present"]), best and _scheduler_name(best)
    candidates = record["candidates"]
    roles = [roles_of(_scheduler_name(one), present, chosen) for one in candidates]
    rows = [_scheduler_row(record, *pair) for pair in zip(candidates, roles, strict=True)]
    title = "Estimates"
    if record["request_rate"]:
        title += f", at {number(record['request_rate']).text} {rate_unit(record)}"
    caption = "Rows are max_num_seqs, max_num_batched_tokens and the policy."
    tables = [Table.of(title, rows, caption)]
    if len(rows) > _MAX_ROWS:
        ranked = sorted(
            range(len(rows)), key=lambda i: (not roles[i], _rank(record, candidates[i]))
        )
        leading = Table.of(title, [rows[index] for index in ranked[:_MAX_ROWS]], caption)
        tables = [leading, Table.of("Every candidate", rows).as_detail()]
    # With no rate that passes, the rows are of all requests at once, and judge no objective.
    if not (best or has_arrivals(record)):
        tables = [table.as_detail() for table in tables[-1:]]
    document = simulated_document("Scheduler", record, tables)
    if objectives := record["objectives_ms"]:
        limits = ", ".join(f"{latency} {ms:g} ms" for latency, ms in objectives.items())
        document.facts["Objectives"] = f"{limits}, for {100 * record['attainment']:g}% of requests"
        if not has_arrivals(record):  # The search chose the rate, and the table's title gives it.
            del document.facts["Arrivals"]
    document.charts[:0] = _scheduler_charts(record, roles)
    document.conclusion = _scheduler_conclusion(record)
    return document


def _scheduler_name(settings: SchedulerSettings) -> str:
    limits = f"{settings['max_num_seqs']}, {settings['max_num_batched_tokens']}"
    return f"{limits}, {settings['scheduling_policy']}"


def _has_latencies(record: SchedulerRecord) -> bool:
    return has_arrivals(record) or bool(record["request_rate"])


def _rank(record: SchedulerRecord, one: SchedulerCandidate) -> tuple[float, float]:
    if _has_latencies(record):
        return -(one["attainment"] or 0), one["mean_e2el_ms"]
    return 0, -one["output_throughput"]


def _scheduler_row(record: SchedulerRecord, one: SchedulerCandidate, roles: list[str]) -> Row:
    row: Row = {"seqs, tokens, policy": with_role(_scheduler_name(one), roles)}
    if _has_latencies(record):
        if record["objectives_ms"]:
            row["met objectives"] = percent(one["attainment"])
        row["mean latency ms"] = number(one["mean_e2el_ms"])
        row["p99 TTFT ms"] = number(one["p99_ttft_ms"])
    else:
        row["output tok/s"] = number(one["output_throughput"])
    row["p99 TPOT ms"] = number(one["p99_tpot_ms"])
    if any(other["preemptions"] for other in record["candidates"]):
        row["preemptions"] = count(one["preemptions"])
    return row


def _scheduler_charts(record: SchedulerRecord, roles: list[list[str]]) -> list[Chart]:
    """With objectives, a chart for each: the share that meets them all, against that latency."""
    rows: Sequence[Mapping[str, Any]] = record["candidates"]
    labels = [_changes(record["present"], one, names=False) for one in record["candidates"]]

    def chart(key: str, y_label: str, y: list[float], marks: Sequence[Mark] = ()) -> Chart:
        x = [row.get(key) or 0 for row in rows]
        percentile, latency, _ = key.split("_")
        return Chart(
            "dots",
            "Estimates for each candidate, labelled by what it changes",
            f"{percentile} {latency.upper()} (ms)",
            y_label,
            [Series("candidates", x, y, labels)],
            marks,
            from_zero=False,
            log_x=0 < 20 * min(x) < max(x),
            highlights=role_highlights(x, y, roles),
        )

    if not (record["objectives_ms"] and _has_latencies(record)):
        return [chart("p99_tpot_ms", *speed_column(record, record["candidates"]))]
    met = [100.0 * (row["attainment"] or 0) for row in rows]
    target = Mark("y", 100 * record["attainment"], f"{100 * record['attainment']:g}% of requests")
    percentile = "p90" if all("p90_ttft_ms" in row for row in rows) else "p99"
    return [
        chart(
            f"{percentile}_{latency}_ms",
            "% that meet the objectives",
            met,
            [Mark("x", ms, f"objective: {ms:g} ms"), target],
        )
        for latency, ms in record["objectives_ms"].items()
    ]


def _changes(present: Mapping[str, Any], other: Mapping[str, Any], names: bool = True) -> str:
    changed = [option for option in _SHORT_NAMES if other[option] != present[option]]
    if names:
        return ", ".join(f"{one} from {present[one]} to {other[one]}" for one in changed)
    return ", ".join(f"{other[one]}{_SHORT_NAMES[one]}" for one in changed)


def _scheduler_conclusion(record: SchedulerRecord) -> str:
    best, present = record["recommended"], record["present"]
    if best is None:
        return " ".join(
            ["Nothing is recommended.", *(x["reason"] for x in record.get("unmet", []))]
        )
    advice = "Keep your scheduler options"
    if changes := _changes(present, best):
        advice = f"Change {changes}"
    conclusion = advise(record, advice, best["reason"])
    if rate := best["max_request_rate"]:
        conclusion += (
            " The highest rate that meets the objectives is an estimated "
            f"{number(rate).text} {rate_unit(record)}"
        )
        now = present["max_request_rate"]
        conclusion += f", against {number(now).text if now else 'none'} now." if changes else "."
    return conclusion
