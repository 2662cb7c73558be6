"""bench kernels."""

from minivllm.records.record import Record
from minivllm_reports.document import Cell, Chart, Document, Series, Table, number, share, times
from minivllm_reports.views.common import engine_facts, limits_fact


def view(record: Record) -> Document:
    operations: dict[str, list[list[Cell]]] = {}
    for row in record["kernels"]:
        operations.setdefault(row["operation"], []).append(
            [
                row["shape"],
                *(number(row[key] * 1e6) for key in ("seconds", "torch_seconds")),
                times(row["speedup"]),
                *(number(row[key] / 1e9) for key in ("bytes_per_second", "flops_per_second")),
                share(row["share"]),
                row["bound_by"],
            ]
        )
    tables = [
        Table(
            name,
            [
                "",
                "µs",
                f"{'padded' if 'attention' in name else 'unfused'} µs",
                "faster",
                "GB/s",
                "GFLOP/s",
                "of limit",
                "bound by",
            ],
            rows,
        )
        for name, rows in operations.items()
    ]
    bars = [
        Series(f"{row['operation']}, {row['shape']}", [], [row["speedup"]])
        for row in record["kernels"]
    ]
    dtypes = " or ".join(sorted({row["torch_dtype"] for row in record["kernels"]}))
    return Document(
        "Kernels",
        engine_facts(record) | {"Limits": limits_fact(record["limits"])},
        tables,
        [Chart("bars", "Against plain torch", "times faster", "", bars)],
        [f"Unfused and padded forms are plain torch, in its faster type: {dtypes}."],
    )
