"""What a report says about each kind of record."""

from collections.abc import Callable

from minivllm.errors import InputError
from minivllm.records.record import Record, is_record
from minivllm_reports.document import Document
from minivllm_reports.views import (
    accuracy,
    build,
    comparison,
    doctor,
    generation,
    kernels,
    memdiff,
    parallel,
    profile,
    serving,
    sweep,
    throughput,
    tune,
    workload,
)

_VIEWS: dict[str, Callable[[Record], Document]] = {
    "run": generation.view,
    "bench.throughput": throughput.view,
    "bench.latency": throughput.view,
    "bench.serve": serving.view,
    "bench.workload": workload.view,
    "bench.sweep": sweep.view,
    "bench.kernels": kernels.view,
    "bench.compare": comparison.view,
    "bench.ab": comparison.view,
    "profile": profile.view,
    "memdiff": memdiff.view,
    "quantize": accuracy.quantize_view,
    "verify": accuracy.verify_view,
    "build": build.view,
    "doctor": doctor.view,
    "tune.block-size": tune.block_size_view,
    "tune.scheduler": tune.scheduler_view,
    "tune.cache": tune.cache_view,
    "tune.parallel": parallel.tune_view,
    "cost_model": tune.cost_model_view,
}


def view(record: Record, name: str | None = None) -> Document:
    """`name` is the file that the record was read from, if it was."""
    if not is_record(record):
        raise InputError(f"{name} is not a minivllm record. Make one with --output-json.")
    if record["kind"] not in _VIEWS:
        raise InputError(f"{name} is of the unknown kind {record['kind']!r}. Upgrade minivllm.")
    try:
        document = _VIEWS[record["kind"]](record)
        if name is not None:
            made = f"made {record['created']} by minivllm {record['minivllm_version']}"
            document.facts["Record"] = f"{name}, {made}"
        return document
    except (AttributeError, ArithmeticError, LookupError, TypeError, ValueError) as error:
        if name is None:
            raise
        raise InputError(f"{name} is damaged ({type(error).__name__}: {error}).") from error
