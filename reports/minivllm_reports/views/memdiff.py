"""The report of `memdiff`."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from minivllm.records.schemas.memdiff import (
    EngineMemory,
    Growth,
    MemdiffRecord,
    MemoryTotals,
    SiteGrowth,
)
from minivllm.utils.units import format_size
from minivllm_reports.document import Cell, Chart, Diagram, Document, Quantity, Row, Series, Table
from minivllm_reports.quantities import change, count, percent, size, size_change
from minivllm_reports.views.flame import flame_graph

Moment = Literal["end", "peak"]
Timeline = list[list[int]]  # Pairs of an event's number and the requested bytes after it.

_OUTCOMES = {"passed": "Passed.", "failed": "Failed.", "refused": "Not judged."}
_SPARK_BARS = "▁▂▃▄▅▆▇█"
_SPARK_WIDTH = 48
_MAX_SNAPSHOT_COLUMNS = 6


class _Sizes(NamedTuple):
    before: int
    after: int

    @property
    def delta(self) -> int:
        return self.after - self.before


def _sizes(growth: Growth, moment: Moment) -> _Sizes:
    if moment == "end":
        return _Sizes(growth["before_bytes"], growth["after_bytes"])
    return _Sizes(growth["before_peak_bytes"] or 0, growth["after_peak_bytes"] or 0)


def _known_moments(record: MemdiffRecord) -> list[Moment]:
    return ["end"] if record["delta"]["peak_bytes"] is None else ["end", "peak"]


def view(record: MemdiffRecord) -> Document:
    facts = {"Before": record["before"]["file"], "After": record["after"]["file"]}
    if record["between"]:
        facts["Between"] = ", ".join(snapshot["file"] for snapshot in record["between"])
    if record["device"] is not None:
        facts["Device"] = str(record["device"])
    moments = _known_moments(record)
    timelines = _timelines(record)
    notes = [
        f"{snapshot['file']} has no trace, so its peak is not known."
        for snapshot in (record["before"], record["after"])
        if snapshot["peak_bytes"] is None
    ]
    return Document(
        "Memory",
        facts,
        tables=[
            _totals_table(record),
            _devices_table(record),
            _sparkline_table(timelines),
            *(sites_table(record, moment) for moment in moments),
            steady_table(record),
            _out_of_memory_table(record),
            engine_table(record),
        ],
        charts=[_timeline_chart(timelines)],
        diagrams=[_flame_graph(record, moment) for moment in reversed(moments)],
        notes=list(dict.fromkeys(notes)),
        warnings=record["warnings"],
        conclusion=conclusion(record),
    )


def conclusion(record: MemdiffRecord) -> str:
    sites = record["sites"]
    sentences = [_OUTCOMES[record["outcome"]]] if record["outcome"] else []
    sentences += [gate["reason"] for gate in record["gates"]]
    if record["between"]:
        num_steady = sum(site.get("steady", False) for site in sites)
        sentences.append(
            f"{num_steady} site(s) grow steadily." if num_steady else "No site grows steadily."
        )
    for moment in _known_moments(record):
        deltas = [_sizes(site, moment).delta for site in sites]
        largest = max(deltas, default=0)
        if largest > 0:
            name = sites[deltas.index(largest)]["site"]
            sentences.append(f"At the {moment}, {name} grew most ({size_change(largest).text}).")
    return " ".join(sentences) or "No site grew."


def _totals_table(record: MemdiffRecord) -> Table:
    before, after, delta = record["before"], record["after"], record["delta"]
    old_sizes, new_sizes = _total_sizes(before), _total_sizes(after)
    rows: list[list[Cell]] = []
    for name, difference in _total_sizes(delta).items():
        old, new = old_sizes[name], new_sizes[name]
        relative = difference / old if old and difference is not None else None
        rows.append([name, size(old), size(new), size_change(difference), change(relative)])
    points = Quantity(delta["fragmentation"], f"{100 * delta['fragmentation']:+.1f} points")
    shares = [percent(before["fragmentation"]), percent(after["fragmentation"])]
    rows.append(["Fragmentation", *shares, points, ""])
    blocks = Quantity(delta["live_blocks"], f"{delta['live_blocks']:+,}".replace("+0", "0"))
    counts = [count(before["live_blocks"]), count(after["live_blocks"])]
    rows.append(["Live blocks", *counts, blocks, ""])
    caption = "Free memory is stranded if its segment also holds a live block."
    return Table("Totals", ["", "before", "after", "change", "%"], rows, caption)


def _total_sizes(totals: MemoryTotals) -> dict[str, int | None]:
    return {
        "Reserved": totals["reserved_bytes"],
        "Allocated": totals["allocated_bytes"],
        "Requested": totals["requested_bytes"],
        "Peak": totals["peak_bytes"],
        "Free but stranded": totals["stranded_bytes"],
        "Largest free block": totals["largest_free_bytes"],
    }


def _devices_table(record: MemdiffRecord) -> Table:
    sides = {
        side: {device["device"]: device for device in record[side]["devices"]}
        for side in ("before", "after")
    }
    rows = []
    for index in sorted({*sides["before"], *sides["after"]}):
        row: Row = {"device": str(index)}
        for key in ("reserved_bytes", "allocated_bytes", "peak_bytes"):
            for side, devices in sides.items():
                heading = f"{key.removesuffix('_bytes')} {side}"
                row[heading] = size(devices[index][key] if index in devices else None)
        rows.append(row)
    return Table.of("Devices", rows if len(rows) > 1 else [])


def sites_table(record: MemdiffRecord, moment: Moment) -> Table:
    """The sites that changed most, then the rest in one row, so that the rows add up."""

    def row(name: str, sites: Sequence[SiteGrowth]) -> Row:
        before = sum(_sizes(site, moment).before for site in sites)
        after = sum(_sizes(site, moment).after for site in sites)
        delta = size_change(after - before)
        return {"site": name, "before": size(before), "after": size(after), "change": delta}

    def delta_and_size(site: SiteGrowth) -> tuple[int, int]:
        return _sizes(site, moment).delta, _sizes(site, moment).after

    sites = [site for site in record["sites"] if any(_sizes(site, moment))]
    sites.sort(key=delta_and_size, reverse=True)
    named = [site for site in sites if _has_frames(site)]
    grown = [site for site in named if _sizes(site, moment).delta > 0]
    shrunk = [site for site in reversed(named) if _sizes(site, moment).delta < 0]
    unchanged = [site for site in named if _sizes(site, moment).delta == 0]
    changed = grown + shrunk

    rows = [row(_site_label(site), [site]) for site in changed[: record["top"]]]
    hidden = changed[record["top"] :]
    rest = hidden + unchanged
    if rest:
        adjective = "other" if hidden else "unchanged"
        noun = "sites" if len(rest) > 1 else "site"
        rows.append(row(f"({len(rest):,} {adjective} {noun})", rest))
    rows += [row(site["site"], [site]) for site in sites if not _has_frames(site)]
    rows.append(row("Total", sites))
    title = "Allocated at the end" if moment == "end" else "Requested at the peak"
    return Table.of(f"{title}, by {record['group_by']}", rows)


def _has_frames(site: SiteGrowth) -> bool:
    return site["file"] is not None or site["function"] is not None


def _site_label(site: SiteGrowth) -> str:
    """With --group-by stack, adds the innermost callee, and a line for each caller."""
    label = site["site"]
    frames = site.get("stack", [])[::-1]  # Innermost first.
    if label not in frames:
        return label
    depth = frames.index(label)
    if depth:
        label += f" → {frames[0]}"
    return "\n  from ".join([label, *frames[depth + 1 :]])


def steady_table(record: MemdiffRecord) -> Table:
    num_intervals = len(record["between"]) + 1
    stride = num_intervals / (_MAX_SNAPSHOT_COLUMNS - 1)
    shown_snapshots = {round(column * stride) for column in range(_MAX_SNAPSHOT_COLUMNS)}
    steady = [site for site in record["sites"] if site.get("steady")]
    rows = []
    for site in steady[: record["top"]]:
        row: Row = {"site": _site_label(site)}
        for index, num_bytes in enumerate(site.get("series_bytes", [])):
            if index in shown_snapshots:
                row[f"snapshot {index + 1}"] = size(num_bytes)
        row["per snapshot"] = size_change(_sizes(site, "end").delta / num_intervals)
        rows.append(row)
    return Table.of("Growing steadily", rows)


def _out_of_memory_table(record: MemdiffRecord) -> Table:
    snapshots = [record["before"], *record["between"], record["after"]]
    rows: list[Row] = [
        {
            "snapshot": snapshot["file"],
            "device": str(failure["device"]),
            "asked for": size(failure["size_bytes"]),
            "free then": size(failure["device_free_bytes"]),
            "site": failure["site"],
        }
        for snapshot in snapshots
        for failure in snapshot["out_of_memory"]
    ]
    total = sum(snapshot["out_of_memory_count"] for snapshot in snapshots)
    title = "Out of memory"
    if total > len(rows):
        title += f": the last {len(rows)} of {total:,}"
    return Table.of(title, rows)


def engine_table(record: MemdiffRecord) -> Table:
    """The totals of the minivllm engines that were alive in each snapshot."""
    sides = {"before": record["before"]["engines"], "after": record["after"]["engines"]}
    columns = {side: _engine_totals(engines) for side, engines in sides.items()}
    return Table.of_columns("Engine", columns if any(sides.values()) else {})


def _engine_totals(engines: list[EngineMemory]) -> dict[str, Quantity]:
    orphaned = sum(engine["orphaned_blocks"] for engine in engines)
    totals = {
        "Weights": size(sum(engine["weight_bytes"] for engine in engines)),
        "KV pool": size(sum(engine["kv_cache_bytes"] for engine in engines)),
        "Blocks owned by requests": count(sum(engine["owned_blocks"] for engine in engines)),
        "Blocks cached": count(sum(engine["cached_blocks"] for engine in engines)),
        "Blocks free": count(sum(engine["free_blocks"] for engine in engines)),
        "Blocks that no live request owns": count(orphaned),
        "Requests running": count(sum(engine["running_requests"] for engine in engines)),
        "Requests waiting": count(sum(engine["waiting_requests"] for engine in engines)),
    }
    return totals if engines else dict.fromkeys(totals, count(None))


def _flame_graph(record: MemdiffRecord, moment: Moment) -> Diagram:
    stacks = [(stack["frames"], *_sizes(stack, moment)) for stack in record["stacks"]]
    return flame_graph(f"Stacks at the {moment}", stacks)


def _timelines(record: MemdiffRecord) -> dict[str, Timeline]:
    timelines = {}
    for side in ("before", "after"):
        devices = record[side]["devices"]
        for device in devices:
            name = f"{side}, device {device['device']}" if len(devices) > 1 else side
            if any(event > 0 for event, _ in device["timeline"]):
                timelines[name] = device["timeline"]
    return timelines


def _timeline_chart(timelines: dict[str, Timeline]) -> Chart:
    series = []
    for name, timeline in timelines.items():
        last_event = max(event for event, _ in timeline)
        progress = [100 * event / last_event for event, _ in timeline]
        series.append(Series(name, progress, [num_bytes / 2**20 for _, num_bytes in timeline]))
    return Chart("lines", "Memory timeline", "% of the trace's events", "requested MiB", series)


def _sparkline_table(timelines: dict[str, Timeline]) -> Table:
    sizes = [num_bytes for timeline in timelines.values() for _, num_bytes in timeline]
    low = min(sizes, default=0)
    high = max(sizes, default=0)

    def sparkline(timeline: Timeline) -> str:
        last_event = max(event for event, _ in timeline)
        peaks: dict[int, int] = {}
        for event, num_bytes in timeline:
            column = event * (_SPARK_WIDTH - 1) // last_event
            peaks[column] = max(num_bytes, peaks.get(column, low))
        top_bar = len(_SPARK_BARS) - 1
        heights = [round(top_bar * (peak - low) / (high - low or 1)) for peak in peaks.values()]
        return "".join(_SPARK_BARS[height] for height in heights)

    scale = f"requested, from {format_size(low)} to {format_size(high)}"
    rows = [[name, sparkline(timeline)] for name, timeline in timelines.items()]
    return Table("Timeline", ["", scale], rows)
