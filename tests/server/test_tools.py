"""Tool calls and reasoning, through the openai package."""

import json
from collections import Counter
from contextlib import contextmanager
from typing import Literal

import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from minivllm.text.chat_formats import ChatFormat
from support.models import EOS, SMOL, edited_copy
from support.servers import serving

# Like Qwen3.5's, it opens the reasoning if it is asked to.
TEMPLATE = (
    "{% for tool in tools or [] %}<tool_call>{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.reasoning_content }}{{ m.content }}{% endfor %}"
    "[assistant]{% if enable_thinking %}<think>\n"
    "{% elif enable_thinking is false %}<think></think>{% endif %}"
)


class Weather(pydantic.BaseModel):
    """Get the weather in a city."""

    city: str = pydantic.Field(max_length=20)
    unit: Literal["celsius", "fahrenheit"]


WEATHER = {"name": "weather", "parameters": Weather.model_json_schema()}
TOOLS = [{"type": "function", "function": one} for one in (WEATHER, {"name": "now"})]
NAMED = {"type": "function", "function": {"name": "weather"}}
PARIS = '{"city": "Paris", "unit": "celsius"}'
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {PARIS}}}\n</tool_call>'
NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
ASK = [{"role": "user", "content": "What is the weather in Paris?"}]


@pytest.fixture(scope="module")
def module_server(tiny, tmp_path_factory):
    """<tool_call> is a special token here, which decoding would drop."""
    folder = edited_copy(tiny(), tmp_path_factory.mktemp("tools"))
    for path in folder.glob("tokenizer*.json"):
        path.write_text(path.read_text().replace("<pad>", "<tool_call>"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with serving(folder, {"max_num_seqs": 2}) as running:
        yield running


@contextmanager
def saying(server, text):
    """The model's tokens are replaced with those of the text."""
    tokens = [*server.engine.tokenizer.encode(text, add_special_tokens=False), EOS]
    runner, counts = server.engine.executor.runner, Counter()
    execute = runner.execute

    def scripted(plan):
        result = execute(plan)
        for request in result.tokens:
            result.tokens[request] = [tokens[counts[request]]]
            counts[request] += 1
        return result

    runner.execute = scripted
    try:
        yield
    finally:
        del runner.execute


def summary(choice):
    message = choice.message
    reasoning = message.model_extra.get("reasoning")
    assert message.model_extra.get("reasoning_content") == reasoning
    ids = [call.id for call in message.tool_calls or ()]
    assert all(ids) and len(set(ids)) == len(ids)
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return reasoning, message.content, calls, choice.finish_reason


def ask(server, messages=ASK, **options):
    """A reply's summary, which the package's accumulator must also make of its stream."""
    options = {"model": "tiny", "messages": messages, "temperature": 0, "max_tokens": 200} | options
    whole = list(map(summary, server.client.chat.completions.create(**options).choices))
    state = ChatCompletionStreamState()
    for chunk in server.client.chat.completions.create(stream=True, **options):
        state.handle_chunk(chunk)
    assert list(map(summary, state.current_completion_snapshot.choices)) == whole
    return whole[-1]


BOTH = [("weather", PARIS), ("now", "{}")]
OPENED = {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (f"<think>Hm</think>{CALL}\n{NOW}", {"n": 2}, ("Hm", None, BOTH, "tool_calls")),
        (f"So.\n{NOW}{NOW}", {"parallel_tool_calls": False}, (None, "So.", BOTH[1:], "tool_calls")),
        (
            f"Hm</think>\n{CALL}\n{NOW}",
            {"tool_choice": "required"} | OPENED,
            ("Hm", None, BOTH, "tool_calls"),
        ),
        (
            CALL,
            {"tool_choice": NAMED, "max_tokens": 40},
            (None, None, [("weather", '{"cit')], "length"),
        ),
        (CALL, {"max_tokens": 9}, (None, '\n{"name"', [], "length")),
        (NOW[11:], {"tool_choice": "none"}, (None, NOW[11:], [], "stop")),
        ("Hm\n</think>\n\nYes", {"tools": []} | OPENED, ("Hm", "Yes", [], "stop")),
        (
            "Hm</think>{}",
            {"response_format": {"type": "json_object"}, "reasoning_effort": "low"},
            ("Hm", "{}", [], "stop"),
        ),
        (
            "<think>Hm</think>Yes",
            {"extra_body": {"include_reasoning": False}},
            (None, "Yes", [], "stop"),
        ),
        (
            "<think>a</think>",
            {"tools": [], "extra_body": {"skip_special_tokens": False}},
            (None, "<think>a</think>", [], "stop"),
        ),
        (" a<s>b \n", {"tools": []}, (None, " ab \n", [], "stop")),
    ],
)
def test_whole_and_streamed(server, text, options, expected):
    with saying(server, text):
        assert ask(server, **{"tools": TOOLS} | options) == expected


def test_a_block_that_a_user_opens_is_not_the_models(server):
    with saying(server, "Yes"):
        assert ask(server, [{"role": "user", "content": "Is <think> a tag?"}])[1] == "Yes"


def test_reasoning_can_be_left_in_the_content(server, monkeypatch):
    chat = ChatFormat.choose(server.engine.tokenizer, None, reasoning_parser="none")
    monkeypatch.setattr(server.server.service, "chat_format", chat)
    with saying(server, "<think>a</think>b"):
        assert ask(server) == (None, "<think>a</think>b", [], "stop")


def test_a_random_model_is_forced_to_call(server):
    _, _, [(name, arguments)], reason = ask(
        server, tools=TOOLS, tool_choice=NAMED, reasoning_effort="none"
    )
    assert (name, reason) == ("weather", "tool_calls")
    Weather.model_validate_json(arguments)


def tool(**function):
    return [{"type": "function", "function": {"name": "f"} | function}]


@pytest.mark.parametrize(
    ("fields", "blamed"),
    [
        ({"tools": [7]}, "tools"),
        ({"tools": tool() * 2}, "tools"),
        ({"tools": tool(name='a"b')}, "tools"),
        ({"tools": tool(parameters={"type": "string"})}, "tools"),
        ({"tools": tool(parameters={"properties": {"a": {"type": "x"}}}, strict=True)}, "tools"),
        ({"tools": tool(), "tool_choice": "required", "ignore_eos": True}, "tools"),
        ({"tools": tool(), "tool_choice": NAMED}, "tool_choice"),
        ({"tools": tool(), "tool_choice": "any"}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"guided_regex": "(a"}, "guided_regex"),
        ({"guided_grammar": "root ::= ("}, "guided_grammar"),
    ],
)
def test_a_wrong_field_is_blamed(server, fields, blamed):
    status, reply = server.post("/v1/chat/completions", {"messages": ASK, **fields})
    assert (status, reply["error"]["param"]) == (400, blamed)


@pytest.mark.network
@pytest.mark.slow
def test_a_tool_loop_on_the_default_model():
    tools = [openai.pydantic_function_tool(Weather)]
    with serving(SMOL) as server:
        _, _, [(_, arguments)], reason = ask(server, tools=tools, tool_choice="required")
        assert (json.loads(arguments)["city"], reason) == ("Paris", "tool_calls")
        call = {"id": "1", "type": "function", "function": {"name": "Weather", "arguments": PARIS}}
        result = {"role": "tool", "tool_call_id": "1", "content": "It is 23 degrees."}
        messages = [*ASK, {"role": "assistant", "content": None, "tool_calls": [call]}, result]
        tokens = server.post("/tokenize", {"messages": messages, "tools": tools})[1]["tokens"]
        prompt = server.engine.tokenizer.decode(tokens)
    assert all(text in prompt for text in (Weather.__doc__, PARIS, result["content"]))
