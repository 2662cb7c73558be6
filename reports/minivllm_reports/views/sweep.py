"""bench sweep."""

from __future__ import annotations

from minivllm.records import Record
from minivllm_reports.document import Cell, Chart, Document, Series, Table, count, number, share
from minivllm_reports.views import workload
from minivllm_reports.views.common import engine_facts, titled


def view(record: Record) -> Document:
    points = [point for point in record["points"] if point["run"]["repeats"]]
    runs = [point["run"] for point in points]
    described = [
        engine_facts(run) | {"Workload": workload.summary(run["workload"])} for run in runs
    ]
    facts = {
        key: value
        for key, value in (described[0] if runs else {}).items()
        if all(one[key] == value for one in described)
    }
    if runs and "Engine" not in facts:
        facts["Engines"] = "; ".join(dict.fromkeys(one["Engine"] for one in described))

    columns = {
        "TTFT p50 (ms)": "median_ttft_ms",
        "TPOT p50 (ms)": "median_tpot_ms",
        "E2E p99 (ms)": "p99_e2el_ms",
    }
    if any(run["objectives_ms"] for run in runs):
        columns["goodput (req/s)"] = "request_goodput"
    rows: list[list[Cell]] = []
    for point, run in zip(points, runs, strict=True):
        speeds = [repeat["metrics"]["output_throughput"] for repeat in run["repeats"]]
        spread = (
            (max(speeds) - min(speeds)) / max(speeds) if len(speeds) > 1 and max(speeds) else None
        )
        figures = [count(len(speeds)), number(run["output_throughput"]), share(spread)]
        values = ", ".join(map(str, point["values"].values())) or point["name"]
        rows.append([values, *figures, *(number(run[key]) for key in columns.values())])

    warnings = [
        f"{point['name']}: {point['error']}" for point in record["points"] if point["error"]
    ]
    warnings += [f"{point['name']}: {one}" for point in points for one in point["run"]["warnings"]]
    if not record["complete"]:
        warnings.append("The sweep is not complete. The same command resumes it.")
    return Document(
        titled("Sweep", record),
        facts,
        [
            Table(
                "Points",
                [", ".join(record["varied"]), "runs", "output tok/s", "range", *columns],
                rows,
            )
        ],
        [
            Chart(
                "points",
                "Throughput against latency",
                "median end-to-end latency (ms)",
                "output tok/s",
                _curves(points),
            )
        ],
        list(dict.fromkeys(note for run in runs for note in workload.notes(run["workload"]))),
        warnings,
    )


def _curves(points: list[Record]) -> list[Series]:
    """With load among the options, a curve joins the points that differ only in load."""
    curves: dict[str, list[Record]] = {}
    for point in points:
        values = point["values"]
        load = next(
            (key for key in ("request_rate", "max_concurrency", "num_prompts") if key in values),
            None,
        )
        name = ", ".join(f"{key}={value}" for key, value in values.items() if key != load)
        if point["run"]["completed"]:
            curves.setdefault(name or (f"by {load}" if load else point["name"]), []).append(
                point["run"]
            )
    return [
        Series(
            name,
            [run["median_e2el_ms"] for run in runs],
            [run["output_throughput"] for run in runs],
        )
        for name, runs in curves.items()
    ]
