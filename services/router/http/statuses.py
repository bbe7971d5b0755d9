"""The HTTP status and headers for each kind of failure, which are the same in every dialect."""

from ...common.errors import Failure, RequestError
from .reading.body import TooLarge

_STATUSES = {
    Failure.INVALID: 400,
    Failure.UNAUTHENTICATED: 401,
    Failure.NOT_FOUND: 404,
    Failure.OVERLOADED: 429,
    Failure.INTERNAL: 500,
    Failure.UNAVAILABLE: 503,
    Failure.DEADLINE: 504,
}
_HEADERS = {
    Failure.UNAUTHENTICATED: {"WWW-Authenticate": "Bearer"},
    # Without this header, SDKs send such a request again, to crash more workers or to miss its deadline by more.
    Failure.INTERNAL: {"X-Should-Retry": "false"},
    Failure.DEADLINE: {"X-Should-Retry": "false"},
}


def status_of(error: RequestError) -> int:
    return 413 if isinstance(error, TooLarge) else _STATUSES[error.failure]


def headers_of(error: RequestError) -> dict[str, str]:
    return _HEADERS.get(error.failure, {"Retry-After": str(error.retry_after)} if error.retry_after else {})
