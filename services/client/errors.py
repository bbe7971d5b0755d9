"""The one exception that a call raises."""

import contextlib
from collections.abc import Iterator
from typing import Any

import grpc


class ClientError(Exception):
    """A call failed. `retry_after` is how many seconds to wait before trying again, if that may help."""

    def __init__(self, code: grpc.StatusCode, message: str, retry_after: float | None = None) -> None:
        super().__init__(code, message, retry_after)
        self.code, self.message, self.retry_after = code, message, retry_after

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


def closed() -> ClientError:
    return ClientError(grpc.StatusCode.CANCELLED, "the stream or its client was closed")


@contextlib.contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        trailers: Any = error.trailing_metadata() or ()
        seconds = next((float(value) for key, value in trailers if key == "retry-after" and value.isdecimal()), None)
        raise ClientError(error.code(), error.details() or "", seconds) from None


@contextlib.contextmanager
def blaming(field: str) -> Iterator[None]:
    """A value that does not fit into a request is refused as the server would refuse it."""
    try:
        yield
    except (TypeError, ValueError, AttributeError, KeyError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ClientError(grpc.StatusCode.INVALID_ARGUMENT, f"{field}: {reason}") from None
