"""The report of `bench kernels`."""

from collections import defaultdict
from statistics import median

from minivllm.records.schemas.bench import KernelResult, KernelsRecord
from minivllm_reports.document import Chart, Detail, Document, Mark, Row, Series, Table
from minivllm_reports.quantities import counted, factor, in_billions, number, percent
from minivllm_reports.views.common import SHARE_OF_ROOFLINE, engine_facts, peak_facts


def view(record: KernelsRecord) -> Document:
    kernels = record["kernels"]
    operations = defaultdict(list)
    for kernel in kernels:
        operations[kernel["operation"]].append(kernel)
    summary = [_summary_row(name, cases) for name, cases in operations.items()]
    caption = f"The share, a median, is {SHARE_OF_ROOFLINE}."
    details = [Table.of(name, list(map(_row, cases))) for name, cases in operations.items()]
    ranges = []
    for name, cases in operations.items():
        speedups = [case["speedup"] for case in cases]
        ranges.append(Series(name, x=[], y=[median(speedups), min(speedups), max(speedups)]))
    title = "Speedup over plain torch: the median and range of the shapes"
    chart = Chart("bars", title, "torch's time over ours (×)", "", ranges, [Mark("x", 1, "torch")])
    dtypes = " or ".join(sorted({kernel["torch_dtype"] for kernel in kernels}))
    return Document(
        "Kernels",
        facts=engine_facts(record) | peak_facts(record["limits"]),
        tables=[
            Table.of("Speedup over plain torch, across the shapes timed", summary, caption),
            *(table.as_detail() for table in details),
        ],
        charts=[chart],
        notes=[
            Detail(f"Unfused and padded times are plain torch's, in its faster type: {dtypes}."),
            Detail("A shape of attention, or of a recurrence, is sequences × tokens."),
        ],
        conclusion=_conclusion(kernels),
    )


def _conclusion(kernels: list[KernelResult]) -> str:
    if not kernels:
        return "No kernel was timed."
    speedups = [kernel["speedup"] for kernel in kernels]
    return (
        f"The kernels beat plain torch in {sum(speedup > 1 for speedup in speedups)} of "
        f"{counted(len(kernels), 'case')}, and are {factor(median(speedups)).text} as fast "
        "at the median."
    )


def _summary_row(operation: str, cases: list[KernelResult]) -> Row:
    speedups = [case["speedup"] for case in cases]
    return {
        "operation": operation,
        "lowest": factor(min(speedups)),
        "median": factor(median(speedups)),
        "highest": factor(max(speedups)),
        "share of roofline": percent(median(case["share"] for case in cases)),
    }


def _row(kernel: KernelResult) -> Row:
    torch_form = "padded" if "attention" in kernel["operation"] else "unfused"
    return {
        "shape": kernel["shape"],
        "µs": number(kernel["seconds"] * 1e6),
        f"{torch_form} µs": number(kernel["torch_seconds"] * 1e6),
        "speedup": factor(kernel["speedup"]),
        "GB/s": in_billions(kernel["bytes_per_second"]),
        "GFLOP/s": in_billions(kernel["flops_per_second"]),
        "of roofline": percent(kernel["share"]),
        "bound by": kernel["bound_by"],
    }
