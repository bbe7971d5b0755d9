"""The two kinds of failure: one that ends a service, and one that ends a single request."""

import enum
import textwrap

from ..protocol import common_pb2, report_pb2


class Diagnosis(Exception):
    """Why a service cannot go on, in words for the person who started it."""

    def __init__(self, error: str, *, where: str, because: str, fix: str) -> None:
        super().__init__(error)
        parts = {"error": error, "where": where, "because": because, "fix": fix}
        self.message = report_pb2.Diagnosis(**{name: encodable(text) for name, text in parts.items()})

    @classmethod
    def from_proto(cls, message: report_pb2.Diagnosis) -> "Diagnosis":
        return cls(message.error, where=message.where, because=message.because, fix=message.fix)

    def __str__(self) -> str:
        m = self.message
        lines = [f"error: {m.error}", f"  where: {m.where}", f"  because: {m.because}", f"  fix: {m.fix}"]
        return "\n".join(printable(line) for line in lines)


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file cannot steer the terminal or forge a line."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def encodable(text: str) -> str:
    """A path or an argument may hold bytes that are not UTF-8, which protobuf refuses. Escape them."""
    return text.encode(errors="backslashreplace").decode()


def brief(error: BaseException) -> str:
    """Another library's exception, in one line."""
    return textwrap.shorten(str(error), 300, placeholder=" ...") or type(error).__name__


def quoted(value: object) -> str:
    """A user's value, short enough for an error message."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


class Failure(enum.Enum):
    """Each front door has its own status for each of these."""

    INVALID = enum.auto()
    NOT_FOUND = enum.auto()
    UNAUTHENTICATED = enum.auto()
    OVERLOADED = enum.auto()
    DEADLINE = enum.auto()
    UNAVAILABLE = enum.auto()
    INTERNAL = enum.auto()


class RequestError(Exception):
    """Ends one request, and disturbs no other."""

    def __init__(self, field: str, reason: str, failure: Failure = Failure.INVALID, retry_after: int = 0) -> None:
        """`retry_after` is in seconds, where sending the request again may help."""
        super().__init__(f"{field}: {reason}" if field else reason)
        self.field, self.reason, self.failure, self.retry_after = field, reason, failure, retry_after

    @classmethod
    def from_proto(cls, refusal: common_pb2.Refusal) -> "RequestError":
        return cls(refusal.field, refusal.reason, Failure.INVALID if refusal.field else Failure.INTERNAL)

    def to_proto(self) -> common_pb2.Refusal:
        return common_pb2.Refusal(field=self.field, reason=self.reason)


def unavailable(reason: str) -> RequestError:
    return RequestError("", reason, Failure.UNAVAILABLE, retry_after=1)
