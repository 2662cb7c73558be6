"""The reply of POST /v1/responses, whole or as events."""

import secrets
import time
from collections.abc import Iterator
from itertools import count
from typing import Any

from minivllm.engine.prompts import PromptEncoder
from minivllm.server.errors import ApiError
from minivllm.server.request_body import Json
from minivllm.server.responses import ChatResponse
from minivllm.server.translations.reply import Part, TranslatedReply
from minivllm.server.translations.responses_request import ResponsesRequest
from minivllm.server.translations.store import ResponseStore

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}
_ECHOED_FIELDS = (
    *("instructions", "previous_response_id", "store", "max_output_tokens", "tools", "tool_choice"),
    *("parallel_tool_calls", "reasoning", "metadata", "truncation", "background"),
    *("temperature", "top_p", "user"),
)


class ResponsesReply(TranslatedReply):
    def __init__(
        self,
        request: ResponsesRequest,
        store: ResponseStore,
        encoder: PromptEncoder,
        chat: ChatResponse,
    ) -> None:
        super().__init__(request, chat)
        self._tokenizer = encoder.require_tokenizer()
        self._store = store
        self._input_items = request.items
        self._id = secrets.token_hex(16)
        self._sequence_numbers = count()
        self._header: Json = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": chat.model,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            "text": {"format": {"type": "text"}} | request.text,
            **{name: getattr(request, name, None) for name in _ECHOED_FIELDS},
        }

    @property
    def _is_cut(self) -> bool:
        return self._choice.get("finish_reason") == "length"

    def _finish(self) -> Json:
        usage = self.usage()
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        # The parser reads text and not tokens, so the reasoning is encoded again to count it.
        thought = "".join(part.text for part in self._parts if part.kind == "reasoning")
        tokens = self._tokenizer.encode(thought, add_special_tokens=False) if thought else []
        reasoning = min(len(tokens), usage["completion_tokens"])
        response = self._header | {
            "status": "incomplete" if self._is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if self._is_cut else None,
            "output": [self._item(part, self._status(part)) for part in self._parts],
            "usage": {
                "input_tokens": usage["prompt_tokens"],
                "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
                "output_tokens": usage["completion_tokens"],
                "output_tokens_details": {"reasoning_tokens": reasoning},
                "total_tokens": usage["total_tokens"],
            },
        }
        return response | {
            "store": response["store"] and self._store.put(response, self._input_items)
        }

    def _status(self, part: Part) -> str:
        return "incomplete" if self._is_cut and part is self._parts[-1] else "completed"

    def _item_id(self, part: Part) -> str:
        return f"{_ID_PREFIXES[part.kind]}_{self._id}_{part.index}"

    def _item(self, part: Part, status: str) -> Json:
        item = {"id": self._item_id(part), "status": status}
        if part.kind == "call":
            call = {"call_id": part.call_id, "name": part.name, "arguments": part.text}
            return item | {"type": "function_call"} | call
        content = [] if status == "in_progress" else [_content(part)]
        if part.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": name, "sequence_number": next(self._sequence_numbers)} | fields

    def _part_event(self, part: Part, name: str, /, **fields: Any) -> Json:
        fields |= {"item_id": self._item_id(part), "output_index": part.index}
        if part.kind != "call":
            fields["content_index"] = 0
        if name.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(f"response.{name}", **fields)

    def _start_events(self) -> Iterator[Json]:
        yield self._event("response.created", response=self._header)
        yield self._event("response.in_progress", response=self._header)

    def _open_events(self, part: Part) -> Iterator[Json]:
        item = self._item(part, "in_progress")
        yield self._event("response.output_item.added", output_index=part.index, item=item)
        if part.kind != "call":
            yield self._part_event(part, "content_part.added", part=_content(part))

    def _delta_event(self, part: Part, text: str) -> Json:
        return self._part_event(part, f"{_EVENT_NAMES[part.kind]}.delta", delta=text)

    def _close_events(self, part: Part) -> Iterator[Json]:
        done = f"{_EVENT_NAMES[part.kind]}.done"
        if part.kind == "call":
            yield self._part_event(part, done, name=part.name, arguments=part.text)
        else:
            yield self._part_event(part, done, text=part.text)
            yield self._part_event(part, "content_part.done", part=_content(part))
        item = self._item(part, self._status(part))
        yield self._event("response.output_item.done", output_index=part.index, item=item)

    def _end_events(self, whole: Json) -> Iterator[Json]:
        yield self._event(f"response.{whole['status']}", response=whole)

    def _error_events(self, error: ApiError) -> Iterator[Json]:
        # The event's own fields are the documented ones, but `openai` raises only for an `error`.
        fields = {"code": error.code, "message": str(error), "param": error.param}
        yield self._event("error", **fields, **error.body)
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failure = {"status": "failed", "error": {"code": code, "message": str(error)}}
        yield self._event("response.failed", response=self._header | failure)


def _content(part: Part) -> Json:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}
