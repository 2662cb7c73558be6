"""Sessions over HTTP, against the same sessions offline."""

import asyncio
import json

import pytest

from minivllm import EngineConfig
from minivllm.engine.create import create_engine
from minivllm.records.reader import read_records
from minivllm.utils.progress import silent
from minivllm_bench.driver.loop import drive
from minivllm_bench.own_engine import EngineTarget
from minivllm_bench.stats.metrics import by_turn
from minivllm_bench.suites.serving.benchmark import run_serving
from minivllm_bench.suites.serving.client import ClientRun
from minivllm_bench.suites.serving.endpoint import Endpoint, ServedModel
from minivllm_bench.suites.serving.options import ClientOptions
from minivllm_bench.suites.throughput import Benchmark
from minivllm_bench.workloads.options import WorkloadOptions
from minivllm_bench.workloads.workload import WorkloadSource
from minivllm_reports.views import serving

SESSIONS = WorkloadOptions(turns=3, input_len=20, output_len=20, num_prompts=2, think_time=0.01)
COUNTS = ("completed", "total_input_tokens", "total_output_tokens", "cached_tokens")


def counts(turns):
    return [[turn[key] for key in COUNTS] for turn in turns]


def bench(server, tiny, **client):
    benchmark = Benchmark(EngineConfig(model=str(tiny())), SESSIONS, repeats=1, warmups=0)
    return run_serving(benchmark, ClientOptions(base_url=server.url, **client), None, False)


@pytest.mark.slow
def test_sessions_have_the_same_counts_offline_and_over_http(server, tiny, tmp_path):
    engine = create_engine(EngineConfig(model=str(tiny()), num_kv_blocks=64, block_size=16))
    jobs = WorkloadSource(SESSIONS, "", 0).workload(0, 999).jobs(engine.factory.vocab_size)
    offline, _ = drive(EngineTarget(engine), jobs)
    engine.close()
    record = bench(server, tiny)
    # A hit is a whole block of 16 in the last prompt and answer, whose last token has no KV.
    expected = [[2, 40, 40, 0], [2, 120, 40, 64], [2, 200, 40, 128]]
    assert counts(record["by_turn"]) == counts(by_turn(offline)) == expected
    assert len(record["session_seconds"]) == record["num_prompts"] == 2
    (tmp_path / "record.json").write_text(json.dumps(record))
    [stored] = read_records(tmp_path / "record.json")
    assert "By turn" in [table.title for table in serving.view(stored).tables]


def test_other_tokens_stand_in_for_an_answer_without_ids(server, tiny):
    record = bench(server, tiny, extra_body={"return_token_ids": None})
    assert counts(record["by_turn"]) == [[2, 40, 40, 0], [2, 120, 40, 32], [2, 200, 40, 96]]
    assert any("stood in" in warning for warning in record["warnings"])


def test_a_chat_sends_the_servers_answers_back(server):
    jobs = WorkloadSource(SESSIONS, "", 0).workload(0, 999).jobs(99)[:1]
    options = ClientOptions(endpoint="chat")
    run = ClientRun(Endpoint(server.url, options, ServedModel("tiny"), lambda *_: "Hello"))
    asyncio.run(run.send_all(jobs, None, silent))
    messages = []
    for timing in run.timings:
        messages.append({"role": "user", "content": "Hello"})
        body = {"messages": messages, "max_tokens": 20, "temperature": 0, "ignore_eos": True}
        _, reply = server.post("/v1/chat/completions", body | {"return_token_ids": True})
        assert timing.input_len == len(reply["prompt_token_ids"])
        assert len(reply["choices"][0]["token_ids"]) == 20
        messages.append(reply["choices"][0]["message"])
    assert len(messages) == 6
