"""The routes."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import Scope

from minivllm.server import chat_protocol, protocol, responses
from minivllm.server.connections import RequestLogMiddleware
from minivllm.server.errors import ApiError, as_api_error
from minivllm.server.http import (
    ApiKeyMiddleware,
    EventStream,
    error_response,
    json_response,
    read_json_body,
    while_connected,
)
from minivllm.server.options import MAX_TOKENIZED
from minivllm.server.pooling import PoolingRoutes
from minivllm.server.request_body import Json
from minivllm.server.service import Service
from minivllm.server.translations.reply import TranslatedReply
from minivllm.server.translations.routes import TranslatedRoutes

Route = Callable[[Request], Awaitable[Response]]

logger = logging.getLogger(__name__)


class Routes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._engine = service.engine
        self._started = int(time.time())

    def table(self) -> dict[str, Route]:
        completions = protocol.CompletionRequest, responses.CompletionResponse
        chat = chat_protocol.ChatCompletionRequest, responses.ChatResponse
        generate = protocol.GenerateRequest, responses.GenerateResponse
        return {
            "GET /health": self.health,
            "GET /metrics": self.metrics,
            "GET /v1/models": self.models,
            "GET /v1/models/{name:path}": self.models,
            "POST /v1/completions": partial(self.generate, *completions),
            "POST /v1/chat/completions": partial(self.generate, *chat),
            **TranslatedRoutes(self._service, self._read_body, self._respond).table(),
            "POST /generate": partial(self.generate, *generate),
            "POST /tokenize": self.tokenize,
            "POST /detokenize": self.detokenize,
            **PoolingRoutes(self._service, self._read_body).table(),
        }

    async def generate(
        self,
        request_class: type[protocol.GenerationRequest],
        response_class: type[responses.ResponseBuilder],
        request: Request,
    ) -> Response:
        service = self._service
        arrival = time.perf_counter()
        service.check_slots(1)  # A full server reads no body.
        body = request_class.parse(await self._read_body(request))
        return await self._respond(body, response_class, request, arrival)

    async def _respond(
        self,
        body: protocol.GenerationRequest,
        response_class: Callable[..., responses.ResponseBuilder | TranslatedReply],
        request: Request,
        arrival: float,
        named_events: bool = False,
    ) -> Response:
        service = self._service
        admission = service.admit(body, request.state.body_size, arrival)
        handle = await while_connected(request.receive, admission)
        response = response_class(service, body, handle)
        request.state.usage = response.usage
        if body.stream:
            timeout = service.options.client_timeout
            on_error = partial(_note_error, service)
            return EventStream(response.events(), timeout, handle.close, on_error, named_events)
        try:
            await while_connected(request.receive, handle.wait())
        finally:
            handle.close()
        return await asyncio.to_thread(lambda: json_response(response.whole()))

    async def tokenize(self, request: Request) -> Response:
        body = await self._read_body(request)
        parsed: chat_protocol.ChatInput | protocol.TextInput
        if body.get("messages"):
            parsed = chat_protocol.ChatInput.parse(body)
            [prompt] = parsed.prompts()
        else:
            parsed = protocol.TextInput.parse(body | {"messages": None})
            prompt = {"prompt": parsed.prompt}
        tokens: list[int] = []
        if prompt != {"prompt": ""}:
            encode = partial(self._service.encode, prompt, parsed.encoding_options(), MAX_TOKENIZED)
            tokens += (await self._service.run_in_thread(encode, request.state.body_size)).tokens
        max_len = self._engine.factory.max_len
        return json_response({"count": len(tokens), "max_model_len": max_len, "tokens": tokens})

    async def detokenize(self, request: Request) -> Response:
        body = protocol.DetokenizeRequest.parse(await self._read_body(request))

        def decode() -> str:
            tokenizer = self._engine.encoder.require_tokenizer()
            return tokenizer.decode(self._engine.factory.check_tokens(body.tokens, "tokens"))

        text = await self._service.run_in_thread(decode, request.state.body_size)
        return json_response({"prompt": text})

    async def health(self, request: Request) -> Response:
        try:
            self._service.check_health()
        except ApiError as error:  # It is not counted, since a probe asks for no work.
            return error_response(error)
        return Response()

    async def metrics(self, request: Request) -> Response:
        content = generate_latest(self._service.registry)
        return Response(content, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def models(self, request: Request) -> Response:
        model = {
            "object": "model",
            "created": self._started,
            "owned_by": "minivllm",
            "max_model_len": self._engine.factory.max_len,
            "vocab_size": self._engine.factory.vocab_size,
        }
        service = self._service
        listed = {name: {"id": name, **model} for name in service.model_names}
        for name in service.adapters:
            listed[name] = {"id": name, **model, "parent": service.model_name}
        if "name" not in request.path_params:
            return json_response({"object": "list", "data": list(listed.values())})
        self._check_model(request.path_params["name"])
        return json_response(listed[request.path_params["name"] or service.model_name])

    async def _read_body(self, request: Request) -> Json:
        body = await read_json_body(request, self._service.options)
        if self._service.options.log_requests:
            logger.info("%s %a", request.url.path, body)
        self._check_model(body.get("model"))
        return body

    def _check_model(self, name: Any) -> None:
        served = self._service.model_name
        if name not in (None, "", *self._service.model_names, *self._service.adapters):
            message = f"The model {str(name)[:200]!r} is not served here. Ask for {served!r}."
            raise ApiError(404, message, "model", "model_not_found")


def create_app(service: Service, extra_routes: dict[str, Route]) -> FastAPI:
    on_error = partial(_note_error, service)

    async def handle_error(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            message = f"{error.detail}: {request.method} {request.url.path[:200]}."
            error = ApiError(error.status_code, message)
        api_error = as_api_error(error)
        on_error(request.scope, api_error)
        return error_response(api_error, request.url.path)

    async def guarded(route: Route, request: Request) -> Response:
        try:
            return await route(request)
        except Exception as error:
            return await handle_error(request, error)

    # FastAPI's pages of documentation would load scripts from the internet.
    app = FastAPI(title="minivllm", openapi_url=None, redirect_slashes=False)
    for name, route in (Routes(service).table() | extra_routes).items():
        method, path = name.split()
        app.add_route(path, partial(guarded, route), [method])
    app.add_exception_handler(HTTPException, handle_error)
    if key := service.options.api_key:
        app.add_middleware(ApiKeyMiddleware, key=key, on_error=on_error)
    errors_only = service.options.disable_uvicorn_access_log
    app.add_middleware(RequestLogMiddleware, errors_only=errors_only)  # The last is the outermost.
    return app


def _note_error(service: Service, scope: Scope, error: ApiError) -> None:
    service.registry.count_error(error)
    scope["state"]["error"] = error
