"""Schemas, log-probabilities and conversations, with each kind of tokenizer."""

import json
from pathlib import Path

import jsonschema
import pytest

from minivllm import SamplingParams
from minivllm.text.tokenizer import Tokenizer
from support.commands import record_of, small
from support.models import byte_tokenizer, edited_copy, load, sentencepiece_tokenizer
from support.servers import serving

SCHEMA = {
    "type": "object",
    "properties": {"is a pet": {"type": "boolean"}, "name": {"type": "string", "maxLength": 3}},
    "required": ["is a pet", "name"],
    "additionalProperties": False,
}
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module", params=["bytes", "llama", "metaspace"])
def served(request, tiny, tmp_path_factory):
    folder = edited_copy(tiny(), tmp_path_factory.mktemp(request.param))
    is_bytes = request.param == "bytes"
    tokenizer = byte_tokenizer() if is_bytes else sentencepiece_tokenizer(request.param)
    tokenizer.save_pretrained(folder)
    with serving(folder) as server:
        server.kind, server.tokenizer = request.param, tokenizer
        yield server


def test_a_schema_is_followed(served):
    format = {"type": "json_schema", "json_schema": {"name": "pet", "schema": SCHEMA}}
    answer = served.chat(response_format=format, n=8, temperature=1, max_tokens=80, seed=0)
    for choice in answer.choices:
        text = choice.message.content
        jsonschema.validate(json.loads(text), SCHEMA)


def spelling(served, text):
    """A bias that allows only this text's tokens, and penalties that use each once, in order."""
    ids = served.tokenizer.encode(text, add_special_tokens=False)
    assert len(set(ids)) == len(ids)
    bias = {str(token): 5000 - 100 * place for place, token in enumerate(ids)}
    options = {"logit_bias": bias, "max_tokens": len(ids)}
    return options | {"extra_body": {"repetition_penalty": 1000}}


@pytest.mark.parametrize("stream", [False, True])
def test_the_tokens_of_logprobs_join_to_the_text(served, stream):
    words = "a bé c" if served.kind == "llama" else "x,y" if served.kind == "metaspace" else "aé b"
    prompt = "Q" if served.kind == "bytes" else "Q R"
    reply = served.complete(prompt, logprobs=2, echo=True, stream=stream, **spelling(served, words))
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    text = "".join(choice.text for choice in choices)
    assert text == prompt + ("" if served.kind == "bytes" else " ") + words
    bos, *tokens = [token for choice in choices for token in choice.logprobs.tokens]
    offsets = [offset for choice in choices for offset in choice.logprobs.text_offset]
    assert bos == "<s>" and "".join(tokens) == text
    assert offsets == [0, *(len("".join(tokens[:index])) for index in range(len(tokens)))]
    tops = [top for choice in choices for top in choice.logprobs.top_logprobs][1:]
    assert all(token in top for token, top in zip(tokens, tops, strict=True))


def test_the_bytes_of_a_chats_logprobs_join_to_its_text(served):
    words = "Q Z" if served.kind == "metaspace" else "Qé Z"
    [choice] = served.chat(logprobs=True, top_logprobs=1, **spelling(served, words)).choices
    entries = choice.logprobs.content
    assert choice.message.content.strip() == words
    assert "".join(entry.token for entry in entries) == choice.message.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content


STRICT_TEMPLATE = (
    "{% for m in messages %}{% if 'tool_calls' in m %}{{ m.tool_calls[0].function.name }}"
    "{% endif %}{{ '[' + m.role + ']' + m.content }}{% endfor %}"
)
CALL = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}]


@pytest.mark.parametrize(
    ("message", "rendered"),
    [
        ({"role": "developer", "content": "a"}, "[system]a"),
        ({"role": "assistant", "content": "a", "tool_calls": []}, "[assistant]a"),
        ({"role": "assistant", "content": "a", "tool_calls": None}, "[assistant]a"),
        ({"role": "assistant", "content": None}, "[assistant]"),
        ({"role": "assistant", "tool_calls": []}, "[assistant]"),
        ({"role": "assistant", "content": None, "tool_calls": CALL}, "f[assistant]"),
        ({"role": "assistant", "tool_calls": CALL}, "f[assistant]"),
    ],
    ids=str,
)
def test_every_entry_point_prepares_messages_alike(tiny, tmp_path, message, rendered):
    folder = edited_copy(tiny(), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(STRICT_TEMPLATE)
    messages = [message, *HI]
    expected = byte_tokenizer().encode(rendered + "[user]Hi", add_special_tokens=False)
    [output] = load(folder).chat(messages, SamplingParams(max_tokens=1))
    assert output.prompt_token_ids == expected
    (path := tmp_path / "p.jsonl").write_text(json.dumps({"messages": messages, "max_tokens": 1}))
    [output] = record_of("run", "--file", path, *small(folder))["outputs"]
    assert output["prompt_token_ids"] == expected
    workload = record_of("bench", "--dry-run", "--prompts", path, *small(folder))["workload"]
    assert workload["input_lens"] == [len(expected)]
    with serving(folder) as server:
        assert server.post("/tokenize", {"messages": messages})[1]["tokens"] == expected
        _, answer = server.post("/v1/chat/completions", {"messages": messages, "max_tokens": 1})
        assert answer["usage"]["prompt_tokens"] == len(expected)


def test_generate_honours_add_special_tokens(server):
    bodies = ({"prompt": "abc", "add_special_tokens": add} for add in (True, False))
    assert [server.post("/generate", body)[1]["usage"]["prompt_tokens"] for body in bodies] == [
        4,
        3,
    ]


def render_call(folder, expression, arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    template = "{% set a = messages[0].tool_calls[0].function.arguments %}{{ " + expression + " }}"
    messages = [{"role": "assistant", "tool_calls": [call]}]
    text = Tokenizer(Path(folder)).render_chat(messages, False, chat_template=template)
    assert call["function"]["arguments"] is arguments
    return text


@pytest.mark.parametrize(
    ("expression", "arguments", "rendered"),
    [
        ("a | tojson", '{"x":true}', '{"x": true}'),
        ("a | tojson", {"x": True}, '{"x": true}'),
        ("a | tojson", "", "{}"),
        ("a | items | first | join('=')", '{"x":1}', "x=1"),
        ("'<' + a + '>'", '{"x":true}', '<{"x":true}>'),
        ("a + '>'", '{"x":true}', '{"x":true}>'),
        ("a + '>'", {"x": True}, '{"x": true}>'),
        ("a", '{"x":true}', '{"x":true}'),
    ],
)
def test_a_tool_calls_arguments_are_encoded_once(tiny, expression, arguments, rendered):
    assert render_call(tiny(), expression, arguments) == rendered


@pytest.mark.parametrize("arguments", ['{"x":', "[1]"])
def test_arguments_that_are_no_json_object_are_refused(tiny, arguments):
    with pytest.raises(ValueError, match="arguments must be a JSON object"):
        render_call(tiny(), "a | tojson", arguments)


def test_logprobs_keep_half_a_character_before_a_special_token(tiny):
    tokenizer = byte_tokenizer()
    half, _ = tokenizer.encode("é", add_special_tokens=False)
    bias = {half: 5000, tokenizer.eos_token_id: 4900}
    with serving(tiny()) as server:
        body = {"prompt": "Q", "logit_bias": bias, "repetition_penalty": 1000, "logprobs": 1}
        [choice] = server.post("/v1/completions", body | {"temperature": 0})[1]["choices"]
    assert choice["text"] == "\ufffd"
    assert choice["logprobs"]["tokens"] == ["", "\ufffd" + tokenizer.eos_token]
    assert choice["logprobs"]["text_offset"] == [0, 0]
