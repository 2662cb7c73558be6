"""quantize and verify."""

from minivllm.records.record import Record
from minivllm_reports.document import (
    Cell,
    Chart,
    Document,
    Series,
    Table,
    count,
    fine,
    fine_change,
    share,
    size,
)
from minivllm_reports.views.common import engine_facts


def quantize_view(record: Record) -> Document:
    options, layers = record["options"], record["layers"]
    groups = (
        f"groups of {options['group_size']}" if options["group_size"] else "a scale for each row"
    )
    source = options["calibration"] or "Python's manual"
    fitted = f"{record['calibration_tokens']:,} tokens to calibrate, " * bool(
        record["calibration_tokens"]
    )
    facts = {
        "Model": record["model_id"],
        "Method": f"{options['method']}, {options['bits']} bits, {groups}",
        "Text": f"{source}: {fitted}{record['held_out_tokens']:,} held out to measure",
        "Engine": record["setting"],
    }
    rows: list[list[Cell]] = [
        [count(one["layer"]), fine(one["kl"]), one["state"]] for one in layers
    ]
    result = _predictions(record, "Against the original")
    sizes = size(record["output_bytes"]).text, size(record["source_bytes"]).text
    curve = Series("KL", [one["layer"] for one in layers], [one["kl"] for one in layers])
    title = "Sensitivity: the KL with only one layer quantised"
    return Document(
        "Quantize",
        facts,
        [Table(title, ["layer", "KL", ""], rows), result],
        [Chart("points", title, "layer", "mean KL", [curve])],
        warnings=list(record["warnings"]),
        conclusion=f"Wrote {record['output']}: {sizes[0]} of weights, from {sizes[1]}.",
    )


def verify_view(record: Record) -> Document:
    limits = record["limits"]
    facts = engine_facts(record) | {
        "Reference": f"{record['reference_id']}, by transformers in float32",
        "Text": f"{record['tokens']:,} tokens of {record['text'] or 'the default text'}",
        "Limits": ", ".join(
            f"{name} {value:g}" for name, value in limits.items() if value is not None
        ),
    }
    tables, charts = _by_layer(record["layers"]) if record["layers"] else ([], [])
    tables.append(_predictions(record, "Predictions"))
    if record["determinism"]:
        ways = [[one["way"], _sameness(one)] for one in record["determinism"]]
        tables.append(Table("Against the same request alone", ["", "log-probabilities"], ways))
    conclusion = "Failed: " + " ".join(record["failures"]) if record["failures"] else "Passed."
    return Document("Verify", facts, tables, charts, list(record["notes"]), conclusion=conclusion)


def _by_layer(points: list[Record]) -> tuple[list[Table], list[Chart]]:
    *layers, outside = points
    rows: list[list[Cell]] = [
        [str(one["layer"]), fine(one["error"]), *_worst(one)] for one in layers
    ]
    rows.append(["embedding and head", fine(None), *_worst(outside)])
    columns = ["layer", "built up after it", "worst operation", "its own error"]
    names = [name for name in layers[0]["operations"] if name != "output"]
    own = [_curve(name, [one["operations"].get(name) for one in layers]) for name in names]
    charts = [
        Chart(
            "points",
            "Error built up after each layer",
            "layer",
            "relative error",
            [_curve("residual stream", [one["error"] for one in layers])],
        ),
        Chart(
            "lines",
            "Each operation's own error, from exact inputs",
            "layer",
            "relative error",
            own,
        ),
    ]
    return [Table("Relative error", columns, rows)], charts


def _worst(layer: Record) -> list[Cell]:
    errors = layer["operations"]
    name = max(errors, key=lambda one: float("inf") if errors[one] is None else errors[one])
    return [name, "not finite" if errors[name] is None else fine(errors[name])]


def _curve(name: str, values: list[float | None]) -> Series:
    known = {layer: value for layer, value in enumerate(values) if value is not None}
    return Series(name, list(known), list(known.values()))


def _sameness(result: Record) -> str:
    if result["not_tried"]:
        return f"not tried: {result['not_tried']}"
    if result["identical"]:
        return "bit-identical"
    tokens = "the same" if result["same_tokens"] else "other"
    return f"differ from output token {result['first_difference']} on, with {tokens} tokens"


def _predictions(record: Record, title: str) -> Table:
    rows: list[list[Cell]] = [
        ["Mean KL (nats)", fine(record["kl"])],
        ["Top-1 agreement", share(record["top1_agreement"])],
        ["Logit error, RMS", fine(record["rms_logit_error"])],
        ["Logit error, largest", fine(record["max_logit_error"])],
        ["Perplexity", fine(record["perplexity"])],
        ["The reference's", fine(record["reference_perplexity"])],
        ["Change", fine_change(record["perplexity_change"])],
    ]
    return Table(title, ["", "value"], rows)
