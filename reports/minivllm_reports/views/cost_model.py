"""The report of a cost model."""

from minivllm.records.schemas.tune import (
    CostModelRecord,
)
from minivllm_reports.document import Document, Row, Table
from minivllm_reports.quantities import (
    count,
    in_ms,
    number,
)


def view(record: CostModelRecord) -> Document:
    by_tokens: dict[float, Row] = {}
    for curve in ("decode", "prefill", "head"):
        for num_tokens, seconds in record[curve]:
            row = by_tokens.setdefault(num_tokens, {"tokens": count(num_tokens)})
            row[curve] = in_ms(seconds)
    step_rows = [by_tokens[num_tokens] for num_tokens in sorted(by_tokens)]
    attention_rows: list[Row] = [
        {
            "block size": block_size,
            "decoding alone": number(1e9 * alone),
            "in a batch": number(1e9 * batched),
            "in a prompt": number(1e9 * prefill),
        }
        for block_size, (alone, batched, prefill) in record["attention"].items()
    ]
    caption = "Decode is a whole step, prefill the layers alone, and head the logits and sampling."
    tables = [
        Table.of("Milliseconds per step, without attention", step_rows, caption),
        Table.of("Attention: nanoseconds for a query and a key", attention_rows),
    ]
    facts = {"Model": record["model_id"], "Engine": record["setting"]}
    if options := record.get("options"):
        facts["Options"] = " ".join(f"{name}={value}" for name, value in options.items())
    return Document("Cost model", facts, tables, warnings=record.get("warnings", []))
