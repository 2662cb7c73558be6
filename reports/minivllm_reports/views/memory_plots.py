"""Memory over time: within a trace, and across a series of snapshots."""

import math
import re
from collections.abc import Sequence
from itertools import pairwise

from minivllm.records.schemas.memdiff import MemdiffRecord, SiteTimeline
from minivllm.utils.units import format_size
from minivllm_reports.document import Chart, Mark, Series, Table

Timeline = list[list[int]]  # Pairs of an event's number and the requested bytes after it.
Band = tuple[str, Sequence[int]]  # A site, and its bytes at each point.

_MAX_BANDS = 7
_UNITS = {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10}
_SPARK_BARS = "▁▂▃▄▅▆▇█"
_SPARK_WIDTH = 48


def charts(record: MemdiffRecord) -> list[Chart]:
    if "site_timelines" not in record:  # An older record has only the totals.
        traces = [_totals_chart(_timelines(record))]
    else:
        traces = [_trace_chart(record, trace) for trace in reversed(record["site_timelines"])]
    if record["between"]:
        return [_series_chart(record), *traces[:1], *(chart.as_detail() for chart in traces[1:])]
    return traces


def _series_chart(record: MemdiffRecord) -> Chart:
    snapshots = [record["before"], *record["between"], record["after"]]
    bands = [
        (site["site"], site["series_bytes"]) for site in record["sites"] if "series_bytes" in site
    ]
    bands.sort(key=lambda band: (max(band[1]) - min(band[1]), max(band[1])), reverse=True)
    x_label, x = "seconds", [one.get("seconds", math.nan) for one in snapshots]
    if not all(
        early < late for early, late in pairwise(x)
    ):  # They are of several runs, or untimed.
        x_label, x = "snapshot", list(range(1, len(snapshots) + 1))
    points = list(zip(x, (one["allocated_bytes"] for one in snapshots), strict=True))
    return _stacked("Allocated memory in each snapshot, by site", x_label, points, bands, {})


def _trace_chart(record: MemdiffRecord, trace: SiteTimeline) -> Chart:
    title = f"{trace['snapshot'].capitalize()}: requested memory over the trace, by site"
    if len(record[trace["snapshot"]]["devices"]) > 1:
        title += f", on device {trace['device']}"
    bands = [(site["site"], site["bytes"]) for site in trace["sites"]]
    # The other side's peak puts the two plots on one scale.
    peaks = {
        f"peak {other['snapshot']}": max((total for _, total in other["timeline"]), default=0)
        for other in record.get("site_timelines", [])
        if other is not trace
    }
    return _stacked(title, "allocations and frees so far", trace["timeline"], bands, peaks)


def _stacked(
    title: str,
    x_label: str,
    points: Sequence[Sequence[float]],
    bands: Sequence[Band],
    levels: dict[str, int],
) -> Chart:
    """`bands` has first the site that varies most. It goes on top, where it moves no other."""
    totals = [total for _, total in points]
    bands = [band for band in bands if len(band[1]) == len(points)]
    bands = ([band for band in bands if len(set(band[1])) > 1] or bands)[:_MAX_BANDS]
    rest = [total - sum(sizes[i] for _, sizes in bands) for i, total in enumerate(totals)]
    unit = next((name for name in _UNITS if max(totals, default=0) >= _UNITS[name]), "KiB")
    x = [point for point, _ in points]
    series = [
        Series(_short(name), x, [max(size, 0) / _UNITS[unit] for size in sizes])
        for name, sizes in [*bands, ("(other sites)", rest)]
    ]
    marks = [Mark("y", size / _UNITS[unit], name) for name, size in levels.items()]
    return Chart("areas", title, x_label, unit, series if len(x) > 1 and any(totals) else [], marks)


def _short(site: str) -> str:
    """Without its file's folders."""
    return re.sub(r"^[^ (]*/", "", site)


def _timelines(record: MemdiffRecord) -> dict[str, Timeline]:
    timelines = {}
    for side in ("before", "after"):
        devices = record[side]["devices"]
        for device in devices:
            name = f"{side}, device {device['device']}" if len(devices) > 1 else side
            if any(event > 0 for event, _ in device["timeline"]):
                timelines[name] = device["timeline"]
    return timelines


def _totals_chart(timelines: dict[str, Timeline]) -> Chart:
    series = []
    for name, timeline in timelines.items():
        last_event = max(event for event, _ in timeline)
        progress = [100 * event / last_event for event, _ in timeline]
        series.append(Series(name, progress, [num_bytes / 2**20 for _, num_bytes in timeline]))
    return Chart("lines", "Memory timeline", "% of the trace's events", "requested MiB", series)


def sparkline_table(record: MemdiffRecord) -> Table:
    timelines = _timelines(record)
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
