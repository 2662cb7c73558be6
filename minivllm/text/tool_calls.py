"""Reads the tool calls that follow an opening marker, in each family's syntax."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from transformers.utils.chat_parsing import parse_response

from minivllm.text.chat_formats import ToolFormat
from minivllm.text.text_stream import Reading, TextStream

Json = dict[str, Any]
Call = tuple[str, str]  # The tool's name, and the arguments in JSON.

TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
# A value has a newline on each side. Any other whitespace is its own, as in a piece of code.
_XML_PARAMETER = r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
_GEMMA_KEY = re.compile(r"(?<=[{,])\s*([^\s{}\[\],:]+)\s*:")


def read_calls(stream: TextStream, style: ToolFormat, tools: Json) -> Reading[list[Call]]:
    """Returns no calls if the text only looks like some. `tools` has the functions by name."""
    try:
        yield from stream.take_while()
        if style.syntax == "gemma":
            found = yield from _gemma(stream, style)
        elif (yield from stream.take("<function=")):
            found = yield from _xml(stream, tools)
        elif style.syntax == "mistral" and (name := (yield from _name(stream))):
            found = yield from _mistral(stream, style, name)
        else:
            found = json.loads((yield from _bracketed(stream, style)), strict=False)
        calls = [as_call(one, tools) for one in (found if isinstance(found, list) else [found])]
    except (ValueError, TypeError, RecursionError):  # A faulty schema gives a TypeError.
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


def _bracketed(stream: TextStream, style: ToolFormat, quote: str = '"') -> Reading[str]:
    start = stream.position
    is_open = (yield from stream.sees("{")) or (yield from stream.sees("["))
    if not (is_open and (yield from stream.brackets(quote=quote, stop=style.opener))):
        raise ValueError("It is not a whole object or list.")
    return stream.text[start : stream.position]


def _mistral(stream: TextStream, style: ToolFormat, name: str) -> Reading[Json]:
    if (yield from stream.take("[CALL_ID]")):
        yield from _name(stream)
    yield from stream.take("[ARGS]")
    return {"name": name, "arguments": (yield from _bracketed(stream, style))}


def _gemma(stream: TextStream, style: ToolFormat) -> Reading[Json]:
    """It is JSON with bare keys, and with a token in place of quotes and escapes."""
    name = (yield from _name(stream)).removeprefix("call:")
    if (yield from stream.sees('{"')):  # A grammar has it write plain JSON.
        return {"name": name, "arguments": (yield from _bracketed(stream, style))}
    pieces = (yield from _bracketed(stream, style, style.quote)).split(style.quote)
    pieces[::2] = [_GEMMA_KEY.sub(r'"\1":', piece) for piece in pieces[::2]]
    pieces[1::2] = map(json.dumps, pieces[1::2])
    return {"name": name, "arguments": "".join(pieces)}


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
    # Values have no quotes, so transformers casts them to the types that the schema has.
    schema = tools[name]["parameters"]
    properties = _resolved(schema.get("properties"), schema)
    function = {"name": name, "parameters": {"properties": properties}}
    field = {
        "content": "xml-inline",
        "content_args": {"tag_pattern": _XML_PARAMETER},
        "transform": {"function": {"name": name, "arguments": "{content}"}},
    }
    template = {"start_anchor": "<function=", "fields": {"call": field}}
    parsed = parse_response(f"{text}\n", template, prefix="", tools=[{"function": function}])
    arguments = parsed["call"]["function"]["arguments"]
    for key, value in arguments.items():
        match properties.get(key) if isinstance(properties, dict) else None:
            case {"type": "object" | "array"} if isinstance(value, str):
                with suppress(ValueError, SyntaxError, MemoryError):
                    arguments[key] = ast.literal_eval(value)  # Qwen3-Coder may write Python.
    return {"name": name, "arguments": arguments}


def _resolved(part: Any, schema: Json) -> Any:
    """transformers follows no references, and pydantic writes one for each nested model."""
    match part:
        case {"$ref": str(reference)}:
            definitions = schema.get("$defs", schema.get("definitions"))
            name = reference.rpartition("/")[2]
            return definitions.get(name) if isinstance(definitions, dict) else None
        case dict():
            return {key: _resolved(value, schema) for key, value in part.items()}
        case list():
            return [_resolved(item, schema) for item in part]
    return part
