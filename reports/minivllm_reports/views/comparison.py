"""The reports of `bench compare` and `bench ab`."""

from minivllm.records.metrics import metric_name, worse_sign
from minivllm.records.schemas.bench import (
    AbRecord,
    Cause,
    ComparedSide,
    CompareRecord,
    MetricChange,
)
from minivllm_reports.document import Chart, Detail, Document, Mark, Quantity, Row, Series, Table
from minivllm_reports.quantities import change, counted, metric_value
from minivllm_reports.views import sessions, workload
from minivllm_reports.views.common import code_name, list_differences

Comparison = CompareRecord | AbRecord

NUM_CAUSES_SHOWN = 3
NUM_CAUSES_PLOTTED = 8
# Metrics whose names start so are in the record, and are shown only if they are gated.
_MINOR_METRICS = ("median_", "mean_itl", "p99_tpot", "mean_e2el")


def view(record: Comparison) -> Document:
    gated = [metric for metric in record["metrics"] if metric["gate"]]
    listed = [
        metric
        for metric in record["metrics"]
        if metric["gate"] or not metric["name"].startswith(_MINOR_METRICS)
    ]
    title = f"Change from A to B, with its {record['confidence']:.0%} interval"
    rest = Table.of("All metrics", [_verdict_row(metric, record) for metric in listed])
    document = Document(
        _title(record),
        facts={"A": _side_fact("A", record["a"]), "B": _side_fact("B", record["b"])},
        tables=[
            Table.of(title, [_row(metric, record) for metric in _distinct(gated)]),
            *_cause_tables(record),
            rest.as_detail() if gated else rest,
        ],
        charts=[_metric_chart(_distinct(gated or listed), record), *_cause_charts(record)],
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
    for aspect, sentence in list_differences(record["differences"]).items():
        # Options and versions are what a user sets out to compare.
        remarks = document.notes if aspect in ("options", "versions") else document.warnings
        remarks.append(sentence)
    return document


def _distinct(metrics: list[MetricChange]) -> list[MetricChange]:
    """On one workload, total throughput changes exactly as output throughput does."""
    has_output = any(metric["name"] == "output_throughput" for metric in metrics)
    return [one for one in metrics if not (has_output and one["name"] == "total_token_throughput")]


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


def _row(metric: MetricChange, record: Comparison) -> Row:
    """Where a change is adjusted, A and B are as they were measured, and so is a second change."""
    key = metric["name"]
    shows_raw = record["pace_adjusted"] and "raw_change" in metric
    row: Row = {
        "metric": metric_name(key),
        "adjusted" if shows_raw else "change": change(metric["change"]),
        "low": change(metric["low"]),
        "high": change(metric["high"]),
    }
    if shows_raw:
        row["raw"] = change(metric["raw_change"])
    a, b = metric["a"], metric["b"]
    if shows_raw:
        a, b = metric.get("raw_a", a), metric.get("raw_b", b)
    return row | {"A": metric_value(key, a), "B": metric_value(key, b)}


def _verdict_row(metric: MetricChange, record: Comparison) -> Row:
    row = _row(metric, record) | {"verdict": metric["verdict"], "gate": metric["gate"] or ""}
    if record["kind"] == "bench.ab" and "raw_change" in metric:
        row["unweighted"] = change(metric["raw_change"])
    return row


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
        _interval_series(metric_name(metric["name"]), metric, worse_sign(metric["name"]))
        for metric in metrics
        if metric["change"] is not None
    ]
    limit = Mark("x", 100 * record["max_regression"], f"limit, {_limit(record)}")
    title = f"Regression of B, with its {record['confidence']:.0%} interval"
    return Chart("intervals", title, "regression (%): right is worse", "", series, [limit])


def _cause_charts(record: Comparison) -> list[Chart]:
    if not (explained := record.get("explained")):
        return []
    causes = record.get("causes", [])[:NUM_CAUSES_PLOTTED]
    series = [_interval_series(cause["name"], cause) for cause in causes]
    title = f"Causes of the change in {metric_name(explained['name'])}"
    return [Chart("bars", title, "points of change: right is worse", "", series)]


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
    if low is None or high is None:
        finding = f"{name} moved {value:+.1%}, with no interval to tell that from noise"
    else:
        smallest, largest = sorted((100 * abs(low), 100 * abs(high)))
        verb = "fell" if value < 0 else "rose"
        finding = f"{name} {verb} {abs(value):.1%} ({smallest:.1f}–{largest:.1f})"
    explained = record.get("explained")
    if not explained or metric["name"].endswith("_bytes"):
        return f"{finding}."
    causes = [
        cause for cause in record.get("causes", []) if cause["change"] * explained["change"] > 0
    ]
    # A part that is far larger than the whole is cancelled by others, and explains nothing.
    if not causes or abs(causes[0]["change"]) > 2 * abs(explained["change"]):
        return f"{finding}."
    first = causes[0]
    is_unsure = (first.get("low") or 0) < 0 < (first.get("high") or 0)
    accounts = "may account" if is_unsure else "accounts"
    share = f"{first['name']} {accounts} for {100 * abs(first['change']):.1f} points"
    if explained["name"] != metric["name"]:
        share += f" of the {explained['change']:+.1%} in {metric_name(explained['name'])}"
    return f"{finding}; {share}."


def _gate_sentence(record: Comparison) -> str:
    outcome = record["outcome"]
    limit = _limit(record)
    keys = [
        metric["name"]
        for metric in _distinct([one for one in record["metrics"] if one["gate"] == outcome])
    ]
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
        if any(metric["name"] == "warm_start_ms" for metric in record["metrics"]):
            return "Add repeats."
        return "Use `bench ab`, or give each side a folder of runs."
    if record.get("stopped_by") == "time":
        return "Raise --max-seconds, or shorten the workload."
    return "Add repeats."
