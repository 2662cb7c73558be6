"""The report of `bench kernels`."""

from collections import defaultdict

from minivllm.records.schemas.bench import KernelResult, KernelsRecord
from minivllm_reports.document import Chart, Document, Row, Series, Table
from minivllm_reports.quantities import factor, in_billions, number, percent
from minivllm_reports.views.common import SHARE_OF_LIMIT, engine_facts, limits_fact


def view(record: KernelsRecord) -> Document:
    rows = defaultdict(list)
    bars = []
    for kernel in record["kernels"]:
        rows[kernel["operation"]].append(_row(kernel))
        bars.append(
            Series(f"{kernel['operation']}, {kernel['shape']}", x=[], y=[kernel["speedup"]])
        )
    dtypes = " or ".join(sorted({kernel["torch_dtype"] for kernel in record["kernels"]}))
    return Document(
        "Kernels",
        facts=engine_facts(record) | {"Limits": limits_fact(record["limits"])},
        tables=[Table.of(operation, rows[operation]) for operation in rows],
        charts=[Chart("bars", "Speedup over plain torch", "torch's time over ours", "", bars)],
        notes=[
            f"The unfused and padded times are those of plain torch, in its faster type: {dtypes}.",
            "A shape of attention is sequences × tokens.",
            f'"Of limit" is {SHARE_OF_LIMIT}.',
        ],
    )


def _row(kernel: KernelResult) -> Row:
    torch_form = "padded" if "attention" in kernel["operation"] else "unfused"
    return {
        "shape": kernel["shape"],
        "µs": number(kernel["seconds"] * 1e6),
        f"{torch_form} µs": number(kernel["torch_seconds"] * 1e6),
        "speedup": factor(kernel["speedup"]),
        "GB/s": in_billions(kernel["bytes_per_second"]),
        "GFLOP/s": in_billions(kernel["flops_per_second"]),
        "of limit": percent(kernel["share"]),
        "bound by": kernel["bound_by"],
    }
