"""What a report says about each kind of record."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from minivllm.errors import InputError
from minivllm_reports.document import Detail, Document

# A view's module is imported on first use, so that a command loads only its own view and schema.
_VIEWS = {
    "run": "generation:view",
    "bench.throughput": "throughput:view",
    "bench.latency": "throughput:view",
    "bench.serve": "serving:view",
    "bench.workload": "workload:view",
    "bench.sweep": "sweep:view",
    "bench.kernels": "kernels:view",
    "bench.counts": "counts:view",
    "bench.startup": "startup:view",
    "bench.compare": "comparison:view",
    "bench.ab": "comparison:view",
    "bench.history": "history:view",
    "bench.bisect": "bisect:view",
    "profile": "profile:view",
    "memdiff": "memdiff:view",
    "quantize": "accuracy:quantize_view",
    "verify": "accuracy:verify_view",
    "build": "build:view",
    "doctor": "doctor:view",
    "tune.block-size": "tune_block_size:view",
    "tune.scheduler": "tune_scheduler:view",
    "tune.cache": "tune_cache:view",
    "tune.parallel": "parallel:view",
    "plan": "plan:view",
    "cost_model": "cost_model:view",
}


def view(record: Mapping[str, Any], name: str | None = None) -> Document:
    """`record` was just made, or else was validated when it was read from the file `name`."""
    if record["kind"] == "length_history":
        raise InputError(
            f"{name} is a length history, which has no report of its own. "
            "Give it to `minivllm tune block-size --histogram`."
        )
    is_of_counts = record["kind"] == "bench.compare" and record.get("compared") == "counts"
    function = "counts:comparison_view" if is_of_counts else _VIEWS[record["kind"]]
    make_document = resolve_name(f"{__name__}.{function}")
    document: Document = make_document(record)
    document.tables = [table for table in document.tables if table.rows]
    if name is not None:
        made = f"{record['created']} by minivllm {record['minivllm_version']}"
        document.facts |= {"Record": name, "Made": Detail(made)}
    return document
