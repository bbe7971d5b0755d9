"""The base class of request bodies and of the objects in them. pydantic validates their fields."""

import functools
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self, TypeVar

import msgspec
from pydantic import BaseModel, Field, ModelWrapValidatorHandler, ValidationError, ValidationInfo, model_validator

from ....common.errors import RequestError
from .ignored import IgnoredFields, Skipped
from .json_types import Json
from .problems import MISSING, PROBLEM, Problem, first_problem

Unsupported = Mapping[str, tuple[Any, ...]]
Misplaced = Mapping[str, str]
Ignored = Collection[str]
MaxEntries = Mapping[str, int]


def doc(description: str) -> Any:
    """Describes a field in /openapi.json."""
    return Field(description=description)


class Declaration(BaseModel):
    """As in vLLM, null means absent and an unknown field is ignored."""

    # The dialect's fields that would change the answer and that Tokenyard lacks. Each is refused, unless it has one of
    # the listed values, which ask for nothing.
    unsupported: ClassVar[Unsupported] = {}
    # Other dialects' fields that hold a part of the prompt, each with the place that this dialect has for it.
    misplaced: ClassVar[Misplaced] = {}
    # The dialect's fields that change no answer, whatever their values.
    ignored: ClassVar[Ignored] = ()
    # The fields for which null differs from absent. `model_fields_set` tells the two apart.
    keeps_null: ClassVar[Collection[str]] = ()
    # Limits on the lengths of arrays, which are checked before any entry is read.
    max_entries: ClassVar[MaxEntries] = {}

    @model_validator(mode="wrap")
    @classmethod
    def _read(cls, value: Any, validate: ModelWrapValidatorHandler[Self], info: ValidationInfo) -> Self:
        if not isinstance(value, dict):
            return validate(value)
        fields = {name: item for name, item in value.items() if item is not None or name in cls.keeps_null}
        if cls.max_entries:
            cls._check_lengths(fields)
        try:
            declaration = validate(fields)
        except ValidationError as failure:
            problem = first_problem(failure, fields)
            if problem.reason == MISSING:  # The client may have sent an unsupported field in its place.
                cls._check_supported(fields)
            raise problem.as_error() from None
        if not fields.keys() <= (declared := _names_of(cls)):
            cls._check_supported(fields)
            names = [name for name in fields if name not in declared and name not in cls.unsupported]
            assert info.context is not None, "only `read` passes on undeclared fields"
            info.context.append(Skipped(cls, value, names, declared, cls.ignored))
        return declaration

    @classmethod
    def _check_lengths(cls, fields: Json) -> None:
        for name, limit in cls.max_entries.items():
            if isinstance(entries := fields.get(name), list) and len(entries) > limit:
                raise Problem(name, f"it has {len(entries)} entries, and the limit is {limit}").as_error()

    @classmethod
    def _check_supported(cls, fields: Json) -> None:
        for name, place in cls.misplaced.items():
            if fields.get(name):
                raise Problem(name, f"it belongs to another API; here, use {place}").as_error()
        for name, harmless in cls.unsupported.items():
            if name in fields and fields[name] not in harmless:
                or_give = f" or give {msgspec.json.encode(harmless[0]).decode()}" if harmless else ""
                raise Problem(name, f"Tokenyard does not support this; leave it out{or_give}").as_error()


D = TypeVar("D", bound=Declaration)


def read(declaration: type[D], body: Any, ignored: IgnoredFields) -> D:
    """Validate a decoded JSON body, or raise a RequestError that names the field at fault."""
    skipped: list[Skipped] = []
    try:
        return declaration.model_validate(body, context=skipped)
    except ValidationError as failure:
        (error,) = failure.errors(include_url=False)
        if error["type"] != PROBLEM:
            raise RequestError("body", "it must be a JSON object") from None
        raise RequestError(*Problem(**error["ctx"])) from None
    finally:
        ignored.log_new(body, skipped)


@functools.cache
def _names_of(declaration: type[Declaration]) -> frozenset[str]:
    """The names of its fields in JSON."""
    return frozenset(field.alias or name for name, field in declaration.model_fields.items())
