"""What both protocols' requests share: each becomes the body of a chat completion."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from minivllm.server.chat_protocol import ChatCompletionRequest
from minivllm.server.errors import ApiError, as_api_error
from minivllm.server.request_body import Json, RequestBody, Switch

# The chat route's other fields have another name here, or no place in the reply.
_SHARED_FIELDS = {
    *("model", "user", "chat_template_kwargs", "structured_outputs"),
    *("logit_bias", "stop_token_ids"),
}


class TranslatedRequest(RequestBody):
    """A field that is not declared, such as `temperature`, is left for the chat route to check."""

    own_names: ClassVar[dict[str, str]]  # By the chat route's name.

    stream: Switch = False

    def as_chat(self) -> Json:
        raise NotImplementedError

    def _shared(self) -> Json:
        return {**(self.model_extra or {}), "stream": self.stream}

    def _accepts_extra(self, name: str, value: Any) -> bool:
        return name in _SHARED_FIELDS or name not in ChatCompletionRequest.model_fields

    @contextmanager
    def naming_own_fields(self) -> Iterator[None]:
        """Makes the chat route's errors name each field as the client wrote it."""
        try:
            yield
        except Exception as failure:
            error = as_api_error(failure)
            if error.status != 400:
                raise
            message = str(error)
            for name, own in self.own_names.items():
                if "_" in name or name == error.param:  # Any other may be a plain word.
                    message = re.sub(rf"\b{name}\b", own, message)
            param = self.own_names.get(error.param or "", error.param)
            raise ApiError(400, message, param, error.code) from None


def invalid(field: str, fault: str) -> ApiError:
    return ApiError(400, f"{field} {fault}.", field)


def located(values: Any, field: str) -> Iterator[tuple[str, Any]]:
    """Each item of a field that is a string or a list, with its name for an error."""
    if not isinstance(values, list):
        raise invalid(field, "must be a string or a list" if values is not None else "is missing")
    return ((f"{field}[{index}]", value) for index, value in enumerate(values))


def refuse_other_keys(value: Json, field: str, *known: str) -> None:
    for key in value:
        if key not in known and value[key] not in (None, False):
            raise invalid(f"{field}.{key[:80]}", "is not supported. Leave it out")


def function_tool(tool: Json, parameters: Any) -> Json:
    function = {"name": tool["name"], "description": tool.get("description")}
    function |= {"parameters": parameters, "strict": tool.get("strict")}
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


class Conversation:
    """Both protocols divide an assistant's turn, which a template takes as one message."""

    def __init__(self, joins_users: bool = False) -> None:
        self.messages: list[Json] = []
        # Many templates take one system message, and some need the other roles to alternate.
        self._joined = [("system", "developer"), *([("user",)] if joins_users else [])]

    def add(self, role: str, parts: list[Json]) -> None:
        last = self.messages[-1]["role"] if self.messages else None
        if role == "assistant":
            self._assistant()["content"] += parts
        elif any(role in roles and last in roles for roles in self._joined):
            self.messages[-1]["content"] += parts
        else:
            self.messages.append({"role": role, "content": parts})

    def add_reasoning(self, text: str) -> None:
        message = self._assistant()
        message["reasoning_content"] = message.get("reasoning_content", "") + text

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        function = {"name": name, "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        self._assistant().setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, parts: list[Json]) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": parts})

    def _assistant(self) -> Json:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": []})
        return self.messages[-1]


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}
