"""The reports of `bench compare` and `bench ab`."""

from minivllm.records.schemas.bench import (
    AbRecord,
    Cause,
    ComparedSide,
    CompareRecord,
    MetricChange,
)
from minivllm_reports.document import Chart, Detail, Document, Mark, Quantity, Row, Series, Table
from minivllm_reports.quantities import change, counted, number, size
from minivllm_reports.views import sessions, workload
from minivllm_reports.views.common import code_name

Comparison = CompareRecord | AbRecord

NUM_CAUSES_SHOWN = 4
NUM_CAUSES_PLOTTED = 8
# Metrics whose names start so are in the record, and are shown only if they are gated.
_MINOR_METRICS = ("median_", "mean_itl", "p99_tpot", "mean_e2el")
_NAMES = {
    "output_throughput": ("output throughput", "tok/s"),
    "total_token_throughput": ("total throughput", "tok/s"),
    "request_throughput": ("request throughput", "req/s"),
    "request_goodput": ("goodput", "req/s"),
    "avg_latency": ("batch latency", "s"),
    "cold_start_ms": ("cold start", "ms"),
    "warm_start_ms": ("warm start", "ms"),
    "duration": ("run time", "s"),
    "peak_memory_bytes": ("peak memory", ""),
    "peak_gpu_memory_bytes": ("peak GPU memory", ""),
}


def view(record: Comparison) -> Document:
    gated = [metric for metric in record["metrics"] if metric["gate"]]
    others = [
        metric
        for metric in record["metrics"]
        if not (metric["gate"] or metric["name"].startswith(_MINOR_METRICS))
    ]
    title = f"Change from A to B, with its {record['confidence']:.0%} interval"
    rest = Table.of("Not gated", [_row(metric, record) for metric in others])
    document = Document(
        _title(record),
        facts={"A": _side_fact("A", record["a"]), "B": _side_fact("B", record["b"])},
        tables=[
            Table.of(title, [_row(metric, record) for metric in gated]),
            *_cause_tables(record),
            rest.as_detail() if gated else rest,
        ],
        charts=[_metric_chart(gated or others, record), *_cause_charts(record)],
        warnings=[Detail(text) if "Add repeats" in text else text for text in record["warnings"]],
        conclusion=" ".join(filter(None, [_finding(record), _gate_sentence(record)])),
    )
    document.facts["Engine"] = Detail(_settings(record))
    if record["kind"] == "bench.ab":
        document.facts["Workload"] = workload.summary(record["workload"])
        document.facts["Turns"] = _turns(record)
        document.notes += workload.notes(record["workload"])
        for name, run in zip("AB", record["runs"], strict=True):
            if seconds := run.get("session_seconds"):
                document.facts[f"Session, {name}"] = sessions.session_time(seconds)
        turns = [run.get("by_turn", []) for run in record["runs"]]
        document.tables += sessions.side_by_side(dict(zip("AB", turns, strict=True)))
    elif _has_only_stages(record):
        document.notes.append("To see phases and kernels, use `bench ab`, or compare two profiles.")
    if record["pace_adjusted"]:
        changes = [metric["machine_change"] for metric in record["metrics"]]
        largest = max(changes, key=abs, default=0)
        document.notes.append(
            f"Changes are adjusted for the machine's speed, which differed by up to {largest:+.0%} "
            "when B ran."
        )
    for aspect, differences in record["differences"].items():
        if differences:
            listed = "; ".join(f"{key} {a} → {b}" for key, (a, b) in differences.items())
            # Options and versions are what a user sets out to compare.
            remarks = document.notes if aspect in ("options", "versions") else document.warnings
            remarks.append(f"Different {aspect}: {listed}.")
    return document


def metric_name(key: str) -> str:
    """Such as `TPOT` for `mean_tpot_ms`, and `p99 TTFT` for `p99_ttft_ms`."""
    if key in _NAMES or not key.endswith("_ms"):
        return _NAMES.get(key, (key, ""))[0]
    statistic, _, latency = key.removesuffix("_ms").partition("_")
    latency = "end-to-end time" if latency == "e2el" else latency.upper()
    return latency if statistic == "mean" else f"{statistic} {latency}"


def _has_only_stages(record: CompareRecord) -> bool:
    return any(cause["name"] in ("prefill", "decode") for cause in record.get("causes", []))


def _title(record: Comparison) -> str:
    a, b = (code_name(side.get("git")) for side in (record["a"], record["b"]))
    return f"{b} (B) against {a} (A)" if a and b and a != b else "B against A"


def _side_fact(letter: str, side: ComparedSide) -> str:
    file = None if side["name"] == letter else side["name"]
    details = [code_name(side.get("git")), file, side["label"], counted(side["samples"], "run")]
    return "; ".join(filter(None, details))


def _settings(record: Comparison) -> str:
    settings = (record[side]["setting"] or "not recorded" for side in ("a", "b"))
    return " → ".join(dict.fromkeys(settings))


def _turns(record: AbRecord) -> str:
    text = f"by the {record.get('turns', 'run')}"
    if "starts" in record and "seconds" in record:
        text += f", over {counted(record['starts'], 'start')} and {record['seconds']:.0f} s"
    return f"{text}, since {reason}" if (reason := record.get("turns_reason")) else text


def _value(key: str, value: float) -> Quantity:
    if key.endswith("_bytes"):
        return size(value)
    unit = "ms" if key.endswith("_ms") else _NAMES.get(key, ("", ""))[1]
    return Quantity(value, f"{number(value).text} {unit}".strip())


def _row(metric: MetricChange, record: Comparison) -> Row:
    """Where a change is adjusted, A and B are as they were measured, and so is a second change."""
    key = metric["name"]
    shows_raw = record["pace_adjusted"] and "raw_change" in metric
    row: Row = {
        "metric": metric_name(key),
        "A": _value(key, metric.get("raw_a", metric["a"]) if shows_raw else metric["a"]),
        "B": _value(key, metric.get("raw_b", metric["b"]) if shows_raw else metric["b"]),
    }
    if shows_raw:
        row["raw"] = change(metric["raw_change"])
    return row | {
        "adjusted" if shows_raw else "change": change(metric["change"]),
        "low": change(metric["low"]),
        "high": change(metric["high"]),
        "verdict": metric["verdict"],
    }


def _points(value: float | None) -> Quantity:
    return Quantity(None, "–") if value is None else Quantity(100 * value, f"{100 * value:+.1f}")


def _cause_tables(record: Comparison) -> list[Table]:
    if not (explained := record.get("explained")):
        return []

    def table(title: str, causes: list[Cause]) -> Table:
        rows: list[Row] = [
            {
                "part": cause["name"],
                "points": _points(cause["change"]),
                "low": _points(cause.get("low")),
                "high": _points(cause.get("high")),
            }
            for cause in causes
        ]
        return Table.of(title, rows)

    causes = record.get("causes", [])
    shown, rest = causes[:NUM_CAUSES_SHOWN], causes[NUM_CAUSES_SHOWN:]
    if rest:
        shown.append({"name": f"{len(rest)} more", "change": sum(one["change"] for one in rest)})
    title = f"Where the {explained['change']:+.1%} in {metric_name(explained['name'])} comes from"
    main = table(title, shown)
    by_stage = record.get("causes_by_stage", [])
    return [
        main.as_detail() if _is_unchanged(record) else main,
        table("The other parts", rest).as_detail(),
        table("By stage", [] if by_stage == causes else by_stage).as_detail(),
        table("By phase", record.get("causes_by_phase", [])).as_detail(),
    ]


def _interval_series(name: str, item: MetricChange | Cause, sign: int = 1) -> Series:
    values = (item["change"], item.get("low"), item.get("high"))
    return Series(name, x=[], y=[100 * sign * value for value in values if value is not None])


def _metric_chart(metrics: list[MetricChange], record: Comparison) -> Chart:
    series = [
        _interval_series(metric_name(metric["name"]), metric, _worse_sign(metric["name"]))
        for metric in metrics
        if metric["change"] is not None
    ]
    limit = Mark("x", 100 * record["max_regression"], f"limit, {_limit(record)}")
    title = f"Regression of B, with its {record['confidence']:.0%} interval"
    return Chart(
        "intervals", title, "← better      regression (%)      worse →", "", series, [limit]
    )


def _cause_charts(record: Comparison) -> list[Chart]:
    if not (explained := record.get("explained")):
        return []
    causes = record.get("causes", [])[:NUM_CAUSES_PLOTTED]
    series = [_interval_series(cause["name"], cause) for cause in causes]
    title = f"Causes of the change in {metric_name(explained['name'])}"
    return [Chart("bars", title, "← better      percentage points      worse →", "", series)]


def _worse_sign(key: str) -> int:
    return -1 if key.endswith(("throughput", "goodput")) else 1


def _limit(record: Comparison) -> str:
    return f"{100 * record['max_regression']:g}%"


def _headline(record: Comparison) -> MetricChange | None:
    named = (metric for metric in record["metrics"] if metric["name"] == record.get("headline"))
    return next(named, None)


def _is_unchanged(record: Comparison) -> bool:
    """Whether the headline's interval holds zero, so that its causes may be only noise."""
    metric = _headline(record)
    if not metric or metric["low"] is None or metric["high"] is None:
        return False
    return metric["low"] <= 0 <= metric["high"]


def _finding(record: Comparison) -> str | None:
    """Such as "TPOT rose 6.1% (5.2–7.0); attention in decode accounts for 5.8 points."."""
    metric = _headline(record)
    if not metric or metric["change"] is None or record["b"]["failed"]:
        return None
    name = metric_name(metric["name"])
    name = name[0].upper() + name[1:] if not name.startswith("p99") else name
    value, low, high = metric["change"], metric["low"], metric["high"]
    if _is_unchanged(record):
        ends = f"{change(low).text} to {change(high).text}"
        return f"{name} moved {value:+.1%} ({ends}), which is within the noise."
    finding = f"{name} {'fell' if value < 0 else 'rose'} {abs(value):.1%}"
    if low is None or high is None:
        finding += " (no interval)"
    else:
        finding += " ({:.1f}–{:.1f})".format(*sorted((100 * abs(low), 100 * abs(high))))
    explained = record.get("explained")
    if not explained or metric["name"].endswith("_bytes"):
        return f"{finding}."
    causes = [
        cause for cause in record.get("causes", []) if cause["change"] * explained["change"] > 0
    ]
    if not causes:
        return f"{finding}."
    share = f"{causes[0]['name']} accounts for {100 * abs(causes[0]['change']):.1f} points"
    if explained["name"] != metric["name"]:
        share += f" of the {explained['change']:+.1%} in {metric_name(explained['name'])}"
    return f"{finding}; {share}."


def _gate_sentence(record: Comparison) -> str:
    outcome = record["outcome"]
    limit = _limit(record)
    keys = [metric["name"] for metric in record["metrics"] if metric["gate"] == outcome]
    names = ", ".join(map(metric_name, keys))
    if outcome == "refused":
        return f"Refused. {record['refusal']}"
    if record["b"]["failed"]:
        return f"Failed: {record['b']['failed']} request(s) failed in B."
    if outcome == "failed":
        return f"Failed: a regression of more than {limit} in {names}."
    if outcome == "undecided":
        return (
            f"Undecided: cannot tell if the limit of {limit} holds for {names}. {_advice(record)}"
        )
    return f"Passed: no gated metric is worse by more than {limit}."


def _advice(record: Comparison) -> str:
    if record["kind"] == "bench.compare":
        return "Use `bench ab`, or give each side a folder of runs."
    if record.get("stopped_by") == "time":
        return "Raise --max-seconds, or shorten the workload."
    return "Add repeats."
