"""The statistics of the gate, on values worked by hand and on seeded noise."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import signal, stats

from minivllm_bench.stats.compare import RegressionGate, compare
from minivllm_bench.stats.paired import MIN_STARTS_TO_STOP, Looks, PairedRuns
from minivllm_bench.stats.samples import Samples
from minivllm_reports.terminal import plain_text
from minivllm_reports.views import view


def noisy_logs(random, slowdown=0.0, luck=0.005, num_starts=8, runs_a_start=10):
    """A neighbour that stays for about three runs makes them slower, and ten times as noisy."""
    starts = np.repeat(range(num_starts), runs_a_start)
    is_busy = np.repeat(random.random(len(starts)) < 0.5, 3)[: len(starts)]
    noise = random.normal(0, np.where(is_busy, 0.1, 0.01), (2, len(starts)))
    a, b = 0.5 * is_busy + noise + random.normal(0, luck, (2, num_starts))[:, starts]
    return starts, a, b + slowdown


def interval(starts, a, b, confidence=0.95):
    mean, half_width = PairedRuns(starts, (a + b) / 2, confidence).estimate(b - a)
    return mean - half_width, mean + half_width


def test_undisturbed_starts_give_the_paired_t_interval():
    a, b = np.array([0.0, 0.3, 0.1, 0.2]), np.array([0.1, 0.5, 0.1, 0.6])
    assert interval(range(4), a, b) == pytest.approx(stats.ttest_rel(b, a).confidence_interval())


def test_more_runs_of_the_same_starts_do_not_narrow_the_interval():
    b = np.array([0.01, 0.03, 0.02])
    once = interval(range(3), -b, b)
    assert interval(np.repeat(range(3), 50), -b.repeat(50), b.repeat(50)) == pytest.approx(once)


@pytest.mark.parametrize("luck", [0, 0.005, 0.03])
def test_the_interval_covers_the_truth_beside_a_neighbour(luck):
    random = np.random.default_rng(0)
    ends = np.array([interval(*noisy_logs(random, 0.03, luck)) for _ in range(600)])
    assert np.mean((ends[:, 0] <= 0.03) & (ends[:, 1] >= 0.03)) > 0.93
    assert ends.mean() == pytest.approx(0.03, abs=0.002)
    assert luck > 0.01 or np.mean(ends[:, 0] > 0.01) > 0.9


@pytest.mark.parametrize(("wait", "outcome"), [(0.0, "failed"), (0.5, "passed")])
def test_a_stall_in_some_runs_counts_unless_another_program_had_the_cores(wait, outcome):
    def runs(stall):
        times = np.random.default_rng(stall).lognormal(0, 0.01, 60) * np.tile([1, 1, stall], 20)
        waits = np.tile([0, 0, wait * (stall > 1)], 20)
        pairs = zip(times.tolist(), waits.tolist(), strict=True)
        metrics = [{"mean_tpot_ms": time, "core_wait_share": share} for time, share in pairs]
        return Samples("r", metrics, {"requests": 1}, {}, starts=list(np.arange(60) // 10))

    assert compare(runs(1), runs(2), RegressionGate(0.05), paired=True)["outcome"] == outcome


def test_looking_after_every_start_keeps_the_rate_of_errors():
    random = np.random.default_rng(1)

    def errs(confidence_at, values):
        def excludes_zero(count):
            part = values[:count]
            error = part.std(ddof=1) / math.sqrt(count)
            return abs(part.mean()) > quantiles[confidence_at][count] * error

        return any(map(excludes_zero, counts))

    counts = range(MIN_STARTS_TO_STOP, 21)
    looks = Looks()
    spent = {count: looks.early(count) for count in counts[:-1]} | {counts[-1]: looks.last()}
    quantiles = {
        "spent": {n: stats.t.ppf((1 + spent[n]) / 2, n - 1) for n in counts},
        "naive": {n: stats.t.ppf(0.975, n - 1) for n in counts},
    }
    series = random.normal(size=(600, 20))
    assert sum(1 - confidence for confidence in spent.values()) == pytest.approx(0.05)
    assert np.mean([errs("spent", values) for values in series]) < 0.06
    assert np.mean([errs("naive", values) for values in series]) > 0.15


def side(attention, matmul, **fields):
    """Runs whose TPOT is these two parts, and 1 ms that no timer saw."""
    pairs = list(zip(attention, matmul, strict=True))
    keys = ("decode/forward/attention", "decode/forward/mlp_in")
    runs = [{"mean_tpot_ms": float(1 + sum(pair))} for pair in pairs]
    parts = [{"mean_tpot_ms": dict(zip(keys, pair, strict=True))} for pair in pairs]
    return Samples("r", runs, {"requests": 1}, {}, breakdowns=parts, **fields)


@pytest.mark.parametrize("paired", [True, False])
def test_causes_by_hand(paired):
    a = side([2.0] * 4, [7.0] * 4)
    record = compare(a, side([2.6] * 4, [6.9] * 4), RegressionGate(0.01), paired)
    changes = {cause["name"]: cause["change"] for cause in record["causes"][:2]}
    assert changes == pytest.approx({"attention in decode": 0.06, "mlp_in matmul in decode": -0.01})
    assert view(record | {"kind": "bench.compare"}).conclusion.startswith(
        "TPOT rose 5.0% (5.0–5.0); attention in decode accounts for 6.0 points. Failed"
    )


@pytest.mark.parametrize("paired", [True, False])
def test_each_list_of_causes_adds_up_to_the_change(paired):
    attention, matmul, slower, same = np.random.default_rng(2).lognormal(1, 0.2, (4, 12))
    starts = [index // 2 for index in range(12)]
    a, b = side(attention, matmul, starts=starts), side(3 * slower, same, starts=starts)
    record = compare(a, b, RegressionGate(0.01), paired)
    total = record["metrics"][0]["change"]
    assert record["explained"]["change"] == pytest.approx(total)
    for key in ("causes", "causes_by_stage", "causes_by_phase"):
        assert sum(cause["change"] for cause in record[key]) == pytest.approx(total)
    attention, matmul = record["causes"][:2]
    assert attention["low"] > 0 and matmul["low"] < 0 < matmul["high"]


def test_the_plot_has_worse_on_the_right_for_every_metric():
    def speeds(time):
        runs = [{"output_throughput": 1 / time, "mean_ttft_ms": time}] * 3
        return Samples("r", runs, {"requests": 1}, {})

    chart = view(compare(speeds(1.0), speeds(1.25), RegressionGate(0.05))).charts[0]
    assert [series.y[0] for series in chart.series] == pytest.approx([20, 25])
    assert [(mark.axis, mark.value) for mark in chart.marks] == [("x", 5)]


def one_process(times, load=0.0, speed=1.0):
    machine = {"seconds": 1, "core_seconds": 2, "other_cpu_seconds": 2 * load}
    machine |= {"flops_per_second": speed, "bytes_per_second": speed}
    runs = [{"mean_ttft_ms": float(time)} | machine for time in times]
    limits = {"prefill": {"seconds": 1, "share": 0.8, "bound_by": "arithmetic"}}
    return Samples("r", runs, {"request_rate": "inf"}, {}, limits=limits, starts=[0] * len(runs))


def test_separate_runs_keep_their_rate_of_false_alarms_when_noise_outlasts_the_repeats():
    random = np.random.default_rng(3)

    def run():
        noise = signal.lfilter([1], [1, -0.85], random.normal(0, 0.02, 60))[40:]
        return one_process(np.exp(noise + random.normal(0, 0.01)))

    def alarms(pairs):
        return sum(compare(a, b, RegressionGate(0))["outcome"] == "failed" for a, b in pairs)

    pairs = [(run(), run()) for _ in range(60)]
    assert alarms(pairs) <= 3
    assert alarms((replace(a, starts=[]), replace(b, starts=[])) for a, b in pairs) > 12


@pytest.mark.parametrize(
    ("b", "outcome"),
    [
        (one_process([100, 100.5, 99.5]), "passed"),
        (one_process([130, 131, 129]), "failed"),
        (one_process([130, 131, 129], load=0.25), "undecided"),
        (one_process([300, 301, 299], load=0.25), "failed"),
        (one_process([100, 100.5, 99.5], speed=1.5), "undecided"),
    ],
)
def test_a_neighbour_or_a_probe_alone_fails_no_build(b, outcome):
    record = compare(one_process([100, 100.5, 99.5]), b, RegressionGate(0.05))
    assert record["outcome"] == outcome


def test_raw_values_stand_beside_adjusted_ones():
    record = compare(
        one_process([100] * 3), one_process([125] * 3, speed=0.8), RegressionGate(0.05)
    )
    [row] = record["metrics"]
    assert (row["raw_b"], row["raw_change"], row["change"]) == pytest.approx((125, 0.25, 0))
    line = next(line for line in plain_text(view(record)).splitlines() if line[:6] == "TTFT  ")
    assert line.split()[4:] == ["+25.0%", "100.0", "ms", "125.0", "ms"]
