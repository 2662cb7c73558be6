"""Errors in OpenAI's shape."""

from typing import Any

RETRY_SECONDS = 1
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @property
    def body(self) -> dict[str, Any]:
        default = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, default)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    @property
    def headers(self) -> dict[str, str]:
        return {
            401: {"WWW-Authenticate": "Bearer"},
            408: {"Connection": "close"},
            429: {"Retry-After": str(RETRY_SECONDS)},
        }.get(self.status, {})


class ClientGone(ApiError):
    def __init__(self) -> None:
        super().__init__(499, "The client closed the connection.")
