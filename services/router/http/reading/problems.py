"""Picks the one of pydantic's errors to tell the client, and says it in JSON's terms."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import ErrorDetails, PydanticCustomError

from ....common.errors import quoted

MISSING = "it is missing"
PROBLEM = "problem"  # The type of our own errors among pydantic's.

# By the first word of pydantic's error type, such as int_parsing or list_type.
_JSON_TYPES = {
    "int": "an integer",
    "float": "a number",
    "bool": "true or false",
    "string": "a string",
    "list": "an array",
    "dict": "a JSON object",
    "model": "a JSON object",
}
_LONGEST_QUOTE = 100


class Problem(NamedTuple):
    """What is wrong in a value. `path` leads from it to the field at fault, as in `content[2].type`."""

    path: str
    reason: str

    def as_error(self) -> PydanticCustomError:
        """A validator raises this, and `first_problem` finds it again in the object that holds the value."""
        return PydanticCustomError(PROBLEM, "{reason}", self._asdict())


def first_problem(failure: ValidationError, fields: Mapping[str, Any]) -> Problem:
    """`failure` comes from validating `fields`. An object nested in them has already made a Problem of its errors."""
    errors = failure.errors(include_url=False)
    # A wrong value is told first, since a wrong `type` explains why other fields are missing.
    field = str(min(errors, key=lambda error: error["type"] == "missing")["loc"][0])
    if field not in fields:
        return Problem(field, MISSING)
    # A union has an error for each member. The one that got furthest is the member that the client meant.
    errors = [error for error in errors if error["loc"][0] == field]
    furthest = max(errors, key=_progress)
    path = field + "".join(f"[{index}]" for index in _indices(furthest))
    if furthest["type"] == PROBLEM:
        inner = Problem(**furthest["ctx"])
        return Problem(f"{path}.{inner.path}" if inner.path else field, inner.reason)
    if furthest["type"].startswith("union_tag"):
        return _tag_problem(path, furthest)

    errors = [error for error in errors if _progress(error) == _progress(furthest)]
    wanted = f"must be {' or '.join(dict.fromkeys(map(_expected, errors)))}{_not_this(furthest['input'])}"
    # `param` names a field or an object. An entry of a plain array or map is named in the reason.
    if furthest["input"] is fields[field] or any(error["type"].startswith("model") for error in errors):
        return Problem(path, f"it {wanted}")
    if path != field:
        return Problem(field, f"{path} {wanted}")
    return Problem(field, f"each {'key' if furthest['loc'][-1] == '[key]' else 'value'} {wanted}")


def _tag_problem(path: str, error: ErrorDetails) -> Problem:
    """For a union of objects that is declared with Field(discriminator=...)."""
    tag = error["ctx"]["discriminator"].strip("'")
    if (given := error["input"].get(tag)) is None:
        return Problem(f"{path}.{tag}", MISSING)
    return Problem(f"{path}.{tag}", f"it must be one of {error['ctx']['expected_tags']}{_not_this(given)}")


def _indices(error: ErrorDetails) -> list[int]:
    """After the field's name, a location has array indices, a map's keys, and the names of a union's members."""
    return [step for step in error["loc"] if isinstance(step, int)]


def _progress(error: ErrorDetails) -> tuple[bool, list[int]]:
    """Our own errors rank highest, since they are raised only once the value's JSON type has matched."""
    return error["type"] == PROBLEM, _indices(error)


def _expected(error: ErrorDetails) -> str:
    if error["type"] == "literal_error":
        return str(error["ctx"]["expected"])
    return _JSON_TYPES.get(error["type"].partition("_")[0], f"valid ({error['msg']})")


def _not_this(value: Any) -> str:
    """Only strings and numbers are quoted. An array or an object may be huge."""
    if isinstance(value, str):
        return f", not {quoted(value[:_LONGEST_QUOTE])}"
    return f", not {quoted(value)}" if type(value) in (int, float) else ""
