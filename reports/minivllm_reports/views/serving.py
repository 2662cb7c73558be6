"""The report of `bench serve`."""

from typing import cast

from minivllm.records.schemas.bench import RateSearch, ServeRecord
from minivllm.records.schemas.common import EngineInfo
from minivllm_reports.document import Chart, Document, Row, Series, Table
from minivllm_reports.quantities import count, number, percent
from minivllm_reports.views.common import engine_facts
from minivllm_reports.views.throughput import result_document


def view(record: ServeRecord) -> Document:
    if record["options"]:
        facts = engine_facts(cast(EngineInfo, record))
    else:
        server = f"{record['base_url']} ({record['setting']})"
        facts = {"Model": record["model_id"], "Server": server}
    document = result_document("Serving", facts, record)
    document.notes.append(f"Tokens were counted by {record['token_count_source'] or 'nothing'}.")
    if record["rate_search"]:
        _add_rate_search(document, record["rate_search"])
    return document


def _add_rate_search(document: Document, search: RateSearch) -> None:
    trials = sorted(search["trials"], key=lambda trial: trial["request_rate"])
    rows: list[Row] = [
        {
            "offered req/s": number(trial["request_rate"]),
            "done req/s": number(trial["request_throughput"]),
            "failed": count(trial["failed"]),
            "met the objectives": percent(trial["attainment"]),
            "p90 TTFT (ms)": number(trial["p90_ttft_ms"]),
            "p90 TPOT (ms)": number(trial["p90_tpot_ms"]),
            "p90 end to end (ms)": number(trial["p90_e2el_ms"]),
        }
        for trial in trials
    ]
    document.tables.append(Table.of("Rates tried", rows, "The objectives are --goodput's limits."))
    rates = [trial["request_rate"] for trial in trials]
    curve = Series("rates tried", rates, [100 * trial["attainment"] for trial in trials])
    title = "Requests that met the objectives"
    document.charts.append(Chart("dots", title, "offered req/s", "% of requests", [curve]))

    rate = search["max_request_rate"]
    wanted = f"{search['attainment']:.0%} of requests"
    if rate is None:
        document.conclusion = f"At no rate did {wanted} meet the objectives."
        return
    document.conclusion = (
        f"The highest rate at which {wanted} met the objectives is {rate:.3g} req/s."
    )
    if rate == search["request_throughput"]:
        document.conclusion += " That is the server's whole throughput."
