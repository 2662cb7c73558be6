"""The report of `profile`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from minivllm.records.schemas.diagnostics import (
    ProfileRecord,
    RequestEvents,
    StageTimes,
    StepColumns,
)
from minivllm.records.schemas.memdiff import MemdiffRecord
from minivllm_reports.document import Box, Chart, Detail, Diagram, Document, Row, Series, Table
from minivllm_reports.quantities import count, in_billions, in_ms, percent
from minivllm_reports.views import memdiff, resident, workload
from minivllm_reports.views.common import SHARE_OF_ROOFLINE, engine_facts, peak_facts, rank_tables

MAX_TIMELINE_REQUESTS = 48
MAX_TIMELINE_STEPS = 1500  # With more steps than this, a box stands for several.
_COLOURS = {"queued": "#d5dae2", "prefill": "#f2b45f", "decode": "#7db8f2"}
_OVERHEAD_METHODS = {
    "timers": "estimated from the number of timers",
    "plain run": "measured against the same workload unprofiled",
}


def view(record: ProfileRecord) -> Document:
    ranks = record.get("ranks", [])
    document = Document(
        "Profile",
        engine_facts(record),
        tables=[_phase_table(record)],
        charts=_step_charts(record["steps"]),
        diagrams=[_timeline(record)],
        warnings=list(record["warnings"]),
        conclusion=record["largest_gap"]["text"] if record["largest_gap"] else "",
    )
    if "workload" in record:
        document.facts["Workload"] = workload.summary(record["workload"])
        document.notes += workload.notes(record["workload"])
    document.facts |= peak_facts(record["limits"])
    method = _OVERHEAD_METHODS[record["overhead"]["method"]]
    document.facts["Overhead"] = (
        f"profiling took {record['overhead']['share']:.1%} of the run, {method}"
    )

    timed_stages = {name: stage for name, stage in record["stages"].items() if stage["kernels"]}
    if timed_stages:
        document.tables += [_kernel_table(name, stage) for name, stage in timed_stages.items()]
        document.notes.append(Detail(f"Kernel times are from {record['kernel_source']}."))
        document.notes.append('"Runs as" names the kernel that took longest; +N counts the others.')
        document.notes.append(f'"Of roofline" is {SHARE_OF_ROOFLINE}.')
    kernels = [kernel for stage in timed_stages.values() for kernel in stage["kernels"]]
    if any((kernel["share_of_limit"] or 0) > 1 for kernel in kernels):
        document.notes.append("Past 100%, the data was in a cache or the machine sped up.")
    if ranks:
        document.tables += rank_tables(ranks)
    else:
        document.charts.insert(0, _roofline(record))
    if "memory" in record:
        resident.add_to_profile(document, record["memory"])
    if leak_check := record.get("leak_check"):
        _add_leak_check(document, leak_check)
    return document


def _add_leak_check(document: Document, leak_check: MemdiffRecord) -> None:
    tables = [
        memdiff.sites_table(leak_check, "end"),
        memdiff.steady_table(leak_check),
        memdiff.engine_table(leak_check),
    ]
    document.tables += [replace(table, title=f"Leak check: {table.title}") for table in tables]
    document.warnings += leak_check["warnings"]
    verdict = f"Leak check: {memdiff.conclusion(leak_check)}"
    document.conclusion = f"{document.conclusion}\n{verdict}".strip()


def _phase_table(record: ProfileRecord) -> Table:
    stages = record["stages"]

    def row(name: str, total: float, seconds_by_stage: dict[str, float]) -> Row:
        cells: Row = {
            "phase": name,
            "ms": in_ms(total),
            "of wall": percent(total / record["wall_seconds"]),
        }
        for stage, seconds in seconds_by_stage.items():
            cells[f"ms per {stage} step"] = in_ms(seconds / stages[stage]["steps"])
            cells[f"of {stage}"] = percent(seconds / stages[stage]["seconds"])
        return cells

    # Ranks prepare and sample in their own processes, during the phase "forward".
    hidden = ("prepare", "sample") if record.get("ranks") else ()
    rows = [
        row(phase, total, {name: stage["phases"].get(phase, 0) for name, stage in stages.items()})
        for phase, total in record["phases"].items()
        if phase not in hidden
    ]
    stage_totals = {name: stage["seconds"] for name, stage in stages.items()}
    rows.append(row("outside steps", record["other_seconds"], {}))
    rows.append(row("idle", record["idle_seconds"], {}))
    rows.append(row("wall time", record["wall_seconds"], stage_totals))
    caption = '"Outside steps" had a request open and no step running. "Idle" had no request.'
    return Table.of("Phases", rows, caption)


def _kernel_table(name: str, stage: StageTimes) -> Table:
    rows: list[Row] = [
        {
            "operation": kernel["operation"],
            "calls": count(kernel["calls"]),
            "ms": in_ms(kernel["seconds"]),
            "share": percent(kernel["share"]),
            "GB/s": in_billions(kernel["bytes_per_second"] or None),
            "GFLOP/s": in_billions(kernel["flops_per_second"] or None),
            "of roofline": percent(kernel["share_of_limit"]),
            "bound by": kernel["bound_by"] or "",
            "runs as": _main_kernel(kernel["runs_as"]),
        }
        for kernel in sorted(stage["kernels"], key=lambda kernel: -kernel["seconds"])
    ]
    sampling = stage.get("host_sampling_seconds") or 0
    between = (stage["between_kernels_seconds"] or 0) - sampling
    for label, seconds in (("between kernels", between), ("sampling on the host", sampling)):
        if seconds:
            share = percent(seconds / stage["seconds"])
            rows.append({"operation": label, "ms": in_ms(seconds), "share": share})
    title = f"{name.capitalize()} kernels: {stage['steps']:,} step(s), {stage['tokens']:,} tokens"
    return Table.of(title, rows)


def _main_kernel(seconds_by_kernel: dict[str, float]) -> str:
    """A vendor's kernel can have a C++ name of hundreds of letters, which is cut short."""
    name = max(seconds_by_kernel, key=seconds_by_kernel.__getitem__)
    name = name.removeprefix("void ").partition("<")[0].rpartition("::")[2][:24]
    num_others = len(seconds_by_kernel) - 1
    return f"{name} +{num_others}" if num_others else name


def _roofline(record: ProfileRecord) -> Chart:
    series = []
    for name, stage in record["stages"].items():
        intensities, rates, operations = [], [], []
        for kernel in stage["kernels"]:
            if kernel["flops_per_second"] and kernel["bytes_per_second"]:
                intensities.append(kernel["flops_per_second"] / kernel["bytes_per_second"])
                rates.append(kernel["flops_per_second"] / 1e9)
                operations.append(kernel["operation"])
        if operations:
            series.append(Series(name, intensities, rates, operations))
    if series:
        bandwidth = record["limits"]["bytes_per_second"] / 1e9
        peak_rate = record["limits"]["flops_per_second"] / 1e9
        ridge = peak_rate / bandwidth
        intensities = [ridge, *(x for points in series for x in points.x)]
        corners = [min(intensities) / 2, ridge, max(intensities) * 2]
        roof = [min(peak_rate, intensity * bandwidth) for intensity in corners]
        series.insert(0, Series("roofline", corners, roof))
    return Chart("roofline", "Roofline", "arithmetic intensity (FLOP/byte)", "GFLOP/s", series)


def _step_charts(steps: StepColumns) -> list[Chart]:
    if not steps["start"]:
        return []
    times = [time for ends in zip(steps["start"], steps["end"], strict=True) for time in ends]

    def chart(title: str, unit: str, values: Sequence[float]) -> Chart:
        levels = [level for value in values for level in (value, value)]  # Flat during a step.
        return Chart("lines", title, "time (s)", unit, [Series(title, times, levels)]).as_detail()

    return [
        chart("Batch size", "requests", steps["batch_size"]),
        chart("KV held", "% of the pool", [100 * usage for usage in steps["kv_usage"]]),
    ]


class _Interval(NamedTuple):
    start: float
    end: float
    state: str  # A key of _COLOURS.
    details: str


def _timeline(record: ProfileRecord) -> Diagram:
    wall = record["wall_seconds"]
    num_requests = len(record["requests"])
    requests = record["requests"][:: math.ceil(num_requests / MAX_TIMELINE_REQUESTS) or 1]
    rows = [_step_intervals(record["steps"])]
    rows += [_request_intervals(request, wall) for request in requests]
    boxes = []
    for row, intervals in enumerate(rows):
        for start, end, state, details in intervals:
            text = f"{details}: {1000 * (end - start):,.1f} ms"
            boxes.append(Box(row, start / wall, (end - start) / wall, _COLOURS[state], "", text))
    caption = "Grey is queued, orange prefill, and blue decode. Hover for figures."
    if len(requests) < num_requests:
        caption += f" {len(requests)} of {num_requests:,} requests are shown."
    names = ["steps", *(f"request {request['id']}" for request in requests)]
    ticks = [(fifth / 5, f"{wall * fifth / 5:.3g} s") for fifth in range(5)]
    return Diagram("Timeline", caption, boxes, names, ticks)


def _step_intervals(steps: StepColumns) -> Iterator[_Interval]:
    num_steps = len(steps["start"])
    stride = math.ceil(num_steps / MAX_TIMELINE_STEPS) or 1
    for first in range(0, num_steps, stride):
        last = min(first + stride, num_steps) - 1
        name = f"step {first}" if first == last else f"steps {first}–{last}"
        details = f"{name}, {sum(steps['tokens'][first : last + 1]):,} tokens"
        yield _Interval(steps["start"][first], steps["end"][last], steps["stage"][first], details)


def _request_intervals(request: RequestEvents, wall: float) -> Iterator[_Interval]:
    ended = wall if request["ended"] is None else request["ended"]
    scheduled = ended if request["scheduled"] is None else request["scheduled"]
    first_token = ended if request["first_token"] is None else request["first_token"]
    lengths = f"{request['input_len']} tokens in, {request['output_len']} out"
    for state, start, end in (
        ("queued", request["added"], scheduled),
        ("prefill", scheduled, first_token),
        ("decode", first_token, ended),
    ):
        if end > start:
            yield _Interval(start, end, state, f"{lengths}; {state}")
