"""Errors in Anthropic's format."""

from typing import Literal

from pydantic import BaseModel

from ....common.errors import RequestError
from ..reading.json_types import Json

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class Error(BaseModel):
    type: str
    message: str


class ErrorResponse(BaseModel):
    type: Literal["error"]
    error: Error


def describe_error(error: RequestError, status: int) -> Json:
    message = str(error)
    if overflow := error.overflow:
        # Clients compact on these words, and drop as many tokens as the numbers differ by. An answer needs one token.
        needed = max(overflow.prompt_tokens, overflow.limit + 1)
        message = f"prompt is too long: {needed} tokens > {overflow.limit} maximum"
    described: Json = {"type": _TYPES.get(status, "invalid_request_error"), "message": message}
    if error.field == "thread":  # The SDK's tool runner asks for one. On this code, it sends the whole history instead.
        described["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": described}
