import json
import math

import numpy as np
import pytest

from minivllm_bench.stats.compare import RegressionGate, compare
from minivllm_bench.stats.intervals import linear_ratio, paired_ratio, unpaired_ratio
from minivllm_bench.stats.result_files import read_samples
from minivllm_bench.stats.samples import Samples
from minivllm_reports.terminal import plain_text
from minivllm_reports.views import view

STEADY = [100, 101, 99, 100]
SERVE = {
    "model_id": "m",
    "num_prompts": 10,
    "request_rate": "inf",
    "completed": 10,
    "total_input_tokens": 100,
    "total_output_tokens": 50,
    "output_throughput": 25.0,
    "mean_ttft_ms": 12.0,
}


def side(values, metric="output_throughput", failed=0, **fields):
    runs = [{metric: float(value), "failed": failed} for value in values]
    return Samples("r", runs, **{"workload": {"requests": 4}, "model": {"model": "m"}} | fields)


def powers_of_two(*exponents):
    return [2.0**exponent for exponent in exponents]


def test_a_paired_interval_by_hand():
    # The differences of log2 are 1, 2 and 3: mean 2, standard error 1/√3. t(0.975, 2) is 4.303.
    ratio = paired_ratio(powers_of_two(0, 5, 1), powers_of_two(1, 7, 4))
    half_width = 4.303 / math.sqrt(3)
    assert ratio == pytest.approx(powers_of_two(2, 2 - half_width, 2 + half_width), rel=1e-3)


def test_welchs_interval_by_hand():
    # In log2, the means are 0 and 3 and their variances 1/3 and 1. So there are
    # (4/3)² / ((1/3)²/2 + 1²/1) = 32/19 degrees of freedom, between the table's 1 and 2.
    ratio = unpaired_ratio(powers_of_two(-1, 0, 1), powers_of_two(2, 4))
    t = (math.log2(ratio.high) - 3) / math.sqrt(4 / 3)
    assert ratio.value == pytest.approx(8) and 4.303 < t < 12.706
    # A constant side adds no variance, and no degrees of freedom. Pooling would give 5, not 2.
    ratio = unpaired_ratio([1, 1, 1, 1], powers_of_two(1, 2, 3))
    half_width = 4.303 / math.sqrt(3)
    assert ratio == pytest.approx(powers_of_two(2, 2 - half_width, 2 + half_width), rel=1e-3)
    # Equal variances of 1 in three samples each give 4 degrees of freedom. t(0.975, 4) is 2.776.
    ratio = unpaired_ratio(powers_of_two(0, 1, 2), powers_of_two(3, 4, 5))
    half_width = 2.776 * math.sqrt(2 / 3)
    assert ratio == pytest.approx(powers_of_two(3, 3 - half_width, 3 + half_width), rel=1e-3)


def test_a_linear_interval_by_hand():
    half_width = 2.776 * math.sqrt(2 / 3)
    ratio = linear_ratio([9, 10, 11], [0, 1, 2])
    assert ratio == pytest.approx((0.1, 0, 0.1 + half_width / 10), rel=1e-3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("ratio", [paired_ratio, unpaired_ratio, linear_ratio])
def test_constant_samples_give_a_point_and_one_sample_gives_no_interval(ratio):
    assert ratio([3, 3, 3], [3, 3, 3]) == (1, 1, 1)
    assert ratio([3, 3, 3], [6, 6, 6]) == pytest.approx((2, 2, 2))
    assert ratio([3], [6]) == (pytest.approx(2), None, None)


@pytest.mark.parametrize(
    ("metric", "b", "verdict", "outcome"),
    [
        ("output_throughput", [101, 100, 102, 100], "no difference", "passed"),
        ("output_throughput", [80, 81, 79, 80], "worse", "failed"),
        ("output_throughput", [120, 121, 119, 120], "better", "passed"),
        ("mean_ttft_ms", [120, 121, 119, 120], "worse", "failed"),
        ("mean_ttft_ms", [80, 81, 79, 80], "better", "passed"),
        ("output_throughput", [95, 96, 94, 95], "worse", "undecided"),
        ("output_throughput", [60, 110, 70, 100], "cannot tell", "undecided"),
        ("output_throughput", [50], "cannot tell", "undecided"),
    ],
)
def test_verdicts(metric, b, verdict, outcome):
    record = compare(side(STEADY, metric), side(b, metric), RegressionGate(0.05))
    assert (record["metrics"][0]["verdict"], record["outcome"]) == (verdict, outcome)


def test_the_gate_on_simulated_noise():
    random = np.random.default_rng(0)

    def failures(slowdown):
        pairs = random.lognormal(0, 0.04, (200, 2, 6)) * [[1], [1 / slowdown]]
        return sum(
            compare(side(a), side(b), RegressionGate(0.05))["outcome"] == "failed" for a, b in pairs
        )

    assert failures(1) <= 2 and failures(1.2) >= 190


def test_pairing_sees_through_a_drifting_machine():
    a = [100, 70, 130, 85, 115]
    b = [0.8 * value + noise for value, noise in zip(a, (1, -1, 0, 1, -1), strict=True)]
    assert compare(side(a), side(b), RegressionGate(0.05))["outcome"] == "undecided"
    assert compare(side(a), side(b), RegressionGate(0.05), paired=True)["outcome"] == "failed"


def test_differences_are_named_and_only_the_workload_refuses():
    a = side(STEADY, hardware={"cpu": "x"})
    record = compare(
        a, side([80, 81], hardware={"cpu": "y"}, model={"model": "n"}), RegressionGate(0.05)
    )
    text = plain_text(view(record))
    assert record["outcome"] == "failed"
    assert "hardware: cpu x → y" in text and "model: model m → n" in text
    record = compare(a, side([80, 81], workload={"requests": 5}), RegressionGate(0.05))
    assert (record["outcome"], record["metrics"][0]["gate"]) == ("refused", None)


def probed(speeds, machine_speed, method="probe"):
    """Half of the time is bound by arithmetic and half by bandwidth, of which only one moves."""
    phases = {
        name: {"seconds": 1, "share": 0.8, "bound_by": bound}
        for name, bound in (("prefill", "arithmetic"), ("decode", "bandwidth"))
    }
    rates = {"flops_per_second": 1e9 * machine_speed, "bytes_per_second": 1e9}
    runs = [{"output_throughput": speed} | rates for speed in speeds]
    return Samples("r", runs, {"request_rate": "inf"}, {}, limits=phases | {"method": method})


@pytest.mark.parametrize(
    ("b", "change", "outcome"),
    [
        (probed([80, 80.8, 79.2, 80], 0.64), 0, "undecided"),
        (probed([100, 101, 99, 100], 1.5625), -0.2, "failed"),
        (probed([80, 80.8, 79.2, 80], 0.64, method="fewer threads"), -0.2, "failed"),
    ],
)
def test_a_slower_machine_is_no_regression_and_a_faster_one_hides_none(b, change, outcome):
    record = compare(probed(STEADY, 1), b, RegressionGate(0.05))
    assert (record["metrics"][0]["change"], record["outcome"]) == (
        pytest.approx(change, abs=1e-9),
        outcome,
    )


def test_the_verdict_does_not_depend_on_the_gate():
    record = compare(side(STEADY), side([70, 71, 69]), RegressionGate(0.5))
    assert (record["metrics"][0]["verdict"], record["outcome"]) == ("worse", "passed")


def test_goodput_that_collapses_fails_and_unlike_limits_refuse():
    a, gate = side(STEADY, "request_goodput"), RegressionGate(0.05, ["request_goodput"])
    assert compare(a, side([0, 0, 0.1], "request_goodput"), gate)["outcome"] == "failed"
    other = side(STEADY, "request_goodput", objectives={"ttft": 1})
    assert compare(a, other, gate)["outcome"] == "refused"


def test_failed_requests_or_a_missing_metric_never_pass():
    assert (
        compare(side(STEADY), side(STEADY, failed=1), RegressionGate(0.05))["outcome"] == "failed"
    )
    assert (
        compare(side(STEADY, failed=1), side(STEADY), RegressionGate(0.05))["outcome"] == "refused"
    )
    assert (
        compare(side(STEADY), side(STEADY), RegressionGate(0.05, ["p99_itl_ms"]))["outcome"]
        == "refused"
    )


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def test_one_vllm_run_cannot_tell_but_a_folder_of_them_can(tmp_path):
    for index, speed in enumerate((25, 25.2, 24.9)):
        a = write(tmp_path / "a" / f"{index}.json", SERVE | {"output_throughput": speed})
        b = write(tmp_path / "b" / f"{index}.json", SERVE | {"output_throughput": speed / 2})
    single = compare(read_samples(a), read_samples(b), RegressionGate(0.05))
    assert (single["outcome"], single["metrics"][0]["change"]) == ("undecided", pytest.approx(-0.5))
    assert (
        compare(read_samples(a.parent), read_samples(b.parent), RegressionGate(0.05))["outcome"]
        == "failed"
    )


def test_vllms_latency_and_throughput_files(tmp_path):
    latency = read_samples(
        write(tmp_path / "l.json", {"avg_latency": 2.0, "latencies": [1.0, 3.0]})
    )
    assert latency.metrics == {"avg_latency": [1, 3]}
    offline = {"num_requests": 10, "total_num_tokens": 150, "requests_per_second": 5.0}
    samples = read_samples(write(tmp_path / "t.json", offline | {"tokens_per_second": 75.0}))
    assert samples.metrics == {"request_throughput": [5], "total_token_throughput": [75]}
    serve = SERVE | {"total_token_throughput": 75.0}
    for change, unlike in (
        ({}, []),
        ({"total_input_tokens": 9}, ["total_tokens"]),
        ({"request_rate": 2}, ["request_rate"]),
    ):
        other = read_samples(write(tmp_path / "s.json", serve | change))
        assert (
            list(compare(samples, other, RegressionGate(0.05))["differences"]["workload"]) == unlike
        )


def test_appended_results_pool_only_if_they_are_alike(tmp_path):
    path = tmp_path / "r.json"
    path.write_text("\n".join(json.dumps(SERVE | {"output_throughput": n}) for n in (1, 2)))
    assert read_samples(path).metrics["output_throughput"] == [1, 2]
    path.write_text(json.dumps(SERVE) + json.dumps(SERVE | {"model_id": "n"}))
    with pytest.raises(ValueError, match="differ in model"):
        read_samples(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"a": 1}, "not a result"),
        ([1], "JSON object"),
        ({"schema_version": 1, "kind": "bench.throughput"}, "damaged"),
        (SERVE | {"completed": "10"}, "damaged: 'completed' should be a valid integer"),
        (SERVE | {"completed": 11}, "damaged"),
        ({"tokens_per_second": 75.0}, "damaged: 'num_requests' is missing"),
        ({"schema_version": 1, "kind": "run"}, "is a run record"),
        ({"schema_version": 2, "kind": "run"}, "Upgrade minivllm"),
    ],
)
def test_other_files_are_refused(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read_samples(write(tmp_path / "r.json", content))
