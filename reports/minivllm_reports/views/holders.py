"""Who holds the memory that grew, in the report of `memdiff`."""

from minivllm.records.schemas.memdiff import MemdiffRecord, SiteGrowth
from minivllm_reports.document import Row, Table
from minivllm_reports.quantities import count, size_change

MAX_SHOWN = 3  # The rest wait for --verbose.
MIN_SHARE = 0.01  # Of the largest growth, for a site to be shown at first.
MIN_UNCOUNTED_BYTES = 64 << 10


def _growth(site: SiteGrowth) -> int:
    return site["after_bytes"] - site["before_bytes"]


def holder_tables(record: MemdiffRecord) -> list[Table]:
    grown = [site for site in record["sites"] if _growth(site) > 0 and "held_by" in site]
    grown = grown[: record["top"]]
    shown = [site for site in grown[:MAX_SHOWN] if _growth(site) >= MIN_SHARE * _growth(grown[0])]
    rest = grown[len(shown) :]
    return [
        Table.of("Who holds it", list(map(_site_row, shown))),
        Table.of("Who holds the smaller sites", list(map(_site_row, rest))).as_detail(),
        _other_holders_table(grown).as_detail(),
        _uncounted_table(record),
    ]


def _site_row(site: SiteGrowth) -> Row:
    heading = site["site"]
    if "shape" in site:
        heading += f": {site.get('count', 0):,} live, mostly {site.get('dtype', '')}{site['shape']}"
    lines = [heading, site.get("source"), f"held by {site['held_by']}"]
    return {"change": size_change(_growth(site)), "site": "\n  ".join(filter(None, lines))}


def _other_holders_table(sites: list[SiteGrowth]) -> Table:
    rows: list[Row] = [
        {"site": site["site"], "change": size_change(one["delta_bytes"]), "held by": one["held_by"]}
        for site in sites
        for one in site.get("other_holders", [])
    ]
    return Table.of("Other holders that grew", rows)


def _uncounted_table(record: MemdiffRecord) -> Table:
    grown = record.get("uncounted", [])[: record["top"]]
    large = [one for one in grown if one["delta_bytes"] >= MIN_UNCOUNTED_BYTES][:MAX_SHOWN]
    rows: list[Row] = [
        {
            "held by": one["held_by"],
            "new items": count(one["delta_count"]),
            "change": size_change(one["delta_bytes"]),
        }
        for one in large or grown
    ]
    caption = "The size of Python objects is estimated from a few of them."
    table = Table.of("Also growing, outside the totals", rows, caption)
    return table if large else table.as_detail()
