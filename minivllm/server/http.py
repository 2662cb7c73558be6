"""HTTP as the routes need it: bounded bodies, event streams, closed sockets, and the API key."""

import asyncio
import hmac
import json
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from itertools import chain
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from minivllm.config.server_options import ServerOptions
from minivllm.server.errors import ApiError, ClientGone, as_api_error
from minivllm.server.options import MAX_CONTAINERS, MAX_DEPTH
from minivllm.utils.units import format_size

T = TypeVar("T")
Json = dict[str, Any]

OPEN_ROUTES = ("/health", "/metrics")

to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def json_response(
    content: Any, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    return Response(to_json(content), status, headers, "application/json")


def error_response(error: ApiError, path: str = "") -> Response:
    return json_response(error.body_for(path), error.status, error.headers)


async def read_json_body(request: Request, options: ServerOptions) -> Json:
    limit = options.max_body_size
    data = bytearray()
    too_large = ApiError(413, f"The body is larger than {format_size(limit)}, the --max-body-size.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    try:
        async with asyncio.timeout(options.client_timeout):
            async for piece in request.stream():
                data += piece
                if len(data) > limit:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"The body took over {options.client_timeout:g} s to come.") from None
    except ClientDisconnect:
        raise ClientGone from None
    request.state.body_size = len(data)
    return _parse(data)


def _parse(data: bytearray) -> Json:
    too_deep = ApiError(400, f"The JSON is nested more than {MAX_DEPTH} deep.")
    brackets = data.count(b"[") + data.count(b"{")
    if brackets > MAX_CONTAINERS:
        raise ApiError(400, f"The JSON has more than {MAX_CONTAINERS:,} opening brackets.")
    try:
        body = json.loads(data)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise ApiError(400, "The body should be a JSON object.")
    if brackets > MAX_DEPTH and _is_too_deep(body):
        raise too_deep
    return body


def _is_too_deep(body: Json) -> bool:
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        contents = (node.values() if type(node) is dict else node for node in level)
        level = [child for child in chain.from_iterable(contents) if type(child) in (dict, list)]
    return bool(level)


async def while_connected(receive: Receive, work: Awaitable[T]) -> T:
    """Cancels the work if the client goes. The request's body must have been read."""

    async def wait_for_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    task = asyncio.ensure_future(work)
    watch = asyncio.ensure_future(wait_for_disconnect())
    try:
        await asyncio.wait((task, watch), return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientGone
        return task.result()
    finally:
        watch.cancel()
        task.cancel()


class EventStream(Response):
    """Server-sent events. A client that reads slowly gets more of them in each write.

    `named` events have their type as their name. They tell of their own end or failure.
    """

    def __init__(
        self,
        events: AsyncGenerator[list[Json], None],
        timeout: float,
        on_close: Callable[[], None],
        on_error: Callable[[Scope, ApiError], None],
        named: bool = False,
    ) -> None:
        self._events = events
        self._named = named
        self._timeout = timeout
        self._on_close = on_close
        self._on_error = on_error
        self.background = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error: ApiError | None = ClientGone()
        try:
            with suppress(ClientGone):
                error = await while_connected(receive, self._send_all(send))
        finally:
            self._on_close()
            if error:
                self._on_error(scope, error)

    async def _send_all(self, send: Send) -> ApiError | None:
        async def write(events: list[Json], more: bool) -> None:
            end = "" if more or self._named else "data: [DONE]\n\n"
            body = ("".join(map(self._frame, events)) + end).encode()
            try:
                async with asyncio.timeout(self._timeout):
                    await send({"type": "http.response.body", "body": body, "more_body": more})
            except TimeoutError:
                raise ClientGone from None

        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # Otherwise nginx would hold the tokens back.
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async with aclosing(self._events) as batches:
                async for events in batches:
                    await write(events, more=True)
        except ClientGone:
            raise
        except Exception as failure:  # The status has gone out, so only an event can tell of it.
            error = as_api_error(failure)
            await write([] if self._named else [error.body], more=False)
            return error
        await write([], more=False)
        return None

    def _frame(self, event: Json) -> str:
        name = f"event: {event['type']}\n" if self._named else ""
        return f"{name}data: {to_json(event)}\n\n"


class ApiKeyMiddleware:
    """Plain ASGI: Starlette's own middleware would hide a closed socket from the routes."""

    def __init__(self, app: ASGIApp, key: str, on_error: Callable[[Scope, ApiError], None]) -> None:
        self._app = app
        self._key = key.encode(errors="surrogateescape")
        self._on_error = on_error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and scope["path"] not in OPEN_ROUTES:
            headers = dict(scope["headers"])
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            keys = token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")
            if not any(hmac.compare_digest(key.strip(), self._key) for key in keys):
                message = "Send the API key as `Authorization: Bearer KEY`, or `x-api-key: KEY`."
                error = ApiError(401, message, code="invalid_api_key")
                self._on_error(scope, error)
                app = error_response(error, scope["path"])
        await app(scope, receive, send)
