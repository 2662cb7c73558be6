"""`bench serve` against our server, and against scripted ones that misbehave."""

import asyncio
import json
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from minivllm import EngineConfig
from minivllm.utils.progress import silent
from minivllm_bench.driver.jobs import Job
from minivllm_bench.suites.rate_search import highest_rate
from minivllm_bench.suites.serving.benchmark import run_serving
from minivllm_bench.suites.serving.client import ClientRun, ResponseStream
from minivllm_bench.suites.serving.endpoint import Endpoint, ServedModel
from minivllm_bench.suites.serving.options import ClientOptions
from minivllm_bench.suites.throughput import Benchmark
from minivllm_bench.workloads.options import WorkloadOptions
from support.commands import free_port, minivllm, record_of, small

SHORT = ["--input-len", 40, "--output-len", 4, "--num-prompts", 6, "--repeats", 2]


@contextmanager
def scripted(*events):
    """Answers every request with these events. A number is a pause."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(200)
            self.end_headers()
            for event in events:
                if isinstance(event, float):
                    time.sleep(event)
                else:
                    self.wfile.write(f"data: {json.dumps(event)}\r\n\r\n".encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def timings(*events, jobs=1, concurrency=None):
    with scripted(*events) as url:
        run = ClientRun(Endpoint(url, ClientOptions(timeout=10), ServedModel("scripted")))
        asyncio.run(run.send_all([Job([1, 2], 3)] * jobs, concurrency, silent))
        return run.timings


def delta(finish=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish}]}


def usage(made, read=2):
    return {"choices": [], "usage": {"prompt_tokens": read, "completion_tokens": made}}


def test_a_role_is_no_token_and_reasoning_is_one():
    [timing] = timings(
        delta(role="assistant", content=""),
        0.1,
        delta(reasoning_content="a"),
        0.1,
        delta(content="bc"),
        delta("length"),
        usage(3),
    )
    first, second, third = timing.token_times
    assert timing.error is None and first >= 0.1 and first < second == third


def test_counts_in_each_chunk_place_the_tokens():
    def chunk(total, finish=None):
        return usage(total) | delta(finish, content="a")

    [timing] = timings(chunk(2), 0.1, chunk(3, "length"))
    first, second, third = timing.token_times
    assert timing.error is None and first == second < third


def test_a_wait_in_the_client_counts():
    _, late = timings(0.1, delta("length", content="abc"), usage(3), jobs=2, concurrency=1)
    assert late.arrival == 0 and late.admitted >= 0.1 and late.token_times[0] >= 0.2


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        ([delta(content="a"), {"error": {"message": "boom"}}], "boom"),
        ([delta(content="a")], "no finish_reason"),
        ([delta("stop", content="a"), usage(1)], "Asked for 3 tokens and got 1"),
        ([delta("length", content="abc"), usage(3, read=9)], "the server counted 9"),
        (["words"], "AttributeError"),
    ],
)
def test_a_bad_stream_with_status_200_has_failed(events, cause):
    assert cause in timings(*events)[0].error


@pytest.mark.parametrize("limit", [0.9, 3.3, 7.9])
def test_the_search_ends_just_under_the_limit(limit):
    assert limit / 1.1 <= highest_rate(lambda rate: rate <= limit, 8) <= limit
    assert highest_rate(lambda rate: True, 8) == 8
    assert highest_rate(lambda rate: False, 8) is None


def run(server, search=False, objectives=None, **options):
    workload = WorkloadOptions(input_len=40, output_len=4, num_prompts=6)
    benchmark = Benchmark(EngineConfig(), workload, 2, objectives=objectives or {})
    return run_serving(
        benchmark, ClientOptions(base_url=server.url + "/v1/", **options), None, search
    )


@pytest.mark.parametrize("endpoint", ["completions", "chat"])
def test_counts_equal_the_servers_and_no_repeat_is_cached(server, endpoint):
    before = [
        server.metric(name) for name in ("generation_tokens_total", "prefix_cache_hits_total")
    ]
    record = run(server, endpoint=endpoint)
    assert (record["completed"], record["total_output_tokens"]) == (6, 24)
    assert server.metric("generation_tokens_total") - before[0] == 3 * 24
    if endpoint == "completions":
        assert record["total_input_tokens"] == 240
        assert server.metric("prefix_cache_hits_total") == before[1]


@pytest.mark.slow
def test_a_slow_client_is_warned_of(server, monkeypatch):
    add_event = ResponseStream.add_event

    def add_event_slowly(*arguments):
        time.sleep(0.04)
        add_event(*arguments)

    monkeypatch.setattr(ResponseStream, "add_event", add_event_slowly)
    assert any("client may be the bottleneck" in line for line in run(server)["warnings"])


def test_it_needs_no_torch_and_its_records_are_gated(server, tmp_path):
    program = (
        "import sys; sys.modules['torch'] = None; from minivllm_cli.__main__ import main; main()"
    )
    flags = ["--base-url", server.url, *SHORT, "--output-json", tmp_path / "a.json"]
    subprocess.run([sys.executable, "-c", program, "bench", "serve", *map(str, flags)], check=True)
    compared = record_of("bench", "compare", tmp_path / "a.json", tmp_path / "a.json")
    assert "mean_ttft_ms" in [metric["name"] for metric in compared["metrics"]]
    failing = minivllm(
        "bench",
        "serve",
        "--base-url",
        server.url,
        "--extra-body",
        '{"best_of": 2}',
        "--input-len",
        4,
        status=2,
    )
    assert "Every request failed" in failing.stderr and "best_of" in failing.stderr
    nobody = f"http://127.0.0.1:{free_port()}"
    assert "Cannot reach" in minivllm("bench", "serve", "--base-url", nobody, status=2).stderr


@pytest.mark.slow
def test_with_no_url_it_starts_ours_and_finds_the_rate(tiny, tmp_path):
    flags = [
        *small(tiny()),
        *SHORT,
        "--goodput",
        "ttft:60000",
        "--output-json",
        tmp_path / "r.json",
    ]
    assert "The highest rate" in minivllm("bench", "serve", *flags).stdout
    record = json.loads((tmp_path / "r.json").read_text())
    assert record["request_rate"] == record["rate_search"]["request_throughput"]
    minivllm("report", tmp_path / "r.json", "-o", tmp_path / "r.html")
