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

from minivllm.errors import InputError
from minivllm.server.errors import ApiError
from minivllm.server.http import (
    EventStream,
    KeyGuard,
    read_object,
    refusal,
    reply,
    while_connected,
)
from minivllm.server.options import MAX_TOKENIZED
from minivllm.server.protocol import (
    LIST,
    Fields,
    GenerationRequest,
    Json,
    read_chat,
    read_completion,
    read_generate,
    template_options,
)
from minivllm.server.responses import Answer, Chat, Completion, Plain
from minivllm.server.service import Service
from minivllm.utils.logs import debugging
from minivllm.utils.options import SWITCH

Route = Callable[[Request], Awaitable[Response]]

logger = logging.getLogger(__name__)


class Routes:
    def __init__(self, service: Service) -> None:
        self._service, self._started = service, int(time.time())

    async def health(self, request: Request) -> Response:
        try:
            self._service.check_health()
        except ApiError as error:  # Not counted: a probe is no request for work.
            return refusal(error)
        return Response()

    async def metrics(self, request: Request) -> Response:
        return Response(
            generate_latest(self._service.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4
        )

    async def models(self, request: Request) -> Response:
        engine = self._service.parts.engine
        model = {"id": self._service.model_name, "object": "model", "created": self._started}
        model |= {"owned_by": "minivllm", "max_model_len": engine.max_len}
        model |= {"vocab_size": engine.limits.vocab_size}
        if "name" not in request.path_params:
            return reply({"object": "list", "data": [model]})
        self._check_model(request.path_params["name"])
        return reply(model)

    async def completions(self, request: Request) -> Response:
        return await self._generate(request, read_completion, Completion)

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, read_chat, Chat)

    async def generate(self, request: Request) -> Response:
        return await self._generate(request, read_generate, Plain)

    async def tokenize(self, request: Request) -> Response:
        fields = Fields(await self._body(request))
        if messages := fields.take("messages"):
            prompt, encoding = {"messages": messages}, template_options(fields)
        else:
            prompt = {"prompt": fields.need("prompt")}
            encoding = {"add_special_tokens": fields.take("add_special_tokens", SWITCH, True)}
        fields.finish()
        tokens: list[int] = []
        if prompt != {"prompt": ""}:
            encode = partial(self._service.encode, prompt, encoding, MAX_TOKENIZED)
            tokens += (await self._service.aside(request.state.size, encode)).tokens
        limit = self._service.parts.engine.max_len
        return reply({"count": len(tokens), "max_model_len": limit, "tokens": tokens})

    async def detokenize(self, request: Request) -> Response:
        fields, parts = Fields(await self._body(request)), self._service.parts
        listed = fields.need("tokens", LIST)
        fields.finish()

        def decode() -> str:
            return parts.prompts.needed_tokenizer().decode(
                parts.engine.known_tokens(listed, "tokens")
            )

        return reply({"prompt": await self._service.aside(request.state.size, decode)})

    async def _generate(
        self, request: Request, read: Callable[[Json], GenerationRequest], shape: type[Answer]
    ) -> Response:
        service, arrival = self._service, time.perf_counter()
        service.check_room(1)
        order = read(await self._body(request))
        ticket = await while_connected(
            request.receive, service.admit(order, request.state.size, arrival)
        )
        answer = shape(service, order, ticket)
        if order.stream:
            return EventStream(answer.events(), service.options.client_timeout, ticket.close)
        try:
            await while_connected(request.receive, ticket.finish())
        finally:
            ticket.close()
        return await asyncio.to_thread(lambda: reply(answer.whole()))

    async def _body(self, request: Request) -> Json:
        body = await read_object(request, self._service.options)
        if self._service.options.log_requests:
            logger.info("%s %a", request.url.path, body)
        self._check_model(body.get("model"))
        return body

    def _check_model(self, name: Any) -> None:
        if name not in (None, "", served := self._service.model_name):
            message = f"The model {str(name)[:200]!r} is not served here. Ask for {served!r}."
            raise ApiError(404, message, "model", "model_not_found")


def create_app(service: Service, extra: dict[str, Route]) -> FastAPI:
    """`extra` are more routes to POST to."""
    routes, count = Routes(service), service.registry.count_error
    # Its own pages would load scripts from the internet.
    app = FastAPI(title="minivllm", openapi_url=None, redirect_slashes=False)
    gets = {"/health": routes.health, "/metrics": routes.metrics, "/v1/models": routes.models}
    gets["/v1/models/{name:path}"] = routes.models
    posts = {"/v1/completions": routes.completions, "/v1/chat/completions": routes.chat}
    posts |= {
        "/generate": routes.generate,
        "/tokenize": routes.tokenize,
        "/detokenize": routes.detokenize,
    }

    def guarded(route: Route) -> Route:
        async def answer(request: Request) -> Response:
            try:
                return await route(request)
            except Exception as error:
                return await refuse(request, error)

        return answer

    async def refuse(request: Request, error: Exception) -> Response:
        count(known := _as_api_error(request, error))
        return refusal(known)

    for method, paths in (("GET", gets), ("POST", posts | extra)):
        for path, route in paths.items():
            app.add_route(path, guarded(route), [method])
    app.add_exception_handler(HTTPException, refuse)
    if service.options.api_key:
        app.add_middleware(KeyGuard, key=service.options.api_key, refused=count)
    return app


def _as_api_error(request: Request, error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(
            error.status_code, f"{error.detail}: {request.method} {request.url.path[:200]}."
        )
    if isinstance(error, InputError):  # The engine's refusals, which name their cause.
        return ApiError(400, str(error))
    # Its message might quote a prompt.
    logger.error("%s failed with %s.", request.url.path, type(error).__name__, exc_info=debugging())
    return ApiError(500, f"The request failed with {type(error).__name__}.")
