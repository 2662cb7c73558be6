"""run."""

from minivllm.records.record import Record
from minivllm_reports.document import Cell, Document, Table, count
from minivllm_reports.views.common import engine_facts


def view(record: Record) -> Document:
    rows: list[list[Cell]] = [
        [
            str(index),
            output["prompt"] or str(output["prompt_token_ids"]),
            output["text"] or str(output["token_ids"]),
            count(len(output["token_ids"])),
            output["finish_reason"],
        ]
        for index, output in enumerate(record["outputs"], 1)
    ]
    speed = "{output_throughput:,.1f} output tok/s, first token in {ttft_ms:,.0f} ms".format(
        **record
    )
    table = Table("Outputs", ["", "prompt", "output", "tokens", "ended by"], rows)
    return Document("Generation", engine_facts(record) | {"Speed": speed}, [table])
