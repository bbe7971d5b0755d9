"""The two kinds of failure: one that ends a service, and one that ends a single request."""

import contextlib
import enum
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import ParamSpec, TypeVar

from ..protocol import common_pb2, report_pb2

P = ParamSpec("P")
T = TypeVar("T")

_MOST_DETAILS = 10
_MOST_IN_FULL, _MOST_NAMED = 3, 4  # Of several problems. A screen has 25 lines, and some are printed before these.


class DiagnosisKind(enum.Enum):
    """For the few failures that a supervisor treats specially. report.proto describes each."""

    OTHER = report_pb2.Diagnosis.KIND_UNSPECIFIED
    NO_MODEL = report_pb2.Diagnosis.KIND_NO_MODEL


class Diagnosis(Exception):
    """Why a service cannot go on, in words for the person who started it."""

    def __init__(
        self,
        error: str,
        *,
        where: str,
        because: str,
        fix: str,
        details: Sequence[str] = (),
        log: str = "",
        kind: DiagnosisKind = DiagnosisKind.OTHER,
    ) -> None:
        """`details` are lines of evidence, the most telling first. `log` is a file that has the rest."""
        super().__init__(error)
        self.message = report_pb2.Diagnosis(details=map(encodable, details), kind=kind.value)
        for name, text in {"error": error, "where": where, "because": because, "fix": fix, "log": log}.items():
            setattr(self.message, name, encodable(text))

    @property
    def kind(self) -> DiagnosisKind:
        return DiagnosisKind(self.message.kind)

    @classmethod
    def from_proto(cls, message: report_pb2.Diagnosis) -> "Diagnosis":
        diagnosis = cls(message.error, where=message.where, because=message.because, fix=message.fix)
        diagnosis.message.CopyFrom(message)
        return diagnosis

    def __str__(self) -> str:
        problems = [self.message, *self.message.more]
        lines = [line for each in problems[:_MOST_IN_FULL] for line in describe_problem(each)]
        lines += [f"also: {printable(each.error)}" for each in problems[_MOST_IN_FULL:][:_MOST_NAMED]]
        if len(problems) > _MOST_IN_FULL:
            lines.append(f"There are {len(problems)} problems. `tokenyard check`, with these flags, explains each.")
        return "\n".join(lines)


class Problems:
    """Gathers diagnoses, so that one does not hide the next. A warning does not stop a start."""

    def __init__(self) -> None:
        self.errors: list[report_pb2.Diagnosis] = []
        self.warnings: list[report_pb2.Diagnosis] = []

    def add(self, diagnosis: Diagnosis) -> None:
        first = Diagnosis.from_proto(diagnosis.message).message
        first.ClearField("more")
        for each in (first, *diagnosis.message.more):
            if each not in self.errors:  # Two checks may trip over one file.
                self.errors.append(each)

    def warn(self, diagnosis: Diagnosis) -> None:
        self.warnings.append(diagnosis.message)

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except Diagnosis as diagnosis:
            self.add(diagnosis)

    def attempt(self, function: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T | None:
        with self.noting():
            return function(*arguments, **options)
        return None

    def raise_any(self) -> None:
        if self.errors:
            diagnosis = Diagnosis.from_proto(self.errors[0])
            diagnosis.message.more.extend(self.errors[1:])
            raise diagnosis


def describe_problem(problem: report_pb2.Diagnosis, kind: str = "error") -> list[str]:
    lines = [f"{kind}: {problem.error}", f"  where: {problem.where}", f"  because: {problem.because}"]
    lines += [f"    {line}" for line in problem.details[:_MOST_DETAILS]]
    lines += [f"  log: {problem.log}"] * bool(problem.log)
    return [printable(line) for line in (*lines, f"  fix: {problem.fix}")]


def as_notice(warning: report_pb2.Diagnosis) -> str:
    return f"Warning: {warning.error}, because {warning.because}. To fix that, {warning.fix}."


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
    """Why a request was refused. The HTTP and gRPC APIs each have a status for each kind."""

    INVALID = common_pb2.Refusal.KIND_INVALID
    NOT_FOUND = common_pb2.Refusal.KIND_NOT_FOUND
    UNAUTHENTICATED = common_pb2.Refusal.KIND_UNAUTHENTICATED
    OVERLOADED = common_pb2.Refusal.KIND_OVERLOADED
    DEADLINE = common_pb2.Refusal.KIND_DEADLINE
    UNAVAILABLE = common_pb2.Refusal.KIND_UNAVAILABLE
    INTERNAL = common_pb2.Refusal.KIND_INTERNAL


class RequestError(Exception):
    """Ends one request, and disturbs no other."""

    def __init__(
        self,
        field: str,
        reason: str,
        failure: Failure = Failure.INVALID,
        retry_after: int = 0,
        overflow: common_pb2.Overflow | None = None,
    ) -> None:
        """`retry_after` is in seconds, where sending the request again may help. `overflow` marks a prompt too long."""
        super().__init__(f"{field}: {reason}" if field else reason)
        self.field, self.reason, self.failure, self.retry_after = field, reason, failure, retry_after
        self.overflow = overflow

    @classmethod
    def from_proto(cls, refusal: common_pb2.Refusal) -> "RequestError":
        if refusal.kind == common_pb2.Refusal.KIND_UNSPECIFIED:  # From a service of an earlier release.
            return cls(refusal.field, refusal.reason, Failure.INVALID if refusal.field else Failure.INTERNAL)
        overflow = refusal.overflow if refusal.HasField("overflow") else None
        return cls(refusal.field, refusal.reason, Failure(refusal.kind), overflow=overflow)

    def to_proto(self) -> common_pb2.Refusal:
        return common_pb2.Refusal(field=self.field, reason=self.reason, kind=self.failure.value, overflow=self.overflow)


def too_long(field: str, reason: str, prompt_tokens: int, limit: int) -> RequestError:
    """Agents shorten their history on this error, so each dialect words it as its own clients expect."""
    return RequestError(field, reason, overflow=common_pb2.Overflow(prompt_tokens=prompt_tokens, limit=limit))


def unavailable(reason: str) -> RequestError:
    return RequestError("", reason, Failure.UNAVAILABLE, retry_after=1)


def internal(reason: str) -> RequestError:
    """The request was valid, and the service failed it."""
    return RequestError("", reason, Failure.INTERNAL)
