"""HTTP as the routes need it: bounded bodies, event streams, closed sockets, and the API key."""

import asyncio
import hmac
import json
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from minivllm.server.errors import ApiError, ClientGone
from minivllm.server.options import MAX_CONTAINERS, MAX_DEPTH, ServerOptions
from minivllm.utils.units import format_size

T = TypeVar("T")
Json = dict[str, Any]

OPEN_ROUTES = ("/health", "/metrics")

to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def reply(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")


def refusal(error: ApiError) -> Response:
    return reply(error.body, error.status, error.headers)


async def read_object(request: Request, options: ServerOptions) -> Json:
    limit, data = options.max_body_size, bytearray()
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
    request.state.size = len(data)
    return _parse(data)


def _parse(data: bytearray) -> Json:
    too_deep = ApiError(400, f"The JSON is nested more than {MAX_DEPTH} deep.")
    if (brackets := data.count(b"[") + data.count(b"{")) > MAX_CONTAINERS:
        raise ApiError(400, f"The JSON has more than {MAX_CONTAINERS:,} opening brackets.")
    try:
        body = json.loads(data)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise ApiError(400, "The body should be a JSON object.")
    level: list[Any] = [body] if brackets > MAX_DEPTH else []
    for _ in range(MAX_DEPTH):
        members = (one for node in level for one in (node.values() if type(node) is dict else node))
        level = [one for one in members if type(one) in (dict, list)]
    if level:
        raise too_deep
    return body


async def while_connected(receive: Receive, work: Awaitable[T]) -> T:
    """Cancels the work if the client goes. The request's body must have been read."""

    async def gone() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    task, watch = asyncio.ensure_future(work), asyncio.ensure_future(gone())
    try:
        await asyncio.wait((task, watch), return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientGone
        return task.result()
    finally:
        watch.cancel()
        task.cancel()


class EventStream(Response):
    """Server-sent events. A client that reads slowly gets more of them in each write."""

    def __init__(
        self,
        events: AsyncGenerator[list[Json], None],
        patience: float,
        ended: Callable[[ApiError | None], None],
    ) -> None:
        self._events, self._patience, self._ended = events, patience, ended
        self.background = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error: ApiError | None = ClientGone()
        try:
            with suppress(ClientGone, TimeoutError):
                error = await while_connected(receive, self._send_all(send))
        finally:
            self._ended(error)

    async def _send_all(self, send: Send) -> ApiError | None:
        async def write(payloads: list[str], more: bool) -> None:
            body = "".join(f"data: {payload}\n\n" for payload in payloads).encode()
            async with asyncio.timeout(self._patience):
                await send({"type": "http.response.body", "body": body, "more_body": more})

        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
        ]
        headers.append((b"x-accel-buffering", b"no"))  # Or nginx would hold the tokens back.
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async with aclosing(self._events) as batches:
                async for events in batches:
                    await write(list(map(to_json, events)), True)
        except ApiError as error:  # The status has gone out, so only an event can tell of it.
            await write([to_json(error.body), "[DONE]"], False)
            return error
        await write(["[DONE]"], False)
        return None


class KeyGuard:
    """Plain ASGI: Starlette's own middleware would hide a closed socket from the routes."""

    def __init__(self, app: ASGIApp, key: str, refused: Callable[[ApiError], None]) -> None:
        self._app, self._key, self._refused = app, key.encode(errors="surrogateescape"), refused

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and scope["path"] not in OPEN_ROUTES:
            scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
            if not (hmac.compare_digest(token.strip(), self._key) and scheme.lower() == b"bearer"):
                error = ApiError(
                    401, "Send the API key as `Authorization: Bearer KEY`.", None, "invalid_api_key"
                )
                self._refused(error)
                app = refusal(error)
        await app(scope, receive, send)
