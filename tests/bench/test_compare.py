import json

import numpy as np
import pytest
from scipy import stats

from minivllm_bench.stats.compare import Gate, compare
from minivllm_bench.stats.intervals import paired_ratio, unpaired_ratio
from minivllm_bench.stats.samples import Samples, read_samples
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


def test_intervals_equal_scipys():
    a, b = [10, 11, 12.5, 9], [14, 12, 19, 11.5]
    for ours, theirs in (
        (unpaired_ratio(a, b[:3]), stats.ttest_ind(np.log(b[:3]), np.log(a), equal_var=False)),
        (paired_ratio(a, b), stats.ttest_rel(np.log(b), np.log(a))),
    ):
        assert ours[1:] == pytest.approx(np.exp(theirs.confidence_interval()))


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
    record = compare(side(STEADY, metric), side(b, metric), Gate(0.05))
    assert (record["metrics"][0]["verdict"], record["outcome"]) == (verdict, outcome)


def test_the_gate_on_simulated_noise():
    random = np.random.default_rng(0)

    def failures(slowdown):
        pairs = random.lognormal(0, 0.04, (200, 2, 6)) * [[1], [1 / slowdown]]
        return sum(compare(side(a), side(b), Gate(0.05))["outcome"] == "failed" for a, b in pairs)

    assert failures(1) <= 2 and failures(1.2) >= 190


def test_pairing_sees_through_a_drifting_machine():
    a = [100, 70, 130, 85, 115]
    b = [0.8 * value + noise for value, noise in zip(a, (1, -1, 0, 1, -1), strict=True)]
    assert compare(side(a), side(b), Gate(0.05))["outcome"] == "undecided"
    assert compare(side(a), side(b), Gate(0.05), paired=True)["outcome"] == "failed"


def test_differences_are_named_and_only_the_workload_refuses():
    a = side(STEADY, hardware={"cpu": "x"})
    record = compare(a, side([80, 81], hardware={"cpu": "y"}, model={"model": "n"}), Gate(0.05))
    text = plain_text(view(record))
    assert record["outcome"] == "failed"
    assert "hardware: cpu x → y" in text and "model: model m → n" in text
    record = compare(a, side([80, 81], workload={"requests": 5}), Gate(0.05))
    assert (record["outcome"], record["metrics"][0]["gate"]) == ("refused", None)


def paced(speeds, pace, method="probe"):
    """Half of the time is bound by arithmetic and half by bandwidth, of which only one moves."""
    phases = {
        name: {"seconds": 1, "share": 0.8, "bound_by": bound}
        for name, bound in (("prefill", "arithmetic"), ("decode", "bandwidth"))
    }
    rates = {"flops_per_second": 1e9 * pace, "bytes_per_second": 1e9}
    runs = [{"output_throughput": speed} | rates for speed in speeds]
    return Samples("r", runs, {"request_rate": "inf"}, {}, limits=phases | {"method": method})


@pytest.mark.parametrize(
    ("b", "change", "outcome"),
    [
        (paced([80, 80.8, 79.2, 80], 0.64), 0, "undecided"),
        (paced([100, 101, 99, 100], 1.5625), -0.2, "failed"),
        (paced([80, 80.8, 79.2, 80], 0.64, method="fewer threads"), -0.2, "failed"),
    ],
)
def test_a_slower_machine_is_no_regression_and_a_faster_one_hides_none(b, change, outcome):
    record = compare(paced(STEADY, 1), b, Gate(0.05))
    assert (record["metrics"][0]["change"], record["outcome"]) == (
        pytest.approx(change, abs=1e-9),
        outcome,
    )


def test_the_verdict_does_not_depend_on_the_gate():
    record = compare(side(STEADY), side([70, 71, 69]), Gate(0.5))
    assert (record["metrics"][0]["verdict"], record["outcome"]) == ("worse", "passed")


def test_goodput_that_collapses_fails_and_unlike_limits_refuse():
    a, gate = side(STEADY, "request_goodput"), Gate(0.05, ["request_goodput"])
    assert compare(a, side([0, 0, 0.1], "request_goodput"), gate)["outcome"] == "failed"
    other = side(STEADY, "request_goodput", objectives={"ttft": 1})
    assert compare(a, other, gate)["outcome"] == "refused"


def test_failed_requests_or_a_missing_metric_never_pass():
    assert compare(side(STEADY), side(STEADY, failed=1), Gate(0.05))["outcome"] == "failed"
    assert compare(side(STEADY, failed=1), side(STEADY), Gate(0.05))["outcome"] == "refused"
    assert compare(side(STEADY), side(STEADY), Gate(0.05, ["p99_itl_ms"]))["outcome"] == "refused"


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def test_one_vllm_run_cannot_tell_but_a_folder_of_them_can(tmp_path):
    for index, speed in enumerate((25, 25.2, 24.9)):
        a = write(tmp_path / "a" / f"{index}.json", SERVE | {"output_throughput": speed})
        b = write(tmp_path / "b" / f"{index}.json", SERVE | {"output_throughput": speed / 2})
    single = compare(read_samples(a), read_samples(b), Gate(0.05))
    assert (single["outcome"], single["metrics"][0]["change"]) == ("undecided", pytest.approx(-0.5))
    assert (
        compare(read_samples(a.parent), read_samples(b.parent), Gate(0.05))["outcome"] == "failed"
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
        assert list(compare(samples, other, Gate(0.05))["differences"]["workload"]) == unlike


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
        ({"schema_version": 1, "kind": "run"}, "is a run record"),
        ({"schema_version": 2, "kind": "run"}, "Upgrade minivllm"),
    ],
)
def test_other_files_are_refused(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read_samples(write(tmp_path / "r.json", content))
