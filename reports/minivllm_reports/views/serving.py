"""The report of `bench serve`."""

from dataclasses import replace
from typing import cast

from minivllm.records.schemas.bench import RateSearch, ServeRecord
from minivllm.records.schemas.common import EngineInfo
from minivllm_reports.document import Chart, Detail, Document, Mark, Row, Series, Table
from minivllm_reports.quantities import count, number, percent
from minivllm_reports.views.common import engine_facts
from minivllm_reports.views.throughput import result_document
from minivllm_reports.views.workload import rate_unit


def view(record: ServeRecord) -> Document:
    if record["options"]:
        facts = engine_facts(cast(EngineInfo, record))
    else:
        server = f"{record['base_url']} ({record['setting']})"
        facts = {"Model": record["model_id"], "Server": server}
    if adapters := record.get("lora_modules"):
        facts["Adapters"] = ", ".join(adapters)
    document = result_document("Serving", facts, record)
    counter = record["token_count_source"] or "nothing"
    document.notes.append(Detail(f"Tokens were counted by {counter}."))
    if record.get("embeddings") and record["completed"]:
        _as_embeddings(document, record)
    if record["rate_search"]:
        _add_rate_search(document, record["rate_search"], rate_unit(record["workload"]))
    return document


def _as_embeddings(document: Document, record: ServeRecord) -> None:
    """An embedding comes whole, so figures of output tokens would say nothing."""
    rate, latency = number(record["request_throughput"]).text, number(record["median_e2el_ms"]).text
    tokens = number(record["total_input_tokens"] / record["duration"]).text
    failures = f"{record['failed']:,} request(s) failed. " if record["failed"] else ""
    document.conclusion = (
        f"{failures}The server embeds {rate} texts/s, or {tokens} tok/s; "
        f"the median request takes {latency} ms."
    )
    document.headlines = {"throughput": f"{rate} texts/s", "latency, median": f"{latency} ms"}
    document.facts["Workload"] = document.facts["Workload"].replace(" in and 1 out", " to embed")
    table = document.tables[0]
    rows = [row for row in table.rows if row[0] not in ("TTFT", "TPOT", "ITL")]
    document.tables[0] = replace(table, rows=rows, caption="")
    document.notes.append(Detail("An embedding counts as one output token."))


def _add_rate_search(document: Document, search: RateSearch, unit: str) -> None:
    trials = sorted(search["trials"], key=lambda trial: trial["request_rate"])
    rows: list[Row] = [
        {
            f"offered {unit}": number(trial["request_rate"]),
            "done req/s": number(trial["request_throughput"]),
            "failed requests": count(trial["failed"]),
            "met the objectives": percent(trial["attainment"]),
            "p90 TTFT (ms)": number(trial["p90_ttft_ms"]),
            "p90 TPOT (ms)": number(trial["p90_tpot_ms"]),
            "p90 end to end (ms)": number(trial["p90_e2el_ms"]),
        }
        for trial in trials
    ]
    table = Table.of("Rates tried", rows, "The objectives are those of --goodput.")
    document.tables.append(table.as_detail())
    rates = [trial["request_rate"] for trial in trials]
    curve = Series("rates tried", rates, [100 * trial["attainment"] for trial in trials])
    title = "Requests that met the objectives"
    wanted = f"{search['attainment']:.0%} of requests"
    marks = [Mark("y", 100 * search["attainment"], f"wanted: {search['attainment']:.0%}")]
    chart = Chart("dots", title, f"offered {unit}", "% of requests", [curve], marks)
    document.charts = [chart, *(other.as_detail() for other in document.charts)]

    rate = search["max_request_rate"]
    if rate is None:
        document.conclusion = f"At no rate did {wanted} meet the objectives."
        return
    document.headlines = {"highest rate that passed": f"{rate:.3g} {unit}", **document.headlines}
    document.conclusion = (
        f"The highest rate at which {wanted} met the objectives is {rate:.3g} {unit}."
    )
    if rate == search["request_throughput"]:
        document.conclusion += " That is the server's whole throughput."
