"""bench serve."""

from minivllm.records.record import Record
from minivllm_reports.document import Cell, Chart, Document, Series, Table, count, number, share
from minivllm_reports.views import throughput
from minivllm_reports.views.common import titled


def view(record: Record) -> Document:
    document = throughput.view(record)
    document.title = titled("Serving", record)
    document.notes.append(f"Tokens were counted by {record['token_count_source'] or 'nothing'}.")
    if search := record["rate_search"]:
        _add_search(document, search)
    return document


def _add_search(document: Document, search: Record) -> None:
    trials = sorted(search["trials"], key=lambda trial: trial["request_rate"])
    rows: list[list[Cell]] = [
        [
            number(trial["request_rate"]),
            number(trial["request_throughput"]),
            count(trial["failed"]),
            share(trial["attainment"]),
            *(number(trial[f"p90_{name}_ms"]) for name in ("ttft", "tpot", "e2el")),
        ]
        for trial in trials
    ]
    columns = [
        "offered req/s",
        "done req/s",
        "failed",
        "met the objectives",
        "p90 TTFT (ms)",
        "p90 TPOT (ms)",
        "p90 end to end (ms)",
    ]
    document.tables.append(Table("Rates tried", columns, rows))
    curve = Series(
        "attainment", [one["request_rate"] for one in trials], [one["attainment"] for one in trials]
    )
    document.charts.append(
        Chart("dots", "Requests that met the objectives", "req/s", "share", [curve])
    )
    rate, wanted = search["max_request_rate"], f"{search['attainment']:.0%} of requests"
    if rate is None:
        document.conclusion = f"At no rate did {wanted} meet the objectives."
    else:
        capped = " That is the server's whole throughput." * (rate == search["request_throughput"])
        document.conclusion = (
            f"The highest rate at which {wanted} met the objectives is {rate:.3g} a second.{capped}"
        )
