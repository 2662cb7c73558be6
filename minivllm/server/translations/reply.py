"""What both protocols' replies share: a chat's answer, as a list of parts."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Literal

from minivllm.server.errors import ApiError, as_api_error
from minivllm.server.request_body import Json
from minivllm.server.responses import ChatResponse
from minivllm.server.translations.request import TranslatedRequest


@dataclass
class Part:
    """A run of reasoning or of text, or one tool call, whose text is its arguments."""

    index: int
    kind: Literal["reasoning", "text", "call"]
    text: str = ""
    call_id: str = ""
    name: str = ""


class TranslatedReply(ABC):
    """A whole reply is built as a stream would be, from one delta."""

    def __init__(self, request: TranslatedRequest, chat: ChatResponse) -> None:
        self._request = request
        self._chat = chat
        self.usage = chat.usage  # For the log.
        self._parts: list[Part] = []
        self._choice: Json = {}  # The latest, which at the end has the reason.

    def whole(self) -> Json:
        [choice] = self._chat.whole()["choices"]
        list(self._take(choice, choice["message"]))
        return self._finish()

    async def events(self) -> AsyncGenerator[list[Json], None]:
        events = None
        try:
            with self._request.naming_own_fields():
                async with aclosing(self._chat.events()) as batches:
                    async for chunks in batches:
                        # The prompt's cached tokens are known only with the first token.
                        events = list(self._start_events()) if events is None else []
                        for choice in (choice for chunk in chunks for choice in chunk["choices"]):
                            events += self._take(choice, choice["delta"])
                        yield events
        except Exception as failure:
            error = as_api_error(failure)
            yield [*(self._start_events() if events is None else ()), *self._error_events(error)]
            raise error from None
        yield [*self._close_events(self._parts[-1]), *self._end_events(self._finish())]

    def _take(self, choice: Json, delta: Json) -> Iterator[Json]:
        """Adds a delta to the parts, and yields the events that tell of it."""
        if reasoning := delta.get("reasoning_content"):
            yield from self._add("reasoning", reasoning)
        if text := delta.get("content"):
            yield from self._add("text", text)
        for call in delta.get("tool_calls") or ():
            function = call["function"]
            if call.get("id"):
                part = Part(len(self._parts), "call", "", call["id"], function["name"])
                yield from self._open(part)
            if arguments := function.get("arguments"):
                yield from self._add("call", arguments)
        if choice["finish_reason"] and not self._parts:  # Clients read the first part unchecked.
            yield from self._open(Part(0, "text"))
        self._choice = choice

    def _add(self, kind: Literal["reasoning", "text", "call"], text: str) -> Iterator[Json]:
        if not self._parts or self._parts[-1].kind != kind:
            yield from self._open(Part(len(self._parts), kind))
        self._parts[-1].text += text
        yield self._delta_event(self._parts[-1], text)

    def _open(self, part: Part) -> Iterator[Json]:
        if self._parts:
            yield from self._close_events(self._parts[-1])
        self._parts.append(part)
        yield from self._open_events(part)

    @abstractmethod
    def _finish(self) -> Json:
        """The whole reply, once the answer has ended."""

    @abstractmethod
    def _start_events(self) -> Iterator[Json]: ...

    @abstractmethod
    def _open_events(self, part: Part) -> Iterator[Json]: ...

    @abstractmethod
    def _delta_event(self, part: Part, text: str) -> Json: ...

    @abstractmethod
    def _close_events(self, part: Part) -> Iterator[Json]: ...

    @abstractmethod
    def _end_events(self, whole: Json) -> Iterator[Json]: ...

    @abstractmethod
    def _error_events(self, error: ApiError) -> Iterator[Json]: ...
