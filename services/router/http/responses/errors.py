"""Errors in OpenAI's format. Here `code` is a word, by which Codex decides whether to retry or to compact."""

from pydantic import BaseModel

from ....common.errors import Failure, RequestError, quoted
from ..openai.errors import ERROR_TYPES
from ..reading.json_types import Json

_OVERFLOW = "context_length_exceeded"
_CODES = {
    Failure.INVALID: "invalid_prompt",
    Failure.UNAUTHENTICATED: "invalid_api_key",
    Failure.OVERLOADED: "rate_limit_exceeded",
}
_CODES_OF_MISSING = {"model": "model_not_found", "previous_response_id": "previous_response_not_found"}


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorResponse(BaseModel):
    error: Error


def describe_error(error: RequestError) -> Json:
    """Both an error's body and a failed response have this as their `error`."""
    if error.failure is Failure.NOT_FOUND:
        code = _CODES_OF_MISSING.get(error.field, "not_found")
    else:
        code = _OVERFLOW if error.overflow else _CODES.get(error.failure, "server_error")
    return {"message": str(error), "type": ERROR_TYPES[error.failure], "param": error.field or None, "code": code}


def not_stored(field: str, id: str) -> RequestError:
    """It does not tell whether another API key has that id."""
    reason = (
        f"{quoted(id)} is not stored here. A router keeps only the most recent responses that it made itself with "
        "store set to true, under the API key that asked for them, and until it restarts. To go on, send the whole "
        "conversation as input"
    )
    return RequestError(field, reason, Failure.NOT_FOUND)
