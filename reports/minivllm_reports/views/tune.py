"""tune block-size, tune scheduler and tune cache, and the files that they read."""

from minivllm.records.record import Record
from minivllm.utils.units import format_size
from minivllm_reports.document import (
    Cell,
    Chart,
    Document,
    Figure,
    Series,
    Table,
    change,
    count,
    number,
    share,
    size,
)

_BAR_WIDTH = 40
_TUNED = ("max_num_seqs", "max_num_batched_tokens", "scheduling_policy")


def block_size_view(record: Record) -> Document:
    candidates, chosen = record["candidates"], record["recommended"]["block_size"]
    rows: list[list[Cell]] = [
        [
            f"{one['block_size']}{' *' * (one['block_size'] == chosen)}",
            Figure(one["waste_at_finish"], f"{one['waste_at_finish']:.2%}"),
            *(share(one[key]) for key in ("kv_use", "peak_kv_usage", "prefix_cache_hit_rate")),
            *(count(one["preemptions"]), number(one["output_throughput"])),
            *(number(one[key] / 1000) for key in ("p99_ttft_ms", "p99_e2el_ms")),
        ]
        for one in candidates
    ]
    columns = ["block size", "waste at finish", "KV use", "peak of pool", "prefix hits"]
    columns += ["preemptions", "est. tok/s", "est. p99 TTFT s", "est. p99 latency s"]
    document = _document(
        record, "Block size", f"block size {chosen}", Table("Simulated", columns, rows)
    )

    def bars(title: str, unit: str, key: str, scale: float) -> Chart:
        series = [Series(str(one["block_size"]), [], [scale * one[key]]) for one in candidates]
        return Chart("bars", title, unit, "block size", series)

    held = [
        Series(
            f"block size {one['block_size']}",
            [when for when, _ in one["kv_timeline"]],
            [100 * part for _, part in one["kv_timeline"]],
        )
        for one in candidates
    ]
    document.charts += [
        bars("Waste at finish", "% of slots", "waste_at_finish", 100),
        bars("Estimated throughput", "output tok/s", "output_throughput", 1),
        Chart("lines", "KV use over time", "simulated seconds", "% of the pool held", held),
    ]
    return document


def scheduler_view(record: Record) -> Document:
    best, present, objectives = record["recommended"], record["present"], record["objectives_ms"]

    def row(one: Record) -> list[Cell]:
        marks = [mark for mark, own in ((" *", best), (" (now)", present)) if _same(one, own)]
        cells: list[Cell] = ["{}, {}, {}".format(*map(one.get, _TUNED)) + "".join(marks)]
        cells += [number(one["request_goodput"]), share(one["attainment"])] if objectives else []
        cells += [number(one["output_throughput"]), number(one["p99_tpot_ms"])]
        seconds = (
            number(one[key] / 1000) for key in ("p99_ttft_ms", "mean_e2el_ms", "p99_e2el_ms")
        )
        return [*cells, *seconds, count(one["preemptions"])]

    columns = ["seqs, budget, policy", *["good req/s", "met"] * bool(objectives), "tok/s"]
    columns += ["p99 TPOT ms", "p99 TTFT s", "mean latency s", "p99 latency s", "preemptions"]
    title = "Simulated estimates"
    if record["request_rate"]:
        title += f", at {number(record['request_rate']).text} requests a second"
    table = Table(title, columns, list(map(row, record["candidates"])))
    choice = ", ".join(f"{name} {best[name]}" for name in _TUNED)
    document = _document(record, "Scheduler", choice, table)
    if objectives:
        limits = ", ".join(f"{name} {limit:g} ms" for name, limit in objectives.items())
        document.facts["Objectives"] = f"{limits}, for {record['attainment']:.0%} of requests"
    if best["max_request_rate"]:
        rates = [
            number(one["max_request_rate"]).text.replace("–", "none") for one in (best, present)
        ]
        document.conclusion += (
            " The highest rate that meets the objectives is an estimated {} requests a second, "
            "and {} with your present options.".format(*rates)
        )
    points = [
        Series(
            policy,
            [one["output_throughput"] for one in own],
            [one["p99_e2el_ms"] / 1000 for one in own],
        )
        for policy in dict.fromkeys(one["scheduling_policy"] for one in record["candidates"])
        if (own := [one for one in record["candidates"] if one["scheduling_policy"] == policy])
    ]
    document.charts.append(Chart("dots", "Estimates", "output tok/s", "p99 latency, s", points))
    return document


def _same(one: Record, other: Record) -> bool:
    return all(one[name] == other[name] for name in _TUNED)


def cache_view(record: Record) -> Document:
    points, unbounded = record["sizes"], record["unbounded"]
    policies = list(points[0]["hit_rates"])
    rows: list[list[Cell]] = [
        [size(one["bytes"]), count(one["tokens"]), *(share(one["hit_rates"][p]) for p in policies)]
        for one in points
    ]
    rows.append(
        ["unbounded", count(unbounded["tokens"]), *[share(unbounded["hit_rate"])] * len(policies)]
    )
    table = Table("Prompt tokens that are hits", ["cache", "tokens", *policies], rows)
    choice = f"eviction policy {record['recommended']['eviction_policy']}"
    document = _document(record, "Prefix cache", choice, table)
    document.facts["Replay"] = f"one request at a time, in blocks of {record['block_size']} tokens"
    gibibytes = [one["bytes"] / 2**30 for one in points]
    series = [Series(p, gibibytes, [100 * one["hit_rates"][p] for one in points]) for p in policies]
    series.append(Series("unbounded", gibibytes, [100 * unbounded["hit_rate"]] * len(points)))
    document.charts.append(Chart("lines", "Hit rate", "cache, GiB", "% of prompt tokens", series))
    return document


def _document(record: Record, title: str, choice: str, table: Table) -> Document:
    workload = record["workload"]
    facts = {
        "Model": record["model_id"],
        "Workload": "{requests:,} requests, {input_tokens:,} tokens in, {output_tokens:,} out, "
        "from {source} ({format})".format(**workload),
    }
    notes = [*workload["notes"], *record["notes"]]
    for what in ("scaled", "clipped"):
        if changed := workload[f"{what}_requests"]:
            notes.append(f"{what.capitalize()} {changed:,} of {workload['requests']:,} requests.")
    tables = [_histogram(workload["histogram"]), table]
    if "cost_model" in record:
        rate = workload["request_rate"] and f"{workload['request_rate']:g} a second"
        facts["Arrivals"] = rate or (
            "the trace's own" if workload["trace_times"] else "all at once"
        )
        if record.get("request_rate"):
            del facts["Arrivals"]
        facts["KV pool"] = format_size(record["kv_cache_bytes"])
        facts["Cost model"] = _costs(record["cost_model"])
        if record["measured"]:
            tables.append(_measured(record["measured"], record["judged_by"]))
        else:
            notes.append("Times are estimates: nothing was run on the real engine.")
    bars = [
        Series(str(row[0]), [], [one["count"]])
        for row, one in zip(tables[0].rows, workload["histogram"], strict=True)
    ]
    return Document(
        title,
        facts,
        tables,
        [Chart("bars", "Lengths", "requests", "prompt and output tokens", bars)],
        notes,
        list(record["warnings"]),
        f"Recommended: {choice}. {record['recommended']['reason']}",
    )


def _costs(costs: Record) -> str:
    if costs["hardware"] is None:
        return "assumed for a small CPU; run once without --no-measure to fit one"
    machine = costs["hardware"]["gpu"] or costs["hardware"]["cpu"]
    return f"{costs['source']}, of the {costs['setting']} on {machine}"


def _histogram(bins: list[Record]) -> Table:
    most = max(one["count"] for one in bins)
    rows: list[list[Cell]] = [
        [
            f"{one['low']:,}" + f"–{one['high']:,}" * (one["high"] > one["low"]),
            count(one["count"]),
            "█" * round(_BAR_WIDTH * one["count"] / most) or "▏" * bool(one["count"]),
        ]
        for one in bins
    ]
    return Table("Lengths, of prompt and output together", ["tokens", "requests", ""], rows)


def _measured(measured: Record, judged_by: str) -> Table:
    def against(row: Record) -> str:
        ratio = row["against_fastest"]
        if ratio["low"] == ratio["high"] == 1:
            return "fastest"
        interval = f"{ratio['low'] - 1:+.1%} to {ratio['high'] - 1:+.1%}"
        return f"{'slower' if row['behind'] else 'within noise'} ({interval})"

    sides = ("predicted", "measured")
    rows: list[list[Cell]] = [
        [
            ", ".join(map(str, row["options"].values())),
            *(number(row[side]["output_throughput"]) for side in sides),
            change(row["error"]),
            *(number(row[side]["p99_e2el_ms"] / 1000) for side in sides),
            against(row),
        ]
        for row in measured["finalists"]
    ]
    columns = ["", "predicted tok/s", "measured", "error", "predicted p99 s", "measured "]
    columns.append("by throughput" if judged_by == "output_throughput" else "by mean latency")
    runs = f"{measured['repeats']} runs each of {measured['requests']:,} request(s)"
    return Table(f"Measured: {runs}, on the {measured['setting']}", columns, rows)


def cost_model_view(record: Record) -> Document:
    facts = {"Model": record["model_id"], "Engine": record["setting"]}
    curves = {name: dict(map(tuple, record[name])) for name in ("decode", "prefill", "head")}
    steps: list[list[Cell]] = [
        [
            count(rows),
            *(number(1000 * one[rows] if rows in one else None) for one in curves.values()),
        ]
        for rows in sorted(set().union(*curves.values()))
    ]
    attention: list[list[Cell]] = [
        [block_size, *(number(1e9 * rate) for rate in rates)]
        for block_size, rates in record["attention"].items()
    ]
    columns = ["block size", "decoding alone", "in a batch", "in a prompt"]
    tables = [
        Table("Milliseconds, less attention", ["tokens", *curves], steps),
        Table("Attention: nanoseconds for a query and a key", columns, attention),
    ]
    return Document("Cost model", facts, tables)
