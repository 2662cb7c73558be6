"""What clients depend on, through the real openai client."""

import json
import math

import jsonschema
import openai
import pytest

from minivllm import SamplingParams
from support.models import BOS, EOS, expected_logprobs, load
from support.servers import fetch, serving

SCHEMA = {
    "type": "object",
    "properties": {
        "kind": {"enum": ["cat", "dög"]},
        "legs": {"type": "integer", "minimum": 2, "maximum": 8},
    },
    "required": ["kind", "legs"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("prompt", ["Hi", ["Hi", "Bye"], [5, 6], [[5, 6], [7]]], ids=str)
def test_every_form_of_prompt_gives_what_the_offline_engine_does(server, tiny, prompt):
    options = {
        "n": 2,
        "seed": 4,
        "temperature": 0.8,
        "top_p": 0.9,
        "presence_penalty": 0.5,
        "max_tokens": 12,
    }
    listed = prompt if prompt in (["Hi", "Bye"], [[5, 6], [7]]) else [prompt]
    prompts = [one if isinstance(one, str) else {"prompt_token_ids": one} for one in listed]
    outputs = load(tiny()).generate(prompts, SamplingParams(**options, ignore_eos=True))
    expected = [one.text for output in outputs for one in output.outputs]

    whole = server.complete(prompt, **options)
    assert [(one.index, one.text) for one in whole.choices] == list(enumerate(expected))
    assert whole.usage.prompt_tokens == sum(len(output.prompt_token_ids) for output in outputs)
    assert whole.usage.completion_tokens == 12 * len(expected)
    pieces = [
        one for chunk in server.complete(prompt, stream=True, **options) for one in chunk.choices
    ]
    for index, text in enumerate(expected):
        own = [one for one in pieces if one.index == index]
        assert "".join(one.text for one in own) == text
        assert [one.finish_reason for one in own] == [None] * 11 + ["length"]


def test_stops_are_a_string_a_list_or_null(server):
    letters = {str(token): 30 for token in range(64, 84)}
    text = server.complete(stop=None, logit_bias=letters, frequency_penalty=2).choices[0].text
    for stop in (text[5:8], ["never", "", text[5:8]]):
        options = {"stop": stop, "logit_bias": letters, "frequency_penalty": 2}
        [choice] = server.complete(**options).choices
        assert (choice.text, choice.finish_reason) == (text[:5], "stop")
        assert (
            "".join(one.choices[0].text for one in server.complete(stream=True, **options))
            == text[:5]
        )


def test_a_stream_is_framed_as_vllm_bench_needs(server):
    body = {
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}],
        "max_completion_tokens": 3,
        "logit_bias": {"64": 100},
        "ignore_eos": True,
        "repetition_penalty": 1.0,
        "stream": True,
        "stream_options": {"include_usage": True, "not_known": True},
    }
    status, headers, content = fetch(server.url + "/v1/chat/completions", body)
    assert status == 200 and headers["content-type"].startswith("text/event-stream")
    *events, done, rest = content.split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"") and b"\r" not in content
    *chunks, last = (json.loads(event.removeprefix(b"data: ")) for event in events)
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert deltas == [{"role": "assistant", "content": "a"}, {"content": "a"}, {"content": "a"}]
    assert last["choices"] == [] and last["usage"]["completion_tokens"] == 3


def test_echo_gives_lm_eval_an_entry_for_every_token(server, tiny):
    prompts = [list(range(100, 190)), [BOS, 7, 8]]  # The first takes two chunks.
    for _ in range(2):  # The second time it is cached.
        answer = server.complete(
            prompts,
            {"ignore_eos": False},
            echo=True,
            logprobs=20,
            max_tokens=1,
            logit_bias={str(EOS): 100},
        )
        for prompt, choice in zip(prompts, answer.choices, strict=True):
            scores, due = choice.logprobs, expected_logprobs(tiny(), prompt)
            assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
            own = due[range(len(prompt)), [*prompt[1:], EOS]].tolist()
            assert scores.token_logprobs[1:] == pytest.approx(own, abs=1e-4)
            # Half of these tokens decode to U+FFFD, and must not overwrite one another.
            best = [max(entry.values()) for entry in scores.top_logprobs[1:]]
            assert best == pytest.approx(due.max(1).values.tolist(), abs=1e-4)
    [choice] = server.complete("Hi", echo=True, logprobs=0, max_tokens=0).choices
    assert (choice.text, choice.logprobs.tokens) == ("Hi", ["<s>", "H", "i"])
    [choice] = server.complete(
        "a😀b", {"add_special_tokens": False}, echo=True, logprobs=0, max_tokens=0
    ).choices
    assert choice.logprobs.text_offset[-1] == 2


def test_an_impossible_token_is_still_valid_json(server, monkeypatch):
    ops = server.engine.executor.runner.decoder.ops
    monkeypatch.setattr(ops, "log_softmax", lambda logits: logits * 0 - math.inf)
    _, _, content = fetch(
        server.url + "/v1/completions", {"prompt": "a", "logprobs": 1, "max_tokens": 1}
    )
    body = json.loads(content, parse_constant=pytest.fail)
    assert body["choices"][0]["logprobs"]["token_logprobs"] == [-9999]


def test_chat_log_probabilities_have_each_tokens_own_bytes(server):
    [choice] = server.chat(
        logprobs=True, top_logprobs=3, max_tokens=30, temperature=1, seed=0
    ).choices
    entries = [one for one in choice.logprobs.content if one.token not in ("<s>", "</s>", "<pad>")]
    assert any(one.token == "" and one.bytes[0] > 127 for one in entries)  # Inside a character.
    assert "".join(one.token for one in entries) == choice.message.content
    assert (
        bytes(byte for one in entries for byte in one.bytes).decode(errors="replace")
        == choice.message.content
    )
    assert all(len(one.top_logprobs) == 3 for one in entries)


def test_outputs_meet_their_schema_beside_free_ones(tiny):
    format = {"type": "json_schema", "json_schema": {"name": "pet", "schema": SCHEMA}}
    engine = {"speculative_model": "ngram", "num_kv_blocks": 8}  # Also under drafts and preemption.
    with serving(tiny(), engine) as server:
        answer = server.chat(response_format=format, n=6, temperature=1, max_tokens=60, seed=1)
        assert {choice.finish_reason for choice in answer.choices} == {"stop"}
        for choice in answer.choices:
            jsonschema.validate(json.loads(choice.message.content), SCHEMA)
        assert len({choice.message.content for choice in answer.choices}) > 1
        assert server.metric("num_preemptions_total") > 0
        assert (
            server.chat(response_format={"type": "json_object"}).choices[0].message.content[0]
            == "{"
        )


def test_the_small_routes(server):
    assert [(model.id, model.max_model_len) for model in server.client.models.list()] == [
        ("tiny", 512)
    ]
    assert server.client.models.retrieve("tiny").id == "tiny"
    assert fetch(server.url + "/health")[0] == 200
    _, tokens = server.post("/tokenize", {"prompt": "é!", "add_special_tokens": False})
    assert tokens["count"] == 3
    assert server.post("/detokenize", {"tokens": tokens["tokens"]}) == (200, {"prompt": "é!"})
    _, chat = server.post("/tokenize", {"messages": [{"role": "user", "content": "Hello"}]})
    assert chat["count"] == server.chat().usage.prompt_tokens
    _, plain = server.post("/generate", {"prompt": "Hello", "temperature": 0, "ignore_eos": True})
    assert plain["text"] == [server.complete().choices[0].text]
    with pytest.raises(openai.NotFoundError, match="Ask for 'tiny'"):
        server.client.completions.create(model="other", prompt="a")
    for path, status in (("/v1/moderations", 404), ("/debug/snapshot", 404), ("/health", 405)):
        code, body = server.post(path, {})
        assert code == status and body["error"]["message"]


CHAT = {"messages": [{"role": "user", "content": "a"}]}
REFUSED = [
    ({"best_of": 3}, "best_of"),
    ({"suffix": "x"}, "suffix"),
    ({"guided_whitespace_pattern": " "}, "guided_whitespace_pattern"),
    (CHAT | {"tools": [{"type": "function"}]}, "tools"),
    (CHAT | {"chat_template": "x"}, "chat_template"),
    (CHAT | {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template"),
    (CHAT | {"top_logprobs": 2}, "top_logprobs"),
    (
        CHAT
        | {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "cat"}}}},
        "schema",
    ),
    (CHAT | {"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
    ({"messages": [{"role": "user"}]}, "role and text"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}], "n": 3}, "image"),
    ({"messages": "Hi"}, "must be a list"),
    (CHAT | {"response_format": {"type": "json_object"}, "stop": "}"}, "Drop stops"),
    ({"prompt": "a1" * 2_000_000}, "more than 512 tokens"),
    ({"stop_token_ids": [5] * 1025}, "up to 1,024"),
    ({"stop_token_ids": list(range(259)), "min_tokens": 2}, "Every token"),
    ({"metadata": [[]] * 200_001}, "brackets"),
    ({"prompt": ""}, "empty"),
    ({"prompt": []}, "empty"),
    ({"prompt": 5}, "prompt is"),
    ({"prompt": ["a", [259]]}, "Prompt 2 of 2: Token id 259"),
    ({"prompt": [1.5]}, "whole numbers"),
    ({"prompt": "\ud800"}, "Unicode"),
    ({"prompt": "a" * 600}, "max_model_len"),
    ({"n": 129}, "n must be"),
    ({"logprobs": 21}, "logprobs must be"),
    ({"max_tokens": 0}, "max_tokens"),
    (CHAT | {"max_completion_tokens": 0}, "max_completion_tokens"),
    (CHAT | {"continue_final_message": True, "add_generation_prompt": True}, "continue_final"),
    (
        CHAT
        | {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"schema": {"maximum": math.nan}},
            }
        },
        "schema cannot be used",
    ),
    ({"temperature": math.nan}, "temperature"),
    ({"logit_bias": {"999": 1}}, "logit_bias"),
    ({"stop": ["a"] * 33}, "stop takes"),
    ({"stop": [1]}, "stop must be"),
    ({"stream": "yes"}, "stream"),
    ({"prompt": ["a"] * 20, "n": 100}, "2,000 sequences"),
    (b'{"prompt": ' + b"[" * 70 + b"]" * 70 + b"}", "nested"),
    (b"[" * 100_000, "nested"),
    (b'{"prompt": ', "not valid JSON"),
    (b"\xff\xfe\xfd", "not valid JSON"),
    (b"[]", "JSON object"),
]


@pytest.mark.parametrize(("body", "named"), REFUSED, ids=[named for _, named in REFUSED])
def test_a_bad_request_gets_a_400_that_names_the_cause(server, body, named):
    chat = isinstance(body, dict) and "messages" in body
    body = body if chat or isinstance(body, bytes) else {"prompt": "a"} | body
    status, answer = server.post("/v1/chat/completions" if chat else "/v1/completions", body)
    assert status == 400 and named in answer["error"]["message"]
    assert answer["error"].keys() == {"message", "type", "param", "code"}
    server.assert_all_free()


def test_fields_that_change_nothing_are_accepted(server):
    extra = {"best_of": 1, "suffix": None, "tools": [], "metadata": {"a": "b"}, "priority": -1}
    assert server.complete(extra_body=extra, user="me").choices == server.complete().choices
