"""Errors in OpenAI's shape."""

import logging
from typing import Any

from minivllm.errors import InputError

logger = logging.getLogger(__name__)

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
    def kind(self) -> str:
        default = "server_error" if self.status >= 500 else "invalid_request_error"
        return _TYPES.get(self.status, default)

    @property
    def body(self) -> dict[str, Any]:
        return {
            "error": {
                "message": str(self),
                "type": self.kind,
                "param": self.param,
                "code": self.code,
            }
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
        super().__init__(499, "The client closed the connection.", code="client_gone")


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError):
        return ApiError(400, str(error))
    # The error's own message is neither sent nor logged, since it might quote a prompt.
    logger.debug("A request failed.", exc_info=error)
    name = type(error).__name__
    return ApiError(500, f"The request failed with {name}.", code=name)
