"""The body of POST /v1/messages, and of its token count."""

# ruff: noqa: RUF012  pydantic copies a field's default.

import json
from typing import Any, ClassVar

from minivllm.server.request_body import Json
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

_BLOCKS = (
    "must be text, an image in base64, a user's tool_result with tool_use_id, "
    "or an assistant's thinking or tool_use with id, name and input"
)
_KEEPS_ALL = {"type": "clear_thinking_20251015", "keep": "all"}


class CountTokensRequest(TranslatedRequest):
    own_names: ClassVar = {
        "stop": "stop_sequences",
        "response_format": "output_config.format",
        "reasoning_effort": "output_config.effort",
        "continue_final_message": "A last message of the assistant",
    }

    messages: list[Any]
    system: Any = None
    max_tokens: int | None = None
    stop_sequences: list[Any] = []
    tools: list[Any] = []
    tool_choice: Json = {"type": "auto"}
    thinking: Json | None = None
    output_config: Json = {}
    output_format: Json | None = None  # The earlier name of output_config.format.
    chat_template_kwargs: Json = {}
    context_management: Json = {}
    metadata: Json = {}
    # These change nothing.
    cache_control: Any = None
    inference_geo: Any = None
    speed: Any = None

    def as_chat(self) -> Json:
        refuse_other_keys(self.output_config, "output_config", "format", "effort")
        if self.context_management.get("edits") not in (None, [], [_KEEPS_ALL]):
            raise invalid("context_management", "is not supported. Leave it out")
        messages = self._conversation()
        last = messages[-1]
        is_prefilled = last["role"] == "assistant" and "tool_calls" not in last
        if is_prefilled and not any(part.get("text") for part in last["content"]):
            is_prefilled = False
            messages.pop()
        user = self.metadata.get("user_id")
        return self._shared() | {
            **({"user": user} if isinstance(user, str) else {}),
            "messages": messages,
            "continue_final_message": is_prefilled,
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tools": [_tool(tool, field) for field, tool in located(self.tools, "tools")] or None,
            "tool_choice": self._tool_choice(),
            "parallel_tool_calls": not self.tool_choice.get("disable_parallel_tool_use"),
            "response_format": self._response_format(),
            "reasoning_effort": self.output_config.get("effort"),
            "chat_template_kwargs": self._thinking_switch() | self.chat_template_kwargs,
        }

    def _conversation(self) -> list[Json]:
        if not self.messages:
            raise invalid("messages", "needs at least one message")
        conversation = Conversation(joins_users=True)
        if self.system:
            conversation.add("system", _parts(self.system, "system"))
        for field, message in located(self.messages, "messages"):
            match message:
                case {"role": "user" | "assistant" | "system" as role, "content": content}:
                    _add_message(conversation, role, content, f"{field}.content")
                case _:
                    raise invalid(field, "needs content, and the role user or assistant")
        return conversation.messages

    def _tool_choice(self) -> Any:
        match self.tool_choice:
            case {"type": "auto" | "none" as kind}:
                return kind
            case {"type": "any"}:
                return "required"
            case {"type": "tool", "name": str(name)}:
                return {"type": "function", "function": {"name": name}}
        raise invalid("tool_choice", 'has the type auto, any, none, or tool with a "name"')

    def _response_format(self) -> Json | None:
        match self.output_config.get("format") or self.output_format:
            case None:
                return None
            case {"type": "json_schema", "schema": dict(schema)}:
                return {"type": "json_schema", "json_schema": {"schema": schema}}
        raise invalid("output_config.format", 'has the type json_schema, and a "schema"')

    def _thinking_switch(self) -> Json:
        match self.thinking:
            case None:
                return {}
            case {"type": "enabled" | "adaptive" | "disabled" as kind}:
                return {"enable_thinking": kind != "disabled"}
        raise invalid("thinking", "has the type enabled, adaptive or disabled")


class MessagesRequest(CountTokensRequest):
    max_tokens: int


def _add_message(conversation: Conversation, role: str, content: Any, field: str) -> None:
    parts = []
    blocks = [text_part(content)] if isinstance(content, str) else content
    for name, block in located(blocks, field):
        match role, block:
            case "assistant", {"type": "thinking", "thinking": str(text)}:
                conversation.add_reasoning(text)
            case "assistant", {"type": "redacted_thinking"}:
                pass  # Only Anthropic can read it.
            case "assistant", {"type": "tool_use", "id": str(), "name": str(), "input": dict()}:
                arguments = json.dumps(block["input"], ensure_ascii=False)
                conversation.add_call(block["id"], block["name"], arguments)
            case "user", {"type": "tool_result", "tool_use_id": str(call_id)}:
                result = _parts(block.get("content") or "", f"{name}.content")
                # Templates have no field for a failure, so the text must tell of it.
                mark = [text_part("Error:")] if block.get("is_error") else []
                conversation.add_result(call_id, mark + result)
            case _:
                parts.append(_part(block, name))
    if parts or not blocks or role == "assistant":
        conversation.add(role, parts)


def _parts(content: Any, field: str) -> list[Json]:
    if isinstance(content, str):
        return [text_part(content)]
    return [_part(block, name) for name, block in located(content, field)]


def _part(block: Any, field: str) -> Json:
    match block:
        case {"type": "text", "text": str(text)}:
            return text_part(text)
        case {"type": "image", "source": {"media_type": str(kind), "data": str(data)}}:
            return image_part(f"data:{kind};base64,{data}")
    raise invalid(field, _BLOCKS)


def _tool(tool: Any, field: str) -> Json:
    match tool:
        case {"name": str(), "input_schema": dict(schema)}:
            return function_tool(tool, schema)
    raise invalid(
        field, "needs a name and an input_schema. Anthropic's own tools are not supported"
    )
