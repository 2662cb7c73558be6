"""The reports of `bench throughput` and `bench latency`. `bench serve` shares some parts."""

from collections.abc import Mapping
from typing import Any

from minivllm.records.schemas.bench import (
    BaselineResult,
    BenchResult,
    EngineResult,
    LatencyRecord,
    LimitShares,
    Metrics,
    RepeatedRun,
    RequestTimes,
    ThroughputRecord,
)
from minivllm_reports.document import Cell, Chart, Document, Quantity, Row, Series, Table
from minivllm_reports.quantities import count, factor, in_billions, in_ms, number, percent, size
from minivllm_reports.views import workload
from minivllm_reports.views.common import (
    SHARE_OF_LIMIT,
    engine_facts,
    limits_fact,
    rank_tables,
    titled,
)

MIN_FIRST_TOKEN_AGREEMENT = 0.5
_MAX_CURVE_POINTS = 400
_LATENCY_NAMES = {
    "ttft": "TTFT",
    "tpot": "TPOT",
    "itl": "ITL",
    "e2el": "End to end",
    "service": "Once admitted",
    "queue": "Queue",
    "client_lag": "Client lag",
}
_SPEEDUP_NAMES = {
    "output_throughput": "output throughput",
    "mean_ttft_ms": "TTFT",
    "mean_tpot_ms": "TPOT",
}


def view(record: ThroughputRecord | LatencyRecord) -> Document:
    title = "Latency" if record["kind"] == "bench.latency" else "Throughput"
    document = result_document(title, engine_facts(record), record)
    if record["kind"] == "bench.latency":
        document.tables.insert(0, _batch_latency_table(record))
    if ranks := record.get("ranks"):
        document.tables += rank_tables(ranks)
    elif record["limits"]:
        document.facts["Limits"] = limits_fact(record["limits"])
        document.tables.append(_limit_table(record["limits"]))
    if baselines := record.get("baselines"):
        _add_baselines(document, record, baselines)
    missing = record.get("absent_baselines", {}) | record.get("broken_baselines", {})
    document.warnings += [f"Not compared: {reason}" for reason in missing.values()]
    return document


def result_document(title: str, facts: dict[str, str], result: BenchResult) -> Document:
    document = Document(
        titled(title, result["label"]),
        facts | {"Workload": workload.summary(result["workload"])},
        tables=[_totals_table(result), _latency_table(result)],
        charts=_progress_charts({"this run": result}),
        notes=workload.notes(result["workload"]),
        warnings=list(result["warnings"]),
    )
    if objectives := result["objectives_ms"]:
        limits = [f"{latency} ≤ {ms:g} ms" for latency, ms in objectives.items()]
        document.facts["Goodput"] = ", ".join(limits)
    num_repeats = len(result["repeats"])
    if num_repeats > 1:
        document.notes.append(f"Of {num_repeats} runs, the one of median duration is shown.")
    return document


def _batch_latency_table(record: LatencyRecord) -> Table:
    row: Row = {"": "Whole batch", "mean": in_ms(record["avg_latency"])}
    for percentile, seconds in record["percentiles"].items():
        row[f"p{percentile}"] = in_ms(seconds)
    return Table.of("Batch latency (ms)", [row])


def _totals(metrics: Metrics) -> dict[str, Quantity]:
    return {
        "Output throughput (tok/s)": number(metrics["output_throughput"]),
        "Total throughput, with prompts (tok/s)": number(metrics["total_token_throughput"]),
        "Request throughput (req/s)": number(metrics["request_throughput"]),
        "Goodput (req/s)": number(metrics["request_goodput"]),
        "Duration (s)": number(metrics["duration"]),
        "Completed": count(metrics["completed"]),
        "Failed": count(metrics["failed"]),
        "Input tokens": count(metrics["total_input_tokens"]),
        "Output tokens": count(metrics["total_output_tokens"]),
        "Cores used": number(metrics.get("cores_used")),
        "Peak memory": size(metrics.get("peak_memory_bytes")),
        "Peak GPU memory, with the KV pool": size(metrics.get("peak_gpu_memory_bytes")),
        "Peak KV in use": size(metrics.get("peak_kv_bytes")),
        "Peak share of the KV pool": percent(metrics.get("peak_kv_usage")),
        "KV use (held slots that hold a token)": percent(metrics.get("kv_use")),
        "KV use if requests reserved max_model_len": percent(metrics.get("kv_use_if_reserved")),
        "Prefix cache hit rate": percent(metrics["prefix_cache_hit_rate"]),
        "Draft tokens": count(metrics.get("drafted_tokens")),
        "Draft acceptance rate": percent(metrics.get("draft_acceptance_rate")),
        "Preemptions": count(metrics.get("preemptions")),
        "The client's use of one core": percent(metrics.get("client_cpu_share")),
        "Waited for the client's limit on open files": count(metrics.get("client_queued")),
        "Sent again after a kept-alive connection closed": count(metrics.get("client_resent")),
    }


def _totals_table(result: BenchResult) -> Table:
    repeats = [_totals(repeat["metrics"]) for repeat in result["repeats"]]
    rows = []
    for name, headline in _totals(result).items():
        if headline.value is None:
            continue
        row: Row = {"": name, "value": headline}
        known = {totals[name].value: totals[name] for totals in repeats}
        values = [value for value in known if value is not None]
        if len(repeats) > 1 and values:
            row |= {"lowest": known[min(values)], "highest": known[max(values)]}
        rows.append(row)
    return Table.of("Totals", rows)


def _latency_table(result: BenchResult) -> Table:
    figures: Mapping[str, Any] = result  # The keys are built here, so mypy cannot check them.
    caption = (
        "TTFT is the time to the first token, TPOT a request's mean time per later token, and ITL "
        "each gap between tokens. Client lag is from when a request could be sent until it was."
    )
    latencies = dict(_LATENCY_NAMES)
    if result["max_concurrency"]:
        caption += ' "Once admitted" is end to end, less the wait under --max-concurrency.'
    else:
        del latencies["service"]
    if result["mean_queue_ms"] is None:  # A server does not say when it scheduled a request.
        del latencies["queue"]
    statistics = ["mean", "median", "p90", "p95", "p99"]
    rows: list[list[Cell]] = [
        [name, *(number(figures[f"{statistic}_{latency}_ms"]) for statistic in statistics)]
        for latency, name in latencies.items()
    ]
    return Table("Latency (ms)", ["", *statistics], rows, caption)


def _limit_table(limits: LimitShares) -> Table:
    phases = {"prefill": limits.get("prefill"), "decode": limits.get("decode")}
    rows: list[Row] = [
        {
            "": name,
            "ms per step": number(1000 * phase["seconds"] / phase["steps"]),
            "GFLOP/s": in_billions(phase["flops_per_second"]),
            "GB/s": in_billions(phase["bytes_per_second"]),
            "share": percent(phase["share"]),
            "bound by": phase["bound_by"],
        }
        for name, phase in phases.items()
        if phase
    ]
    return Table.of("Share of the limit", rows, f"The share is {SHARE_OF_LIMIT}.")


def _add_baselines(
    document: Document, result: EngineResult, baselines: list[BaselineResult]
) -> None:
    runs: dict[str, RepeatedRun] = {"minivllm": result}
    for baseline in baselines:
        name = baseline["name"]
        runs[name] = baseline
        held = f" It was held to {isa}." if (isa := baseline.get("max_isa")) else ""
        document.notes.append(
            f"{name} ({baseline['version']}) ran with {baseline['setting']}, "
            f"the fastest of {len(baseline['trials'])} setting(s) tried.{held}"
        )
        document.warnings += [f"{name}: {text}" for text in _baseline_warnings(result, baseline)]
    document.tables += [_engine_table(runs), _speedup_table(baselines)]
    if any(baseline.get("share_of_limit") for baseline in baselines):
        document.tables.append(_peer_share_table(baselines))
    document.charts = [_throughput_chart(runs), *_progress_charts(runs)]


def _engine_table(runs: Mapping[str, RepeatedRun]) -> Table:
    on_gpu = runs["minivllm"].get("peak_gpu_memory_bytes")
    rows: list[Row] = [
        {
            "engine": name,
            "output tok/s": number(run["output_throughput"]),
            "mean TTFT (ms)": number(run["mean_ttft_ms"]),
            "mean TPOT (ms)": number(run["mean_tpot_ms"]),
            "cores used": number(run.get("cores_used")),
            "peak memory": size(
                run.get("peak_gpu_memory_bytes") if on_gpu else run.get("peak_memory_bytes")
            ),
        }
        for name, run in runs.items()
    ]
    return Table.of("Peers", rows)


def _peer_share_table(baselines: list[BaselineResult]) -> Table:
    rows: list[Row] = [
        {
            "engine": baseline["name"],
            "until the last first token": percent(shares.get("first_tokens")),
            "whole run": percent(shares.get("run")),
        }
        for baseline in baselines
        if (shares := baseline.get("share_of_limit"))
    ]
    caption = "The shortest time that the limits allow minivllm's steps, over the peer's time."
    return Table.of("Peers' share of the limit", rows, caption)


def _speedup_table(baselines: list[BaselineResult]) -> Table:
    rows: list[Row] = [
        {
            "than": f"{baseline['name']}, {_SPEEDUP_NAMES.get(metric, metric)}",
            "ratio": factor(ratio["value"]),
            "95% CI low": factor(ratio["low"]),
            "high": factor(ratio["high"]),
        }
        for baseline in baselines
        for metric, ratio in baseline["speedup"].items()
    ]
    return Table.of("How many times faster minivllm is", rows)


def _baseline_warnings(result: EngineResult, baseline: BaselineResult) -> list[str]:
    warnings = list(baseline["warnings"])
    agreement = baseline["first_token_agreement"]
    # Dummy weights differ between engines, and a few prompts can disagree by chance.
    should_agree = result["options"].get("load_format") != "dummy" and result["num_prompts"] > 3
    if should_agree and agreement < MIN_FIRST_TOKEN_AGREEMENT:
        warnings.append(
            f"only {agreement:.0%} of its first tokens equal minivllm's. It may run another model."
        )
    if result["prefix_cache_hit_rate"] and not baseline["prefix_cache"]:
        warnings.append(
            "it ran with no prefix cache, and minivllm had hits. Try --no-enable-prefix-caching."
        )
    return warnings


def _throughput_chart(runs: Mapping[str, RepeatedRun]) -> Chart:
    bars = []
    for name, run in runs.items():
        speeds = [repeat["metrics"]["output_throughput"] for repeat in run["repeats"]]
        bars.append(Series(name, x=[], y=[run["output_throughput"], min(speeds), max(speeds)]))
    return Chart("bars", "Output throughput, with the range of the repeats", "tok/s", "", bars)


def _progress_charts(runs: Mapping[str, RepeatedRun]) -> list[Chart]:
    tokens, ttfts = [], []
    for name, run in runs.items():
        requests = [request for request in _headline_requests(run) if request["token_times"]]
        token_times = [time for request in requests for time in request["token_times"]]
        waits = [1000 * (request["token_times"][0] - request["arrival"]) for request in requests]
        tokens.append(_cumulative(name, token_times))
        ttfts.append(_cumulative(name, waits))
    return [
        Chart("lines", "Output tokens over the run", "seconds", "tokens", tokens),
        Chart(
            "lines", "Requests that have their first token", "ms since arrival", "requests", ttfts
        ),
    ]


def _headline_requests(run: RepeatedRun) -> list[RequestTimes]:
    """The requests of the repeat that the run's own figures come from."""
    for repeat in run["repeats"]:
        if repeat["metrics"]["duration"] == run["duration"]:
            return repeat.get("requests", [])
    return []


def _cumulative(name: str, values: list[float]) -> Series:
    """A staircase of how many values are at most x, thinned to what a plot can show."""
    ordered = sorted(values)
    stride = len(ordered) // _MAX_CURVE_POINTS + 1
    x, y = [0.0], [0.0]
    for rank in range(len(ordered), 0, -stride)[::-1]:  # Counted down, so as to keep the last.
        x += [ordered[rank - 1]] * 2
        y += [y[-1], rank]
    return Series(name, x, y)
