"""bench sweep."""

from minivllm.records.record import Record
from minivllm_reports.document import Cell, Chart, Document, Series, Table, count, number, share
from minivllm_reports.views import workload
from minivllm_reports.views.common import engine_facts, titled

_LOADS = ("request_rate", "max_concurrency", "num_prompts")


def view(record: Record) -> Document:
    points = [point for point in record["points"] if point["run"]["repeats"]]
    runs = [point["run"] for point in points]
    # Under a limit on concurrency, time from arrival mostly measures the wait for a place.
    limited = any(run["max_concurrency"] for run in runs)
    latency = (
        ("median_service_ms", "once admitted") if limited else ("median_e2el_ms", "end to end")
    )
    warnings = [f"{one['name']}: {one['error']}" for one in record["points"] if one["error"]]
    if not record["complete"] and not warnings:
        warnings.append("The sweep is not complete. The same command resumes it.")
    warnings += [f"{point['name']}: {one}" for point in points for one in point["run"]["warnings"]]
    x_label = f"median latency, {latency[1]} (ms)"
    return Document(
        titled("Sweep", record),
        _facts(runs),
        [_table(record["varied"], points, latency)],
        [
            Chart(
                "points",
                "Throughput against latency",
                x_label,
                "output tok/s",
                _curves(points, latency[0]),
            )
        ],
        list(dict.fromkeys(note for run in runs for note in workload.notes(run["workload"]))),
        warnings,
    )


def _facts(runs: list[Record]) -> dict[str, str]:
    described = [
        engine_facts(run) | {"Workload": workload.summary(run["workload"])} for run in runs
    ]
    return {
        key: value + " (first point)" * any(one[key] != value for one in described)
        for key, value in (described[0] if runs else {}).items()
    }


def _table(varied: list[str], points: list[Record], latency: tuple[str, str]) -> Table:
    columns = {"TTFT": "median_ttft_ms", "TPOT": "median_tpot_ms", latency[1]: latency[0]}
    if any(point["run"]["objectives_ms"] for point in points):
        columns["goodput (req/s)"] = "request_goodput"
    rows: list[list[Cell]] = []
    for point in points:
        run = point["run"]
        speeds = [repeat["metrics"]["output_throughput"] for repeat in run["repeats"]]
        spread = 1 - min(speeds) / max(speeds) if len(speeds) > 1 and max(speeds) else None
        figures = [count(len(speeds)), number(run["output_throughput"]), share(spread)]
        values = ", ".join(map(str, point["values"].values())) or point["name"]
        rows.append([values, *figures, *(number(run[key]) for key in columns.values())])
    names = [", ".join(varied), "runs", "output tok/s", "range", *columns]
    return Table("Points, with median latencies in ms", names, rows)


def _curves(points: list[Record], latency: str) -> list[Series]:
    """With load among the options, a curve joins the points that differ only in load."""
    load = next((key for key in _LOADS if points and key in points[0]["values"]), None)
    curves: dict[str, list[Record]] = {}
    for point in points:
        others = [f"{key}={value}" for key, value in point["values"].items() if key != load]
        name = ", ".join([*others, *([f"by {load}"] if load else [])]) or point["name"]
        if point["run"]["completed"]:
            curves.setdefault(name, []).append(point)
    return [
        Series(
            name,
            [point["run"][latency] for point in own],
            [point["run"]["output_throughput"] for point in own],
            [str(point["values"][load]) for point in own if load],
        )
        for name, own in curves.items()
    ]
