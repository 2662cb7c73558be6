"""The report of `bench history`."""

import shlex
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from minivllm.records.metrics import metric_name, metric_unit
from minivllm.records.schemas.history import ChangePoint, HistoryGroup, HistoryRecord, HistoryRun
from minivllm_reports.document import Chart, Detail, Document, Mark, Quantity, Row, Series, Table
from minivllm_reports.quantities import change, count, counted, metric_value, precise_change

_MAX_ROWS = 3
_MAX_GROUPS = 2
_MAX_NAMES = 4
_MAX_MARKS = 8
_COUNTS = "bench.counts"

Event = list[ChangePoint]  # The change points of one group at one run. The first stands for all.


def view(record: HistoryRecord) -> Document:
    groups = {group["name"]: group for group in record["groups"]}
    events = _events(record["change_points"])
    # Regressions take the rows first, and then the largest.
    ranked = sorted(events, key=lambda event: (not _is_worse(event), -abs(event[0]["change"] or 0)))
    shown = ranked[:_MAX_ROWS]
    title = "Changes" if len(shown) == len(events) else f"{len(shown)} of {len(events)} changes"
    title += ", by the first run after each"
    if any(len(event) > 1 for event in shown):
        title += "; (+N) other metrics moved too"
    numbers = {name: n for n, name in enumerate(groups, 1)} if len(groups) > 1 else {}
    rows = [_row(event, numbers) for event in events if event in shown]
    every_point = [_row([point], numbers) for point in record["change_points"]]
    group_rows = [_group_row(n, group) for n, group in enumerate(groups.values(), 1)]
    advice = [
        _advice(event[0], groups.get(event[0]["group"]))
        for event in ranked
        if _is_worse(event) and (event[0]["good"] or event[0]["versions"])
    ]
    moves: list[Row] = [
        {
            "group": move["group"],
            "run": count(move["index"]),
            "from": move["before"],
            "to": move["after"],
        }
        for move in record["machine_changes"]
    ]
    skipped: list[Row] = [
        {"file": one["file"], "reason": one["reason"]} for one in record["skipped"]
    ]
    return Document(
        "History",
        conclusion=_conclusion(record, ranked),
        facts=_facts(record),
        tables=[
            Table.of(title, rows),
            Table.of("Every change point", every_point).as_detail(),
            Table.of("Groups", group_rows).as_detail(),
            Table.of("Changes of machine", moves).as_detail(),
            Table.of("Skipped files", skipped).as_detail(),
        ],
        charts=[chart for group in groups.values() for chart in _charts(group, record)],
        notes=[*_machine_notes(record), *advice[:1], *map(Detail, advice[1:])],
        warnings=[
            *_skipped(record),
            # The conclusion counts the runs that these are about.
            *(record["warnings"] if len(groups) == 1 else map(Detail, record["warnings"])),
        ],
    )


def _skipped(record: HistoryRecord) -> list[str]:
    skipped = record["skipped"]
    if len(skipped) <= 1:
        return [f"Skipped: {one['reason']}" for one in skipped]
    names = ", ".join(PurePath(one["file"]).name for one in skipped[:_MAX_NAMES])
    more = f" and {len(skipped) - _MAX_NAMES:,} more" if len(skipped) > _MAX_NAMES else ""
    return [f"Skipped as damaged or failed: {names}{more}."]


def _events(points: Sequence[ChangePoint]) -> list[Event]:
    events = defaultdict(list)
    for point in points:
        events[point["group"], point["index"]].append(point)
    return [sorted(event, key=lambda one: one["verdict"] != "worse") for event in events.values()]


def _is_worse(event: Event) -> bool:
    return event[0]["verdict"] == "worse"


def _conclusion(record: HistoryRecord, events: Sequence[Event]) -> str:
    total = sum(len(group["runs"]) for group in record["groups"])
    judged = sum(group.get("judged_runs", len(group["runs"])) for group in record["groups"])
    if not judged:
        return f"Cannot tell from {counted(total, 'run')}: too few are alike."
    finding = _finding(record, events, counted(judged, "run"))
    if judged == total:
        return finding
    return f"{finding} {total - judged:,} more could not be judged: too few are alike."


def _finding(record: HistoryRecord, events: Sequence[Event], runs: str) -> str:
    """The first event is the one to name."""
    if not events:
        aside = ", apart from a change of machine" if record["machine_changes"] else ""
        return f"No change found in {runs}{aside}."
    worse = [event for event in events if _is_worse(event)]
    point = events[0][0]
    verb = "rose" if point["after"] > point["before"] else "fell"
    amount = _change(point).text.lstrip("+-")
    commit = f" ({point['commit_after'][:7]})" if point["commit_after"] else ""
    found = counted(len(worse), "regression") if worse else "No regression"
    if len(events) > len(worse):
        found += f" and {counted(len(events) - len(worse), 'improvement')}"
    lead = "; the largest" if len(worse or events) > 1 else ""
    where = f"at run {point['index']}{commit}"
    return f"{found} in {runs}{lead}: {metric_name(point['metric'])} {verb} {amount} {where}."


def _facts(record: HistoryRecord) -> dict[str, str]:
    groups = record["groups"]
    lines = [
        f"{textwrap.shorten(group['name'], 80, placeholder=' …')}: "
        f"{counted(len(group['runs']), 'run')} by {group['order']}, {_span(group)}"
        for group in groups
    ]
    names = ["Runs"] if len(groups) == 1 else [f"Group {n + 1}" for n in range(len(groups))]
    facts = dict(zip(names, lines[:_MAX_GROUPS], strict=False))
    if len(groups) > _MAX_GROUPS:
        facts["And"] = counted(len(groups) - _MAX_GROUPS, "more group")
    if others := record["other_files"]:
        kinds = ", ".join(f"{amount:,} {kind}" for kind, amount in others.items())
        facts["Left out"] = counted(sum(others.values()), "other file")
        if len(others) < _MAX_NAMES:
            facts["Left out"] += f" ({kinds})"
    return facts


def _span(group: HistoryGroup) -> str:
    days = [run["created"][:10] for run in group["runs"]]
    return " to ".join(dict.fromkeys([min(days), max(days)]))


def _group_row(number: int, group: HistoryGroup) -> Row:
    return {
        "group": count(number),
        "name": group["name"],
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


def _row(event: Event, group_numbers: dict[str, int]) -> Row:
    point, metric = event[0], event[0]["metric"]
    row: Row = {"group": count(group_numbers.get(point["group"]))} if group_numbers else {}
    row["run"] = count(point["index"])
    if point["commit_after"]:
        row["commit"] = point["commit_after"][:7]
    return row | {
        "metric": metric_name(metric) + (f" (+{len(event) - 1})" if len(event) > 1 else ""),
        "before": metric_value(metric, point["before"]),
        "after": metric_value(metric, point["after"]),
        "change": _change(point),
        "verdict": point["verdict"],
    }


def _machine_notes(record: HistoryRecord) -> list[str]:
    if not (moves := record["machine_changes"]):
        return []
    when = f"at run {moves[0]['index']}" if len(moves) == 1 else f"{len(moves):,} times"
    return [f"The machine changed {when}. Only runs on the same machine are compared."]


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
    scale, unit = (2**20, "MiB") if metric.endswith("bytes") else (1, metric_unit(metric))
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
    x_label = f"runs by {group['order']}: {group['name']}"
    return Chart("history", metric_name(metric), x_label, unit or "count", series, marks)


def _tick(index: int, run: HistoryRun) -> str:
    return f"{index}\n{run['created'][:10]}\n{(run['commit'] or '')[:7]}".rstrip()
