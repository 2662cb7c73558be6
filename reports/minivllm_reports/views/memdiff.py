"""memdiff."""

from collections.abc import Sequence

from minivllm.records.record import Record
from minivllm.utils.units import format_size
from minivllm_reports.document import (
    Cell,
    Chart,
    Document,
    Figure,
    Series,
    Table,
    change,
    count,
    growth,
    share,
    size,
)
from minivllm_reports.views.flame import flame_graph

_TOTALS = {
    "Reserved": "reserved_bytes",
    "Allocated": "allocated_bytes",
    "Requested": "requested_bytes",
    "Peak": "peak_bytes",
    "Free but stranded": "stranded_bytes",
    "Largest free block": "largest_free_bytes",
}
_ENGINE = {
    "Weights": ("weight_bytes", size),
    "KV pool": ("kv_cache_bytes", size),
    "Blocks owned by requests": ("owned_blocks", count),
    "Blocks cached": ("cached_blocks", count),
    "Blocks free": ("free_blocks", count),
    "Blocks that no live request owns": ("orphaned_blocks", count),
    "Requests running": ("running_requests", count),
    "Requests waiting": ("waiting_requests", count),
}
_MOMENTS = {"end": "bytes", "peak": "peak_bytes"}
_BARS, _SPARK_WIDTH, _MOST_COLUMNS = "▁▂▃▄▅▆▇█", 48, 6
_OUTCOMES = {"passed": "Passed.", "failed": "Failed.", "refused": "Not judged."}


def view(record: Record) -> Document:
    before, after = record["before"], record["after"]
    facts = {"Before": before["file"], "After": after["file"]}
    if record["between"]:
        facts["Between"] = ", ".join(one["file"] for one in record["between"])
    if record["device"] is not None:
        facts["Device"] = str(record["device"])
    moments = ["end"] if record["delta"]["peak_bytes"] is None else list(_MOMENTS)
    tables = [
        _totals(record),
        _devices(before, after),
        _sparklines(before, after),
        *(sites_table(record, moment) for moment in moments),
        steady_table(record),
        _failures(record),
        engine_table(before, after),
    ]
    notes = [
        f"{side['file']} has no trace, so its peak is not known."
        for side in (before, after)
        if side["peak_bytes"] is None
    ]
    flames = [
        flame_graph(
            f"Stacks at the {moment}",
            (
                (one["frames"], one[f"before_{_MOMENTS[moment]}"], one[f"after_{_MOMENTS[moment]}"])
                for one in record["stacks"]
            ),
        )
        for moment in reversed(moments)
    ]
    return Document(
        "Memory",
        facts,
        [table for table in tables if table.rows],
        [_timeline(before, after)],
        list(dict.fromkeys(notes)),
        list(record["warnings"]),
        conclusion(record),
        flames,
    )


def conclusion(record: Record) -> str:
    parts = [_OUTCOMES[record["outcome"]]] if record["outcome"] else []
    parts += [gate["reason"] for gate in record["gates"]]
    if record["between"]:
        steady = [site for site in record["sites"] if site["steady"]]
        parts.append(
            f"{len(steady)} site(s) grow steadily." if steady else "No site grows steadily."
        )
    for moment, key in _MOMENTS.items():
        most = max(record["sites"], key=lambda site: site[f"delta_{key}"] or 0, default=None)
        if most and (most[f"delta_{key}"] or 0) > 0:
            grown = growth(most[f"delta_{key}"]).text
            parts.append(f"At the {moment}, {most['site']} grew most ({grown}).")
    return " ".join(parts) or "No site grew."


def _totals(record: Record) -> Table:
    before, after, delta = record["before"], record["after"], record["delta"]
    rows: list[list[Cell]] = [
        [
            *(name, size(before[key]), size(after[key]), growth(delta[key])),
            change(delta[key] / before[key] if before[key] and delta[key] is not None else None),
        ]
        for name, key in _TOTALS.items()
    ]
    points = Figure(delta["fragmentation"], f"{100 * delta['fragmentation']:+.1f} points")
    shares = share(before["fragmentation"]), share(after["fragmentation"])
    blocks = Figure(delta["live_blocks"], f"{delta['live_blocks']:+,}".replace("+0", "0"))
    rows.append(["Fragmentation", *shares, points, ""])
    rows.append(
        ["Live blocks", count(before["live_blocks"]), count(after["live_blocks"]), blocks, ""]
    )
    return Table("Totals", ["", "before", "after", "change", "%"], rows)


def _devices(before: Record, after: Record) -> Table:
    sides = [{one["device"]: one for one in side["devices"]} for side in (before, after)]
    indices = sorted({*sides[0], *sides[1]})
    names = ("reserved", "allocated", "peak")
    rows: list[list[Cell]] = [
        [
            str(index),
            *(size(one.get(index, {}).get(f"{name}_bytes")) for name in names for one in sides),
        ]
        for index in indices
    ]
    columns = [f"{name} {side}" for name in names for side in ("before", "after")]
    return Table("Devices", ["device", *columns], rows if len(indices) > 1 else [])


def sites_table(record: Record, moment: str) -> Table:
    """The sites that grew most, then the rest in one row, so that the rows add up."""
    keys = [f"{side}_{_MOMENTS[moment]}" for side in ("before", "after", "delta")]

    def row(name: str, sites: Sequence[Record]) -> list[Cell]:
        before, after, delta = (sum(site[key] for site in sites) for key in keys)
        return [name, size(before), size(after), growth(delta)]

    sites = [site for site in record["sites"] if site[keys[0]] or site[keys[1]]]
    sites.sort(key=lambda site: (-site[keys[2]], -site[keys[1]]))
    unframed = [site for site in sites if site["file"] is None and site["function"] is None]
    named = [site for site in sites if site["file"] is not None or site["function"] is not None]
    # Sites that shrank are shown too while there is room, the most changed first.
    changed = [site for site in named if site[keys[2]] > 0]
    changed += [site for site in reversed(named) if site[keys[2]] < 0]
    shown = changed[: record["top"]]
    rest = [*changed[record["top"] :], *(site for site in named if not site[keys[2]])]
    rows = [row(_label(site), [site]) for site in shown]
    if rest:
        kind = "other" if changed[record["top"] :] else "unchanged"
        rows.append(row(f"({len(rest):,} {kind} site{'s' * (len(rest) > 1)})", rest))
    rows += [row(site["site"], [site]) for site in unframed]
    what = "Allocated at the end" if moment == "end" else "Requested at the peak"
    columns = ["site", "before", "after", "change"]
    return Table(f"{what}, by {record['group_by']}", columns, [*rows, row("Total", sites)])


def _label(site: Record) -> str:
    """A stack starts at its site, and goes out through the callers."""
    stack = site.get("stack", [])
    callers = stack[: len(stack) - 1 - stack[::-1].index(site["site"])] if stack else []
    callees = stack[len(callers) + 1 :]
    inner = f" → {callees[-1]}" if callees else ""
    return "\n  from ".join([site["site"] + inner, *reversed(callers)])


def steady_table(record: Record) -> Table:
    steady = [site for site in record["sites"] if site.get("steady")]
    total = len(record["between"]) + 2
    picks = sorted({round(i * (total - 1) / (_MOST_COLUMNS - 1)) for i in range(_MOST_COLUMNS)})
    rows: list[list[Cell]] = [
        [
            _label(site),
            *(size(site["series_bytes"][index]) for index in picks),
            growth(site["delta_bytes"] / (total - 1)),
        ]
        for site in steady[: record["top"]]
    ]
    columns = ["site", *(f"snapshot {index + 1}" for index in picks), "each time"]
    return Table("Growing steadily", columns, rows)


def _failures(record: Record) -> Table:
    sides = [record["before"], *record["between"], record["after"]]
    rows: list[list[Cell]] = [
        [
            *(side["file"], str(one["device"])),
            *(size(one["size_bytes"]), size(one["device_free_bytes"]), one["site"]),
        ]
        for side in sides
        for one in side["out_of_memory"]
    ]
    total = sum(side["out_of_memory_count"] for side in sides)
    title = "Out of memory" + (f": the last {len(rows)} of {total:,}" if total > len(rows) else "")
    return Table(title, ["snapshot", "device", "asked for", "free then", "site"], rows)


def engine_table(before: Record, after: Record) -> Table:
    sides = [side["engines"] for side in (before, after)]
    rows: list[list[Cell]] = [
        [name, *(write(sum(one[key] for one in side) if side else None) for side in sides)]
        for name, (key, write) in _ENGINE.items()
    ]
    return Table("Engine", ["", "before", "after"], rows if any(sides) else [])


def _traces(before: Record, after: Record) -> dict[str, list[list[int]]]:
    return {
        name + (f", device {device['device']}" if len(side["devices"]) > 1 else ""): device[
            "timeline"
        ]
        for name, side in (("before", before), ("after", after))
        for device in side["devices"]
        if len(device["timeline"]) > 1
    }


def _timeline(before: Record, after: Record) -> Chart:
    series = [
        Series(name, [100 * x / points[-1][0] for x, _ in points], [y / 2**20 for _, y in points])
        for name, points in _traces(before, after).items()
    ]
    return Chart("lines", "Memory timeline", "% of the trace's events", "requested MiB", series)


def _sparklines(before: Record, after: Record) -> Table:
    traces = _traces(before, after)
    values = [value for points in traces.values() for _, value in points]
    if not values:
        return Table("", [], [])
    low, high = min(values), max(values)

    def bars(points: list[list[int]]) -> str:
        tops: dict[int, int] = {}
        for event, value in points:
            column = event * (_SPARK_WIDTH - 1) // points[-1][0]
            tops[column] = max(value, tops.get(column, value))
        steps = len(_BARS) - 1
        return "".join(
            _BARS[round(steps * (top - low) / (high - low or 1))] for top in tops.values()
        )

    scale = f"requested, from {format_size(low)} to {format_size(high)}"
    return Table("Timeline", ["", scale], [[name, bars(one)] for name, one in traces.items()])
