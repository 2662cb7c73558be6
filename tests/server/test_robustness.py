"""No request can harm another, and each leaves a trace."""

import json
import logging
import pkgutil
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from minivllm import EngineConfig
from minivllm.engine.generation import Generation
from minivllm.runtime import sampler
from minivllm.server import chat_protocol, protocol, responses
from support.commands import COMMAND, eventually, free_port, minivllm
from support.servers import fetch, serving

ROUTES = {
    "/v1/completions": (protocol.CompletionRequest, {"prompt": "ab"}),
    "/generate": (protocol.GenerateRequest, {"prompt": [[5], [6, 7]]}),
    "/v1/chat/completions": (
        chat_protocol.ChatCompletionRequest,
        {"messages": [{"role": "user", "content": "a"}]},
    ),
}
EDGES = [0, 1, 2, -1, 20, 128, 258, 259, 2**31, 2**63, 10**80 - 1, -(10**80) + 1, 10**4300 - 1]
EDGES += [1e-300, 1e-7, 0.5, 1e6, 1e30, -1e30, 1e308, float("inf"), float("nan")]
SCALARS = st.sampled_from([*EDGES, True, False, None, "", "a", "5", "\ud800", "\0", "9" * 5000])
KEYS = st.sampled_from(
    ["5", "-1", "9" * 4300, "type", "role", "content", "include_usage", "\ud800"]
)
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(KEYS, SCALARS, max_size=2)


@st.composite
def requests(draw):
    path = draw(st.sampled_from(list(ROUTES)))
    model, body = ROUTES[path]
    names = sorted({*model.model_fields, *protocol._SAMPLING_FIELDS, "best_of", "model"})
    changes = draw(st.dictionaries(st.sampled_from(names), VALUES, min_size=1, max_size=2))
    return path, body | {"n": 2, "stream": draw(st.booleans())} | changes


@pytest.fixture(scope="module")
def short_server(tiny):
    with serving(tiny(), {"max_model_len": 24}) as server:
        yield server


@settings(max_examples=600, suppress_health_check=list(HealthCheck))
@given(requests())
@example(("/v1/completions", {"prompt": "a", "n": 2, "seed": 10**4300 - 1}))
@example(("/v1/completions", {"prompt": "a", "n": 2, "seed": 10**80 - 1}))
def test_any_value_of_any_field_is_answered_or_refused_and_holds_nothing(short_server, request):
    path, body = request
    status, _, content = fetch(short_server.url + path, body)
    assert status in (200, 400, 404), content
    assert status != 200 or b'"error"' not in content
    short_server.assert_all_free()
    assert not short_server.server.service.failure


@pytest.mark.parametrize("place", ["draw", "penalties", "text", "policy"])
def test_a_fault_in_one_requests_part_of_a_step_fails_it_alone(server, monkeypatch, place):
    policy = type(server.engine.core.scheduler._policy)
    owner, name, params_of = {
        "draw": (sampler, "_draw", lambda sampling, *_: sampling.params),
        "penalties": (sampler, "_apply_penalties", lambda _, sampling: sampling.params),
        "text": (Generation, "update", lambda _, event: event.request.params),
        "policy": (policy, "rank", lambda _, request: request.params),
    }[place]
    original = getattr(owner, name)
    faulty = lambda *args: 1 / 0 if params_of(*args).seed == 13 else original(*args)  # noqa: E731
    monkeypatch.setattr(owner, name, faulty)
    expected = server.complete(max_tokens=30).choices
    with server.paced(), ThreadPoolExecutor() as pool:
        other = pool.submit(server.complete, max_tokens=30)
        eventually(lambda: server.engine.num_open_requests)
        with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
            server.complete(seed=13, n=2, logit_bias={"5": 1})
        assert other.result().choices == expected
    assert fetch(server.url + "/health")[0] == 200


def test_any_exception_in_mid_stream_is_an_error_event(server, monkeypatch):
    with server.paced():
        stream = server.complete(stream=True, max_tokens=500)
        next(stream)
        monkeypatch.setattr(responses.CompletionResponse, "_content", lambda *_: {}["gone"])
        with pytest.raises(openai.APIError, match="failed with KeyError"):
            list(stream)


@pytest.mark.parametrize("sent", [b"", b"GET /he", b"GET /health HTTP/1.1\r\nHost: x\r\n"])
@pytest.mark.parametrize("is_reused", [False, True])
def test_a_connection_that_never_finishes_its_headers_is_closed(tiny, sent, is_reused):
    with serving(tiny(), client_timeout=0.2) as server:
        address = "127.0.0.1", int(server.url.rpartition(":")[2])
        with socket.create_connection(address, timeout=20) as connection:
            if is_reused:
                connection.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
                assert b" 200 " in connection.recv(1000)
            connection.sendall(sent or b"G" * is_reused)
            assert connection.recv(1000) == b""
        with server.paced():  # A request that has its headers may take longer than that.
            assert server.complete(max_tokens=40).usage.completion_tokens == 40


def test_each_request_has_an_id_and_a_line_without_its_prompt(tiny, caplog, monkeypatch):
    monkeypatch.setattr("minivllm.server.main.STATS_SECONDS", 0.05)
    url = "/v1/completions"
    with caplog.at_level(logging.INFO, "minivllm"), serving(tiny()) as server:
        body = {"prompt": "secret", "max_tokens": 3, "ignore_eos": True, "stream": True}
        assert fetch(server.url + url, body, {"X-Request-Id": "mine"})[1]["x-request-id"] == "mine"
        made = fetch(server.url + url, {"prompt": "a", "top_p": "secret"})[1]["x-request-id"]
        fetch(server.url + "/%1b[31m")
        eventually(lambda: "output tok/s" in caplog.text and " 404 " in caplog.text)
    assert re.search(rf"POST {url} 200 in [\d.]+ s, id mine, 7 tokens in, 3 out", caplog.text)
    assert re.search(rf"POST {url} 400 .* id {made}, invalid_request_error in 'top_p'", caplog.text)
    assert "secret" not in caplog.text and "\x1b" not in "".join(caplog.messages)


def test_one_file_holds_the_options_of_the_server_and_of_its_engine(tiny, tmp_path):
    port, path = free_port(), tmp_path / "serve.yaml"
    lines = [f"model: {tiny()}", "host: 127.0.0.1", f"port: {port}", "served-model-name: '7'"]
    path.write_text("\n".join([*lines, "max-model-len: 99", "trust-remote-code: true"]))
    assert EngineConfig.load(path) == EngineConfig(model=tiny(), max_model_len=99)
    command = [*COMMAND, "serve", "--config", path, "--max-model-len", "88"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert f"Serving 7 at http://127.0.0.1:{port}" in process.stderr.readline()
            [model] = json.loads(fetch(f"http://127.0.0.1:{port}/v1/models")[2])["data"]
        finally:
            process.kill()
    assert (model["id"], model["max_model_len"]) == ("7", 88)
    path.write_text("prot: 80")
    assert "Did you mean 'port'" in minivllm("serve", "--config", path, status=2).stderr


@pytest.mark.parametrize("parser", ["h11_impl.H11", "httptools_impl.HttpTools"])
def test_half_a_header_behind_a_request_is_closed_and_logged(tiny, caplog, monkeypatch, parser):
    protocol = pkgutil.resolve_name(f"uvicorn.protocols.http.{parser}Protocol")
    monkeypatch.setattr("minivllm.server.connections.AutoHTTPProtocol", protocol)
    request = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"
    with serving(tiny(), client_timeout=0.3) as server:
        address = "127.0.0.1", int(server.url.rpartition(":")[2])
        with socket.create_connection(address, timeout=5) as idle:
            idle.sendall(request)
            assert b" 200 " in idle.recv(1000)
            with socket.create_connection(address, timeout=5) as slow:
                slow.sendall(request * 2 + b"GET /he")
                assert b"".join(iter(lambda: slow.recv(1000), b"")).count(b" 200 ") == 2
            idle.sendall(request)
            assert b" 200 " in idle.recv(1000)
    assert caplog.text.count("Closed a connection from 127.0.0.1") == 1


def test_a_model_may_have_several_names(tiny):
    with serving(tiny(), served_model_name=["a", "b"]) as server:
        assert [model.id for model in server.client.models.list()] == ["a", "b"]
        assert server.client.models.retrieve("b").id == "b"
        for name, status in (("a", 200), ("b", 200), ("c", 404)):
            assert server.post("/tokenize", {"model": name, "prompt": "x"})[0] == status
