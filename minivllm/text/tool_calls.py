"""Reads the tool calls that follow an opening marker, in each family's syntax."""

import json
import re
from typing import Any

from transformers.utils.chat_parsing import parse_response

from minivllm.text.chat_formats import ToolFormat
from minivllm.text.text_stream import Reading, TextStream

Json = dict[str, Any]
Call = tuple[str, str]  # The tool's name, and the arguments in JSON.

TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
# A value has a newline on each side. Any other whitespace is its own, as in a piece of code.
_XML_PARAMETER = r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"


def read_calls(stream: TextStream, style: ToolFormat, tools: Json) -> Reading[list[Call]]:
    """Returns no calls if the text only looks like some. `tools` has the functions by name."""
    try:
        yield from stream.take_while()
        if style.syntax == "gemma":
            found = yield from _gemma(stream, style.quote)
        elif (yield from stream.take("<function=")):
            found = yield from _xml(stream, tools)
        elif style.syntax == "mistral" and (name := (yield from _name(stream))):
            found = yield from _mistral(stream, name)
        else:
            found = json.loads((yield from _bracketed(stream)), strict=False)
        calls = [as_call(one, tools) for one in (found if isinstance(found, list) else [found])]
    except (ValueError, RecursionError):
        return []
    if style.closer:
        yield from stream.take_while()
        if not ((yield from stream.take(style.closer)) or (yield from stream.at_end())):
            return []
    return calls


def as_call(found: Any, tools: Json) -> Call:
    match found:
        case {"name": str(name), **rest} if name in tools and "description" not in rest:
            arguments = rest.get("arguments", rest.get("parameters"))
            if arguments is None and rest.keys() <= {"arguments", "parameters", "id", "type"}:
                arguments = {}
            if isinstance(arguments, str):
                arguments = json.loads(arguments, strict=False)
            if isinstance(arguments, dict):
                text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                return name, text.encode(errors="backslashreplace").decode()  # Lone surrogates.
    raise ValueError("It is not a call of a tool that was offered.")


def _name(stream: TextStream) -> Reading[str]:
    return stream.take_while(lambda character: bool(TOOL_NAME.match(character)))


def _bracketed(stream: TextStream, quote: str = '"') -> Reading[str]:
    start = stream.position
    is_open = (yield from stream.sees("{")) or (yield from stream.sees("["))
    if not (is_open and (yield from stream.brackets(quote=quote))):
        raise ValueError("It is not a whole object or list.")
    return stream.text[start : stream.position]


def _mistral(stream: TextStream, name: str) -> Reading[Json]:
    if (yield from stream.take("[CALL_ID]")):
        yield from _name(stream)
    yield from stream.take("[ARGS]")
    return {"name": name, "arguments": (yield from _bracketed(stream))}


def _gemma(stream: TextStream, quote: str) -> Reading[Json]:
    name = (yield from _name(stream)).removeprefix("call:")
    text = yield from _bracketed(stream, quote)
    try:
        return {"name": name, "arguments": json.loads(text)}  # As a grammar has it written.
    except ValueError:
        options = {"unquoted_keys": True, "string_delims": [[quote, quote]]}
        return {"name": name, "arguments": _parse(text, "json", options)}


def _xml(stream: TextStream, tools: Json) -> Reading[Json]:
    name = yield from _name(stream)
    if not (name in tools and (yield from stream.take(">"))):
        raise ValueError("It names no tool that was offered.")
    start = stream.position
    yield from stream.take_while()
    while (yield from stream.take("<parameter=")):
        yield from stream.until(("</parameter>",))
        yield from stream.take_while()
    text = stream.text[start : stream.position]
    if not (yield from stream.take("</function>")):
        raise ValueError("The function is not closed.")
    arguments = _parse(text, "xml-inline", {"tag_pattern": _XML_PARAMETER}, tools[name])
    return {"name": name, "arguments": arguments}


def _parse(text: str, syntax: str, options: Json, function: Json | None = None) -> Any:
    """transformers reads the arguments, and casts them to the types in the function's schema."""
    call = {"function": {"name": function["name"] if function else "", "arguments": "{content}"}}
    field = {"open": "<call>", "content": syntax, "content_args": options, "transform": call}
    template = {"start_anchor": "<call>", "fields": {"call": field}}
    tools = [{"type": "function", "function": function}] if function else None
    parsed = parse_response(f"<call>{text}", template, prefix="", tools=tools)
    return parsed["call"]["function"]["arguments"]
