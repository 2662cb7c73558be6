"""The reports of `bench throughput` and `bench latency`. `bench serve` shares some parts."""

from collections.abc import Mapping
from typing import Any

from minivllm.records.schemas.bench import (
    BenchResult,
    LatencyRecord,
    LimitShares,
    Metrics,
    RepeatedRun,
    RequestTimes,
    ThroughputRecord,
)
from minivllm_reports.document import Cell, Chart, Detail, Document, Quantity, Row, Series, Table
from minivllm_reports.quantities import count, counted, in_billions, in_ms, number, percent, size
from minivllm_reports.views import peers, sessions, workload
from minivllm_reports.views.common import (
    SHARE_OF_ROOFLINE,
    engine_facts,
    fold_noise,
    peak_facts,
    rank_tables,
    titled,
)

_MAX_CURVE_POINTS = 400
_LATENCY_NAMES = {"ttft": "TTFT", "tpot": "TPOT", "itl": "ITL", "e2el": "End to end"}


def view(record: ThroughputRecord | LatencyRecord) -> Document:
    title = "Latency" if record["kind"] == "bench.latency" else "Throughput"
    document = result_document(title, engine_facts(record), record)
    answer = _throughput_answer(record)
    if record["kind"] == "bench.latency":
        document.tables.insert(1, _batch_latency_table(record).as_detail())
        batch = f"{in_ms(record['avg_latency']).text} ms"
        noun = "session" if "sessions" in record["workload"] else "request"
        answer = f"A batch of {counted(record['num_prompts'], noun)} takes {batch}"
        document.headlines = {"the whole batch, mean": batch, **document.headlines}
        document.conclusion = _conclusion(record, answer + _pace(record))
    if ranks := record.get("ranks"):
        document.tables += [table.as_detail() for table in rank_tables(ranks)]
    elif record["limits"]:
        _add_roofline(document, record["limits"])
    if baselines := record.get("baselines"):
        document.tables[0] = document.tables[0].as_detail()
        peers.add(document, record, baselines)
        runs = peers.runs_by_engine(record, baselines)
        document.charts[1:] = [chart.as_detail() for chart in _progress_charts(runs)]
        if "by_turn" in record:
            turns = {name: run.get("by_turn", []) for name, run in runs.items()}
            document.charts += sessions.turn_charts(turns)
            document.tables += [table.as_detail() for table in sessions.side_by_side(turns)[-1:]]
        document.conclusion = _conclusion(record, answer + peers.standing(baselines))
    missing = record.get("absent_baselines", {}) | record.get("broken_baselines", {})
    document.warnings += [f"Not compared: {reason}" for reason in missing.values()]
    document.warnings = fold_noise(document.warnings)
    return document


def result_document(title: str, facts: dict[str, str], result: BenchResult) -> Document:
    tokens_chart, ttft_chart = _progress_charts({"this run": result})
    document = Document(
        titled(title, result["label"]),
        facts | {"Workload": workload.summary(result["workload"])},
        tables=[*_latency_tables(result), _totals_table(result).as_detail()],
        charts=[tokens_chart, ttft_chart.as_detail()],
        notes=workload.notes(result["workload"]),
        warnings=fold_noise(result["warnings"]),
        conclusion=_conclusion(result, _throughput_answer(result) + _pace(result)),
        headlines=_headlines(result),
    )
    if objectives := result["objectives_ms"]:
        wanted = [
            f"{_LATENCY_NAMES.get(name, name)} ≤ {ms:g} ms" for name, ms in objectives.items()
        ]
        goodput = number(result["request_goodput"]).text
        document.facts["Goodput"] = f"{goodput} req/s met {' and '.join(wanted)}"
    if turns := result.get("by_turn"):
        document.facts["Session time"] = sessions.session_time(result.get("session_seconds", []))
        document.tables[1:1] = sessions.turn_tables(turns)
        document.charts += sessions.turn_charts({"this run": turns})
    if memory := _memory(result):
        document.facts["Peak memory"] = memory
    num_repeats = len(result["repeats"])
    if num_repeats > 1:
        note = f"Of {num_repeats} runs, the one of median duration is shown."
        document.notes.append(Detail(note))
    return document


def _throughput_answer(result: BenchResult) -> str:
    return f"Output throughput is {number(result['output_throughput']).text} tok/s"


def _pace(result: BenchResult) -> str:
    clause = f"; on average, the first token takes {number(result['mean_ttft_ms']).text} ms"
    if result["mean_tpot_ms"] is None:
        return clause
    return f"{clause} and each later one {number(result['mean_tpot_ms']).text} ms"


def _conclusion(result: BenchResult, answer: str) -> str:
    total = counted(result["completed"] + result["failed"], "request")
    failures = f"{result['failed']:,} of {total} failed."
    if not result["completed"]:
        return failures
    return f"{failures} {answer}." if result["failed"] else f"{answer}."


def _headlines(result: BenchResult) -> dict[str, str]:
    figures = {
        "output throughput": (result["output_throughput"], "tok/s"),
        "time to first token, mean": (result["mean_ttft_ms"], "ms"),
        "time per later token, mean": (result["mean_tpot_ms"], "ms"),
        "goodput": (result["request_goodput"], "req/s"),
    }
    return {
        name: f"{number(value).text} {unit}"
        for name, (value, unit) in figures.items()
        if value is not None
    }


def _memory(result: BenchResult) -> str:
    peaks = {
        "": result.get("peak_memory_bytes"),
        " on the GPU": result.get("peak_gpu_memory_bytes"),
    }
    return ", and ".join(size(peak).text + where for where, peak in peaks.items() if peak)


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
        "Completed requests": count(metrics["completed"]),
        "Failed requests": count(metrics["failed"]),
        "Input tokens": count(metrics["total_input_tokens"]),
        "Output tokens": count(metrics["total_output_tokens"]),
        "Cores used": number(metrics.get("cores_used")),
        "Peak memory": size(metrics.get("peak_memory_bytes")),
        "Peak GPU memory, with the KV pool": size(metrics.get("peak_gpu_memory_bytes")),
        "Peak KV held": size(metrics.get("peak_kv_bytes")),
        "Peak KV held, of the pool": percent(metrics.get("peak_kv_usage")),
        "KV use (held slots that hold a token)": percent(metrics.get("kv_use")),
        "KV use if each reserved the context length": percent(metrics.get("kv_use_if_reserved")),
        "Prefix cache hit rate": percent(metrics["prefix_cache_hit_rate"]),
        "Draft tokens": count(metrics.get("drafted_tokens")),
        "Draft acceptance rate": percent(metrics.get("draft_acceptance_rate")),
        "Preemptions": count(metrics.get("preemptions")),
        "The client's use of one core": percent(metrics.get("client_cpu_share")),
        "Waited for the client to have a free socket": count(metrics.get("client_queued")),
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


def _latency_tables(result: BenchResult) -> list[Table]:
    figures: Mapping[str, Any] = result  # The keys are built here, so mypy cannot check them.
    statistics = ["mean", "median", "p90", "p95", "p99"]

    def table(title: str, latencies: dict[str, str], caption: str) -> Table:
        rows: list[list[Cell]] = [
            [name, *(number(figures[f"{statistic}_{latency}_ms"]) for statistic in statistics)]
            for latency, name in latencies.items()
        ]
        return Table(title, ["", *statistics], rows, caption)

    latencies = dict(_LATENCY_NAMES)
    caption = "TTFT is the time to the first token, TPOT per later token, ITL between tokens."
    if result["max_concurrency"]:
        latencies["service"] = "Once admitted"
        caption += ' "Once admitted" is end to end, less the wait under --max-concurrency.'
    waits = {"client_lag": "Client lag"}
    waits_caption = "Client lag is from when a request could be sent until it was."
    if result["mean_queue_ms"] is not None:  # A server does not say when it scheduled a request.
        waits["queue"] = "Queue"
        waits_caption += " Queue is from its arrival until its first step."
    return [
        table("Latency (ms)", latencies, caption),
        table("Waiting (ms)", waits, waits_caption).as_detail(),
    ]


def _add_roofline(document: Document, shares: LimitShares) -> None:
    both = {"prefill": shares.get("prefill"), "decode": shares.get("decode")}
    phases = {name: phase for name, phase in both.items() if phase}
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
    ]
    table = Table.of("Share of the roofline", rows, f"The share is {SHARE_OF_ROOFLINE}.")
    document.tables.append(table.as_detail())
    if reached := [f"{percent(phase['share']).text} in {name}" for name, phase in phases.items()]:
        document.facts["Roofline"] = f"{' and '.join(reached)}, of the hardware's peak speed"
    document.facts |= peak_facts(shares)


def _progress_charts(runs: Mapping[str, RepeatedRun]) -> list[Chart]:
    tokens, ttfts = [], []
    for name, run in runs.items():
        requests = [request for request in _headline_requests(run) if request["token_times"]]
        token_times = [time for request in requests for time in request["token_times"]]
        waits = [1000 * (request["token_times"][0] - request["arrival"]) for request in requests]
        tokens.append(_cumulative(name, token_times))
        ttfts.append(_cumulative(name, waits))
    return [
        Chart("lines", "Output tokens over the run", "time (s)", "tokens", tokens),
        Chart(
            "lines",
            "Requests that have their first token",
            "time since arrival (ms)",
            "requests",
            ttfts,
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
