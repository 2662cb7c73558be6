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
from minivllm_reports.document import Cell, Diagram, Document, Quantity, Row, Table
from minivllm_reports.quantities import change, count, counted, percent, size, size_change
from minivllm_reports.views import holders, memory_plots, resident
from minivllm_reports.views.flame import flame_graph

Moment = Literal["end", "peak"]

_OUTCOMES = {"passed": "Passed.", "failed": "Failed.", "refused": "Not judged."}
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


def _total(record: MemdiffRecord, moment: Moment) -> _Sizes:
    before, after = record["before"], record["after"]
    if moment == "end":
        return _Sizes(before["allocated_bytes"], after["allocated_bytes"])
    return _Sizes(before["peak_bytes"] or 0, after["peak_bytes"] or 0)


def _ranked_moments(record: MemdiffRecord) -> list[Moment]:
    """The one with the larger change comes first."""
    return sorted(_known_moments(record), key=lambda moment: -abs(_total(record, moment).delta))


def view(record: MemdiffRecord) -> Document:
    facts = {"Before": record["before"]["file"], "After": record["after"]["file"]}
    if between := [snapshot["file"] for snapshot in record["between"]]:
        facts["Between"] = between[0] if len(between) == 1 else counted(len(between), "snapshot")
    if record["device"] is not None:
        facts["Device"] = str(record["device"])
    moments = _ranked_moments(record)
    # A series is taken to find a leak, which shows at the end.
    is_leak = any(site.get("steady") for site in record["sites"])
    shown: Moment = "end" if is_leak else moments[0]
    engines = engine_table(record)
    same_engines = record["before"]["engines"] == record["after"]["engines"]
    held = holders.holder_tables(record)
    totals = _totals_table(record)
    # On a CPU the totals say little that the sites do not, so they make room for the holders.
    if _on_cpu(record) and any(table.rows and not table.is_detail for table in held):
        totals = totals.as_detail()
    document = Document(
        "Memory",
        facts,
        tables=[
            *held,
            sites_table(record, shown),
            totals,
            _out_of_memory_table(record),
            engines.as_detail() if same_engines else engines,
            *(sites_table(record, moment).as_detail() for moment in moments if moment != shown),
            steady_table(record).as_detail(),
            _devices_table(record).as_detail(),
            memory_plots.sparkline_table(record).as_detail(),
        ],
        charts=memory_plots.charts(record),
        diagrams=[_flame_graph(record, moment) for moment in dict.fromkeys([shown, *moments])],
        notes=_no_trace_notes(record),
        warnings=record["warnings"],
        conclusion=conclusion(record),
    )
    resident.add_to_memdiff(document, record)
    return document


def _on_cpu(record: MemdiffRecord) -> bool:
    return record["before"].get("on_cpu", False) and record["after"].get("on_cpu", False)


def _no_trace_notes(record: MemdiffRecord) -> list[str]:
    sides = (record["before"], record["after"])
    files = [snapshot["file"] for snapshot in sides if snapshot["peak_bytes"] is None]
    subject = f"{files[0]} has no" if len(set(files)) == 1 else "Neither snapshot has a"
    advice = " On a CPU, `minivllm record --exact` keeps one." if _on_cpu(record) else ""
    return [f"{subject} trace, so the peak is not known.{advice}"] if files else []


def conclusion(record: MemdiffRecord) -> str:
    sentences = [_OUTCOMES[record["outcome"]]] if record["outcome"] else []
    sentences += [gate["reason"] for gate in record["gates"]]
    largest, *others = _ranked_moments(record)
    sentences.append(_change_sentence(record, largest))
    # A larger change of the peak must not hide a leak.
    site = _leading_site(record, "end")
    if "end" in others and site and site is not _leading_site(record, largest):
        fell = _total(record, largest).delta < 0 < _total(record, "end").delta
        if fell or site.get("steady") or site.get("held_by"):
            sentences.append(_change_sentence(record, "end"))
    if record["between"]:
        num_steady = sum(site.get("steady", False) for site in record["sites"])
        subject = {0: "No site grows", 1: "1 site grows"}.get(num_steady)
        sentences.append(f"{subject or f'{num_steady:,} sites grow'} steadily.")
    return " ".join(sentences)


def _change_sentence(record: MemdiffRecord, moment: Moment) -> str:
    total = _total(record, moment)
    subject = "Peak memory" if moment == "peak" else "Memory at the end"
    if total.delta:
        verb = "grew" if total.delta > 0 else "fell"
        sentence = (
            f"{subject} {verb} to {format_size(total.after)} ({size_change(total.delta).text})"
        )
    else:
        sentence = f"{subject} stayed at {format_size(total.after)}"
    if site := _leading_site(record, moment):
        delta = _sizes(site, moment).delta
        name = site["site"] if _has_frames(site) else "memory with no frames"
        sentence += f": {name} {'grew' if delta > 0 else 'fell'} most ({size_change(delta).text})"
        is_kept = 0 < delta <= 2 * _sizes(site, "end").delta  # A holder is known only at the end.
        if is_kept and site["file"] and "held_by" in site:
            sentence += f", held by {site['held_by']}"
    return sentence + "."


def _leading_site(record: MemdiffRecord, moment: Moment) -> SiteGrowth | None:
    """The site that moved most in the direction of the total."""
    sign = -1 if _total(record, moment).delta < 0 else 1
    sites = [site for site in record["sites"] if sign * _sizes(site, moment).delta > 0]
    return max(sites, key=lambda site: abs(_sizes(site, moment).delta), default=None)


def _totals_table(record: MemdiffRecord) -> Table:
    before, after, delta = record["before"], record["after"], record["delta"]
    # On a CPU each block is a segment of just the size that was asked for.
    on_cpu = _on_cpu(record)
    old_sizes, new_sizes = _total_sizes(before), _total_sizes(after)
    rows: list[list[Cell]] = []
    for name, difference in _total_sizes(delta).items():
        old, new = old_sizes[name], new_sizes[name]
        relative = difference / old if old and difference is not None else None
        if (old, new) != (None, None) and (name in ("Allocated", "Peak") or not on_cpu):
            rows.append([name, size(old), size(new), size_change(difference), change(relative)])
    if not on_cpu:
        points = Quantity(delta["fragmentation"], f"{100 * delta['fragmentation']:+.1f} points")
        shares = [percent(before["fragmentation"]), percent(after["fragmentation"])]
        rows.append(["Fragmentation", *shares, points, ""])
    blocks = Quantity(delta["live_blocks"], f"{delta['live_blocks']:+,}".replace("+0", "0"))
    counts = [count(before["live_blocks"]), count(after["live_blocks"])]
    rows.append(["Live blocks", *counts, blocks, ""])
    caption = "" if on_cpu else "Free memory is stranded if its segment also holds a live block."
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
        cells: Row = {"site": name, "before": size(before), "after": size(after), "change": delta}
        if moment == "end" and name != "Total" and len(sites) == 1 and sites[0].get("steady"):
            cells["grows"] = "steadily"
        return cells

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
            "cause": failure.get("cause", ""),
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
    return flame_graph(f"Flame graph of the difference at the {moment}", stacks)
