"""The report of `bench sweep`."""

from collections import defaultdict
from typing import Literal

from minivllm.records.schemas.bench import EngineResult, SweepPoint, SweepRecord, was_measured
from minivllm_reports.document import Chart, Detail, Document, Row, Series, Table
from minivllm_reports.quantities import count, counted, number, percent
from minivllm_reports.views import workload
from minivllm_reports.views.common import code_facts, engine_facts, fold_noise, titled

Measured = list[tuple[SweepPoint, EngineResult]]
Latency = Literal["median_e2el_ms", "median_service_ms"]

_MAX_POINTS_SHOWN = 8
_LOAD_OPTIONS = ("request_rate", "max_concurrency", "num_prompts")
_LATENCY_NAMES = {"median_e2el_ms": "end to end", "median_service_ms": "once admitted"}


def view(record: SweepRecord) -> Document:
    measured: Measured = []
    for point in record["points"]:
        run = point["run"]
        if was_measured(run):
            measured.append((point, run))
    runs = [run for _, run in measured]
    # Under --max-concurrency, the time from arrival mostly measures the wait to be admitted.
    limited = any(run["max_concurrency"] for run in runs)
    latency: Latency = "median_service_ms" if limited else "median_e2el_ms"

    warnings = [
        f"{point['name']}: {point['error']}" for point in record["points"] if point["error"]
    ]
    if not record["complete"] and not warnings:
        warnings.append("The sweep is not complete. The same command resumes it.")
    for point, run in measured:
        warnings += [f"{point['name']}: {warning}" for warning in run["warnings"]]
    notes = [note for run in runs for note in workload.notes(run["workload"])]
    x_label = f"median latency, {_LATENCY_NAMES[latency]} (ms)"
    curves = _curves(measured, latency)
    chart = Chart("points", "Throughput against latency", x_label, "output tok/s", curves)
    ranked = sorted(measured, key=lambda pair: -pair[1]["output_throughput"])
    tables = [_table("Points", record["varied"], measured, latency)]
    if len(measured) > _MAX_POINTS_SHOWN:
        title = f"The fastest {_MAX_POINTS_SHOWN} points"
        fastest = _table(title, record["varied"], ranked[:_MAX_POINTS_SHOWN], latency)
        tables = [fastest, tables[0].as_detail()]
    return Document(
        titled("Sweep", record["label"]),
        _facts(runs) | code_facts(record),
        tables=tables,
        charts=[chart.as_detail()],
        notes=list(dict.fromkeys(notes)),
        warnings=fold_noise(warnings),
        conclusion=_conclusion(ranked),
    )


def _conclusion(ranked: Measured) -> str:
    if not ranked:
        return "No point was measured."
    (best, run), *others = ranked
    sentence = (
        f"Of {counted(len(ranked), 'point')}, {best['name']} has the highest throughput, "
        f"{number(run['output_throughput']).text} output tok/s"
    )
    if others and min(_speeds(run)) <= max(_speeds(others[0][1])):
        return f"{sentence}, but its runs overlap those of {others[0][0]['name']}."
    return f"{sentence}."


def _speeds(run: EngineResult) -> list[float]:
    return [repeat["metrics"]["output_throughput"] for repeat in run["repeats"]]


def _facts(runs: list[EngineResult]) -> dict[str, str]:
    """The first point's facts, marked where other points differ."""
    if not runs:
        return {}
    first, *others = (
        engine_facts(run) | {"Workload": workload.summary(run["workload"])} for run in runs
    )
    for name, value in first.items():
        if any(facts.get(name) != value for facts in others):
            marked = f"{value} (first point)"
            first[name] = Detail(marked) if isinstance(value, Detail) else marked
    return first


def _table(title: str, varied: list[str], measured: Measured, latency: Latency) -> Table:
    rows = []
    for point, run in measured:
        speeds = _speeds(run)
        spread = 1 - min(speeds) / max(speeds) if len(speeds) > 1 and max(speeds) else None
        row: Row = {
            ", ".join(varied): ", ".join(map(str, point["values"].values())) or point["name"],
            "runs": count(len(speeds)),
            "output tok/s": number(run["output_throughput"]),
            "range": percent(spread),
            "TTFT (ms)": number(run["median_ttft_ms"]),
            "TPOT (ms)": number(run["median_tpot_ms"]),
            f"{_LATENCY_NAMES[latency]} (ms)": number(run[latency]),
        }
        if run["objectives_ms"]:
            row["goodput (req/s)"] = number(run["request_goodput"])
        rows.append(row)
    caption = (
        "Times are medians: TTFT to the first token, and TPOT per later token. "
        "The range is how far the slowest run's throughput is below the fastest's."
    )
    return Table.of(title, rows, caption)


def _curves(measured: Measured, latency: Latency) -> list[Series]:
    """If the load is varied, a curve joins the points that differ only in load."""
    varied = measured[0][0]["values"] if measured else {}
    load = next((option for option in _LOAD_OPTIONS if option in varied), None)
    curves = defaultdict(list)
    for point, run in measured:
        settings = [f"{name}={value}" for name, value in point["values"].items() if name != load]
        label = ""
        if load:
            settings.append(f"by {load}")
            label = str(point["values"].get(load))
        if run[latency] is not None:
            name = ", ".join(settings) or point["name"]
            curves[name].append((run[latency], run["output_throughput"], label))
    return [Series(name, *zip(*points, strict=True)) for name, points in curves.items()]
