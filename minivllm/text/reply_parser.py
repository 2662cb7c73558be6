"""Splits a chat reply into reasoning, content and tool calls, as its text arrives."""

import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from minivllm.text.chat_formats import HARMONY, ChatFormat, ReasoningFormat
from minivllm.text.text_stream import Reading, TextStream
from minivllm.text.tool_calls import Call, as_call, read_calls

Part = Literal["reasoning", "content"]

_HARMONY_ENDS = "<|end|>", "<|call|>", "<|return|>"


@dataclass(frozen=True)
class ReplyFormat:
    """What the reply to one request may have in it."""

    chat: ChatFormat
    reasoning: ReasoningFormat | None = None  # None if the reply cannot start with any.
    in_reasoning: bool = False  # The prompt has opened the block.
    is_continued: bool = False  # The prompt has begun the assistant's message.
    tools: dict[str, Any] = field(default_factory=dict)  # The functions to call, by name.
    must_call: bool = False
    allows_several: bool = True
    hidden: tuple[str, ...] = ()  # Special tokens, which are decoded only for the parser's sake.

    @property
    def is_harmony(self) -> bool:
        return self.reasoning == HARMONY or (
            bool(self.tools) and self.chat.tools.syntax == "harmony"
        )


@dataclass
class CallDelta:
    index: int
    name: str | None  # Only a call's first delta has it.
    arguments: str = ""


@dataclass
class Delta:
    reasoning: str = ""
    content: str = ""
    calls: list[CallDelta] = field(default_factory=list)


class ReplyParser:
    """A whole reply is parsed as a stream of one piece.

    A call is held back until it is whole, since it may turn out to be text. One that a grammar
    forces cannot, so its arguments are streamed.
    """

    def __init__(self, reply: ReplyFormat) -> None:
        self.num_calls = 0
        self.is_in_call = False
        self._reply = reply
        self._stream = TextStream()
        self._delta = Delta()
        self._space = ""  # Whitespace is held back, since it is dropped before a marker.
        self._reading = self._read_harmony() if reply.is_harmony else self._read()

    def feed(self, text: str, is_last: bool) -> Delta:
        self._stream.text += text
        self._stream.has_ended = is_last
        self._delta = Delta()
        next(self._reading, None)
        return self._delta

    def _read(self) -> Reading[None]:
        stream, reply = self._stream, self._reply
        if reply.reasoning:
            yield from stream.take_while()
            if (yield from stream.take(reply.reasoning.opener)) or reply.in_reasoning:
                yield from stream.take_while()
                yield from self._copy("reasoning", reply.reasoning.closer)
                self._space = ""
                yield from stream.take_while()
            else:
                stream.position = 0
        if reply.must_call:
            yield from self._read_forced_calls()
        elif reply.tools:
            yield from self._read_text_and_calls()
        else:
            yield from self._copy("content")

    def _read_text_and_calls(self) -> Reading[None]:
        style = self._reply.chat.tools
        if style.is_bare:
            yield from self._read_calls()
        while (yield from self._copy("content", style.opener)):
            if not (yield from self._read_calls()) and style.opener not in self._reply.hidden:
                self._write("content", style.opener)
        if not self.num_calls:
            self._delta.content += self._space

    def _read_calls(self) -> Reading[bool]:
        """Leaves the stream where it was if no call comes next."""
        stream, style = self._stream, self._reply.chat.tools
        start = end = stream.position
        while calls := (yield from read_calls(stream, style, self._reply.tools)):
            for call in calls:
                self._add_call(call)
            end = stream.position
            if not style.is_bare:
                break
            yield from stream.take_while(lambda character: character in ";, \n")
        stream.position = end
        return end > start

    def _read_forced_calls(self) -> Reading[None]:
        heads = {self._reply.chat.tools.head_of(name): name for name in self._reply.tools}
        while head := (yield from self._stream.until(tuple(heads))):
            yield from self._stream_call(heads[head])

    def _stream_call(self, name: str) -> Reading[None]:
        self._add_call((name, ""))
        self.is_in_call = True
        self.is_in_call = not (yield from self._stream.brackets(self._add_arguments))

    def _read_harmony(self) -> Reading[None]:
        """gpt-oss writes a series of messages. Each one's header says what it is."""
        stream, reply = self._stream, self._reply
        while not (yield from stream.at_end()):
            header: list[str] = []
            for start in ("<|start|>", "<|channel|>", " to="):
                if not header and (yield from stream.sees(start)):
                    yield from stream.until(("<|message|>",), header.append)
            recipient = re.search(r"to=(?:functions\.)?([^\s<]+)", "".join(header))
            if recipient and reply.must_call:
                if recipient[1] in reply.tools and not (yield from stream.at_end()):
                    yield from self._stream_call(recipient[1])
            elif not (recipient and (yield from self._read_harmony_call(recipient[1]))):
                is_reasoning = "<|channel|>analysis" in "".join(header)
                yield from self._copy("reasoning" if is_reasoning else "content", *_HARMONY_ENDS)
                self._space = ""

    def _read_harmony_call(self, name: str) -> Reading[bool]:
        start = self._stream.position
        body: list[str] = []
        yield from self._stream.until(_HARMONY_ENDS, body.append)
        try:
            self._add_call(as_call({"name": name, "arguments": "".join(body)}, self._reply.tools))
        except (ValueError, RecursionError):
            self._stream.position = start
            return False
        return True

    def _copy(self, part: Part, *markers: str) -> Reading[bool]:
        """Writes the text up to one of the markers. False if the reply ends first."""
        write = partial(self._write, part)
        while found := (yield from self._stream.until(markers + self._reply.hidden, write)):
            if found in markers:
                return True
        return False

    def _write(self, part: Part, text: str) -> None:
        text = self._space + text
        may_meet_marker = part == "reasoning" or (self._reply.tools and not self._reply.is_harmony)
        shown = text.rstrip() if may_meet_marker else text
        self._space = text[len(shown) :]
        setattr(self._delta, part, getattr(self._delta, part) + shown)

    def _add_call(self, call: Call) -> None:
        self._space = ""
        if self._reply.allows_several or not self.num_calls:
            self._delta.calls.append(CallDelta(self.num_calls, *call))
            self.num_calls += 1

    def _add_arguments(self, text: str) -> None:
        if text and not self._delta.calls:
            self._delta.calls.append(CallDelta(self.num_calls - 1, None))
        if text:
            self._delta.calls[-1].arguments += text
