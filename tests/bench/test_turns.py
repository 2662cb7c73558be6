"""`bench ab`, with its engines in this process so that their steps can be watched."""

import json
import os
import threading
import time
from contextlib import nullcontext
from itertools import groupby
from unittest import mock

import pytest

from minivllm import InputError
from minivllm.core.scheduler import Scheduler
from minivllm.engine.generation import Generation
from minivllm.engine.llm_engine import LLMEngine
from minivllm.runtime import sampler
from minivllm_bench.harness import rounds, session, turns
from minivllm_bench.own_engine import OwnEngine
from minivllm_bench.suites import ab
from minivllm_kernels.cpu.backend import CpuBackend
from minivllm_kernels.reference import ReferenceBackend
from support.commands import minivllm, record_of, small

pytestmark = pytest.mark.slow
WORK = ["--input-len", 24, "--output-len", 4, "--num-prompts", 2, "--num-kv-blocks", 64]


class LocalWorker:
    """Stands in for a WorkerProcess. `around_b` is entered for each call to side B."""

    pid = os.getpid()
    lock = threading.Lock()
    around_b = staticmethod(nullcontext)

    def __init__(self, name, handler, python):
        self.name = name
        self._engine = OwnEngine(lambda done, total: None)

    def call(self, method, report=None, /, **arguments):
        with self.lock, self.around_b() if self.name == "B" else nullcontext():
            LocalWorker.current = self.name, method
            return json.loads(json.dumps(getattr(self._engine, method)(**arguments)))

    def __enter__(self):
        LocalWorker.loaded.append(self.name)
        LocalWorker.most_loaded = max(LocalWorker.most_loaded, len(self.loaded))
        return self

    def __exit__(self, *exception):
        LocalWorker.loaded.remove(self.name)


@pytest.fixture
def run_ab(tiny, monkeypatch):
    for module in (rounds, session):
        monkeypatch.setattr(module, "WorkerProcess", LocalWorker)
    monkeypatch.setattr(rounds, "MAX_RUNS_A_ROUND", 1)
    monkeypatch.setattr(ab, "MAX_RUNS_A_ROUND", 1)
    LocalWorker.loaded = []
    LocalWorker.most_loaded = 0
    return lambda *flags: record_of("bench", "ab", *small(tiny()), *WORK, *flags, status=None)


def slowed(owner, name, seconds):
    function = getattr(owner, name)

    def slow(*args, **kwargs):
        time.sleep(seconds)
        return function(*args, **kwargs)

    return lambda *_: mock.patch.object(owner, name, slow)


def steps_taken(run_ab, monkeypatch, *flags):
    steps, step = [], LLMEngine.step

    def watched(engine):
        if LocalWorker.current[1] == "take_turn":
            steps.append(LocalWorker.current[0])
        step(engine)

    monkeypatch.setattr(LLMEngine, "step", watched)
    monkeypatch.setattr(rounds, "MIN_TURN_SECONDS", 0)
    return run_ab(*flags), "".join(steps)


def test_the_sides_alternate_by_the_step_and_by_who_goes_first(run_ab, monkeypatch):
    record, steps = steps_taken(run_ab, monkeypatch, "--repeats", 2)
    assert steps == "AB" * 4 + "BA" * 4
    assert (record["turns"], record["starts"], record["stopped_by"]) == ("step", 2, "repeats")
    assert [run["total_output_tokens"] for run in record["runs"]] == [8, 8]


def test_a_side_with_smaller_steps_takes_several_to_keep_up(run_ab, monkeypatch):
    flags = ["--repeats", 1, "--num-prompts", 1, "-b", "max_num_batched_tokens=8"]
    _, steps = steps_taken(run_ab, monkeypatch, *flags)
    assert [len(list(turn)) for _, turn in groupby(steps)] == [1, 3] + [1, 1] * 3


def test_a_turn_clock_stands_still_between_turns():
    times = iter([10, 11, 12, 20, 23, 24])
    with mock.patch.object(turns, "time", mock.Mock(perf_counter=lambda: next(times))):
        clock = turns.TurnClock()
        assert clock() == 11
        clock.pause()
        assert clock() == 12
        clock.resume()
        assert clock() == 15
        clock.pause()
    assert (clock.real, clock.own) == ([10, 12, 20, 24], [10, 12, 12, 16])


@pytest.mark.parametrize(
    ("owner", "function", "backend", "name"),
    [
        (CpuBackend, "project_activate", "cpu", "mlp_in matmul in prefill"),
        (ReferenceBackend, "attention", "reference", "attention in decode"),
        (sampler, "sample_spans", "cpu", "sampling in decode"),
        (Scheduler, "schedule", "cpu", "the scheduler in decode"),
        (Generation, "update", "cpu", "detokenising in decode"),
    ],
)
def test_a_planted_slowdown_is_named_first(run_ab, monkeypatch, owner, function, backend, name):
    monkeypatch.setattr(LocalWorker, "around_b", slowed(owner, function, 0.03))
    metric = "mean_ttft_ms" if "prefill" in name else "mean_tpot_ms"
    record = run_ab("--repeats", 1, "--backend", backend, "--metric", metric)
    assert record["causes"][0]["name"] == name
    total = sum(cause["change"] for cause in record["causes"])
    [row] = [row for row in record["metrics"] if row["gate"]]
    assert total == pytest.approx(row["change"])


def test_a_settled_verdict_stops_the_run_and_so_does_the_time(run_ab):
    easy = ["--max-regression", "1000000000%", "--metric", "peak_memory_bytes"]
    assert len(run_ab(*easy)["runs"][0]["repeats"]) >= 6
    with mock.patch.object(ab, "compare", wraps=ab.compare) as looks:
        record = run_ab(*easy, "--max-seconds", 1000)
    assert [look.kwargs["confidence"] for look in looks.mock_calls] == pytest.approx([1 - 0.02 / 3])
    assert (record["outcome"], record["stopped_by"], record["starts"]) == ("passed", "verdict", 3)
    clock = iter(range(10**6))
    with mock.patch.object(ab, "time", mock.Mock(monotonic=lambda: next(clock))):
        record = run_ab("--max-seconds", 1)
    assert (record["outcome"], record["stopped_by"], record["starts"]) == ("undecided", "time", 1)


def test_timed_arrivals_take_turns_by_the_run_and_still_have_causes(run_ab):
    record = run_ab("--repeats", 1, "--request-rate", 1000)
    assert (record["turns"], record["turns_reason"]) == ("run", "requests arrive at set times")
    assert record["causes_by_phase"]


@pytest.mark.parametrize("sign", ["little is free", "B does not start"])
def test_engines_that_do_not_fit_together_are_loaded_in_turn(run_ab, monkeypatch, sign):
    load = session.load

    def load_alone(engine, config):
        if len(LocalWorker.loaded) > 1:
            LocalWorker.most_loaded = 1
            raise InputError("The weights need more.")
        load(engine, config)

    if sign == "little is free":
        monkeypatch.setattr(rounds, "host", mock.Mock(available_memory=lambda: 0))
    else:
        monkeypatch.setattr(session, "load", load_alone)
    record = run_ab("--repeats", 2)
    assert "memory" in record["turns_reason"] and LocalWorker.most_loaded == 1
    assert [len(run["repeats"]) for run in record["runs"]] == [2, 2]


def test_two_profiles_are_compared_by_kernel(tiny, tmp_path):
    def profile(name):
        flags = [*small(tiny()), *WORK, "--backend", "reference"]
        minivllm("profile", *flags, "--output-json", tmp_path / name)
        return tmp_path / name

    limits = {"bytes_per_second": 1e9, "flops_per_second": 1e9, "method": "given"}
    with mock.patch("minivllm.profiling.session.measure_limits", lambda engine: limits):
        a = profile("a.json")
        with slowed(ReferenceBackend, "attention", 0.03)():
            b = profile("b.json")
    record = record_of("bench", "compare", a, b)
    assert record["causes"][0]["name"] == "attention in decode"
    total = sum(cause["change"] for cause in record["causes"])
    assert total == pytest.approx(record["explained"]["change"])
