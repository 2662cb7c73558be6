"""The report of `run`."""

from minivllm.records.schemas.bench import RunRecord
from minivllm_reports.document import Document, Row, Table
from minivllm_reports.quantities import count
from minivllm_reports.views.common import engine_facts


def view(record: RunRecord) -> Document:
    rows: list[Row] = [
        {
            "": str(number),
            "prompt": output["prompt"] or str(output["prompt_token_ids"]),
            "output": output["text"] or str(output["token_ids"]),
            "tokens": count(len(output["token_ids"])),
            "finish reason": output["finish_reason"],
        }
        for number, output in enumerate(record["outputs"], 1)
    ]
    facts = engine_facts(record)
    throughput = f"{record['output_throughput']:,.1f} output tok/s"
    facts["Speed"] = f"{throughput}, first token in {record['ttft_ms']:,.0f} ms"
    return Document("Generation", facts, [Table.of("Outputs", rows)])
