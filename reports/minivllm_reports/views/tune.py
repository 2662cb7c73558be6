"""The reports of `tune block-size` and `tune scheduler`, and of a cost model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from minivllm.records.schemas.tune import (
    BlockSizeCandidate,
    BlockSizeRecord,
    CostModelRecord,
    CostModelSource,
    Finalist,
    FinalistRuns,
    HistogramBin,
    SchedulerCandidate,
    SchedulerRecord,
    SchedulerSettings,
    SimulatedResult,
    SpeedFigures,
    TuneResult,
)
from minivllm.utils.units import format_size
from minivllm_reports.document import Chart, Document, Highlight, Mark, Row, Series, Table
from minivllm_reports.quantities import (
    change,
    count,
    counted,
    in_ms,
    number,
    percent,
    precise_percent,
)
from minivllm_reports.views.common import at_commit
from minivllm_reports.views.sessions import turn_tables

_BAR_WIDTH = 40
_MAX_ROWS = 6
_EMPTY_POOL = 0.01  # At a lower peak, how many requests would fit says nothing.
_SHORT_NAMES = {
    "max_num_seqs": " seqs",
    "max_num_batched_tokens": " tokens",
    "scheduling_policy": "",
}
_CHECKS = {
    "passed": "Passed: nothing was found to beat your setting by more than {}.",
    "undecided": "Undecided: a loss of more than {} is neither shown nor ruled out.",
    "failed": "Failed: your setting is more than {} worse than the best.",
}


def block_size_view(record: BlockSizeRecord) -> Document:
    chosen = record["recommended"]["block_size"]
    candidates = {candidate["block_size"]: candidate for candidate in record["candidates"]}
    present = None
    if "present" in record:
        present = record["present"]["block_size"]
        candidates[present] = record["present"]
    ordered = [candidates[block_size] for block_size in sorted(candidates)]
    roles = [_roles(one["block_size"], present, chosen) for one in ordered]
    rows = [_block_size_row(record, *pair) for pair in zip(ordered, roles, strict=True)]
    caption = "Waste is the share of a request's KV slots that are empty when it finishes."
    document = _simulated_document("Block size", record, [Table.of("Estimates", rows, caption)])

    names = [str(one["block_size"]) for one in ordered]
    wastes = [100 * one["waste_at_finish"] for one in ordered]
    heading, speeds = _speeds(record, ordered)
    series = [Series("block size", wastes, speeds, names)]
    title = "Estimated speed against waste, by block size"
    chart = Chart("dots", title, "waste at finish (% of KV slots)", heading, series)
    timelines = [
        Series(
            f"block size {one['block_size']} ({', '.join(its_roles)})",
            [seconds for seconds, _ in one["kv_timeline"]],
            [100 * share for _, share in one["kv_timeline"]],
        )
        for one, its_roles in zip(ordered, roles, strict=True)
        if its_roles
    ]
    document.charts[:0] = [
        replace(chart, highlights=_highlights(wastes, speeds, roles)),
        Chart("lines", "KV held over time", "simulated seconds", "% of the pool held", timelines),
    ]
    advice = f"Use block size {chosen}"
    if present:
        advice = f"Change block size from {present} to {chosen}"
        advice = f"Keep block size {present}" if present == chosen else advice
    document.conclusion = _conclusion(record, advice, record["recommended"]["reason"])
    return document


def _block_size_row(record: BlockSizeRecord, one: BlockSizeCandidate, roles: list[str]) -> Row:
    """A column that would say nothing for this workload is left out."""
    heading, [speed] = _speeds(record, [one])
    row: Row = {"block size": _named(str(one["block_size"]), roles), heading: number(speed)}
    if _has_arrivals(record):
        row["p99 TTFT ms"] = number(one["p99_ttft_ms"])
    row["waste at finish"] = precise_percent(one["waste_at_finish"])
    if any(other["peak_kv_usage"] >= _EMPTY_POOL for other in record["candidates"]):
        if "requests_that_fit" in one:
            row["requests that fit"] = number(one["requests_that_fit"])
        row["peak of pool"] = percent(one["peak_kv_usage"])
    if any(other["prefix_cache_hit_rate"] for other in record["candidates"]):
        row["prefix hits"] = percent(one["prefix_cache_hit_rate"])
    if any(other["preemptions"] for other in record["candidates"]):
        row["preemptions"] = count(one["preemptions"])
    return row


def _has_arrivals(record: SimulatedResult) -> bool:
    """If all requests are sent at once, their latencies only count the queue."""
    return bool(record["workload"]["request_rate"] or record["workload"]["trace_times"])


def _rate_unit(record: TuneResult) -> str:
    return f"{'sessions' if 'sessions' in record['workload'] else 'requests'} a second"


def _speeds(record: SimulatedResult, rows: Sequence[SpeedFigures]) -> tuple[str, list[float]]:
    if _has_arrivals(record):
        return "mean latency ms", [row["mean_e2el_ms"] for row in rows]
    return "output tok/s", [row["output_throughput"] for row in rows]


def _roles(setting: object, present: object, chosen: object) -> list[str]:
    return [role for role, one in (("now", present), ("recommended", chosen)) if setting == one]


def _named(name: str, roles: list[str]) -> str:
    """A setting that is kept needs only the one mark."""
    return f"{name} ({roles[0]})" if roles else name


def _highlights(x: list[float], y: list[float], roles: list[list[str]]) -> list[Highlight]:
    return [Highlight(x[i], y[i], role) for i, its in enumerate(roles) for role in its]


def _conclusion(record: SimulatedResult, advice: str, reason: str) -> str:
    conclusion = f"{advice}: {reason[:1].lower()}{reason[1:]}"
    if outcome := record.get("outcome"):
        limit = f"{100 * record.get('max_regret', 0):g}%"
        return f"{_CHECKS[outcome].format(limit)} {conclusion}"
    return conclusion


def scheduler_view(record: SchedulerRecord) -> Document:
    best = record["recommended"]
    present, chosen = _scheduler_name(record["present"]), best and _scheduler_name(best)
    candidates = record["candidates"]
    roles = [_roles(_scheduler_name(one), present, chosen) for one in candidates]
    rows = [_scheduler_row(record, *pair) for pair in zip(candidates, roles, strict=True)]
    title = "Estimates"
    if record["request_rate"]:
        title += f", at {number(record['request_rate']).text} {_rate_unit(record)}"
    caption = "Rows are max_num_seqs, max_num_batched_tokens and the policy."
    tables = [Table.of(title, rows, caption)]
    if len(rows) > _MAX_ROWS:
        ranked = sorted(
            range(len(rows)), key=lambda i: (not roles[i], _rank(record, candidates[i]))
        )
        leading = Table.of(title, [rows[index] for index in ranked[:_MAX_ROWS]], caption)
        tables = [leading, Table.of("Every candidate", rows).as_detail()]
    # With no rate that passes, the rows are of all requests at once, and judge no objective.
    if not (best or _has_arrivals(record)):
        tables = [table.as_detail() for table in tables[-1:]]
    document = _simulated_document("Scheduler", record, tables)
    if objectives := record["objectives_ms"]:
        limits = ", ".join(f"{latency} {ms:g} ms" for latency, ms in objectives.items())
        document.facts["Objectives"] = f"{limits}, for {100 * record['attainment']:g}% of requests"
        if not _has_arrivals(record):  # The search chose the rate, and the table's title gives it.
            del document.facts["Arrivals"]
    document.charts[:0] = _scheduler_charts(record, roles)
    document.conclusion = _scheduler_conclusion(record)
    return document


def _scheduler_name(settings: SchedulerSettings) -> str:
    limits = f"{settings['max_num_seqs']}, {settings['max_num_batched_tokens']}"
    return f"{limits}, {settings['scheduling_policy']}"


def _has_latencies(record: SchedulerRecord) -> bool:
    return _has_arrivals(record) or bool(record["request_rate"])


def _rank(record: SchedulerRecord, one: SchedulerCandidate) -> tuple[float, float]:
    if _has_latencies(record):
        return -(one["attainment"] or 0), one["mean_e2el_ms"]
    return 0, -one["output_throughput"]


def _scheduler_row(record: SchedulerRecord, one: SchedulerCandidate, roles: list[str]) -> Row:
    row: Row = {"seqs, tokens, policy": _named(_scheduler_name(one), roles)}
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
            highlights=_highlights(x, y, roles),
        )

    if not (record["objectives_ms"] and _has_latencies(record)):
        return [chart("p99_tpot_ms", *_speeds(record, record["candidates"]))]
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
    conclusion = _conclusion(record, advice, best["reason"])
    if rate := best["max_request_rate"]:
        conclusion += (
            " The highest rate that meets the objectives is an estimated "
            f"{number(rate).text} {_rate_unit(record)}"
        )
        now = present["max_request_rate"]
        conclusion += f", against {number(now).text if now else 'none'} now." if changes else "."
    return conclusion


def tune_document(title: str, record: TuneResult) -> Document:
    """What every tuner's report opens with: the model and the workload."""
    workload = record["workload"]
    source = workload["source"]
    if workload["format"] != "random":
        source += f" ({workload['format']})"
    sessions = f" in {counted(workload['sessions'], 'session')}" if "sessions" in workload else ""
    facts = {
        "Model": at_commit(record["model_id"], record.get("revision")),
        "Workload": f"{counted(workload['requests'], 'request')}{sessions}, "
        f"{workload['input_tokens']:,} tokens in, {workload['output_tokens']:,} out, from {source}",
    }
    notes = [*workload["notes"], *record["notes"]]
    if num_scaled := workload["scaled_requests"]:
        notes.append(f"Scaled {num_scaled:,} of {workload['requests']:,} requests.")
    if num_clipped := workload["clipped_requests"]:
        notes.append(f"Clipped {num_clipped:,} of {workload['requests']:,} requests.")
    bars = [Series(_bin_name(bin), x=[], y=[bin["count"]]) for bin in workload["histogram"]]
    return Document(
        title,
        facts,
        tables=[_histogram_table(workload["histogram"]).as_detail()],
        charts=[Chart("bars", "Lengths", "requests", "prompt and output tokens", bars)],
        notes=notes,
        warnings=record["warnings"],
    )


def _simulated_document(title: str, record: SimulatedResult, estimates: list[Table]) -> Document:
    document = tune_document(title, record)
    workload = record["workload"]
    if workload["request_rate"]:
        document.facts["Arrivals"] = f"{workload['request_rate']:g} {_rate_unit(record)}"
    else:
        document.facts["Arrivals"] = "the trace's own" if workload["trace_times"] else "all at once"
    document.facts["KV pool"] = format_size(record["kv_cache_bytes"])
    document.facts["Cost model"] = cost_model_fact(record["cost_model"])
    by_turn = turn_tables(record.get("by_turn", []), "Predicted for the recommended setting.")
    document.tables[:0] = [*estimates, *by_turn]
    runs = record["measured"]
    if runs is None:
        document.notes.append("Times are estimates: nothing was run on the real engine.")
    elif runs["finalists"]:
        document.tables.insert(1, _measured_table(runs))
    else:
        document.notes.append(
            "No candidate is predicted to come near a gain that matters, so none was run. "
            "--measure-seconds runs the best anyway."
        )
    return document


def cost_model_fact(costs: CostModelSource) -> str:
    if costs["hardware"] is None:
        return "assumed for a small CPU; run once without --no-measure to fit one"
    machine = costs["hardware"]["gpu"] or costs["hardware"]["cpu"]
    return f"{costs['source']}, for the {costs['setting']} on {machine}"


def _bin_name(bin: HistogramBin) -> str:
    return f"{bin['low']:,}–{bin['high']:,}" if bin["high"] > bin["low"] else f"{bin['low']:,}"


def _histogram_table(bins: list[HistogramBin]) -> Table:
    rows: list[Row] = []
    for bin in bins:
        bar = ""
        if bin["count"] > 0:
            share = bin["count"] / max(other["count"] for other in bins)
            bar = "█" * round(_BAR_WIDTH * share) or "▏"
        rows.append({"tokens": _bin_name(bin), "requests": count(bin["count"]), "": bar})
    return Table.of("Lengths, of prompt and output together", rows)


def _measured_table(runs: FinalistRuns) -> Table:
    rows: list[Row] = [
        {
            "options": ", ".join(map(str, finalist["options"].values())),
            "predicted tok/s": number(finalist["predicted"]["output_throughput"]),
            "measured tok/s": number(finalist["measured"]["output_throughput"]),
            "error": change(finalist["error"]),
            "against now": _against_present(finalist, is_first=not index),
        }
        for index, finalist in enumerate(runs["finalists"])
    ]
    caption = "These short runs correct the predicted gain, by the speed of real steps."
    if "starts" not in runs:  # The first release compared with the fastest, and not with now.
        rows = [{name: row[name] for name in row if name != "against now"} for row in rows]
        caption = ""
    amount = f"{counted(runs['repeats'], 'run')} each of {counted(runs['requests'], 'request')}"
    return Table.of(f"Measured: {amount}, on the {runs['setting']}", rows, caption)


def _against_present(finalist: Finalist, is_first: bool) -> str:
    ratio = finalist.get("against_present")
    if is_first or not ratio:
        return "now"
    if ratio["low"] is None or ratio["high"] is None:
        return f"{ratio['value'] - 1:+.1%} (one start)"
    return f"{ratio['value'] - 1:+.1%} ({ratio['low'] - 1:+.1%} to {ratio['high'] - 1:+.1%})"


def cost_model_view(record: CostModelRecord) -> Document:
    by_tokens: dict[float, Row] = {}
    for curve in ("decode", "prefill", "head"):
        for num_tokens, seconds in record[curve]:
            row = by_tokens.setdefault(num_tokens, {"tokens": count(num_tokens)})
            row[curve] = in_ms(seconds)
    step_rows = [by_tokens[num_tokens] for num_tokens in sorted(by_tokens)]
    attention_rows: list[Row] = [
        {
            "block size": block_size,
            "decoding alone": number(1e9 * alone),
            "in a batch": number(1e9 * batched),
            "in a prompt": number(1e9 * prefill),
        }
        for block_size, (alone, batched, prefill) in record["attention"].items()
    ]
    caption = "Decode is a whole step, prefill the layers alone, and head the logits and sampling."
    tables = [
        Table.of("Milliseconds per step, without attention", step_rows, caption),
        Table.of("Attention: nanoseconds for a query and a key", attention_rows),
    ]
    facts = {"Model": record["model_id"], "Engine": record["setting"]}
    if options := record.get("options"):
        facts["Options"] = " ".join(f"{name}={value}" for name, value in options.items())
    return Document("Cost model", facts, tables, warnings=record.get("warnings", []))
