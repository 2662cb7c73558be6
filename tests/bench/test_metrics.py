"""The real scheduler on a fake clock, against values worked by hand."""

import pytest

from minivllm.core.step import SamplingMetadata, Span, StepPlan
from minivllm.model.families import read_spec
from minivllm.profiling import roofline
from minivllm_bench.driver.jobs import Job
from minivllm_bench.driver.loop import Clock, Update, drive
from minivllm_bench.harness.results import median_repeat
from minivllm_bench.stats import noise
from minivllm_bench.stats.metrics import summarise
from minivllm_bench.tune.simulator import CoreTarget
from support.fakes import ChecksumExecutor, fake_engine


class Time:
    def __init__(self):
        self.seconds = 1000.0
        self.clock = Clock(lambda: self.seconds, self.advance)

    def advance(self, seconds):
        self.seconds += seconds


def run(jobs, max_concurrency=None, objectives=None, **options):
    """A step takes one second, and a quarter more for each token in it."""
    time = Time()

    class Timed(ChecksumExecutor):
        def run(self, plan):
            time.advance(1 + sum(len(span.tokens) for span in plan.spans) / 4)
            return super().run(plan)

    engine = fake_engine(executor=Timed(4), clock=time.clock.now, **options)
    timings, duration = drive(CoreTarget(engine), jobs, max_concurrency, clock=time.clock)
    return timings, summarise(timings, duration, objectives)


def test_every_metric_by_hand():
    # 0 to 3: A's prompt. 3 to 5.25: A, and B's prompt. To 6.75: A and B. Idle. 10 to 12: C.
    jobs = [Job([1] * 8, 3, 0), Job([2] * 4, 2, 1), Job([1] * 12, 1, 10)]
    timings, metrics = run(jobs, objectives={"ttft": 3000, "tpot": 1800})
    assert [one.token_times for one in timings] == [[3, 5.25, 6.75], [5.25, 6.75], [12]]
    expected = {
        "completed": 3,
        "failed": 0,
        "duration": 12,
        "total_input_tokens": 24,
        "total_output_tokens": 6,
        "request_throughput": 3 / 12,
        "output_throughput": 6 / 12,
        "total_token_throughput": 30 / 12,
        "request_goodput": 1 / 12,  # A misses on TPOT and B on TTFT. C has no TPOT to miss.
        "prefix_cache_hit_rate": 8 / 24,
        "mean_ttft_ms": (3000 + 4250 + 2000) / 3,
        "median_ttft_ms": 3000,
        "p99_ttft_ms": 3000 + 0.98 * 1250,
        "mean_tpot_ms": (1875 + 1500) / 2,
        "std_tpot_ms": 187.5,
        "mean_itl_ms": (2250 + 1500 + 1500) / 3,
        "median_itl_ms": 1500,
        "p90_itl_ms": 1500 + 0.8 * 750,
        "mean_e2el_ms": (6750 + 5750 + 2000) / 3,
        "mean_queue_ms": 2000 / 3,
        "mean_client_lag_ms": 2000 / 3,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


def test_waiting_for_a_place_is_in_ttft_but_is_not_client_lag():
    _, metrics = run([Job([token] * 4, 1) for token in (1, 2, 3)], max_concurrency=1)
    assert (metrics["mean_ttft_ms"], metrics["mean_queue_ms"]) == (4000, 2000)
    assert (metrics["p99_client_lag_ms"], metrics["mean_service_ms"]) == (0, 2000)
    assert metrics["mean_tpot_ms"] is None and metrics["mean_itl_ms"] is None


def test_end_of_sequence_does_not_shorten_the_work():
    _, metrics = run([Job([1], 5)], eos=frozenset(range(50)))
    assert metrics["total_output_tokens"] == metrics["asked_output_tokens"] == 5


def test_tokens_are_counted_not_chunks_and_a_short_or_broken_answer_fails():
    script = [
        [Update(0, 1001, [], False)],
        [Update(0, 1002, [7, 7], False), Update(1, 1002, [7], True)],
        [Update(0, 1004, [7], True), Update(2, 1004, [7, 7, 7], True, error="broke")],
    ]

    class Scripted:
        def submit(self, index, job):
            pass

        def step(self):
            return script.pop(0)

    timings, duration = drive(Scripted(), [Job([1], 3)] * 3, clock=Time().clock)
    assert [one.error for one in timings] == [None, "Asked for 3 tokens and got 1.", "broke"]
    metrics = summarise(timings, duration)
    assert (metrics["completed"], metrics["failed"], metrics["total_output_tokens"]) == (1, 2, 3)
    assert (metrics["mean_ttft_ms"], metrics["mean_tpot_ms"], metrics["mean_itl_ms"]) == (
        2000,
        1000,
        1000,
    )


def repeats(*durations, failed=(), **machine):
    machine = {"seconds": 10, "core_seconds": 20} | machine
    return [
        {"metrics": {"duration": one, "failed": one in failed}, "machine": machine}
        for one in durations
    ]


def test_the_headline_is_the_median_run_unless_one_failed():
    assert median_repeat(repeats(9, 1, 5))["metrics"]["duration"] == 5
    assert median_repeat(repeats(9, 1, 5, failed=[1]))["metrics"]["duration"] == 1


@pytest.mark.parametrize(
    ("runs", "evidence"),
    [
        (repeats(10, 10.2, 9.9), None),
        (repeats(10, 10, 10, 10, 10, 10), None),
        (repeats(10, 12, 8), "spread by 20% (10, 12, 8 s)"),
        (repeats(9.6, 10, 10.4), "moved by +8%"),
        (repeats(10, other_cpu_seconds=5), "Other processes used 25%"),
        (repeats(10, stolen_seconds=2), "gave 10%"),
        (repeats(10, throttled_seconds=1.5), "paused us for 1.5 s"),
        (repeats(10, thermal_events=3), "heat 3 times"),
    ],
)
def test_noise_is_reported_with_its_evidence(runs, evidence):
    found = noise.warnings_for(runs)
    assert found == [] if evidence is None else len(found) == 1 and evidence in found[0]


def test_work_and_shares_by_hand():
    shape = {"hidden_size": 8, "intermediate_size": 10, "num_attention_heads": 2, "vocab_size": 20}
    spec = read_spec(
        {"model_type": "llama", "num_hidden_layers": 3, "num_key_value_heads": 1} | shape
    )
    model, sampling = roofline.WorkModel(spec, 2, 2, 4), SamplingMetadata(None)
    matrices = 3 * (8 * 16 + 8 * 8 + 3 * 8 * 10)
    # Three queries see 3, 4 and 5 keys; a pair costs 4 operations for each of 8 features.
    prefill = model.of(StepPlan((Span(0, 2, (1, 1, 1), ()),)))
    assert prefill == ("prefill", 2 * 3 * matrices + 3 * 12 * 32, 2 * matrices + 3 * 5 * 8 * 4)
    decode = model.of(StepPlan((Span(0, 5, (1,), (), sampling),)))
    assert decode == (
        "decode",
        2 * (matrices + 160) + 3 * 6 * 32,
        2 * (matrices + 160) + 3 * 6 * 32,
    )

    limits = {"flops_per_second": 100, "bytes_per_second": 10}
    steps = [("prefill", 300, 10, 4), ("decode", 100, 20, 4), ("decode", 100, 5, 2)]
    shares = roofline.achieved_by_phase(steps, limits)
    assert (shares["prefill"]["share"], shares["prefill"]["bound_by"]) == (3 / 4, "arithmetic")
    assert (shares["decode"]["share"], shares["decode"]["bound_by"]) == (3 / 6, "bandwidth")
