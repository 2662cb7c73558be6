"""bench throughput and bench latency."""

from minivllm.records.record import Record
from minivllm_reports.document import (
    Cell,
    Chart,
    Document,
    Series,
    Table,
    count,
    number,
    share,
    size,
    times,
)
from minivllm_reports.views import workload
from minivllm_reports.views.common import engine_facts, limits_fact, titled
from minivllm_reports.views.parallel import rank_tables

LEAST_AGREEMENT = 0.5
_CURVE_POINTS = 400
_LATENCIES = {
    "ttft": "TTFT",
    "tpot": "TPOT",
    "itl": "ITL",
    "e2el": "End to end",
    "service": "Once admitted",
    "queue": "Queue",
    "client_lag": "Client lag",
}


def view(record: Record) -> Document:
    latency, peers = record["kind"] == "bench.latency", record.get("baselines", [])
    repeats = len(record["repeats"])
    document = Document(
        titled("Latency" if latency else "Throughput", record),
        engine_facts(record) | {"Workload": workload.summary(record["workload"])},
        [*([_batch_latency(record)] if latency else []), _totals(record), _latencies(record)],
        _charts(record, peers),
        workload.notes(record["workload"]),
        list(record["warnings"]),
    )
    if limits := record["objectives_ms"]:
        document.facts["Goodput"] = ", ".join(f"{key} ≤ {ms:g} ms" for key, ms in limits.items())
    if repeats > 1:
        document.notes.append(f"Figures are from the run of median duration, of {repeats}.")
    if record["limits"] and not record.get("ranks"):
        document.facts["Limits"] = limits_fact(record["limits"])
        document.tables.append(_shares(record["limits"]))
    document.tables += rank_tables(record.get("ranks") or [])
    if peers:
        document.tables += [_peers(record, peers), _speedups(peers)]
    for peer in peers:
        document.notes.append(
            f"{peer['name']}: {peer['version']}; {peer['setting']} (best of {len(peer['trials'])})."
        )
        document.warnings += [
            f"{peer['name']}: {warning}" for warning in _peer_warnings(record, peer)
        ]
    for key in ("absent_baselines", "broken_baselines"):
        document.warnings += [f"Not compared: {reason}" for reason in record.get(key, {}).values()]
    return document


def _batch_latency(record: Record) -> Table:
    percentiles = record["percentiles"]
    row = [record["avg_latency"], *percentiles.values()]
    columns = ["", "mean", *(f"p{name}" for name in percentiles)]
    return Table(
        "Batch latency (ms)", columns, [["Whole batch", *(number(1000 * one) for one in row)]]
    )


def _totals(record: Record) -> Table:
    lines = [
        ("Output throughput (tok/s)", "output_throughput", number),
        ("Total throughput, with prompts (tok/s)", "total_token_throughput", number),
        ("Request throughput (req/s)", "request_throughput", number),
        ("Goodput (req/s)", "request_goodput", number),
        ("Duration (s)", "duration", number),
        ("Completed", "completed", count),
        ("Failed", "failed", count),
        ("Input tokens", "total_input_tokens", count),
        ("Output tokens", "total_output_tokens", count),
        ("Peak memory", "peak_memory_bytes", size),
        ("Peak GPU memory, with the pool", "peak_gpu_memory_bytes", size),
        ("Peak KV in use", "peak_kv_bytes", size),
        ("Peak share of the KV pool", "peak_kv_usage", share),
        ("Held KV slots that hold a token", "kv_use", share),
        ("The same, had each reserved the limit", "kv_use_if_reserved", share),
        ("Prefix cache hit rate", "prefix_cache_hit_rate", share),
        ("Tokens drafted", "drafted_tokens", count),
        ("Of those, accepted", "draft_acceptance_rate", share),
        ("Preemptions", "preemptions", count),
        ("The client's use of one core", "client_cpu_share", share),
    ]
    rows: list[list[Cell]] = []
    for name, key, write in lines:
        if record.get(key) is not None:
            values = [repeat["metrics"][key] for repeat in record["repeats"]]
            rows.append([name, write(record[key]), write(min(values)), write(max(values))])
    width = 4 if len(record["repeats"]) > 1 else 2
    return Table(
        "Totals", ["", "value", "lowest", "highest"][:width], [row[:width] for row in rows]
    )


def _latencies(record: Record) -> Table:
    kinds = ["mean", "median", "p90", "p95", "p99"]
    rows: list[list[Cell]] = [
        [label, *(number(record[f"{kind}_{name}_ms"]) for kind in kinds)]
        for name, label in _LATENCIES.items()
        if (name != "service" or record["max_concurrency"])
        and (name != "queue" or record["kind"] != "bench.serve")
    ]
    return Table("Latency (ms)", ["", *kinds], rows)


def _shares(limits: Record) -> Table:
    rows: list[list[Cell]] = [
        [
            phase,
            number(one["seconds"] * 1000 / one["steps"]),
            number(one["flops_per_second"] / 1e9),
            number(one["bytes_per_second"] / 1e9),
            share(one["share"]),
            one["bound_by"],
        ]
        for phase in ("prefill", "decode")
        if (one := limits.get(phase))
    ]
    return Table(
        "Share of the limit", ["", "ms a step", "GFLOP/s", "GB/s", "share", "bound by"], rows
    )


def _peers(record: Record, peers: list[Record]) -> Table:
    rows: list[list[Cell]] = [
        [
            run.get("name", "minivllm"),
            *(number(run[key]) for key in ("output_throughput", "mean_ttft_ms", "mean_tpot_ms")),
            size(run["peak_gpu_memory_bytes"] or run["peak_memory_bytes"]),
        ]
        for run in (record, *peers)
    ]
    return Table(
        "Peers", ["", "output tok/s", "mean TTFT (ms)", "mean TPOT (ms)", "peak memory"], rows
    )


def _speedups(peers: list[Record]) -> Table:
    names = {
        "output_throughput": "output throughput",
        "mean_ttft_ms": "TTFT",
        "mean_tpot_ms": "TPOT",
    }
    rows: list[list[Cell]] = [
        [f"{peer['name']}, {names[key]}", *(times(ratio[end]) for end in ("value", "low", "high"))]
        for peer in peers
        for key, ratio in peer["speedup"].items()
    ]
    return Table("How many times faster minivllm is", ["than", "ratio", "95% from", "to"], rows)


def _peer_warnings(record: Record, peer: Record) -> list[str]:
    found = list(peer["warnings"])
    agreement = peer["first_token_agreement"]
    if (
        agreement < LEAST_AGREEMENT
        and record["options"]["load_format"] != "dummy"
        and record["num_prompts"] > 3
    ):
        found.append(
            f"only {agreement:.0%} of its first tokens equal ours. It may run another model."
        )
    if record["prefix_cache_hit_rate"] and not peer["prefix_cache"]:
        found.append(
            "it ran with no prefix cache, and we had hits. Try --no-enable-prefix-caching."
        )
    return found


def _charts(record: Record, peers: list[Record]) -> list[Chart]:
    speeds, made, firsts = [], [], []
    for run in (record, *peers):
        name = run.get("name", "minivllm")
        each = [repeat["metrics"]["output_throughput"] for repeat in run["repeats"]]
        speeds.append(Series(name, [], [run["output_throughput"], min(each), max(each)]))
        requests = run["repeats"][each.index(run["output_throughput"])]["requests"]
        made.append(_cumulative(name, [when for one in requests for when in one["token_times"]]))
        waits = [
            1000 * (one["token_times"][0] - one["arrival"])
            for one in requests
            if one["token_times"]
        ]
        firsts.append(_cumulative(name, waits))
    charts = [
        Chart("lines", "Output tokens over the run", "seconds", "tokens", made),
        Chart(
            "lines", "Requests that have their first token", "ms since arrival", "requests", firsts
        ),
    ]
    title = "Output throughput, with the range of the repeats"
    return [Chart("bars", title, "tok/s", "", speeds), *charts] if peers else charts


def _cumulative(name: str, values: list[float]) -> Series:
    """A staircase of how many values are at most x, thinned to what a plot can show."""
    ordered, x, y = sorted(values), [0.0], [0.0]
    stride = len(ordered) // _CURVE_POINTS + 1
    for index in reversed(range(len(ordered) - 1, -1, -stride)):
        x += [ordered[index]] * 2
        y += [y[-1], index + 1]
    return Series(name, x, y)
