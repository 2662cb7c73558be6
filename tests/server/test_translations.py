"""/v1/responses and /v1/messages, against their makers' clients."""

import asyncio
import json
from contextlib import contextmanager
from unittest import mock

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from minivllm.server.errors import ApiError
from minivllm.server.translations.store import ResponseStore
from support.models import EOS, byte_tokenizer
from support.servers import fetch, serving

pytestmark = pytest.mark.slow

KEY = "sesame"
TEMPLATE = """{% for t in tools or [] %}{# <tool_call> #}[{{ t.function.name }}]{% endfor %}
{%- for m in messages %}[{{ m.role }}]
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}
{%- endfor %}{% if add_generation_prompt %}[assistant]
{%- if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Köln", "Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"type": "function", "name": "weather", "parameters": SCHEMA}
TOOL = {"name": "weather", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}
HI = [{"role": "user", "content": "Hi"}]


def call(city, around="\n"):
    text = json.dumps({"name": "weather", "arguments": {"city": city}})
    return f"<tool_call>{around}{text}{around}</tool_call>"


TURN = f"<think>Hm.</think>Voilà{call('Köln')}\n{call('Oslo')}"
RENDERED_TURN = f"<think>Hm.</think>Voilà{call('Köln', '')}{call('Oslo', '')}".replace(
    "\\u00f6", "ö"
)


@pytest.fixture(scope="module")
def module_server(tiny, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(TEMPLATE)
    with serving(tiny(), api_key=KEY, chat_template=str(template)) as running:
        yield running


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0) as client:
        yield client.messages


@contextmanager
def saying(server, *answers):
    """The model gives these answers in turn, and fails at a NUL. Yields the prompts that it got."""
    tokenizer, runner = byte_tokenizer(), server.engine.executor.runner
    execute, prepare = runner.execute, server.engine.prepare
    tokens = (t for a in answers for t in (*tokenizer.encode(a, add_special_tokens=False), EOS))
    prompts = []

    def scripted(plan):
        result = execute(plan)
        for request_id in list(result.tokens):
            result.tokens[request_id] = [next(tokens, EOS)]
            if tokenizer.decode(result.tokens[request_id]) == "\0":
                del result.tokens[request_id]
                result.errors[request_id] = "The model broke."
        return result

    def noting(prompt, *arguments, **options):
        prompts.append(tokenizer.decode(prompt.tokens))
        return prepare(prompt, *arguments, **options)

    with (
        mock.patch.object(runner, "execute", scripted),
        mock.patch.object(server.engine, "prepare", noting),
    ):
        yield prompts


def post(server, path, body):
    return fetch(server.url + path, body, {"x-api-key": KEY})


def without_ids(items):
    return [
        {key: value for key, value in item.to_dict().items() if key not in ("id", "call_id")}
        for item in items
    ]


def test_a_response_streams_to_the_whole_and_both_fit_openais_types(server):
    body = {"model": "tiny", "input": "Hi", "instructions": "Be brief.", "tools": [FUNCTION]}
    with saying(server, TURN, TURN, TURN) as prompts:
        whole = Response.model_validate_json(post(server, "/v1/responses", body)[2])
        raw = post(server, "/v1/responses", body | {"stream": True})[2].decode()
        with server.client.responses.stream(**body) as stream:
            final = stream.get_final_response()
    assert prompts[0] == "[weather][system]Be brief.[user]Hi[assistant]"
    thought, _, *calls = whole.output
    assert (thought.content[0].text, whole.output_text) == ("Hm.", "Voilà")
    assert final.output_text == "Voilà" and len(final.output) == 4
    assert [json.loads(one.arguments)["city"] for one in calls] == ["Köln", "Oslo"]
    assert (whole.usage.input_tokens, whole.usage.output_tokens) == (45, len(TURN.encode()) + 1)
    assert whole.usage.output_tokens_details.reasoning_tokens == 3

    events, adapter = [], pydantic.TypeAdapter(ResponseStreamEvent)
    for frame in raw.removesuffix("\n\n").split("\n\n"):
        name, data = frame.split("\n")
        events.append(adapter.validate_json(data.removeprefix("data: ")))
        assert name == f"event: {events[-1].type}"
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert without_ids(events[-1].response.output) == without_ids(whole.output)
    deltas = [event for event in events if event.type.endswith(".delta")]
    joined = ["".join(e.delta for e in deltas if e.output_index == index) for index in range(4)]
    assert joined == ["Hm.", "Voilà", *(one.arguments for one in calls)]
    text = "output_item.added content_part.added {}_text.done content_part.done output_item.done "
    function = "output_item.added function_call_arguments.done output_item.done "
    expected = (
        f"created in_progress {text.format('reasoning')}{text.format('output')}{function * 2}"
    )
    names = [event.type.removeprefix("response.") for event in events if event not in deltas]
    assert names == [*expected.split(), "completed"]


def test_a_response_is_continued_by_id_by_items_or_by_references(server):
    responses = server.client.responses
    with saying(server, TURN, "A", "B", "C", "D") as prompts:
        first = responses.create(input="Hi", instructions="Once.", tools=[FUNCTION])
        results = [
            {"type": "function_call_output", "call_id": one.call_id, "output": "Rain"}
            for one in first.output[2:]
        ]
        second = responses.create(input=results, previous_response_id=first.id)
        unstored = responses.create(input=[*HI, *first.output, *results], store=False)
        references = [{"type": "item_reference", "id": item.id} for item in first.output]
        responses.create(input=[*HI, *references, *results])
        assert responses.retrieve(first.id) == first
        responses.delete(first.id)
        responses.create(input="More", previous_response_id=second.id)
    expected = f"[user]Hi[assistant]{RENDERED_TURN}[tool]Rain[tool]Rain[assistant]"
    assert prompts[1:] == [expected] * 3 + [f"{expected}A[user]More[assistant]"]
    for gone in (first.id, unstored.id):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone)
        with pytest.raises(
            openai.BadRequestError,
        ) as failure:
            responses.create(input="Hi", previous_response_id=gone)
        assert failure.value.code == "previous_response_not_found"


@pytest.mark.parametrize("limits", [(2, 10_000), (100, 250)])
def test_the_store_drops_the_least_recently_used(limits):
    store = ResponseStore(*limits)
    for name in "abc":
        assert store.put({"id": name}, [{"content": "x" * 80}])
        store.get("a")
    assert not store.put({"id": "d"}, [{"content": "x" * 10_000}])
    assert store.get("c")
    with pytest.raises(ApiError):
        store.get("b")


def test_formats_and_forced_calls_are_enforced(server, claude):
    text = {"format": {"type": "json_schema", "name": "place", "schema": SCHEMA}}
    by_name = {"type": "function", "name": "weather"}
    off = {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}, "seed": 1}}
    create = server.client.responses.create
    asked = {"model": "tiny", "messages": HI, "max_tokens": 300} | off
    output_config = {"format": {"type": "json_schema", "schema": SCHEMA}}
    choice = {"type": "any", "disable_parallel_tool_use": True}
    forced = claude.create(tools=[TOOL], tool_choice=choice, **asked)
    assert forced.stop_reason == "tool_use" and len(forced.content) == 1
    for value in (
        json.loads(create(input="Hi", text=text, **off).output_text),
        json.loads(
            create(input="Hi", tools=[FUNCTION], tool_choice=by_name, **off).output[0].arguments
        ),
        json.loads(claude.create(output_config=output_config, **asked).content[0].text),
        forced.content[0].input,
    ):
        assert value in ({"city": "Köln"}, {"city": "Oslo"})


@pytest.mark.parametrize("streams", [False, True])
def test_an_agent_runs_its_tool_loop(server, streams, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    import agents

    agents.set_tracing_disabled(True)  # It would upload traces.

    @agents.function_tool(strict_mode=False)
    def weather(city: str) -> str:
        return f"Rain in {city}"

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY) as client:
            model = agents.OpenAIResponsesModel("tiny", client)
            agent = agents.Agent("Forecaster", model=model, tools=[weather])
            if not streams:
                return await agents.Runner.run(agent, "Hi")
            result = agents.Runner.run_streamed(agent, "Hi", auto_previous_response_id=True)
            async for _ in result.stream_events():
                pass
            return result

    with saying(server, TURN, "Wet.") as prompts:
        assert asyncio.run(run()).final_output == "Wet."
    results = "[tool]Rain in Köln[tool]Rain in Oslo"
    assert prompts[1] == f"[weather][user]Hi[assistant]{RENDERED_TURN}{results}[assistant]"


def test_messages_run_a_tool_loop_whole_and_streamed(server, claude):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    asked = {"model": "tiny", "system": system, "tools": [TOOL]}
    with saying(server, TURN, TURN, "Wet.") as prompts:
        whole = claude.create(messages=HI, max_tokens=400, metadata={"user_id": "me"}, **asked)
        with claude.stream(messages=HI, max_tokens=400, **asked) as stream:
            streamed = stream.get_final_message()
        one, two = ({"type": "tool_result", "tool_use_id": use.id} for use in whole.content[2:])
        results = [one | {"content": "Rain"}, two | {"content": "Down", "is_error": True}]
        messages = [
            *HI,
            {"role": "assistant", "content": whole.content},
            {"role": "user", "content": [*results, {"type": "text", "text": "So?"}]},
        ]
        asked |= {"messages": messages, "thinking": {"type": "disabled"}}
        last = claude.create(max_tokens=9, **asked)
    anthropic.types.Message.model_validate(whole.to_dict())
    for message in (whole, streamed):
        thought, text, *uses = message.content
        assert (thought.thinking, text.text, message.stop_reason) == ("Hm.", "Voilà", "tool_use")
        assert [use.input for use in uses] == [{"city": "Köln"}, {"city": "Oslo"}]
        assert message.usage.output_tokens == len(TURN.encode()) + 1
    ending = "[tool]Rain[tool]Error:\nDown[user]So?[assistant]<think></think>"
    assert prompts[2] == prompts[0] + RENDERED_TURN + ending
    assert (last.content[0].text, last.stop_reason) == ("Wet.", "end_turn")
    cached = last.usage.cache_read_input_tokens
    counted = claude.count_tokens(**asked).input_tokens
    assert cached and counted == last.usage.input_tokens + cached == len(prompts[2].encode())


def test_a_prefill_is_continued_to_a_stop_sequence(server, claude):
    messages = [*HI, {"role": "assistant", "content": "One,"}]
    with saying(server, " two. Three") as prompts:
        message = claude.create(model="tiny", messages=messages, max_tokens=9, stop_sequences=["."])
    assert prompts == ["[user]Hi[assistant]One,"]
    assert message.content[0].text == " two"
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", ".")


def test_answers_that_are_cut_or_empty(server, claude):
    with saying(server, "Hello"):
        *_, last = server.client.responses.create(input="Hi", max_output_tokens=2, stream=True)
    assert (last.type, last.response.output_text) == ("response.incomplete", "He")
    assert last.response.incomplete_details.reason == "max_output_tokens"
    assert last.response.output[0].status == "incomplete"
    with saying(server, call("Oslo")):
        create = server.client.responses.create
        cut = create(input="Hi", max_output_tokens=55, tools=[FUNCTION])
        assert create(input="Go on", previous_response_id=cut.id).status == "completed"
    with saying(server, call("Oslo")):
        cut = claude.create(model="tiny", messages=HI, max_tokens=55, tools=[TOOL])
    assert cut.stop_reason == "max_tokens"
    with saying(server, ""), claude.stream(model="tiny", messages=HI, max_tokens=5) as stream:
        assert stream.get_final_text() == ""


@pytest.mark.parametrize("answer", ["\0", "Hel\0"])
def test_a_failure_in_a_stream_is_raised_by_the_client(server, claude, answer):
    with saying(server, answer), pytest.raises(openai.APIError, match="broke"):
        list(server.client.responses.create(input="Hi", stream=True))
    with saying(server, answer), pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(claude.create(model="tiny", messages=HI, max_tokens=9, stream=True))


def test_a_client_that_leaves_frees_its_blocks(server, claude):
    asked = {"model": "tiny", "stream": True, "extra_body": {"ignore_eos": True}}
    with server.paced():
        for stream in (
            server.client.responses.create(input="Hi", **asked),
            claude.create(messages=HI, max_tokens=400, **asked),
        ):
            next(stream)
            stream.close()
        server.assert_all_free()
    assert server.metric("request_errors_total", status="499") == 2


BAD_SCHEMA = {"type": "json_schema", "schema": {"type": "wrong"}}
RESPONSES_FAULTS = [
    ({"input": None}, "input"),
    ({"input": []}, "input"),
    ({"input": [*HI, {"type": "web_search_call"}]}, "input[1]"),
    ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0]"),
    ({"max_output_tokens": 0}, "max_output_tokens"),
    ({"max_tokens": 3}, "max_tokens"),
    ({"n": 2}, "n"),
    ({"top_p": 3}, "top_p"),
    ({"text": {"format": BAD_SCHEMA}}, "text.format"),
    ({"tools": [{"type": "web_search"}]}, "tools[0]"),
    ({"tools": [FUNCTION], "tool_choice": {"type": "function", "name": "x"}}, "tool_choice"),
    ({"metadata": {"x": float("nan")}}, "metadata"),
    ({"reasoning": {"effort": 3}}, "reasoning.effort"),
    ({"background": True}, "background"),
    ({"conversation": "conv_1"}, "conversation"),
]
MESSAGES_FAULTS = [
    ({"max_tokens": None}, "max_tokens is missing"),
    ({"messages": []}, "messages needs"),
    ({"messages": [{"role": "tool", "content": "Hi"}]}, "messages[0] needs"),
    ({"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "messages[0].content[0]"),
    ({"messages": [{"role": "assistant", "content": [{"type": "redacted_thinking"}]}]}, ""),
    ({"system": 3}, "system must"),
    ({"stop_sequences": ["a"] * 99}, "stop_sequences takes"),
    ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0] needs"),
    ({"thinking": {"type": "x"}}, "thinking has"),
    ({"output_config": {"format": BAD_SCHEMA}}, ""),
    ({"container": "x"}, "container is not supported"),
]


def test_errors_name_the_field_as_it_was_written(server):
    for fields, name in RESPONSES_FAULTS:
        status, _, content = post(server, "/v1/responses", {"input": "Hi"} | fields)
        assert (status, json.loads(content)["error"]["param"]) == (400, name), content
    for fields, start in MESSAGES_FAULTS:
        body = {"messages": HI, "max_tokens": 1} | fields
        status, _, content = post(server, "/v1/messages", body)
        reply = json.loads(content)
        assert (status, reply["type"]) == (400, "error"), content
        assert reply["error"]["message"].startswith(start) and b"response_format" not in content


def test_anthropics_key_header_and_error_types(server, claude):
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude.count_tokens(model="other", messages=HI)
    status, _, content = fetch(f"{server.url}/v1/messages", {}, {"x-api-key": "wrong"})
    assert status == 401
    assert (
        anthropic.types.ErrorResponse.model_validate_json(content).error.type
        == "authentication_error"
    )
