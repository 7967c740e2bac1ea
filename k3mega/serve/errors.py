"""Refusals, in OpenAI's shape."""

from typing import Any

from pydantic import ValidationError

from k3mega.base.errors import UserError
from k3mega.engine.replies import NotFiniteError

_KINDS = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _KINDS.get(status, "invalid_request_error")
        self.body: dict[str, Any] = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        param = str(first["loc"][0])[:80] if first["loc"] else None
        problem = "This server does not support it" if first["type"] == "extra_forbidden" else first["msg"]
        return ApiError(400, f"{param or 'The body'}: {problem}.", param)
    if isinstance(error, UserError):
        return ApiError(500 if isinstance(error, NotFiniteError) else 400, str(error))
    return ApiError(getattr(error, "status_code", 500), getattr(error, "detail", "The server failed. See its log."))
