"""The reports of `tune block-size` and `tune scheduler`, and of a cost model."""

from collections import defaultdict

from minivllm.records.schemas.tune import (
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
    TuneResult,
)
from minivllm.utils.units import format_size
from minivllm_reports.document import Chart, Document, Row, Series, Table
from minivllm_reports.quantities import change, count, in_ms, number, percent, precise_percent
from minivllm_reports.views.common import at_commit

_BAR_WIDTH = 40


def block_size_view(record: BlockSizeRecord) -> Document:
    chosen = record["recommended"]["block_size"]
    rows: list[Row] = []
    wastes, speeds, timelines = [], [], []
    for candidate in record["candidates"]:
        name = str(candidate["block_size"])
        rows.append(
            {
                "block size": f"{name} *" if candidate["block_size"] == chosen else name,
                "waste at finish": precise_percent(candidate["waste_at_finish"]),
                "KV use": percent(candidate["kv_use"]),
                "peak of pool": percent(candidate["peak_kv_usage"]),
                "prefix hits": percent(candidate["prefix_cache_hit_rate"]),
                "preemptions": count(candidate["preemptions"]),
                "est. tok/s": number(candidate["output_throughput"]),
                "est. p99 TTFT s": number(candidate["p99_ttft_ms"] / 1000),
                "est. p99 latency s": number(candidate["p99_e2el_ms"] / 1000),
            }
        )
        wastes.append(Series(name, x=[], y=[100 * candidate["waste_at_finish"]]))
        speeds.append(Series(name, x=[], y=[candidate["output_throughput"]]))
        times = [seconds for seconds, _ in candidate["kv_timeline"]]
        held = [100 * share for _, share in candidate["kv_timeline"]]
        timelines.append(Series(f"block size {name}", times, held))
    caption = (
        "* is recommended. Waste is the share of a request's KV slots that are empty when it "
        "finishes. KV use is the share of held slots that hold a token, over time."
    )
    document = _simulated_document("Block size", record, Table.of("Simulated", rows, caption))
    document.charts += [
        Chart("bars", "Waste at finish", "% of KV slots", "block size", wastes),
        Chart("bars", "Estimated throughput", "output tok/s", "block size", speeds),
        Chart("lines", "KV held over time", "simulated seconds", "% of the pool held", timelines),
    ]
    document.conclusion = f"Recommended: block size {chosen}. {record['recommended']['reason']}"
    return document


def scheduler_view(record: SchedulerRecord) -> Document:
    title = "Simulated estimates"
    if record["request_rate"]:
        title += f", at {number(record['request_rate']).text} requests a second"
    rows = [_scheduler_row(record, candidate) for candidate in record["candidates"]]
    caption = "Rows are max_num_seqs, max_num_batched_tokens and the policy. * is recommended."
    document = _simulated_document("Scheduler", record, Table.of(title, rows, caption))
    if record["request_rate"]:  # The search chose the rate, and the table's title gives it.
        del document.facts["Arrivals"]
    if objectives := record["objectives_ms"]:
        limits = ", ".join(f"{latency} {ms:g} ms" for latency, ms in objectives.items())
        document.facts["Objectives"] = f"{limits}, for {record['attainment']:.0%} of requests"

    points = defaultdict(list)
    for candidate in record["candidates"]:
        point = (candidate["output_throughput"], candidate["p99_e2el_ms"] / 1000)
        points[candidate["scheduling_policy"]].append(point)
    series = [Series(policy, *zip(*points[policy], strict=True)) for policy in points]
    title = "Estimates for each candidate, by policy"
    document.charts.append(Chart("dots", title, "output tok/s", "p99 latency (s)", series))
    document.conclusion = _scheduler_conclusion(record)
    return document


def _scheduler_name(settings: SchedulerSettings) -> str:
    limits = f"{settings['max_num_seqs']}, {settings['max_num_batched_tokens']}"
    return f"{limits}, {settings['scheduling_policy']}"


def _scheduler_row(record: SchedulerRecord, candidate: SchedulerCandidate) -> Row:
    name = _scheduler_name(candidate)
    label = name
    if name == _scheduler_name(record["recommended"]):
        label += " *"
    if name == _scheduler_name(record["present"]):
        label += " (now)"
    row: Row = {"seqs, tokens, policy": label}
    if record["objectives_ms"]:
        row["goodput req/s"] = number(candidate["request_goodput"])
        row["met objectives"] = percent(candidate["attainment"])
    return row | {
        "tok/s": number(candidate["output_throughput"]),
        "p99 TPOT ms": number(candidate["p99_tpot_ms"]),
        "p99 TTFT s": number(candidate["p99_ttft_ms"] / 1000),
        "mean latency s": number(candidate["mean_e2el_ms"] / 1000),
        "p99 latency s": number(candidate["p99_e2el_ms"] / 1000),
        "preemptions": count(candidate["preemptions"]),
    }


def _scheduler_conclusion(record: SchedulerRecord) -> str:
    best = record["recommended"]
    conclusion = (
        f"Recommended: max_num_seqs {best['max_num_seqs']}, "
        f"max_num_batched_tokens {best['max_num_batched_tokens']}, "
        f"scheduling_policy {best['scheduling_policy']}. {best['reason']}"
    )
    if best["max_request_rate"]:
        present_rate = record["present"]["max_request_rate"]
        conclusion += (
            " The highest rate that meets the objectives is an estimated "
            f"{number(best['max_request_rate']).text} requests a second, and "
            f"{number(present_rate).text if present_rate else 'none'} with your present options."
        )
    return conclusion


def _tune_document(title: str, record: TuneResult) -> Document:
    """What every tuner's report opens with: the model and the workload."""
    workload = record["workload"]
    source = workload["source"]
    if workload["format"] != "random":
        source += f" ({workload['format']})"
    facts = {
        "Model": at_commit(record["model_id"], record.get("revision")),
        "Workload": f"{workload['requests']:,} requests, {workload['input_tokens']:,} tokens in, "
        f"{workload['output_tokens']:,} out, from {source}",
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
        tables=[_histogram_table(workload["histogram"])],
        charts=[Chart("bars", "Lengths", "requests", "prompt and output tokens", bars)],
        notes=notes,
        warnings=record["warnings"],
    )


def _simulated_document(title: str, record: SimulatedResult, estimates: Table) -> Document:
    document = _tune_document(title, record)
    workload = record["workload"]
    if workload["request_rate"]:
        document.facts["Arrivals"] = f"{workload['request_rate']:g} requests a second"
    else:
        document.facts["Arrivals"] = "the trace's own" if workload["trace_times"] else "all at once"
    document.facts["KV pool"] = format_size(record["kv_cache_bytes"])
    document.facts["Cost model"] = _cost_model_fact(record["cost_model"])
    document.tables.append(estimates)
    if record["measured"]:
        document.tables.append(_measured_table(record["measured"], record["judged_by"]))
    else:
        document.notes.append("Times are estimates: nothing was run on the real engine.")
    return document


def _cost_model_fact(costs: CostModelSource) -> str:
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


def _measured_table(runs: FinalistRuns, judged_by: str) -> Table:
    criterion = "throughput" if judged_by == "output_throughput" else "mean latency"
    rows: list[Row] = [
        {
            "options": ", ".join(map(str, finalist["options"].values())),
            "predicted tok/s": number(finalist["predicted"]["output_throughput"]),
            "measured tok/s": number(finalist["measured"]["output_throughput"]),
            "error": change(finalist["error"]),
            "predicted p99 s": number(finalist["predicted"]["p99_e2el_ms"] / 1000),
            "measured p99 s": number(finalist["measured"]["p99_e2el_ms"] / 1000),
            f"by {criterion}": _against_fastest(finalist),
        }
        for finalist in runs["finalists"]
    ]
    amount = f"{runs['repeats']} runs each of {runs['requests']:,} request(s)"
    caption = "The error is that of the predicted throughput. p99 is of end-to-end latency."
    return Table.of(f"Measured: {amount}, on the {runs['setting']}", rows, caption)


def _against_fastest(finalist: Finalist) -> str:
    low, high = finalist["against_fastest"]["low"], finalist["against_fastest"]["high"]
    if low == high == 1:
        return "fastest"
    verdict = "slower" if finalist["behind"] else "within noise"
    if low is None or high is None:
        return verdict
    return f"{verdict} ({low - 1:+.1%} to {high - 1:+.1%})"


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
