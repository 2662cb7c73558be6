"""The grammar of a chat reply, in llguidance's Lark: reasoning, then an answer or tool calls."""

import json
import re
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from minivllm.errors import GrammarError
from minivllm.sampling_params import StructuredOutputsParams
from minivllm.text.chat_formats import HARMONY_ANSWER
from minivllm.text.grammar import WHITESPACE
from minivllm.text.reply_parser import ReplyFormat


def reply_grammar(reply: ReplyFormat, answer: StructuredOutputsParams | None) -> str:
    """`answer` is what the reply must match if it calls no tool."""
    return _Grammar(reply).write(answer)


class _Grammar:
    def __init__(self, reply: ReplyFormat) -> None:
        self._reply = reply
        self._special = reply.chat.special_tokens
        self._rules = [r"TEXT: /(?s:.*)/", r"SPACE: /[ \n]{1,2}/"]
        self._names: dict[str, str] = {}

    def write(self, answer: StructuredOutputsParams | None) -> str:
        reply = self._reply
        if reply.must_call:
            body = self._calls()
        else:
            body = self._rule(_answer(answer)) if answer else self._free_text()
            if reply.is_harmony and not reply.is_continued:
                body = f"{self._literal(HARMONY_ANSWER)} {body}"
            if reply.tools:
                body += f" | {self._calls()}"
        return "\n".join([f"start: {self._reasoning()} ({body})", *self._rules])

    def _reasoning(self) -> str:
        reply = self._reply
        if reply.reasoning is None:
            return ""
        rest = self._text_until(reply.reasoning.closer) + ("" if reply.is_harmony else " SPACE?")
        return rest if reply.in_reasoning else f"({self._literal(reply.reasoning.opener)} {rest})?"

    def _free_text(self) -> str:
        """Text in which a call, once it is opened, must be valid."""
        reply = self._reply
        tool_format = reply.chat.tools
        if reply.is_harmony:
            return "TEXT"
        if tool_format.is_bare:
            return r"/\s*[^{\s](?s:.*)/"
        opener = tool_format.opener
        return f"TEXT | {self._text_until(opener)} {self._calls(without=opener)}"

    def _calls(self, without: str = "") -> str:
        """`without` is the start of the first call, if that has been written."""
        tool_format = self._reply.chat.tools
        before, after = tool_format.around
        calls = self._call(before, without)
        if self._reply.allows_several and tool_format.separator is not None:
            calls += f" ({self._call(tool_format.separator)})*"
        return f"{calls} {self._literal(after)}"

    def _call(self, before: str, without: str = "") -> str:
        tool_format = self._reply.chat.tools
        options = []
        for name, function in self._reply.tools.items():
            is_checked = self._reply.must_call or function.get("strict")
            schema = _closed(function["parameters"]) if is_checked else {}
            head = (before + tool_format.head_of(name)).removeprefix(without)
            options.append(
                f"{self._literal(head)} {self._rule(_json({'type': 'object'} | schema))}"
            )
        return f"({' | '.join(options)}) {self._literal(tool_format.tail)}"

    def _text_until(self, marker: str) -> str:
        if any(map(marker.startswith, self._special)):
            return f"TEXT {self._literal(marker)}"
        return self._rule(f"TEXT {json.dumps(marker)}", "[lazy]")

    def _literal(self, text: str) -> str:
        """No text matches a special token, so it is given by its id."""
        present = [token for token in self._special if token in text]
        pieces = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
        return " ".join(
            f"<[{self._special[piece]}]>" if piece in self._special else json.dumps(piece)
            for piece in pieces
            if piece
        )

    def _rule(self, body: str, attribute: str = "") -> str:
        """Returns the rule's name. A schema that is used twice is written once."""
        rule = f"{attribute}: {body}"
        name = self._names.setdefault(rule, f"rule_{len(self._names)}")
        if name + rule not in self._rules:
            self._rules.append(name + rule)
        return name


def _answer(params: StructuredOutputsParams) -> str:
    if params.regex is not None:
        return f"/{regex_to_lark(params.regex, '')}/"
    if params.choice is not None:
        return " | ".join(json.dumps(choice, ensure_ascii=False) for choice in params.choice)
    if params.grammar is not None:
        try:
            return f"%lark {{\n{any_to_lark(params.grammar)}\n}}"
        except Exception as error:  # The converter raises plain exceptions.
            raise GrammarError(f"The grammar cannot be used: {str(error)[:300]}.") from None
    return _json({"type": "object"} if params.json is None else params.json)


def _json(schema: Any) -> str:
    options = schema.get("x-guidance")
    options = (options if isinstance(options, dict) else {}) | WHITESPACE
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


def _closed(schema: Any) -> Any:
    """A schema allows properties that it does not list, and a small model would invent some."""
    match schema:
        case {"allOf": _} | {"anyOf": _} | {"oneOf": _} | {"$ref": _}:
            return schema
        case {"properties": dict(properties)}:
            required = schema.get("required")
            is_listed = not isinstance(required, list) or set(map(str, required)) <= set(properties)
            closed = {name: _closed(value) for name, value in properties.items()}
            return {"additionalProperties": not is_listed} | schema | {"properties": closed}
        case {"items": items}:
            return schema | {"items": _closed(items)}
    return schema
