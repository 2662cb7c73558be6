"""The report of `build`."""

from minivllm.records.schemas.diagnostics import BuildRecord, CompiledVariant
from minivllm_reports.document import Document, Row, Table
from minivllm_reports.quantities import count, size
from minivllm_reports.views.common import at_commit


def view(record: BuildRecord) -> Document:
    precision = f"{record['dtype']} weights, {record['kv_cache_dtype']} KV"
    model = at_commit(record["model_id"], record.get("revision"))
    facts = {
        "Model": f"{model} ({precision}, blocks of {record['block_size']})",
        "Triton": record["versions"].get("triton", "version not known"),
    }
    document = Document("GPU kernels", facts)
    for target in record["targets"]:
        gpu = target["target"]
        variants = target["variants"]
        sizes = {str(one["constants"]["SIZE"]) for one in variants if "SIZE" in one["constants"]}
        document.tables.append(Table.of(gpu, [_row(one, len(sizes) > 1) for one in variants]))
        for variant in variants:
            if variant["error"]:
                document.warnings.append(f"{gpu}, {_name(variant)}: {variant['error']}")
        if target["cache_warmed"]:
            document.notes.append(f"Triton's cache now holds the kernels for this {gpu}.")
    total = sum(len(target["variants"]) for target in record["targets"])
    document.conclusion = (
        f"{total - record['failed']} of {total} kernel variants compile and fit the GPU."
    )
    return document


def _row(variant: CompiledVariant, heads_differ: bool) -> Row:
    head_size = heads_differ and variant["constants"].get("SIZE")
    return {
        "kernel": f"{_name(variant)} (heads of {head_size})" if head_size else _name(variant),
        "registers": count(variant["registers"]),
        "spills": size(variant["spill_bytes"]),
        "shared memory": size(variant["shared_bytes"]),
        "matrix instruction": variant["matrix_instruction"] or "none",
        "result": "FAILED" if variant["error"] else "ok",
    }


def _name(variant: CompiledVariant) -> str:
    """What a variant does, from its constants and from the arguments that it leaves out."""
    kernel = variant["kernel"].removesuffix("_kernel")
    absent = variant["absent"]
    if kernel == "attention":
        stage = "decode" if variant["constants"].get("SINGLE") else "prefill"
        return f"attention, {stage}" if "log_totals" in absent else f"attention, {stage}, split"
    if kernel == "qkv":
        return "RoPE + cache" if "weight" in absent else "norm + QKV + RoPE + cache"
    if kernel == "rope_cache":
        cached = "values" if variant["constants"].get("PLANE") else "keys"
        return "RoPE, queries" if "slots" in absent else f"cache, {cached}"
    return "norm" if kernel == "add_norm" and "update" in absent else kernel
