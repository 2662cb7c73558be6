from types import SimpleNamespace

import pytest

from minivllm_bench.tune import confirm


@pytest.mark.parametrize(("wait", "expected"), [(0.0, 0.5 ** (1 / 3)), (0.5, 1.0)])
def test_a_finalists_stalls_count_unless_another_program_had_the_cores(wait, expected):
    """The second of three settings takes twice as long in every third run."""

    def run(index, stalls):
        metrics = {"output_throughput": 50 if stalls else 100, "core_wait_share": wait * stalls}
        return {"start": index // 6, "metrics": metrics}

    runs = [[run(i, side == 1 and i % 3 == 0) for i in range(18)] for side in range(3)]
    contest = SimpleNamespace(sides=range(3), runs=runs)
    ratio = confirm._ratio(contest, confirm._pairs(contest, 0.95), 0, 1)
    assert ratio.value == pytest.approx(expected, abs=0.005)
