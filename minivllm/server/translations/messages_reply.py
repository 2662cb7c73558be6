"""The reply of POST /v1/messages, whole or as events."""

import secrets
from collections.abc import Iterator
from contextlib import suppress

from pydantic_core import from_json

from minivllm.server.errors import ApiError
from minivllm.server.request_body import Json
from minivllm.server.responses import ChatResponse
from minivllm.server.translations.messages_request import MessagesRequest
from minivllm.server.translations.reply import Part, TranslatedReply

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {  # Each kind's type, and the key of its text.
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(TranslatedReply):
    def __init__(self, request: MessagesRequest, chat: ChatResponse) -> None:
        super().__init__(request, chat)
        self._id = f"msg_{secrets.token_hex(16)}"

    def _message(self) -> Json:
        usage = self.usage()
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._chat.model,
            "content": list(map(_block, self._parts)),
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {
                "input_tokens": usage["prompt_tokens"] - cached,  # Anthropic counts them apart.
                "cache_read_input_tokens": cached,
                "cache_creation_input_tokens": 0,
                "output_tokens": usage["completion_tokens"],
            },
        }

    def _finish(self) -> Json:
        reason, stop = _STOP_REASONS[self._choice["finish_reason"]], self._choice["stop_reason"]
        if reason == "end_turn" and isinstance(stop, str):
            return self._message() | {"stop_reason": "stop_sequence", "stop_sequence": stop}
        return self._message() | {"stop_reason": reason}

    def _start_events(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message()}

    def _open_events(self, part: Part) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": part.index, "content_block": _block(part)}

    def _delta_event(self, part: Part, text: str) -> Json:
        kind, key = _DELTAS[part.kind]
        delta = {"type": kind, key: text}
        return {"type": "content_block_delta", "index": part.index, "delta": delta}

    def _close_events(self, part: Part) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": part.index}

    def _end_events(self, whole: Json) -> Iterator[Json]:
        delta = {key: whole[key] for key in ("stop_reason", "stop_sequence")}
        yield {"type": "message_delta", "delta": delta, "usage": whole["usage"]}
        yield {"type": "message_stop"}

    def _error_events(self, error: ApiError) -> Iterator[Json]:
        yield error.anthropic_body


def _block(part: Part) -> Json:
    if part.kind == "text":
        return {"type": "text", "text": part.text}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": ""}
    arguments = {}
    with suppress(ValueError):  # Of a call that was cut, this keeps what a streaming client would.
        arguments = from_json(part.text, allow_partial=True, allow_inf_nan=False)
    return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": arguments}
