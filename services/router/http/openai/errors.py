"""Errors in OpenAI's format, with each field named as the client knows it."""

import re

from pydantic import BaseModel

from ....common.errors import Failure, RequestError
from ..reading.json_types import Json
from ..translation.names import Aliases

ERROR_TYPES = {
    Failure.INVALID: "invalid_request_error",
    Failure.NOT_FOUND: "not_found_error",
    Failure.UNAUTHENTICATED: "authentication_error",
    Failure.OVERLOADED: "rate_limit_error",
    Failure.DEADLINE: "timeout_error",
    Failure.UNAVAILABLE: "service_unavailable_error",
    Failure.INTERNAL: "server_error",
}
# OpenAI nests these fields in an object called `function`.
_IN_A_FUNCTION = re.compile(r"(tools\[\d+]|messages\[\d+]\.tool_calls\[\d+])\.(name|description|parameters|arguments)")


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: int


class ErrorResponse(BaseModel):
    error: Error


def describe_error(error: RequestError, status: int) -> Json:
    described = {
        "message": str(error),
        "type": ERROR_TYPES[error.failure],
        "param": error.field or None,
        "code": status,
    }
    return {"error": described}


def with_client_names(error: RequestError, aliases: Aliases) -> RequestError:
    field = aliases.get(error.field.partition(".")[0], error.field)
    if match := _IN_A_FUNCTION.fullmatch(field):
        field = f"{match[1]}.function.{match[2]}"
    return RequestError(field, error.reason, error.failure, error.retry_after)
