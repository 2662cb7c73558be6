"""The report of `bench history`."""

import shlex
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence

from minivllm.records.schemas.history import ChangePoint, HistoryGroup, HistoryRecord, HistoryRun
from minivllm_reports.document import Chart, Document, Mark, Quantity, Row, Series, Table, visible
from minivllm_reports.quantities import change, count, counted, number, precise_change, size

_MAX_ROWS = 6
_MAX_LINES = 3
_MAX_MARKS = 8
_COUNTS = "bench.counts"
_UNITS = {
    "output_throughput": "tokens/s",
    "total_token_throughput": "tokens/s",
    "request_throughput": "requests/s",
    "request_goodput": "requests/s",
    "avg_latency": "s",
}

Event = list[ChangePoint]  # The change points of one group at one run. The first stands for all.


def view(record: HistoryRecord) -> Document:
    groups = {group["name"]: group for group in record["groups"]}
    events = _events(record["change_points"])
    # Regressions take the rows first, and then the latest.
    shown = sorted(events, key=lambda event: (_is_worse(event), event[0]["index"]))[-_MAX_ROWS:]
    title = "Changes" if len(shown) == len(events) else f"{len(shown)} of {len(events)} changes"
    rows = [_event_row(event, len(groups) > 1) for event in events if event in shown]
    every_point = [_row(point, len(groups) > 1) for point in record["change_points"]]
    moves: list[Row] = [
        {"group": move["group"], "run": count(move["index"]), "machine": move["after"]}
        for move in record["machine_changes"]
    ]
    skipped: list[Row] = [
        {"file": one["file"], "reason": one["reason"]} for one in record["skipped"]
    ]
    return Document(
        "History",
        conclusion=_conclusion(record, events),
        facts=_facts(record),
        tables=[
            Table.of(title, rows, "Each is named by the first run after it, counted from 0."),
            Table.of("Every change point", every_point).as_detail(),
            Table.of("Groups", [_group_row(group) for group in groups.values()]).as_detail(),
            Table.of("Changes of machine", moves).as_detail(),
            Table.of("Skipped files", skipped).as_detail(),
        ],
        charts=[chart for group in groups.values() for chart in _charts(group, record)],
        notes=[
            *_machine_notes(record),
            *(
                _advice(event[0], groups.get(event[0]["group"]))
                for event in shown[-_MAX_LINES:]
                if _is_worse(event) and (event[0]["good"] or event[0]["versions"])
            ),
        ],
        warnings=[
            *_first(
                [f"Skipped: {one['reason']}" for one in record["skipped"]], 10, "skipped files"
            ),
            *_first(record["warnings"], _MAX_LINES, "warnings"),
        ],
    )


def _first(lines: list[str], most: int, what: str) -> list[str]:
    rest = len(lines) - most
    return lines if rest <= 1 else [*lines[:most], f"The record has {rest:,} more {what}."]


def _events(points: Sequence[ChangePoint]) -> list[Event]:
    events = defaultdict(list)
    for point in points:
        events[point["group"], point["index"]].append(point)
    return [sorted(event, key=lambda one: one["verdict"] != "worse") for event in events.values()]


def _is_worse(event: Event) -> bool:
    return event[0]["verdict"] == "worse"


def _conclusion(record: HistoryRecord, events: Sequence[Event]) -> str:
    runs = counted(sum(len(group["runs"]) for group in record["groups"]), "run")
    if len(record["warnings"]) >= len(record["groups"]) and not events:
        return f"Cannot tell from {runs}: too few are alike."
    if not events:
        aside = ", apart from a change of machine" if record["machine_changes"] else ""
        return f"No change found in {runs}{aside}."
    worse = [event for event in events if _is_worse(event)]
    point = max((event[0] for event in worse or events), key=lambda one: abs(one["change"] or 0))
    verb = "rose" if point["after"] > point["before"] else "fell"
    amount = _change(point).text.lstrip("+-")
    commit = f" ({point['commit_after'][:7]})" if point["commit_after"] else ""
    found = counted(len(worse), "regression") if worse else "No regression"
    if len(events) > len(worse):
        found += f" and {counted(len(events) - len(worse), 'improvement')}"
    lead = "; the largest" if len(worse or events) > 1 else ""
    where = f"at run {point['index']}{commit}"
    return f"{found} in {runs}{lead}: {point['metric']} {verb} {amount} {where}."


def _facts(record: HistoryRecord) -> dict[str, str]:
    groups = record["groups"]
    lines = [
        f"{group['name']}: {counted(len(group['runs']), 'run')} by {group['order']}, {_span(group)}"
        for group in groups
    ]
    names = ["Runs"] if len(groups) == 1 else [f"Group {n + 1}" for n in range(len(groups))]
    facts = dict(zip(names, lines[:_MAX_LINES], strict=False))
    if len(groups) > _MAX_LINES:
        facts["And"] = counted(len(groups) - _MAX_LINES, "more group")
    if others := record["other_files"]:
        kinds = ", ".join(f"{amount:,} {kind}" for kind, amount in others.items())
        facts["Left out"] = counted(sum(others.values()), "other file")
        if len(others) <= _MAX_LINES:
            facts["Left out"] += f" ({kinds})"
    return facts


def _span(group: HistoryGroup) -> str:
    days = [run["created"][:10] for run in group["runs"]]
    return " to ".join(dict.fromkeys([min(days), max(days)]))


def _group_row(group: HistoryGroup) -> Row:
    return {
        "group": group["name"],
        "runs": count(len(group["runs"])),
        "machines": count(len({run["machine"] for run in group["runs"]})),
        "order": group["order"],
        "flags": shlex.join(group["flags"]),
    }


def _change(point: ChangePoint) -> Quantity:
    if point["change"] is None:
        return Quantity(None, "from 0")
    if abs(point["change"]) < 1e-4:  # Only a count can change so little.
        return Quantity(point["change"], f"{point['after'] - point['before']:+,.0f}")
    return (change if abs(point["change"]) >= 0.01 else precise_change)(point["change"])


def _unit(metric: str) -> str:
    return "ms" if metric.endswith("_ms") else _UNITS.get(metric, "")


def _figure(metric: str, value: float) -> Quantity:
    if unit := _unit(metric):
        return Quantity(value, f"{number(value).text} {unit}")
    return size(value) if metric.endswith("memory_bytes") else count(value)


def _row(point: ChangePoint, with_group: bool) -> Row:
    row: Row = {"group": point["group"]} if with_group else {}
    row["run"] = count(point["index"])
    if point["commit_after"]:
        row["commit"] = point["commit_after"][:7]
    return row | {
        "metric": point["metric"],
        "before": _figure(point["metric"], point["before"]),
        "after": _figure(point["metric"], point["after"]),
        "change": _change(point),
        "verdict": point["verdict"],
    }


def _event_row(event: Event, with_group: bool) -> Row:
    more = f" and {len(event) - 1} more" if len(event) > 1 else ""
    return _row(event[0], with_group) | {"metric": event[0]["metric"] + more}


def _machine_notes(record: HistoryRecord) -> list[str]:
    moves = record["machine_changes"]
    notes = [
        f"The machine changed at run {move['index']}, from {move['before']} to {move['after']}."
        for move in moves
    ]
    if len(moves) > 2:
        machines = {move[side] for move in moves for side in ("before", "after")}
        notes = [f"The machine changed {len(moves):,} times, among {len(machines)} kinds."]
    return [*notes, "Runs are compared only with others on the same machine."] if moves else []


def _advice(point: ChangePoint, group: HistoryGroup | None) -> str:
    advice = f"Run {point['index']}:"
    for package, (before, after) in point["versions"].items():
        advice += f" {package} went from {before} to {after}."
    good, bad = point["good"], point["bad"]
    if good and good == bad:
        return f"{advice} Both sides ran {good[:7]}, so no commit is the cause."
    if not (good and bad and group):
        return advice if point["versions"] else f"{advice} The runs after it name no commit."
    words = ["minivllm", "bench", "bisect", good[:12], bad[:12], *group["flags"]]
    if group["kind"] != _COUNTS:
        if point["metric"] not in ("avg_latency", "request_goodput"):  # `ab` would lack these.
            words += ["--metric", point["metric"]]
        # Half the change is as far from a good commit as from a bad one.
        words += ["--max-regression", f"{abs(point['change'] or 1) / 2:.1%}"]
    return f"{advice} To find the commit: {shlex.join(words)}"


def _charts(group: HistoryGroup, record: HistoryRecord) -> Iterator[Chart]:
    points = [point for point in record["change_points"] if point["group"] == group["name"]]
    changed = {point["metric"] for point in points}
    metrics = dict.fromkeys(name for run in group["runs"] for name in run["metrics"])
    for metric in sorted(metrics, key=lambda name: name not in changed):
        # There are counts for every kernel, and most never move.
        if len(group["runs"]) > 1 and (metric in changed or "." not in metric):
            yield _chart(group, metric, [point for point in points if point["metric"] == metric])


def _chart(group: HistoryGroup, metric: str, points: Sequence[ChangePoint]) -> Chart:
    scale, unit = (2**20, "MiB") if metric.endswith("memory_bytes") else (1, _unit(metric))
    by_machine = defaultdict(list)
    for index, run in enumerate(group["runs"]):
        if metric in run["metrics"]:
            by_machine[run["machine"]].append(
                (index, run["metrics"][metric] / scale, _tick(index, run))
            )
    series = [Series(machine, *zip(*runs, strict=True)) for machine, runs in by_machine.items()]
    series += [
        Series(one["machine"], [one["start"] - 0.5, one["stop"] - 0.5], [one["value"] / scale] * 2)
        for one in group["levels"]
        if one["metric"] == metric
    ]
    # Many labels would cover each other.
    labels = [f"{_change(point).text} {point['verdict']}" for point in points]
    marks = [
        Mark("x", point["index"] - 0.5, label if len(points) <= _MAX_MARKS else "")
        for point, label in zip(points, labels, strict=True)
    ]
    x_label = textwrap.fill(f"runs by {group['order']}: {visible(group['name'])}", 100)
    return Chart("history", metric, x_label, unit or "count", series, marks)


def _tick(index: int, run: HistoryRun) -> str:
    return f"{index}\n{run['created'][:10]}\n{(run['commit'] or '')[:7]}".rstrip()
