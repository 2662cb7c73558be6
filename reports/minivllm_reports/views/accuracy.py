"""The reports of `quantize` and `verify`."""

import math
from collections import Counter

from minivllm.records.schemas.diagnostics import (
    DeterminismCheck,
    LayerErrors,
    LogitErrors,
    MatrixChoice,
    QuantizeRecord,
    VerifyRecord,
)
from minivllm.utils.units import format_size
from minivllm_reports.document import Chart, Document, Row, Series, Table
from minivllm_reports.quantities import count, percent, precise, precise_change, size
from minivllm_reports.views.common import at_commit, engine_facts

_UNQUANTISED = "unquantised"
_MAX_CURVES = 8  # More would share colours.


def quantize_view(record: QuantizeRecord) -> Document:
    options = record["options"]
    group_size = options["group_size"]
    groups = f"groups of {group_size}" if group_size else "a scale for each row"
    tokens = f"{record['held_out_tokens']:,} tokens held out to measure"
    if record["calibration_tokens"]:
        tokens = f"{record['calibration_tokens']:,} tokens to calibrate, {tokens}"
    source = options["calibration"] or (
        "the model's own" if "matrices" in record else "Python's manual"
    )
    facts = {
        "Model": at_commit(record["model_id"], options.get("revision")),
        "Method": f"{options['method']}, {options['bits']} bits, {groups}",
        "Text": f"{source}: {tokens}",
        "Engine": record["setting"],
    }
    conclusion = (
        f"Wrote {record['output']}: {format_size(record['output_bytes'])} of weights, "
        f"from {format_size(record['source_bytes'])}."
    )
    if "bits_per_weight" in record:
        conclusion = f"{conclusion[:-1]}, at {record['bits_per_weight']:.2f} bits a weight."
    losses = _logit_table("Against the original", record)
    if matrices := record.get("matrices"):
        facts["Method"] = "mixed, with one of ggml's block types for each matrix"
        tables = [losses, _types_table(matrices), _matrices_table(matrices).as_detail()]
        return Document("Quantize", facts, tables=tables, conclusion=conclusion)
    title = "Sensitivity: the KL with only one layer quantised"
    rows: list[Row] = [
        {
            "layer": count(layer["layer"]),
            "KL": precise(layer["kl"]),
            "state": layer["state"].replace("kept wide", "left unquantised"),
        }
        for layer in record["layers"]
    ]
    curve = _curve("KL", [layer["kl"] for layer in record["layers"]])
    return Document(
        "Quantize",
        facts,
        tables=[Table.of(title, rows), losses],
        charts=[Chart("points", title, "layer", "mean KL", [curve])],
        warnings=record["warnings"],
        conclusion=conclusion,
    )


def _types_table(matrices: list[MatrixChoice]) -> Table:
    counts = Counter((matrix["type"] or _UNQUANTISED, matrix["matrix"]) for matrix in matrices)
    names = dict.fromkeys(matrix["matrix"] for matrix in matrices)
    columns = {
        type: {name: count(counts[type, name]) for name in names} for type, _ in sorted(counts)
    }
    return Table.of_columns("Matrices of each type", columns)


def _matrices_table(matrices: list[MatrixChoice]) -> Table:
    rows: list[Row] = [
        {
            "layer": count(matrix["layer"]),
            "matrix": matrix["matrix"],
            "type": matrix["type"] or _UNQUANTISED,
            "size": size(matrix["bytes"]),
            "KL (nats)": precise(matrix["kl"]),
        }
        for matrix in matrices
    ]
    return Table.of("Each matrix", rows, "The KL is an estimate, with only that matrix quantised.")


def verify_view(record: VerifyRecord) -> Document:
    limits = [f"{name} {value:g}" for name, value in record["limits"].items() if value is not None]
    reference = at_commit(record["reference_id"], record.get("reference_revision"))
    facts = engine_facts(record) | {
        "Reference": f"{reference}, run by transformers in float32",
        **_file_facts(record),
        "Text": f"{record['tokens']:,} tokens of {record['text'] or 'the default text'}",
        "Limits": ", ".join(limits),
    }
    caption = (
        "An operation's own error is measured with the reference's inputs, "
        "so earlier errors do not count."
    )
    layers = [_layer_row(layer) for layer in record["layers"]]
    determinism = [
        {"request": check["way"], "log-probabilities": _determinism_result(check)}
        for check in record["determinism"] or []
    ]
    return Document(
        "Verify",
        facts,
        tables=[
            Table.of("Relative error", layers, caption).as_detail(),
            _logit_table("Predictions", record),
            Table.of("Against the same request alone", determinism),
        ],
        charts=_error_charts([layer for layer in record["layers"] if layer["layer"] is not None]),
        notes=record["notes"],
        conclusion="Failed: " + " ".join(record["failures"]) if record["failures"] else "Passed.",
    )


def _file_facts(record: VerifyRecord) -> dict[str, str]:
    sides = {
        "Model's files": (record.get("file_bytes"), record.get("bits_per_weight")),
        "Reference's files": (
            record.get("reference_file_bytes"),
            record.get("reference_bits_per_weight"),
        ),
    }
    return {
        name: f"{format_size(nbytes)} ({nbytes:,} bytes), {bits:.2f} bits a weight"
        for name, (nbytes, bits) in sides.items()
        if nbytes and bits
    }


def _layer_row(layer: LayerErrors) -> Row:
    errors = {
        operation: math.inf if error is None else error
        for operation, error in layer["operations"].items()
    }
    worst = max(errors, key=errors.__getitem__, default="")
    return {
        "layer": "embedding and head" if layer["layer"] is None else str(layer["layer"]),
        "accumulated error": precise(layer["error"]),
        "worst operation": worst,
        "its own error": "not finite"
        if math.inf in errors.values()
        else precise(errors.get(worst)),
    }


def _error_charts(layers: list[LayerErrors]) -> list[Chart]:
    if not layers:
        return []
    accumulated = [_curve("residual stream", [layer["error"] for layer in layers])]
    operations = dict.fromkeys(name for layer in layers for name in layer["operations"])
    by_operation = [
        _curve(operation, [layer["operations"].get(operation) for layer in layers])
        for operation in operations
        if operation != "output"
    ]
    by_operation.sort(key=lambda curve: -max(curve.y, default=0))
    title = "Each operation's own error"
    if len(by_operation) > _MAX_CURVES:
        title = f"Own error of the {_MAX_CURVES} worst operations"
    return [
        Chart("points", "Accumulated error", "layer", "relative error", accumulated).as_detail(),
        Chart("lines", title, "layer", "relative error", by_operation[:_MAX_CURVES]),
    ]


def _curve(name: str, by_layer: list[float | None]) -> Series:
    known = {layer: value for layer, value in enumerate(by_layer) if value is not None}
    return Series(name, list(known), list(known.values()))


def _determinism_result(check: DeterminismCheck) -> str:
    if check["not_tried"]:
        return f"not tried: {check['not_tried']}"
    if check["identical"]:
        return "bit-identical"
    tokens = "the same" if check["same_tokens"] else "other"
    return f"differ from output token {check['first_difference']} on, with {tokens} tokens"


def _logit_table(title: str, errors: LogitErrors) -> Table:
    figures = {
        "Mean KL (nats)": precise(errors["kl"]),
        "Top-1 agreement": percent(errors["top1_agreement"]),
        "Logit error, RMS": precise(errors["rms_logit_error"]),
        "Logit error, largest": precise(errors["max_logit_error"]),
        "Perplexity": precise(errors["perplexity"]),
        "Reference perplexity": precise(errors["reference_perplexity"]),
        "Change in perplexity": precise_change(errors["perplexity_change"]),
    }
    return Table.of_columns(title, {"value": figures})
