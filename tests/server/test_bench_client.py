"""What `bench serve` sends, how it reads streams, and that its own faults are not the server's."""

import asyncio
import errno
import json
import resource
import subprocess
import threading
from contextlib import contextmanager

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st
from openai._streaming import SSEDecoder

from minivllm_bench.suites.serving.events import EventParser
from support.commands import COMMAND, minivllm, record_of

CHUNK = {"choices": [{"text": "é", "finish_reason": "length"}]}
STREAM = f"data: {json.dumps(CHUNK)}\n\ndata: [DONE]\n\n".encode()
ONE_TOKEN = ["--output-len", 1, "--repeats", 1]
BRIEF = [*ONE_TOKEN, "--num-prompts", 2, "--vocab-size", 9]


async def whole_stream(request):
    return web.Response(body=STREAM)


@contextmanager
def mock_server(answer=whole_stream, models=({"id": "m"},), root="/v1"):
    """Yields its URL, and a list of each request's path, headers and body."""
    seen = []

    async def post(request):
        seen.append((request.path, request.headers, await request.json()))
        return await answer(request)

    async def listing(request):
        return web.json_response({"data": models})

    app = web.Application()
    app.add_routes([web.get(f"{root}/models", listing), web.post("/{path:.*}", post)])
    loop, runner = asyncio.new_event_loop(), web.AppRunner(app, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}", seen
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def bench(url, *flags, **options):
    return record_of("bench", "serve", "--base-url", url, *flags, **options)


MESSAGES = [
    {"role": "system", "content": "Reply in French."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Salut"},
    {"role": "user", "content": "Name a river."},
]


def test_the_chat_route_gets_a_files_own_messages(tiny, tmp_path):
    rows = [{"messages": MESSAGES}, {"prompt": "Hi"}]
    (tmp_path / "c.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--model", tiny(), "--prompts", tmp_path / "c.jsonl", "--endpoint", "chat"]
    flags += [*ONE_TOKEN, "--max-concurrency", 1]
    with mock_server() as (url, seen):
        bench(url, *flags)
        cut = minivllm("bench", "serve", "--base-url", url, *flags, "--scale-lengths", 2, status=2)
    assert [body["messages"] for *_, body in seen] == [MESSAGES, MESSAGES[1:2]] * 2
    assert "messages cannot be scaled" in cut.stderr


LISTED = [
    {"id": "first"},
    {"id": "llama3:8b"},
    {"id": "qwen:latest"},
    {"id": "Owner/Small"},
    {"id": "alias", "root": "/models/big"},
    {"id": "a/twin"},
    {"id": "b/twin"},
]


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("llama3:8b", "llama3:8b"),
        ("qwen", "qwen:latest"),
        ("owner/small", "Owner/Small"),
        ("Small", "Owner/Small"),
        ("/models/big/", "alias"),
        ("b/twin", "b/twin"),
    ],
)
def test_the_model_that_is_named_is_the_one_requested(given, sent):
    with mock_server(models=LISTED) as (url, seen):
        assert bench(url, *BRIEF, "--model", given)["model_id"] == sent
    assert {body["model"] for *_, body in seen} == {sent}


def test_a_name_need_not_be_a_checkpoint_but_must_be_one_of_the_servers():
    with mock_server(models=LISTED) as (url, _):
        assert bench(url, *ONE_TOKEN, "--model", "llama3:8b")["completed"] == 16
        for name in ("twin", "other"):
            run = minivllm("bench", "serve", "--base-url", url, *BRIEF, "--model", name, status=2)
            assert "first, llama3:8b" in run.stderr


@pytest.mark.parametrize(
    ("suffix", "flags", "root"),
    [
        ("", "--backend openai-chat", "/v1"),
        ("", "--backend openai-chat --endpoint /v1/chat/completions", "/v1"),
        ("/v1", "--endpoint /chat/completions", "/v1"),
        ("", "--endpoint /v3/chat/completions", "/v3"),
    ],
)
def test_vllms_flags_reach_the_server(suffix, flags, root):
    flags += ' --top-k 5 --temperature 0.5 --extra-body {"top_k":7} --burstiness inf'
    flags += " --request-rate 500 --goodput ttft:1e5 tpot:inf"
    flags += " --header x=y=z X-Key=hidden"
    keys = {"OPENAI_API_KEY": "test", "MINIVLLM_API_KEY": ""}
    with mock_server(root=root) as (url, seen):
        record = bench(url + suffix, *BRIEF, *flags.split(), **keys)
    path, headers, body = seen[0]
    assert (path, headers["Authorization"]) == (f"{root}/chat/completions", "Bearer test")
    assert (headers["x"], headers["x-key"]) == ("y=z", "hidden") and "hidden" not in str(record)
    assert (body["temperature"], body["top_k"], len(body["messages"])) == (0.5, 7, 1)
    assert (record["burstiness"], record["objectives_ms"]) == ("inf", {"ttft": 1e5})


@pytest.mark.slow
@pytest.mark.parametrize("hard", [1024, 128])
def test_more_requests_than_open_files_all_complete(hard):
    def lower_limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, hard))

    async def hold_while_the_others_connect(request):
        await asyncio.sleep(0.5)
        return await whole_stream(request)

    flags = [*ONE_TOKEN, "--input-len", 2, "--num-prompts", 150, "--output-json", "-"]
    with mock_server(hold_while_the_others_connect) as (url, _):
        words = [*COMMAND, "bench", "serve", "--base-url", url, *map(str, flags)]
        record = json.loads(subprocess.check_output(words, preexec_fn=lower_limit))
    assert (record["completed"], record["failed"]) == (150, 0)
    is_warned = any("ulimit" in warning for warning in record["warnings"])
    assert is_warned == (record["client_queued"] > 0) == (hard == 128)


def test_a_client_with_no_ports_left_blames_itself(monkeypatch):
    async def exhaust(request):
        monkeypatch.setattr("aiohappyeyeballs.start_connection", no_port)
        return await whole_stream(request)

    def no_port(*_, **__):
        raise OSError(errno.EADDRNOTAVAIL, "none")

    with mock_server(exhaust) as (url, _):
        run = minivllm("bench", "serve", "--base-url", url, *BRIEF, status=2)
    assert "The client, not the server" in run.stderr


def test_only_a_request_on_a_reused_connection_is_sent_again():
    used = []

    async def close_on_reuse(request):
        if request.transport in used:
            request.transport.close()
        used.append(request.transport)
        return await whole_stream(request)

    async def always_close(request):
        request.transport.close()
        return await whole_stream(request)

    with mock_server(close_on_reuse) as (url, _):
        record = bench(url, *BRIEF, "--max-concurrency", 1)
    assert (record["completed"], record["failed"], record["client_resent"]) == (2, 0, 1)
    with mock_server(always_close) as (url, seen):
        run = minivllm("bench", "serve", "--base-url", url, *BRIEF, status=2)
    assert "Every request failed" in run.stderr and len(seen) == 2


INDENTED = "".join(f"data:{line}\n" for line in json.dumps(CHUNK, indent=1).split("\n")) + "\n"
STREAMS = {
    "CR": STREAM.replace(b"\n", b"\r"),
    "BOM": b"\xef\xbb\xbf" + STREAM,
    "data on several lines": INDENTED.encode(),
    "pings": b": hi\n\nevent: ping\ndata: 12:00\n\ndata\n\nid: 1\nretry: 5\n" + STREAM,
    "a long line": STREAM.replace(b"\\u00e9", b"a" * (3 << 20)),
    "no empty lines": STREAM.replace(b"\n\n", b"\n"),
    "no last line break": STREAM.partition(b"\n")[0],
    "a cut event after the end": STREAM + b'data: {"cho',
}


@pytest.mark.parametrize("name", [*STREAMS, "error"])
def test_any_form_of_stream(name):
    async def answer(request):
        return web.Response(body=STREAMS.get(name, b"event: error\ndata: boom\n\n" + STREAM))

    with mock_server(answer) as (url, _):
        run = minivllm(
            "bench", "serve", "--base-url", url, *BRIEF, status=0 if name in STREAMS else 2
        )
    assert name in STREAMS or "An error in the stream: boom" in run.stderr


LINES = ["", "", "data: é", "data:  b", "data:c: d", "data", ": data: x", "event: e", "id: 1", "x"]


@given(st.lists(st.sampled_from(LINES)), st.sampled_from(["\n", "\r", "\r\n"]), st.integers(1, 9))
def test_events_equal_those_of_openais_client_wherever_the_stream_is_cut(lines, end, size):
    stream = "".join(line + end for line in [*lines, ""]).encode()
    parser = EventParser()
    pieces = [stream[start : start + size] for start in range(0, len(stream), size)]
    ours = [event for piece in pieces for event in parser.feed(piece, 0)]
    theirs = SSEDecoder().iter_bytes(iter([stream]))
    assert [(event.type.decode(), event.data.decode()) for event in ours if event.data] == [
        (event.event or "message", event.data) for event in theirs if event.data
    ]
