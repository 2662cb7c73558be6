"""Errors in OpenAI's shape, or in Anthropic's."""

import logging
from typing import Any

from minivllm.errors import InputError

logger = logging.getLogger(__name__)

RETRY_SECONDS = 1
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large"}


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
    def anthropic_body(self) -> dict[str, Any]:
        default = "api_error" if self.status >= 500 else "invalid_request_error"
        kind = _ANTHROPIC_TYPES.get(self.status, default)
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def body_for(self, path: str) -> dict[str, Any]:
        return self.anthropic_body if path.startswith("/v1/messages") else self.body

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
