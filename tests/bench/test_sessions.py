"""Workloads of sessions, against lengths and times worked by hand."""

import json

import numpy as np
import pytest

from minivllm.errors import InputError
from minivllm.text.tokenizer import Tokenizer
from minivllm_bench.driver.jobs import Job, Turn
from minivllm_bench.driver.loop import Clock, Update, drive
from minivllm_bench.harness.session import PreparedWorkload
from minivllm_bench.stats.metrics import by_turn, session_seconds
from minivllm_bench.suites.rate_search import at_rate
from minivllm_bench.tune.dataset import Dataset
from minivllm_bench.workloads.options import WorkloadOptions
from minivllm_bench.workloads.workload import WorkloadSource

AIPERF = [
    {"session_id": id, **wait, "input_length": length, "output_length": 20}
    for wait, length in [({"timestamp": 0}, 100), ({"delay": 500}, 10), ({"delay": 500}, 10)]
    for id in "ab"
]


def build(model="", max_len=10**6, **options):
    return WorkloadSource(WorkloadOptions(**options), str(model), 0).workload(16, max_len)


def lengths(workload):
    """Also checks that the jobs and the rows agree."""
    by_job = [list(job.lengths()) for job in workload.jobs(10**6)]
    rows = zip(workload.requests.input_lens, workload.requests.output_lens, strict=True)
    assert [turn for job in by_job for turn in job] == list(rows)
    return by_job


@pytest.fixture
def write(tmp_path):
    def write(rows, name="rows.jsonl"):
        text = rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows))
        (tmp_path / name).write_text(text)
        return str(tmp_path / name)

    return write


def test_a_system_prompt_comes_before_the_new_tokens():
    workload = build(turns=3, input_len=10, output_len=5, prefix_len=40, num_prompts=2)
    assert lengths(workload) == [[(50, 5), (65, 5), (80, 5)]] * 2
    a, b = workload.jobs(10**6)
    assert a.prompt[:40] == b.prompt[:40] and a.prompt[40] != b.prompt[40]


def test_tool_results_are_long_and_come_soon():
    options = {"tool_len": 500, "tool_share": 0.25, "tool_time": 0.1, "think_time": "2:4"}
    jobs = build(turns="1:5", input_len=10, num_prompts=400, **options).jobs(9)
    assert {len(job.later_turns) for job in jobs} == {0, 1, 2, 3, 4}
    assert {len(job.prompt) for job in jobs} == {10}
    turns = [turn for job in jobs for turn in job.later_turns]
    tools = [turn for turn in turns if len(turn.tokens) == 500]
    assert len(tools) / len(turns) == pytest.approx(0.25, abs=0.05)
    assert {turn.think_time for turn in tools} == {0.1}
    assert all(2 <= turn.think_time <= 4 for turn in turns if len(turn.tokens) == 10)


def test_a_rate_is_of_sessions():
    workload = at_rate(build(turns="1:4", num_prompts=3, burstiness="inf"), 2)
    assert [job.arrival for job in workload.jobs(9)] == [0, 0.5, 1]


def test_a_session_that_outgrows_the_context_is_refused_or_ended():
    options = {"turns": 4, "input_len": 10, "output_len": 10, "num_prompts": 2, "max_len": 50}
    with pytest.raises(InputError, match=r"2 of 2 sessions outgrow .* from turn 3; .* 80"):
        build(**options).check_fits(50)
    clipped = build(**options, clip_lengths=True)
    assert lengths(clipped) == [[(10, 10), (30, 10)]] * 2
    assert "left out 4 turn(s)" in clipped.requests.notes[0]
    assert lengths(build(**options, scale_lengths=0.5))[0] == [(5, 5), (15, 5), (25, 5), (35, 5)]


def test_a_tuner_samples_whole_sessions():
    workload = build(turns="1:5", input_len="1:99", num_prompts=50)
    dataset = Dataset(workload, np.ones(len(workload.requests), np.int64))
    sample = lengths(dataset.sample(10**6, 7, dataset.counts))
    assert len(sample) == 7 and all(session in lengths(workload) for session in sample)


def test_a_warm_up_does_not_think():
    workload = build(turns=100, input_len=1, output_len=1, think_time=60)
    jobs = PreparedWorkload(workload, workload.jobs(9)).warmup_jobs
    assert [len(job.later_turns) for job in jobs] == [99] * 3
    assert not any(job.has_waits for job in jobs)


def test_a_workload_without_sessions_is_described_as_it_always_was():
    description = build(input_len="5:50", request_rate=3, prefix_len=4).describe()
    assert description["fingerprint"] == "f93da6ff239eb06f"
    assert not {"turns", "sessions"} & {*description, *description["options"]}


@pytest.mark.parametrize("form", ["rows", "nested", "table", "record"])
def test_aiperfs_lengths_are_new_tokens_and_its_delays_milliseconds(write, form):
    path = write(AIPERF)
    if form == "nested":
        turns = [{key: row[key] for key in list(row)[1:]} for row in AIPERF[::2]]
        path = write([{"turns": turns}] * 2)
    elif form == "table":
        rows = "{0},0,,100,20\n{0},,500,10,20\n{0},,500,10,20\n"
        header = "Session ID,timestamp,delay,input_length,output_length\n"
        path = write(header + rows.format("a") + rows.format("b"), "rows.csv")
    elif form == "record":
        path = write([build(trace=path, turns="all").describe()])
    workload = build(trace=path, turns="all", trace_times=form != "record")
    assert lengths(workload) == [[(100, 20), (130, 20), (160, 20)]] * 2
    assert workload.describe()["input_tokens"] == 780
    assert workload.describe()["think_times"] == [0, 0.5, 0.5] * 2


def test_options_change_a_files_sessions(write):
    assert "history of 4 turn(s)" in build(trace=write(AIPERF)).requests.notes[-1]
    workload = build(trace=write(AIPERF), turns=2, num_prompts=1, output_len=5, think_time=3)
    assert lengths(workload) == [[(100, 5), (115, 5)]]
    assert workload.jobs(9)[0].later_turns[0].think_time == 3
    assert "Left out 1 turn(s)" in workload.requests.notes[-2]


def test_a_servers_log_counts_the_history_and_times_every_turn(write):
    log = (
        "session_id,time,prompt_tokens,completion_tokens\nb,14,50,5\na,10,9,1\na,18,30,2\na,20,4,1"
    )
    workload = build(trace=write(log, "log.csv"), turns="all", trace_times=True, trace_speed=2)
    assert lengths(workload) == [[(9, 1), (30, 2)], [(50, 5)], [(4, 1)]]
    assert workload.arrival_times == [0, 2, 5]
    assert workload.jobs(9)[0].later_turns[0].offset == 4


def test_sharegpt(tiny, write):
    messages = [{"from": "human", "value": "Why is it?"}, {"from": "gpt", "value": "It is."}] * 5
    path = write([{"conversations": messages}] * 20)
    assert "Left out 80 turn(s)" in build(tiny(), trace=path).requests.notes[0]
    ask, answer = (len(Tokenizer(tiny()).encode(one["value"], False)) for one in messages[:2])
    expected = [(ask + turn * (ask + answer), answer) for turn in range(5)]
    assert lengths(build(tiny(), trace=path, turns="all", num_prompts="all")) == [expected] * 20


@pytest.mark.parametrize("flag", ["trace", "prompts"])
@pytest.mark.parametrize("is_log", [False, True])
def test_messages_with_the_files_answers_are_what_the_template_writes(tiny, write, flag, is_log):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "What time is it?"}]},
        {"role": "assistant", "content": "Let me look."},
        {"role": "tool", "content": "12:00"},
        {"role": "assistant", "content": "Noon."},
        {"role": "user", "content": "Thanks."},
    ]
    ends = (2, 4, 6) if is_log else (6,)
    rows = [{"messages": messages[:end], "max_tokens": 7, "session_id": 1} for end in ends]
    [job] = build(tiny(), turns="all", **{flag: write(rows)}).jobs(10**6)
    tokenizer = Tokenizer(tiny())
    second, third = (tokenizer.decode(turn.tokens) for turn in job.later_turns)
    text = tokenizer.decode(job.prompt) + "Let me look." + second + "Noon." + third
    assert text == tokenizer.render_chat(messages, False, add_generation_prompt=True)
    assert job.later_turns[-1].output_len == 7


def test_a_prompt_file_may_have_times(write):
    rows = [{"prompt_token_ids": [id], "timestamp": time} for id, time in [(1, 12.5), (2, 10)]]
    workload = build(prompts=write(rows), trace_times=True)
    assert [(job.prompt, job.arrival) for job in workload.jobs(9)] == [([2], 0), ([1], 2.5)]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"input_length": 1, "output_length": 1}], "no session_id"),
        ([AIPERF[0], AIPERF[2] | {"delay": -1}], "line 2: delay -1 is below 0"),
        ([AIPERF[0], AIPERF[2] | {"delay": "soon"}], "line 2: delay 'soon' is not a number"),
        ([{"messages": ["Hi"]}], 'line 1: expected "messages" with a "role"'),
        ([{"turns": [{"text": ""}]}], 'line 1, turn 1: "text" is empty'),
    ],
)
def test_a_bad_file_is_named(write, rows, cause):
    with pytest.raises(InputError, match=cause):
        build(trace=write(rows), turns="all")


def test_a_turn_waits_for_its_answer_its_think_time_and_its_own_time():
    class OneSecondEach:
        now = 0.0
        prompts = ()

        def sleep(self, seconds):
            self.now += seconds

        def submit(self, index, job):
            self.prompts += (job.prompt,)

        def step(self):
            self.now += 1
            index = len(self.prompts) - 1
            return [Update(index, self.now, [70 + index], True, cached_tokens=2 * index)]

    engine = OneSecondEach()
    job = Job([1], 1, 2.0, [Turn([2, 3], 1, think_time=3), Turn([4], 1, offset=10)])
    timings, _ = drive(engine, [job], clock=Clock(lambda: engine.now, engine.sleep))
    assert engine.prompts[-1] == [1, 70, 2, 3, 71, 4]
    assert [timing.arrival for timing in timings] == [2, 6, 12]
    assert session_seconds(timings) == [11]
    rows = [(row["prefix_cache_hit_rate"], row["median_ttft_ms"]) for row in by_turn(timings)]
    assert rows == [(0, 1000), (2 / 4, 1000), (4 / 6, 1000)]
