"""Says which operation each kernel belongs to."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from minivllm.profiling.kernel_times import Kernels
from minivllm.profiling.spans import OPERATIONS, Intervals


class Attribution(NamedTuple):
    operation: NDArray[np.int64]  # For each kernel.
    opens_call: NDArray[np.bool_]  # Whether it is the first of one call of that operation.


def attribute(
    kernels: Kernels, operations: Intervals, rehearsals: Sequence[tuple[float, float]]
) -> Attribution:
    """A kernel belongs to the operation that launched it.

    A graph is launched whole, with no operations called. But a rehearsal, the same step run
    without the graph, launches the same kernels in the same order, and lends them its names.
    """
    call = operations.holding(kernels.launched)
    operation = np.append(operations.label, OPERATIONS.index("other"))[call]
    opens_call = (np.diff(call, prepend=-2) != 0) | (call < 0)

    parts = [slice(*np.searchsorted(kernels.launched, window)) for window in rehearsals]
    by_names = {kernels.name[part].tobytes(): part for part in parts}
    # A library may choose another kernel inside a graph, so the count alone will also do.
    by_count = {len(call[part]): part for part in parts}
    _, firsts, counts = np.unique(kernels.launched, return_index=True, return_counts=True)
    for first, count in zip(firsts[counts > 1], counts[counts > 1], strict=True):
        graph = slice(first, first + count)
        if pattern := by_names.get(kernels.name[graph].tobytes()) or by_count.get(int(count)):
            operation[graph], opens_call[graph] = operation[pattern], opens_call[pattern]
    return Attribution(operation, opens_call)
