"""The report of `bench sweep`."""

from collections import defaultdict
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from minivllm.records.schemas.bench import EngineResult, SweepPoint, SweepRecord, was_measured
from minivllm_reports.document import (
    Chart,
    Detail,
    Document,
    Highlight,
    Mark,
    Row,
    Series,
    Table,
    frontier,
)
from minivllm_reports.quantities import count, counted, number, percent
from minivllm_reports.views import workload
from minivllm_reports.views.common import code_facts, engine_facts, fold_noise, titled
from minivllm_reports.views.sessions import turn_charts, turn_tables

Measured = list[tuple[SweepPoint, EngineResult]]
Latency = Literal["median_e2el_ms", "median_service_ms"]

_MAX_POINTS_SHOWN = 8
_LOAD_OPTIONS = ("request_rate", "max_concurrency", "num_prompts")
_LATENCY_NAMES = {"median_e2el_ms": "end to end", "median_service_ms": "once admitted"}
_OBJECTIVE_NAMES = {"ttft": "TTFT", "tpot": "TPOT", "e2el": "latency, end to end"}


class _Axis(NamedTuple):
    """A latency to set against throughput."""

    key: str
    name: str
    objective: float | None = None

    def of(self, run: Any) -> float | None:
        value: float | None = run.get(self.key)
        return value

    def place(self, run: EngineResult) -> tuple[float, float] | None:
        value = self.of(run)
        return None if value is None else (value, run["output_throughput"])

    def frontier(self, measured: Measured) -> list[tuple[float, float]]:
        """A point's failed requests count toward no latency, which would flatter it."""
        places = (self.place(run) for _, run in measured if not run["failed"])
        return frontier(filter(None, places), high_y=True)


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
    # An objective is for each request, so it is drawn against the tail, and not the median.
    objectives = runs[0]["objectives_ms"] if runs else {}
    limits = [
        _Axis(f"p90_{name}_ms", f"p90 {_OBJECTIVE_NAMES.get(name, name)}", limit)
        for name, limit in objectives.items()
    ]
    axes = [*limits, _Axis(latency, f"median latency, {_LATENCY_NAMES[latency]}")]
    axes = [axis for axis in axes if axis.frontier(measured)] or axes[-1:]
    ranked = sorted(measured, key=lambda pair: -pair[1]["output_throughput"])
    within = [(point, run) for point, run in ranked if _meets(run, limits)]
    charts = [_chart(measured, axis, within[:1], bool(limits)) for axis in axes]
    best = axes[0].frontier(measured)
    tables = [_table("Points", record["varied"], measured, latency, axes[0], best)]
    if len(measured) > _MAX_POINTS_SHOWN:
        title = f"The fastest {_MAX_POINTS_SHOWN} points"
        shown = ranked[:_MAX_POINTS_SHOWN]
        fastest = _table(title, record["varied"], shown, latency, axes[0], best)
        tables = [fastest, tables[0].as_detail()]
    turns = {point["name"]: run["by_turn"] for point, run in measured if run.get("by_turn")}
    for name, by_turn in turns.items():
        whole = turn_tables(by_turn)[-1]
        tables.append(replace(whole, title=f"By turn: {name}", is_detail=len(turns) > 2))
    charts += turn_charts(turns) if turns else []
    return Document(
        titled("Sweep", record["label"]),
        _facts(runs) | code_facts(record),
        tables=tables,
        charts=[chart.as_detail() for chart in charts],
        notes=list(dict.fromkeys(notes)),
        warnings=fold_noise(warnings),
        conclusion=_conclusion(ranked) + (_verdict(within) if limits else ""),
    )


def _meets(run: EngineResult, limits: list[_Axis]) -> bool:
    return not run["failed"] and all((a.of(run) or 0) <= (a.objective or 0) for a in limits)


def _verdict(within: Measured) -> str:
    if not within:
        return " No point meets the objectives at p90."
    point, run = within[0]
    speed = number(run["output_throughput"]).text
    return f" The fastest that meets the objectives at p90 is {point['name']}, at {speed} tok/s."


def _chart(measured: Measured, axis: _Axis, chosen: Measured, has_objectives: bool) -> Chart:
    label = "fastest within objectives" if has_objectives else "fastest"
    places = filter(None, (axis.place(run) for _, run in chosen))
    curves = _curves(measured, axis)
    marks = []
    if axis.objective is not None:
        marks.append(Mark("x", axis.objective, f"objective, {axis.objective:g} ms"))
    xs = [x for curve in curves for x in curve.x] + [mark.value for mark in marks]
    return Chart(
        "points",
        "Throughput against latency",
        f"{axis.name} (ms)",
        "output tok/s",
        curves,
        marks,
        log_x=bool(xs) and 0 < 20 * min(xs) < max(xs),  # Else most points would be at the edge.
        frontier=axis.frontier(measured),
        highlights=[Highlight(x, y, label) for x, y in places],
    )


def _conclusion(ranked: Measured) -> str:
    if not ranked:
        return "No point was measured."
    (best, run), *others = ranked
    sentence = (
        f"Of {counted(len(ranked), 'point')}, {best['name']} has the highest throughput, "
        f"{number(run['output_throughput']).text} output tok/s"
    )
    if len(run["repeats"]) == 1:
        return f"{sentence}, in its only run."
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


def _table(
    title: str,
    varied: list[str],
    measured: Measured,
    latency: Latency,
    axis: _Axis,
    best: list[tuple[float, float]],
) -> Table:
    rows = []
    for point, run in measured:
        speeds = _speeds(run)
        spread = 1 - min(speeds) / max(speeds) if len(speeds) > 1 and max(speeds) else None
        row: Row = {
            ", ".join(varied): _values(point) + (" *" if axis.place(run) in best else ""),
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
        "The range is how far the slowest run's throughput is below the fastest's. "
        f"* is on the frontier: no point has both more throughput and a lower {axis.name}."
    )
    if latency == "median_service_ms":
        caption += ' "Once admitted" is end to end, less the wait under --max-concurrency.'
    return Table.of(title, rows, caption)


def _values(point: SweepPoint) -> str:
    return ", ".join(map(str, point["values"].values())) or point["name"]


def _curves(measured: Measured, axis: _Axis) -> list[Series]:
    """If the load is varied, a curve joins the points that differ only in load."""
    varied = measured[0][0]["values"] if measured else {}
    load = next((option for option in _LOAD_OPTIONS if option in varied), None)
    curves = defaultdict(list)
    for point, run in measured:
        settings = [f"{name}={value}" for name, value in point["values"].items() if name != load]
        label = _values(point)
        if load:
            settings.append(f"by {load}")
            label = str(point["values"].get(load))
        if place := axis.place(run):
            name = ", ".join(settings) or point["name"]
            curves[name].append((*place, label))
    return [Series(name, *zip(*points, strict=True)) for name, points in curves.items()]
