"""build."""

from minivllm.records.record import Record
from minivllm_reports.document import Cell, Document, Table, count, size


def view(record: Record) -> Document:
    precision = "{dtype} weights, {kv_cache_dtype} KV, blocks of {block_size}".format(**record)
    facts = {"Model": f"{record['model_id']} ({precision})", "Triton": record["versions"]["triton"]}
    document = Document("GPU kernels", facts)
    columns = ["", "registers", "spills", "shared memory", "matrix instruction", ""]
    for built in record["targets"]:
        rows: list[list[Cell]] = [
            [
                *(_name(one), count(one["registers"]), size(one["spill_bytes"])),
                *(size(one["shared_bytes"]), one["matrix_instruction"] or "none"),
                "FAILED" if one["error"] else "ok",
            ]
            for one in built["variants"]
        ]
        document.tables.append(Table(built["target"], columns, rows))
        document.warnings += [
            f"{built['target']}, {_name(one)}: {one['error']}"
            for one in built["variants"]
            if one["error"]
        ]
        if built["cache_warmed"]:
            document.notes.append(
                f"Triton's cache now holds the kernels for this {built['target']}."
            )
    total = sum(len(built["variants"]) for built in record["targets"])
    document.conclusion = f"{total - record['failed']} of {total} variants compile and fit."
    return document


def _name(variant: Record) -> str:
    name, absent = variant["kernel"].removesuffix("_kernel"), variant["absent"]
    if name == "attention":
        stage = "decode" if variant["constants"]["SINGLE"] else "prefill"
        return f"attention, {stage}" + ("" if "log_totals" in absent else ", split")
    if name == "qkv":
        return "RoPE + cache" if "weight" in absent else "norm + QKV + RoPE + cache"
    return "norm" if name == "add_norm" and "update" in absent else name
