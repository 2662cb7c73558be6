"""Clients and engines that go wrong, and the limits that keep them from harming others."""

import json
import logging
import math
import re
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from support.commands import COMMAND, eventually, minivllm, small
from support.models import edited_copy
from support.servers import fetch, serving

LONG = {"prompt": "a", "max_tokens": 500, "ignore_eos": True}


@pytest.mark.parametrize("stream", [False, True])
def test_a_closed_socket_frees_its_blocks_at_the_next_step(server, stream):
    steps, loop, left = (
        threading.Semaphore(3),
        server.server.service.threads[0],
        server.metric("request_errors_total", status="499"),
    )
    before = server.metric("generation_tokens_total")
    with server.paced(steps.acquire):
        connection = server.send(LONG | {"stream": stream, "n": 2})
        eventually(lambda: server.metric("generation_tokens_total") == before + 5)
        connection.close()
        eventually(loop._commands.qsize)  # The fourth step is under way.
        steps.release(500)
        server.assert_all_free()
    assert server.metric("generation_tokens_total") == before + 7
    assert server.metric("request_errors_total", status="499") == left + 1


def test_a_client_that_stalls_holds_up_nobody_and_is_dropped(tiny):
    with serving(tiny(), {"num_kv_blocks": 1024}, client_timeout=0.5) as server:
        expected = server.complete().choices
        # Megabytes of events, which fill every buffer on the way.
        deaf = server.send(LONG | {"stream": True, "logprobs": 20, "n": 24})
        mute = server.send(LONG, length=10_000)
        assert server.complete().choices == expected
        assert b" 408 " in mute.recv(100)
        eventually(lambda: server.metric("request_errors_total", status="499"))
        server.assert_all_free()
        deaf.close(), mute.close()


def test_a_failure_in_mid_stream_is_an_event_and_spares_the_others(server, monkeypatch):
    ops, expected = (
        server.engine.executor.runner.decoder.ops,
        server.complete(max_tokens=40).choices,
    )
    sample = ops.sample

    def spoil(logits, draws):
        if len(draws) == 2:
            logits[0] = math.nan
        return sample(logits, draws)

    monkeypatch.setattr(ops, "sample", spoil)
    with server.paced(), ThreadPoolExecutor() as pool:
        stream = server.complete(stream=True, max_tokens=500)
        next(stream)
        other = pool.submit(server.complete, max_tokens=40)
        with pytest.raises(openai.APIError, match="not finite"):
            list(stream)
        assert other.result().choices == expected


def test_a_dead_engine_fails_its_requests_and_its_health(tiny):
    with serving(tiny()) as server, server.paced():
        stream = server.complete(stream=True, max_tokens=500)
        next(stream)
        server.engine.executor.runner.execute = lambda plan: 1 / 0
        with pytest.raises(openai.APIError, match="engine has stopped"):
            list(stream)
        assert fetch(server.url + "/health")[0] == 503
        with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
            server.complete()


def test_limits_on_the_queue_and_the_body(tiny):
    with serving(tiny(), {"max_num_seqs": 1}, max_queue=1, max_body_size=1000) as server:
        steps = threading.Semaphore(1)
        with server.paced(steps.acquire):
            connections = [server.send(LONG) for _ in range(2)]
            eventually(lambda: server.server.service.free_slots == 0)
            with pytest.raises(openai.RateLimitError) as refused:
                server.complete()
            assert refused.value.response.headers["retry-after"] == "1"
            for connection in connections:
                connection.close()
            steps.release(2000)
            server.assert_all_free()
        with server.send(LONG, length=10**9) as unsent:  # Refused before the body has come.
            assert b" 413 " in unsent.recv(100)
        assert fetch(server.url + "/v1/completions", iter([b" " * 600] * 2))[0] == 413  # Chunked.
        assert server.complete().choices


def test_the_key_guards_every_route_but_two(tiny, caplog):
    with serving(tiny(), api_key="sesame") as server, caplog.at_level(logging.INFO, "minivllm"):
        paths = [route.path for route in server.server.config.app.routes]
        assert len(paths) > 8
        for path in [*paths, "/health/../v1/models", "/unknown"]:
            for header in ("", "Bearer sesam", "Basic sesame", "Bearer é"):
                status = fetch(server.url + path, headers={"Authorization": header})[0]
                assert status == (200 if path in ("/health", "/metrics") else 401)
        assert server.complete("a secret").choices
    assert "secret" not in caplog.text


@pytest.mark.slow
def test_the_command_drains_on_sigterm(tiny, tmp_path):
    folder = edited_copy(tiny(), tmp_path, max_position_embeddings=100_000)
    flags = ["--port", "0", "--drain-timeout", "3", *small(folder)]
    process = subprocess.Popen([*COMMAND, "serve", *flags], stderr=subprocess.PIPE, text=True)
    try:
        url = re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0]
        assert (
            "Address already in use"
            in minivllm("serve", "--port", url.rpartition(":")[2], status=2).stderr
        )
        client = openai.OpenAI(base_url=url + "/v1", api_key="-", max_retries=0)
        short, endless = (
            client.completions.create(
                model=str(folder),
                prompt="a secret",
                max_tokens=length,
                stream=True,
                extra_body={"ignore_eos": True},
            )
            for length in (400, 99_000)
        )
        process.send_signal(signal.SIGTERM)
        assert len(list(short)) == 400
        with pytest.raises(openai.APIError, match="shut down"):
            list(endless)
        assert process.wait(30) == 0
        assert "secret" not in process.stderr.read()
    finally:
        process.kill()


def test_an_empty_key_is_refused():
    assert "api_key must be" in minivllm("serve", status=2, MINIVLLM_API_KEY="").stderr


@pytest.mark.slow
def test_a_live_server_is_profiled_and_compared(tiny, tmp_path):
    with serving(tiny(), enable_debug_routes=True) as server, ThreadPoolExecutor() as pool:
        taken = pool.submit(server.post, "/debug/profile?seconds=0.5", {})
        while not taken.done():
            server.complete()
        assert taken.result()[1]["stages"]["decode"]["kernels"]
        assert server.post("/debug/profile?seconds=x", {})[0] == 400
        for name, query in (("a", ""), ("b", "?stop=true")):
            (tmp_path / name).write_bytes(fetch(f"{server.url}/debug/snapshot{query}", {})[2])
            server.complete()
    run = minivllm(
        "memdiff", tmp_path / "a", tmp_path / "b", "--max-growth", "1MiB", "--output-json", "-"
    )
    assert json.loads(run.stdout)["after"]["engines"]
