"""The report of `tune block-size`."""

from dataclasses import replace

from minivllm.records.schemas.tune import (
    BlockSizeCandidate,
    BlockSizeRecord,
)
from minivllm_reports.document import Chart, Document, Row, Series, Table
from minivllm_reports.quantities import (
    count,
    number,
    percent,
    precise_percent,
)
from minivllm_reports.views.tune import (
    advise,
    has_arrivals,
    role_highlights,
    roles_of,
    simulated_document,
    speed_column,
    with_role,
)

_EMPTY_POOL = 0.01  # At a lower peak, how many requests would fit says nothing.


def view(record: BlockSizeRecord) -> Document:
    chosen = record["recommended"]["block_size"]
    candidates = {candidate["block_size"]: candidate for candidate in record["candidates"]}
    present = None
    if "present" in record:
        present = record["present"]["block_size"]
        candidates[present] = record["present"]
    ordered = [candidates[block_size] for block_size in sorted(candidates)]
    roles = [roles_of(one["block_size"], present, chosen) for one in ordered]
    rows = [_block_size_row(record, *pair) for pair in zip(ordered, roles, strict=True)]
    caption = "Waste is the share of a request's KV slots that are empty when it finishes."
    document = simulated_document("Block size", record, [Table.of("Estimates", rows, caption)])

    names = [str(one["block_size"]) for one in ordered]
    wastes = [100 * one["waste_at_finish"] for one in ordered]
    heading, speeds = speed_column(record, ordered)
    series = [Series("block size", wastes, speeds, names)]
    title = "Estimated speed against waste, by block size"
    chart = Chart("dots", title, "waste at finish (% of KV slots)", heading, series)
    timelines = [
        Series(
            f"block size {one['block_size']} ({', '.join(its_roles)})",
            [seconds for seconds, _ in one["kv_timeline"]],
            [100 * share for _, share in one["kv_timeline"]],
        )
        for one, its_roles in zip(ordered, roles, strict=True)
        if its_roles
    ]
    document.charts[:0] = [
        replace(chart, highlights=role_highlights(wastes, speeds, roles)),
        Chart("lines", "KV held over time", "simulated seconds", "% of the pool held", timelines),
    ]
    advice = f"Use block size {chosen}"
    if present:
        advice = f"Change block size from {present} to {chosen}"
        advice = f"Keep block size {present}" if present == chosen else advice
    document.conclusion = advise(record, advice, record["recommended"]["reason"])
    return document


def _block_size_row(record: BlockSizeRecord, one: BlockSizeCandidate, roles: list[str]) -> Row:
    """A column that would say nothing for this workload is left out."""
    heading, [speed] = speed_column(record, [one])
    row: Row = {"block size": with_role(str(one["block_size"]), roles), heading: number(speed)}
    if has_arrivals(record):
        row["p99 TTFT ms"] = number(one["p99_ttft_ms"])
    row["waste at finish"] = precise_percent(one["waste_at_finish"])
    if any(other["peak_kv_usage"] >= _EMPTY_POOL for other in record["candidates"]):
        if "requests_that_fit" in one:
            row["requests that fit"] = number(one["requests_that_fit"])
        row["peak of pool"] = percent(one["peak_kv_usage"])
    if any(other["prefix_cache_hit_rate"] for other in record["candidates"]):
        row["prefix hits"] = percent(one["prefix_cache_hit_rate"])
    if any(other["preemptions"] for other in record["candidates"]):
        row["preemptions"] = count(one["preemptions"])
    return row
