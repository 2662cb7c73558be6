"""What the tuners' reports share."""

from collections.abc import Sequence

from minivllm.records.schemas.tune import (
    CostModelSource,
    Finalist,
    FinalistRuns,
    HistogramBin,
    SimulatedResult,
    SpeedFigures,
    TuneResult,
)
from minivllm.utils.units import format_size
from minivllm_reports.document import Chart, Document, Highlight, Row, Series, Table
from minivllm_reports.quantities import (
    change,
    count,
    counted,
    number,
)
from minivllm_reports.views.common import at_commit
from minivllm_reports.views.sessions import turn_tables

_BAR_WIDTH = 40
_CHECKS = {
    "passed": "Passed: nothing was found to beat your setting by more than {}.",
    "undecided": "Undecided: a loss of more than {} is neither shown nor ruled out.",
    "failed": "Failed: your setting is more than {} worse than the best.",
}


def has_arrivals(record: SimulatedResult) -> bool:
    """If all requests are sent at once, their latencies only count the queue."""
    return bool(record["workload"]["request_rate"] or record["workload"]["trace_times"])


def rate_unit(record: TuneResult) -> str:
    return f"{'sessions' if 'sessions' in record['workload'] else 'requests'} a second"


def speed_column(record: SimulatedResult, rows: Sequence[SpeedFigures]) -> tuple[str, list[float]]:
    if has_arrivals(record):
        return "mean latency ms", [row["mean_e2el_ms"] for row in rows]
    return "output tok/s", [row["output_throughput"] for row in rows]


def roles_of(setting: object, present: object, chosen: object) -> list[str]:
    return [role for role, one in (("now", present), ("recommended", chosen)) if setting == one]


def with_role(name: str, roles: list[str]) -> str:
    """A setting that is kept needs only the one mark."""
    return f"{name} ({roles[0]})" if roles else name


def role_highlights(x: list[float], y: list[float], roles: list[list[str]]) -> list[Highlight]:
    return [Highlight(x[i], y[i], role) for i, its in enumerate(roles) for role in its]


def advise(record: SimulatedResult, advice: str, reason: str) -> str:
    conclusion = f"{advice}: {reason[:1].lower()}{reason[1:]}"
    if outcome := record.get("outcome"):
        limit = f"{100 * record.get('max_regret', 0):g}%"
        return f"{_CHECKS[outcome].format(limit)} {conclusion}"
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


def simulated_document(title: str, record: SimulatedResult, estimates: list[Table]) -> Document:
    document = tune_document(title, record)
    workload = record["workload"]
    if workload["request_rate"]:
        document.facts["Arrivals"] = f"{workload['request_rate']:g} {rate_unit(record)}"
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
