"""The reports of `bench compare` and `bench ab`."""

from minivllm.records.schemas.bench import AbRecord, ComparedSide, CompareRecord, MetricChange
from minivllm_reports.document import Chart, Document, Row, Series, Table
from minivllm_reports.quantities import change, number, size
from minivllm_reports.views import workload

# Metrics whose names start so are in the record, and are shown only if they are gated.
_MINOR_METRICS = ("median_", "mean_itl", "p99_tpot", "mean_e2el")


def view(record: CompareRecord | AbRecord) -> Document:
    metrics = [
        metric
        for metric in record["metrics"]
        if metric["gate"] or not metric["name"].startswith(_MINOR_METRICS)
    ]
    title = f"Change from A to B, with its {record['confidence']:.0%} interval"
    caption = "Only the gated metrics decide whether B passes."
    bars = [_bar(metric) for metric in metrics if metric["change"] is not None]
    document = Document(
        "A against B",
        facts={"A": _side_fact("A", record["a"]), "B": _side_fact("B", record["b"])},
        tables=[Table.of(f"{title} (* is gated)", [_row(metric) for metric in metrics], caption)],
        charts=[Chart("bars", title, "change (%)", "", bars)],
        warnings=list(record["warnings"]),
        conclusion=_conclusion(record),
    )
    if record["kind"] == "bench.ab":
        document.title += ", in alternating runs"
        document.facts["Workload"] = workload.summary(record["workload"])
        document.notes += workload.notes(record["workload"])
    if record["pace_adjusted"]:
        changes = [metric["machine_change"] for metric in record["metrics"]]
        largest = max(changes, key=abs, default=0)
        document.notes.append(
            f"Figures are adjusted for the machine's speed, which differed by up to {largest:+.0%} "
            "when B ran."
        )
    for aspect, differences in record["differences"].items():
        if differences:
            listed = "; ".join(f"{key} {a} → {b}" for key, (a, b) in differences.items())
            # Options and versions are what a user sets out to compare.
            remarks = document.notes if aspect in ("options", "versions") else document.warnings
            remarks.append(f"Different {aspect}: {listed}.")
    return document


def _side_fact(letter: str, side: ComparedSide) -> str:
    file = None if side["name"] == letter else side["name"]
    details = [file, side["label"], side["setting"], f"{side['samples']} sample(s)"]
    return "; ".join(filter(None, details))


def _row(metric: MetricChange) -> Row:
    write = size if metric["name"].endswith("_bytes") else number
    name = metric["name"].replace("total_token", "total").removesuffix("_bytes")
    return {
        "metric": f"{name} *" if metric["gate"] else name,
        "A": write(metric["a"]),
        "B": write(metric["b"]),
        "change": change(metric["change"]),
        "low": change(metric["low"]),
        "high": change(metric["high"]),
        "verdict": metric["verdict"],
    }


def _bar(metric: MetricChange) -> Series:
    changes = (metric["change"], metric["low"], metric["high"])
    return Series(metric["name"], x=[], y=[100 * value for value in changes if value is not None])


def _conclusion(record: CompareRecord | AbRecord) -> str:
    outcome = record["outcome"]
    limit = f"{100 * record['max_regression']:g}%"
    names = ", ".join(metric["name"] for metric in record["metrics"] if metric["gate"] == outcome)
    if outcome == "refused":
        return f"Refused. {record['refusal']}"
    if record["b"]["failed"]:
        return f"Failed: {record['b']['failed']} request(s) failed in B."
    if outcome == "failed":
        return f"Failed: a regression of more than {limit} in {names}."
    if outcome == "undecided":
        return (
            f"Undecided: the samples neither show nor rule out a regression of {limit} "
            f"in {names}. Add repeats."
        )
    return f"Passed: no gated metric is worse by more than {limit}."
