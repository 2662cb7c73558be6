"""The client's connections, and the faults of its own that a server must not be blamed for."""

import errno
import resource
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import aiohttp
import psutil

SPARE_FILES = 64  # For all else that we, and a server that we started, may open.
# Out of files, of ports or of buffers.
CLIENT_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS)
_MACOS_OPEN_MAX = 10240  # macOS reports no hard limit, and refuses that as a soft one.


def raise_open_file_limit() -> None:
    """Each request in flight holds a socket. A server that we start inherits the limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, _MACOS_OPEN_MAX) if hard == resource.RLIM_INFINITY else hard
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def open_session(headers: dict[str, str], timeout: float, **options: Any) -> aiohttp.ClientSession:
    """`timeout` limits each wait for the next byte, not the whole request."""
    return aiohttp.ClientSession(
        headers=headers,
        timeout=aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout),
        read_bufsize=1 << 20,
        **options,
    )


@dataclass
class _Attempt:
    on_dequeued: Callable[[], None]
    is_reused: bool = False
    was_queued: bool = False


class Connections:
    """A pool that keeps within the limit on open files. Requests past it wait their turn."""

    def __init__(self, headers: dict[str, str], timeout: float) -> None:
        self.num_queued = 0
        self.num_resent = 0
        soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        limit = max(1, soft - psutil.Process().num_fds() - SPARE_FILES)
        trace = aiohttp.TraceConfig()
        trace.on_connection_reuseconn.append(self._on_reuse)
        trace.on_connection_queued_end.append(self._on_dequeued)
        pool = aiohttp.TCPConnector(limit=limit)
        self._kept_alive = open_session(headers, timeout, connector=pool, trace_configs=[trace])
        single_use = aiohttp.TCPConnector(limit=limit, force_close=True)
        self._fresh = open_session(headers, timeout, connector=single_use)

    async def post(
        self, url: str, body: bytes, on_dequeued: Callable[[], None]
    ) -> aiohttp.ClientResponse:
        attempt = _Attempt(on_dequeued)
        options: dict[str, Any] = {"data": body, "allow_redirects": False}
        try:
            return await self._kept_alive.post(url, trace_request_ctx=attempt, **options)
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionResetError):
            if not attempt.is_reused:
                raise
        # A server may close an idle connection just as we reuse it, which is no fault of its.
        self.num_resent += 1
        return await self._fresh.post(url, **options)

    async def _on_reuse(self, session: object, context: Any, params: object) -> None:
        context.trace_request_ctx.is_reused = True

    async def _on_dequeued(self, session: object, context: Any, params: object) -> None:
        attempt = context.trace_request_ctx
        self.num_queued += not attempt.was_queued
        attempt.was_queued = True
        attempt.on_dequeued()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._kept_alive.close()
        await self._fresh.close()
