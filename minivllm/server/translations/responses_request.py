"""The body of POST /v1/responses."""

# ruff: noqa: RUF012  pydantic copies a field's default.

from typing import Any, ClassVar

from minivllm.server.http import to_json
from minivllm.server.request_body import Json, Switch
from minivllm.server.translations.request import (
    Conversation,
    TranslatedRequest,
    function_tool,
    image_part,
    invalid,
    located,
    refuse_other_keys,
    text_part,
)
from minivllm.server.translations.store import ResponseStore

_ROLES = ("user", "assistant", "system", "developer")
_ITEMS = (
    "must be a message with a role and content, a function_call with call_id, name and arguments, "
    "a function_call_output with call_id and output, reasoning, or an item_reference"
)


class ResponsesRequest(TranslatedRequest):
    own_names: ClassVar = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
    }

    input: Any = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: Switch = True
    max_output_tokens: int | None = None
    stop: Any = None
    tools: list[Any] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: Switch = True
    text: Json = {}
    reasoning: Json = {}
    metadata: Json = {}
    # These are taken only with the values that ask for nothing.
    include: list[Any] = []
    top_logprobs: int = 0
    truncation: str = "disabled"
    background: Switch = False
    # These change nothing. The first limits only OpenAI's own tools.
    max_tool_calls: Any = None
    stream_options: Any = None
    prompt_cache_options: Any = None
    client_metadata: Any = None

    _conversation: Conversation
    _items: list[Json]

    @property
    def items(self) -> list[Json]:
        """All of the input, with that of earlier responses."""
        return self._items

    def read_input(self, store: ResponseStore) -> None:
        self._conversation, self._items = Conversation(), []
        if self.instructions:  # They are no item, since a later response does not inherit them.
            self._conversation.add("system", [text_part(self.instructions)])
        if self.previous_response_id:
            previous, earlier = store.get(self.previous_response_id, "previous_response_id")
            for item in (*earlier, *previous["output"]):
                self._add_item(item, "previous_response_id")
        given = self.input
        if isinstance(given, str):
            given = [{"role": "user", "content": given}]
        elif given is None and self.previous_response_id:
            given = []
        for field, item in located(given, "input"):
            self._add_item(_resolve(item, field, store), field)
        if not self._conversation.messages:
            raise invalid("input", "needs at least one item")

    def _add_item(self, item: Any, field: str) -> None:
        conversation = self._conversation
        match item:
            case {"role": role, "content": content} if role in _ROLES:
                conversation.add(role, _parts(content, f"{field}.content"))
            case {"type": "function_call", "status": "incomplete"}:
                pass  # It was cut, so it never ran, and its arguments are no JSON.
            case {"type": "function_call", "call_id": str(), "name": str(), "arguments": str()}:
                conversation.add_call(item["call_id"], item["name"], item["arguments"])
            case {"type": "function_call_output", "call_id": str(call_id), "output": output}:
                conversation.add_result(call_id, _parts(output, f"{field}.output"))
            case {"type": "reasoning"}:
                key = "content" if item.get("content") else "summary"
                for part in _parts(item.get(key) or [], f"{field}.{key}"):
                    conversation.add_reasoning(part.get("text", ""))
            case _:
                raise invalid(field, _ITEMS)
        self._items.append(item)

    def as_chat(self) -> Json:
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            field = "top_logprobs" if self.top_logprobs else "include"
            raise invalid(field, "asks for log-probabilities. Use /v1/chat/completions for them")
        if self.truncation != "disabled":
            raise invalid("truncation", 'must be "disabled". A prompt that is too long is refused')
        if self.background:
            raise invalid("background", "is not supported. Leave it out")
        for field in ("tools", "tool_choice", "text", "reasoning", "metadata"):
            try:
                to_json(getattr(self, field))  # The reply repeats it.
            except ValueError:
                raise invalid(field, "has a number that is not finite") from None
        refuse_other_keys(self.text, "text", "format", "verbosity")
        refuse_other_keys(self.reasoning, "reasoning", "effort", "summary", "generate_summary")
        return self._shared() | {
            "messages": self._conversation.messages,
            "max_tokens": self.max_output_tokens,
            "stop": self.stop,
            "tools": [_tool(tool, field) for field, tool in located(self.tools, "tools")] or None,
            "tool_choice": self._tool_choice(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": self._response_format(),
            "reasoning_effort": self.reasoning.get("effort"),
        }

    def _tool_choice(self) -> Any:
        match self.tool_choice:
            case "auto" | "none" | "required":
                return self.tool_choice
            case {"type": "function", "name": str(name)}:
                return {"type": "function", "function": {"name": name}}
        raise invalid("tool_choice", 'is auto, none, required or {"type": "function", "name": …}')

    def _response_format(self) -> Json | None:
        match self.text.get("format"):
            case None | {"type": "text" | "json_object"} as plain:
                return plain
            case {"type": "json_schema", "schema": dict(schema)}:
                return {"type": "json_schema", "json_schema": {"schema": schema}}
        fault = 'has the type text, json_object, or json_schema with a "schema"'
        raise invalid("text.format", fault)


def _resolve(item: Any, field: str, store: ResponseStore) -> Any:
    """The item that a reference names. An item's id is its kind, its response's, and its index."""
    match item:
        case {"type": "item_reference", "id": str(item_id)}:
            owner = item_id.partition("_")[2].partition("_")[0]
            for stored in store.get(f"resp_{owner}", field)[0]["output"]:
                if stored["id"] == item_id:
                    return stored
            raise invalid(field, "names no item of a stored response")
    return item


def _parts(content: Any, field: str) -> list[Json]:
    if isinstance(content, str):
        return [text_part(content)]
    return [_part(part, name) for name, part in located(content, field)]


def _part(part: Any, field: str) -> Json:
    match part:
        case {"text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text_part(text)
        case {"type": "input_image", "image_url": str(url)}:
            return image_part(url)
    raise invalid(field, "must have text, or be an input_image with an image_url")


def _tool(tool: Any, field: str) -> Json:
    match tool:
        case {"type": "function", "name": str()}:
            return function_tool(tool, tool.get("parameters"))
    raise invalid(field, 'must be {"type": "function", "name": …}. No other kind is supported')
