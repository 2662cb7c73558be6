"""Each route translates its body, and has the chat route's code answer it."""

import time
from collections.abc import Awaitable, Callable
from functools import partial

from fastapi import Request, Response

from minivllm.server.chat_protocol import ChatCompletionRequest
from minivllm.server.http import json_response
from minivllm.server.options import MAX_TOKENIZED
from minivllm.server.request_body import Json
from minivllm.server.responses import ChatResponse
from minivllm.server.service import Service
from minivllm.server.translations.messages_reply import MessagesReply
from minivllm.server.translations.messages_request import CountTokensRequest, MessagesRequest
from minivllm.server.translations.reply import TranslatedReply
from minivllm.server.translations.request import TranslatedRequest, invalid
from minivllm.server.translations.responses_reply import ResponsesReply
from minivllm.server.translations.responses_request import ResponsesRequest
from minivllm.server.translations.store import ResponseStore


class TranslatedRoutes:
    def __init__(
        self,
        service: Service,
        read_body: Callable[[Request], Awaitable[Json]],
        respond: Callable[..., Awaitable[Response]],
    ) -> None:
        self._service = service
        self._read_body = read_body
        self._respond = respond
        options = service.options
        self._store = ResponseStore(options.response_store_entries, options.response_store_size)

    def table(self) -> dict[str, Callable[[Request], Awaitable[Response]]]:
        return {
            "POST /v1/responses": self.create_response,
            "GET /v1/responses/{id}": self.get_response,
            "DELETE /v1/responses/{id}": self.delete_response,
            "POST /v1/messages": self.create_message,
            "POST /v1/messages/count_tokens": self.count_tokens,
        }

    async def create_response(self, request: Request) -> Response:
        arrival = time.perf_counter()
        self._service.check_slots(1)  # A full server reads no body.
        body = ResponsesRequest.parse(await self._read_body(request))
        # A short body may continue a long conversation.
        request.state.body_size += self._store.size(body.previous_response_id)
        read_input = partial(body.read_input, self._store)
        await self._service.run_in_thread(read_input, request.state.body_size)
        reply = partial(ResponsesReply, body, self._store, self._service.engine.encoder)
        return await self._answer(body, reply, request, arrival)

    async def get_response(self, request: Request) -> Response:
        if request.query_params.get("stream") == "true":
            raise invalid("stream", "is not supported for a stored response. Leave it out")
        return json_response(self._store.get(request.path_params["id"])[0])

    async def delete_response(self, request: Request) -> Response:
        self._store.delete(response_id := request.path_params["id"])
        return json_response({"id": response_id, "object": "response", "deleted": True})

    async def create_message(self, request: Request) -> Response:
        arrival = time.perf_counter()
        self._service.check_slots(1)
        body = MessagesRequest.parse(await self._read_body(request))
        return await self._answer(body, partial(MessagesReply, body), request, arrival)

    async def count_tokens(self, request: Request) -> Response:
        body = CountTokensRequest.parse(await self._read_body(request))
        translated = body.as_chat()
        with body.naming_own_fields():
            chat = ChatCompletionRequest.parse(translated)
            [prompt] = chat.prompts()
            encode = partial(self._service.encode, prompt, chat.encoding_options(), MAX_TOKENIZED)
            encoded = await self._service.run_in_thread(encode, request.state.body_size)
        return json_response({"input_tokens": len(list(encoded.tokens))})

    async def _answer(
        self,
        body: TranslatedRequest,
        reply: Callable[[ChatResponse], TranslatedReply],
        request: Request,
        arrival: float,
    ) -> Response:
        translated = body.as_chat()
        with body.naming_own_fields():
            chat = ChatCompletionRequest.parse(translated)
            return await self._respond(
                chat, lambda *args: reply(ChatResponse(*args)), request, arrival, named_events=True
            )
