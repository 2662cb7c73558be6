"""Puts tools, earlier calls and their results where the model will see them."""

import json
from itertools import groupby
from typing import Any

from minivllm.errors import InputError
from minivllm.text.chat import parse_arguments
from minivllm.text.chat_formats import ChatFormat, ToolFormat

Json = dict[str, Any]

# The example comes first, since a small model copies what it has read last.
_INSTRUCTIONS = """To call a tool, write its name and its arguments in JSON, like this:
{example}

These are the tools:
{tools}

Call a tool only if you need it. Otherwise, answer in plain words.
"""


def with_tools(messages: Any, tools: list[Json], chat: ChatFormat) -> tuple[Any, list[Json] | None]:
    """The messages and the tools to give to the chat template."""
    if not all(isinstance(message, dict) for message in messages):
        return messages, None  # `prepare_messages` says what is wrong.
    if chat.template_shows_tools:
        if chat.tools.is_bare or chat.tools.separator is None:
            messages = _one_call_a_turn(messages)
        return list(map(_with_reasoning, messages)), tools or None
    plain = []
    for are_results, group in groupby(messages, lambda message: message.get("role") == "tool"):
        if are_results:  # They make one turn, since some templates need roles to alternate.
            parts = [part for result in group for part in _result_parts(result)]
            plain.append({"role": "user", "content": parts})
        else:
            plain += [_with_calls_as_text(message, chat.tools) for message in group]
    if tools and plain:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = chat.tools.write([("tool_name", '{"argument": "value"}')])
        instructions = _INSTRUCTIONS.format(tools=listed, example=example)
        # They join the first message, since some templates have no system role.
        plain[0] = plain[0] | {"content": _parts(instructions) + _parts(plain[0].get("content"))}
    return plain, None


def _one_call_a_turn(messages: list[Json]) -> list[Json]:
    """Llama's template refuses a second call in a message, and gpt-oss's leaves it out."""
    turns: list[Json] = []
    waiting: list[tuple[Any, Json]] = []  # Each call goes just before its result.
    for message in messages:
        if waiting and message.get("role") == "tool":
            ids = [call_id for call_id, _ in waiting]
            answered = message.get("tool_call_id")
            turns += [waiting.pop(ids.index(answered) if answered in ids else 0)[1], message]
            continue
        turns += [call for _, call in waiting]
        waiting = []
        match message:
            case {"tool_calls": [_, _, *_] as calls} if all(isinstance(c, dict) for c in calls):
                for number, call in enumerate(calls):
                    rest = {"role": "assistant"} if number else message
                    waiting.append((call.get("id"), rest | {"tool_calls": [call]}))
            case _:
                turns.append(message)
    return turns + [call for _, call in waiting]


def _with_reasoning(message: Json) -> Json:
    """Templates show the reasoning that led to a call, and each has its own key for it."""
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    if not reasoning:
        return message
    # gpt-oss's template refuses `thinking` beside content.
    keys = ["reasoning", "reasoning_content"] + ([] if message.get("content") else ["thinking"])
    return message | dict.fromkeys(keys, reasoning)


def _result_parts(result: Json) -> list[Any]:
    return _parts("<tool_response>") + _parts(result.get("content")) + _parts("</tool_response>")


def _with_calls_as_text(message: Json, tool_format: ToolFormat) -> Json:
    if not message.get("tool_calls"):
        return message
    try:
        functions = [call["function"] for call in message["tool_calls"]]
        text = tool_format.write([(f["name"], _as_text(f.get("arguments"))) for f in functions])
    except (KeyError, TypeError):
        raise InputError('A tool call is {"function": {"name": ..., "arguments": ...}}.') from None
    return message | {"content": _parts(message.get("content")) + _parts(text), "tool_calls": None}


def _as_text(arguments: Any) -> str:
    return json.dumps(parse_arguments(arguments or {}), ensure_ascii=False)


def _parts(content: Any) -> list[Any]:
    if isinstance(content, list):
        return content
    return [] if content in (None, "") else [{"type": "text", "text": content}]
