"""The routes for embeddings and scores, with the openai client and `bench serve`."""

import json
import socket

import numpy as np
import pytest

from support.commands import eventually, record_of
from support.encoders import LONG, MAX_LEN, TEXTS, add_modules, save_encoder
from support.models import load
from support.servers import serving

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return add_modules(save_encoder(tmp_path_factory.mktemp("bert")))


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, {"max_num_seqs": 2}, max_queue=100) as running:
        yield running


def test_the_client_gets_the_offline_embeddings_in_every_form(server, folder):
    offline = load(folder).embed(TEXTS)
    ids = [output.prompt_token_ids for output in offline]
    before = server.metric("prompt_tokens_total")
    create = server.client.embeddings.create
    for form in [
        {"input": TEXTS},
        {"input": ids, "encoding_format": "float"},
    ]:  # It asks for base64.
        reply = create(model="tiny", **form)
        assert [one.embedding for one in reply.data] == [one.outputs.embedding for one in offline]
        assert reply.usage.prompt_tokens == sum(map(len, ids))
    assert server.metric("prompt_tokens_total") - before == 2 * sum(map(len, ids))
    cut = create(model="tiny", input=LONG, dimensions=3, extra_body={"truncate_prompt_tokens": -1})
    assert (len(cut.data[0].embedding), cut.usage.total_tokens) == (3, MAX_LEN)


def test_a_cross_encoder_reranks_and_scores(tmp_path):
    folder = save_encoder(tmp_path, scores=True)
    scores = [output.outputs.score for output in load(folder).score("fox", TEXTS)]
    best = np.argsort(scores)[::-1][:2].tolist()
    with serving(folder) as server:
        body = {"query": "fox", "documents": [{"text": TEXTS[0]}, *TEXTS[1:]], "top_n": 2}
        for path in ("/v1/rerank", "/v2/rerank", "/rerank"):
            assert server.post(path, body)[1]["results"] == [
                {"index": i, "relevance_score": scores[i], "document": {"text": TEXTS[i]}}
                for i in best
            ]
        _, reply = server.post("/score", {"text_1": "fox", "text_2": TEXTS})
        assert [one["score"] for one in reply["data"]] == scores
        assert "/v1/rerank" in server.post("/v1/embeddings", {"input": "a"})[1]["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/embeddings", {"input": ["a", LONG]}, "truncate_prompt_tokens"),
        ("/v1/embeddings", {"input": []}, "empty"),
        ("/v1/embeddings", {"input": ["a", 1]}, "input is a string"),
        ("/v1/embeddings", {"input": [1.5]}, "whole numbers"),
        ("/v1/embeddings", {"input": ["a"] * 103}, "at most 102"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "hex"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "stream": True}, "stream is not supported"),
        ("/v1/rerank", {"query": "a", "documents": []}, "no documents"),
        ("/v1/rerank", {"query": "a", "documents": [{}]}, "is a string"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "no text"),
    ],
)
def test_a_bad_request_is_refused_and_holds_nothing(server, path, body, message):
    status, reply = server.post(path, body)
    assert status == 400 and message in reply["error"]["message"]
    server.assert_all_free()


def test_a_client_that_leaves_stops_its_work(server):
    body = json.dumps({"input": ["a"] * 100})
    before = server.metric("request_success_total")
    with server.paced():
        with socket.create_connection(("127.0.0.1", server.client.base_url.port)) as connection:
            head = f"POST /v1/embeddings HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}"
            connection.sendall(f"{head}\r\n\r\n{body}".encode())
            eventually(lambda: server.engine.num_open_requests)
        server.assert_all_free()
    assert server.metric("request_success_total") - before < 100


def test_bench_serve_loads_the_embeddings_route(server):
    flags = ["--base-url", server.url, "--endpoint", "embeddings", "--input-len", MAX_LEN]
    record = record_of("bench", "serve", *flags, "--num-prompts", 5, "--repeats", 1)
    assert (record["completed"], record["total_input_tokens"]) == (5, 5 * MAX_LEN)
    assert record["embeddings"]
