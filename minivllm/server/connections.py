"""What surrounds every request: a timeout on its headers, its id, and its line in the log."""

import asyncio
import logging
import re
import secrets
import time
from typing import Any

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from minivllm.server.errors import ApiError
from minivllm.server.http import OPEN_ROUTES

logger = logging.getLogger(__name__)

_CLIENT_REQUEST_ID = re.compile(r"[!-~]{1,128}")


def protocol_with_header_timeout(seconds: float) -> type[asyncio.Protocol]:
    """uvicorn times out only a silent connection between requests, and any byte resets that."""

    class Protocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
        _header_timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._start_header_timer()

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            if self.cycle and not self.cycle.response_complete:  # The headers are all here.
                self._cancel_header_timer()
            else:
                self._start_header_timer()

        def on_response_complete(self) -> None:
            super().on_response_complete()
            # Part of the next request may have come already. h11 holds its bytes, and httptools
            # has made its scope.
            h11 = getattr(self, "conn", None)
            has_next = h11.trailing_data[0] if h11 else self.scope is not self.cycle.scope
            if has_next and self.cycle.response_complete and not self.transport.is_closing():
                self._start_header_timer()

        def connection_lost(self, error: Exception | None) -> None:
            self._cancel_header_timer()
            super().connection_lost(error)

        def _start_header_timer(self) -> None:
            self._header_timer = self._header_timer or self.loop.call_later(seconds, self._time_out)

        def _time_out(self) -> None:
            message = "Closed a connection from %s, which sent no whole request in %g s."
            logger.warning(message, self.client[0] if self.client else "a client", seconds)
            self.transport.close()

        def _cancel_header_timer(self) -> None:
            if self._header_timer:
                self._header_timer.cancel()
            self._header_timer = None

    return Protocol


class RequestLogMiddleware:
    """Routes leave an `error` or a `usage` in the request's state, and the line includes them."""

    def __init__(self, app: ASGIApp, errors_only: bool) -> None:
        self._app = app
        self._errors_only = errors_only

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = Headers(scope=scope).get("x-request-id", "")
        if not _CLIENT_REQUEST_ID.fullmatch(request_id):
            request_id = secrets.token_hex(16)
        state = scope.setdefault("state", {})
        start = time.perf_counter()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                state["status"] = message["status"]
                MutableHeaders(scope=message)["x-request-id"] = request_id
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            self._log(scope, request_id, time.perf_counter() - start)

    def _log(self, scope: Scope, request_id: str, seconds: float) -> None:
        state = scope["state"]
        error: ApiError | None = state.get("error")
        status = error.status if error else state.get("status", 500)
        path = ascii(scope["path"][:200])[1:-1]
        line = f"{scope['method']} {path} {status} in {seconds:.3f} s, id {request_id}"
        if "usage" in state:
            line += ", {prompt_tokens} tokens in, {completion_tokens} out".format(
                **state["usage"]()
            )
        if error:  # Its message is left out, since that may quote a prompt.
            line += f", {error.code or error.kind}"
            line += f" in {error.param!a}" if error.param else ""
        is_quiet = self._errors_only or scope["path"] in OPEN_ROUTES
        if status >= 400:
            logger.log(logging.ERROR if status >= 500 else logging.WARNING, "%s", line)
        else:
            logger.log(logging.DEBUG if is_quiet else logging.INFO, "%s", line)
