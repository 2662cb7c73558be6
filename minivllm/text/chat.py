"""Prepares a conversation for a chat template. Every entry point comes through here."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from minivllm.errors import InputError

Message = Mapping[str, Any]

IMAGE_PART = {"type": "image"}  # Replaces an image in a message. Compare it with `is`.
_NO_TEXT = 'A message needs a role and text, as in {"role": "user", "content": "Hi"}.'
_MARK = {"minivllm_mark": ""}


def prepare_messages(messages: Any, template: str, in_parts: bool) -> list[Message]:
    """From what OpenAI's clients send to what templates expect.

    A vision model's template takes each content `in_parts`, and any other takes a string.
    """
    if not isinstance(messages, Sequence) or not messages:
        raise InputError("A conversation is a list of at least one message.")
    return [_prepare(message, template, in_parts) for message in messages]


def _prepare(message: Any, template: str, in_parts: bool) -> Message:
    is_message = isinstance(message, Mapping) and isinstance(message.get("role"), str)
    if not (is_message and ("content" in message or "tool_calls" in message)):
        raise InputError(_NO_TEXT)
    # Clients send every field, unused ones as null or []. Templates ask only if a key is there.
    prepared = {key: value for key, value in message.items() if value not in (None, [])}
    if prepared["role"] == "developer" and "developer" not in template:
        prepared["role"] = "system"  # Most templates know that role by its older name.
    parts = _content_parts(prepared.get("content", ""))
    prepared["content"] = parts if in_parts else "\n".join(part["text"] for part in parts)
    return prepared


def _content_parts(content: Any) -> list[Mapping[str, str]]:
    parts: list[Mapping[str, str]] = []
    for part in content if isinstance(content, list | tuple) else [{"text": content}]:
        if part is IMAGE_PART:
            parts.append(part)
        elif isinstance(part, Mapping) and isinstance(part.get("text"), str):
            parts.append({"type": "text", "text": part["text"]})
        else:
            raise InputError(_NO_TEXT)
    return parts


def render_messages(messages: list[Message], apply: Callable[[list[Message]], str]) -> str:
    """Clients send a tool call's arguments as JSON text, and most templates want a dict.

    A trial shows those that want the text: they fail to concatenate a dict, or print its repr.
    """
    if not any("tool_calls" in message for message in messages):
        return apply(messages)
    try:
        wants_text = str(_MARK)[:-1] in apply(
            _with_arguments(messages, lambda a: _MARK | parse_arguments(a))
        )
    except TypeError:
        wants_text = True
    return apply(_with_arguments(messages, _as_text if wants_text else parse_arguments))


def _with_arguments(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A copy of messages, or of a part of them, with each tool call's arguments converted."""
    match value:
        case [*items]:
            return [_with_arguments(item, convert) for item in items]
        case {"tool_calls": calls}:
            return {**value, "tool_calls": _with_arguments(calls, convert)}
        case {"function": function}:
            return {**value, "function": _with_arguments(function, convert)}
        case {"arguments": arguments}:
            return {**value, "arguments": convert(arguments or {})}
    return value


def parse_arguments(arguments: Any) -> dict[str, Any]:
    try:
        return {**(json.loads(arguments) if isinstance(arguments, str) else arguments)}
    except (ValueError, TypeError):
        raise InputError("A tool call's arguments must be a JSON object.") from None


def _as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
