"""profile."""

import math
from itertools import pairwise

from minivllm.records.record import Record
from minivllm_reports.document import (
    Box,
    Cell,
    Chart,
    Diagram,
    Document,
    Series,
    Table,
    count,
    number,
    share,
)
from minivllm_reports.views import memdiff, workload
from minivllm_reports.views.common import engine_facts, limits_fact
from minivllm_reports.views.parallel import rank_tables

MOST_LANES, MOST_STEP_BOXES = 48, 1500
_COLOURS = {"queued": "#d5dae2", "prefill": "#f2b45f", "decode": "#7db8f2"}
_OVERHEAD = {
    "timers": "from the number of timers and the cost of one",
    "plain run": "against the same workload unprofiled",
}


def view(record: Record) -> Document:
    stages, overhead = record["stages"], record["overhead"]
    facts = engine_facts(record)
    notes = []
    if "workload" in record:
        facts["Workload"] = workload.summary(record["workload"])
        notes = workload.notes(record["workload"])
    facts["Limits"] = limits_fact(record["limits"])
    facts["Overhead"] = f"{overhead['share']:.1%} of the run, {_OVERHEAD[overhead['method']]}"
    tables = [_phases(record)]
    tables += [_kernels(name, stage) for name, stage in stages.items() if stage["kernels"]]
    if len(tables) > 1:
        notes.append(f"Kernel times are from {record['kernel_source']}.")
    if any((row["share_of_limit"] or 0) > 1 for one in stages.values() for row in one["kernels"]):
        notes.append("Past 100% of the limit, the data was in a cache or the machine sped up.")
    tables += rank_tables(record.get("ranks", []))
    warnings = list(record["warnings"])
    conclusion = record["largest_gap"]["text"] if record["largest_gap"] else ""
    if leaks := record.get("leak_check"):
        found = [memdiff.sites_table(leaks, "end"), memdiff.steady_table(leaks)]
        found.append(memdiff.engine_table(leaks["before"], leaks["after"]))
        tables += [Table(f"Leak check: {t.title}", t.columns, t.rows) for t in found if t.rows]
        warnings += leaks["warnings"]
        conclusion += f"\nLeak check: {memdiff.conclusion(leaks)}"
    charts = [*([] if record.get("ranks") else [_roofline(record)]), *_counters(record["steps"])]
    return Document(
        "Profile", facts, tables, charts, notes, warnings, conclusion.strip(), [_timeline(record)]
    )


def _phases(record: Record) -> Table:
    stages, wall = record["stages"], record["wall_seconds"]

    def row(name: str, total: float, parts: list[float] | None = None) -> list[Cell]:
        cells: list[Cell] = [name, number(1000 * total), share(total / wall)]
        for index, stage in enumerate(stages.values()):
            cells += (
                [
                    number(1000 * parts[index] / stage["steps"]),
                    share(parts[index] / stage["seconds"]),
                ]
                if parts
                else ["", ""]
            )
        return cells

    rows = [
        row(name, total, [stage["phases"][name] for stage in stages.values()])
        for name, total in record["phases"].items()
        if not (record.get("ranks") and name in ("prepare", "sample"))  # They are in "forward".
    ]
    rows.append(row("outside steps", record["other_seconds"]))
    rows.append(row("idle", record["idle_seconds"]))
    rows.append(row("wall time", wall, [stage["seconds"] for stage in stages.values()]))
    columns = [heading for name in stages for heading in (f"ms a {name} step", f"of {name}")]
    return Table("Phases", ["", "ms", "of wall", *columns], rows)


def _kernels(name: str, stage: Record) -> Table:
    def giga(value: float | None) -> Cell:
        return number(value / 1e9 if value else None)

    rows: list[list[Cell]] = [
        [
            *(row["operation"], count(row["calls"]), number(1000 * row["seconds"])),
            *(share(row["share"]), giga(row["bytes_per_second"]), giga(row["flops_per_second"])),
            *(share(row["share_of_limit"]), row["bound_by"] or "", _runs_as(row["runs_as"])),
        ]
        for row in sorted(stage["kernels"], key=lambda row: -row["seconds"])
    ]
    between = stage["between_kernels_seconds"]
    shares = number(1000 * between), share(between / stage["seconds"])
    rows.append(["between kernels", "", *shares, *[""] * 5])
    title = f"{name.capitalize()} kernels: {stage['steps']:,} step(s), {stage['tokens']:,} tokens"
    columns = ["", "calls", "ms", "share", "GB/s", "GFLOP/s", "of limit", "bound by", "runs as"]
    return Table(title, columns, rows)


def _runs_as(seconds: dict[str, float]) -> str:
    """The kernel that takes longest. A vendor's name for one can run to hundreds of letters."""
    name = max(seconds, key=seconds.__getitem__).removeprefix("void ").partition("<")[0]
    return name.rpartition("::")[2][:24] + (f" +{len(seconds) - 1}" if len(seconds) > 1 else "")


def _roofline(record: Record) -> Chart:
    groups = []
    for name, stage in record["stages"].items():
        rows = [row for row in stage["kernels"] if row["flops_per_second"]]
        intensities = [row["flops_per_second"] / row["bytes_per_second"] for row in rows]
        rates = [row["flops_per_second"] / 1e9 for row in rows]
        groups += [Series(name, intensities, rates, [row["operation"] for row in rows])] * bool(
            rows
        )
    bandwidth, rate = (record["limits"][f"{key}_per_second"] / 1e9 for key in ("bytes", "flops"))
    corners = [rate / bandwidth, *(x for group in groups for x in group.x)]
    xs = [min(corners) / 2, rate / bandwidth, max(corners) * 2]
    roof = Series("the limit", xs, [min(rate, x * bandwidth) for x in xs])
    series = [roof, *groups] if groups else []
    return Chart("roofline", "Roofline", "FLOPs for each byte", "GFLOP/s", series)


def _counters(steps: Record) -> list[Chart]:
    if not steps["start"]:
        return []
    times = [time for pair in zip(steps["start"], steps["end"], strict=True) for time in pair]
    return [
        Chart(
            "lines",
            title,
            "seconds",
            unit,
            [Series(title, times, [v for v in values for _ in "se"])],
        )
        for title, unit, values in (
            ("Batch size", "requests", steps["batch_size"]),
            ("KV use", "% of the pool", [100 * usage for usage in steps["kv_usage"]]),
        )
    ]


def _timeline(record: Record) -> Diagram:
    steps, wall, boxes = record["steps"], record["wall_seconds"], []

    def add(row: int, start: float, end: float, kind: str, details: str) -> None:
        text = f"{details}: {1000 * (end - start):,.1f} ms"
        boxes.append(Box(row, start / wall, (end - start) / wall, _COLOURS[kind], "", text))

    total = len(steps["start"])
    stride = math.ceil(total / MOST_STEP_BOXES) or 1
    for first in range(0, total, stride):
        last, kind = min(first + stride, total) - 1, steps["stage"][first]
        tokens = sum(steps["tokens"][first : last + 1])
        which = f"step {first}" if first == last else f"steps {first}–{last}"
        add(0, steps["start"][first], steps["end"][last], kind, f"{which}, {tokens:,} tokens")
    lanes = record["requests"][:: math.ceil(len(record["requests"]) / MOST_LANES) or 1]
    for row, lane in enumerate(lanes, 1):
        end = wall if lane["ended"] is None else lane["ended"]
        marks = [end if lane[key] is None else lane[key] for key in ("scheduled", "first_token")]
        for kind, (start, stop) in zip(
            _COLOURS, pairwise([lane["added"], *marks, end]), strict=True
        ):
            if stop > start:
                add(
                    row,
                    start,
                    stop,
                    kind,
                    f"{lane['input_len']} in, {lane['output_len']} out; {kind}",
                )
    caption = "Grey is queued, orange prefill, and blue decode. Hover for figures."
    if len(lanes) < len(record["requests"]):
        caption += f" {len(lanes)} of {len(record['requests']):,} requests are shown."
    names = ["steps", *(f"request {lane['id']}" for lane in lanes)]
    ticks = [(part / 5, f"{wall * part / 5:.3g} s") for part in range(5)]
    return Diagram("Timeline", caption, boxes, names, ticks)
