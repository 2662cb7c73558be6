"""bench compare and bench ab."""

from minivllm.records.record import Record
from minivllm_reports.document import Cell, Chart, Document, Series, Table, change, number, size
from minivllm_reports.views import workload

_MINOR = ("median_", "mean_itl", "p99_tpot", "mean_e2el")  # In the record, and shown only if gated.


def view(record: Record) -> Document:
    facts = {}
    for key in "ab":
        side = record[key]
        about = [side["label"], side["setting"], f"{side['samples']} sample(s)"]
        facts[key.upper()] = "; ".join(
            filter(None, [side["name"] != key.upper() and side["name"], *about])
        )
    notes = []
    if "workload" in record:
        facts["Workload"] = workload.summary(record["workload"])
        notes = workload.notes(record["workload"])

    metrics = [
        row for row in record["metrics"] if row["gate"] or not row["name"].startswith(_MINOR)
    ]
    if record["pace_adjusted"]:
        moved = max((row["machine_change"] for row in record["metrics"]), key=abs)
        notes.append(f"Figures allow for the machine's own speed, up to {moved:+.0%} in B.")
    level = f"{record['confidence']:.0%}"
    columns = ["metric", "A", "B", "change", "from", "to", "verdict"]
    bars = [
        Series(
            row["name"],
            [],
            [100 * row[key] for key in ("change", "low", "high") if row[key] is not None],
        )
        for row in metrics
        if row["change"] is not None
    ]
    warnings = list(record["warnings"])
    for what, differences in record["differences"].items():
        if differences:
            listed = "; ".join(f"{key} {a} → {b}" for key, (a, b) in differences.items())
            (notes if what in ("options", "versions") else warnings).append(
                f"Different {what}: {listed}."
            )
    return Document(
        "A against B, in turns" if record["kind"] == "bench.ab" else "A against B",
        facts,
        [
            Table(
                f"Change from A to B, with its {level} interval (* is gated)",
                columns,
                [_row(row) for row in metrics],
            )
        ],
        [Chart("bars", f"Change from A to B, with its {level} interval", "%", "", bars)],
        notes,
        warnings,
        _conclusion(record),
    )


def _row(row: Record) -> list[Cell]:
    write = size if row["name"].endswith("_bytes") else number
    name = row["name"].replace("total_token", "total").removesuffix("_bytes") + " *" * bool(
        row["gate"]
    )
    changes = (change(row[key]) for key in ("change", "low", "high"))
    return [name, write(row["a"]), write(row["b"]), *changes, row["verdict"]]


def _conclusion(record: Record) -> str:
    outcome, limit = record["outcome"], f"{100 * record['max_regression']:g}%"
    names = ", ".join(row["name"] for row in record["metrics"] if row["gate"] == outcome)
    if outcome == "refused":
        return f"Refused. {record['refusal']}"
    if record["b"]["failed"]:
        return f"Failed: {record['b']['failed']} request(s) failed in B."
    if outcome == "failed":
        return f"Failed: a regression of more than {limit} in {names}."
    if outcome == "undecided":
        return f"Undecided: the samples neither show nor rule out {limit} in {names}. Add repeats."
    return f"Passed: no gated metric is worse by more than {limit}."
