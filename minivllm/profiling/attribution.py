"""Says which of the decoder's operations each kernel belongs to."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from minivllm.profiling.intervals import OPERATIONS, Indices, Intervals
from minivllm.profiling.kernel_times import KernelTimes


class Attribution(NamedTuple):
    operation: Indices  # For each kernel, an index into OPERATIONS.
    starts_call: NDArray[np.bool_]  # Whether the kernel is the first in a call of its operation.


def attribute(
    kernels: KernelTimes, operations: Intervals, eager_runs: Sequence[tuple[float, float]]
) -> Attribution:
    """A kernel belongs to the operation that launched it.

    Replaying a graph calls no operation. But an eager run of the same step launches the same
    kernels in the same order, so a graph's kernels take their operations from that run's.
    """
    call = operations.index_at(kernels.launched)
    operation = np.append(operations.label, OPERATIONS.index("other"))[call]
    starts_call = (np.diff(call, prepend=-1) != 0) | (call < 0)

    runs = [slice(*np.searchsorted(kernels.launched, start_end)) for start_end in eager_runs]
    runs_by_names = {kernels.name[run].tobytes(): run for run in runs}
    # A library may choose another kernel inside a graph, so an equal count is also a match.
    runs_by_count = {run.stop - run.start: run for run in runs}
    _, firsts, counts = np.unique(kernels.launched, return_index=True, return_counts=True)
    is_graph = counts > 1
    for first, count in zip(firsts[is_graph], counts[is_graph], strict=True):
        graph = slice(first, first + count)
        if run := runs_by_names.get(kernels.name[graph].tobytes(), runs_by_count.get(count)):
            operation[graph] = operation[run]
            starts_call[graph] = starts_call[run]
    return Attribution(operation, starts_call)
