"""JSON that arrives as text, from a request or from a model."""

import json
import re
from typing import Any, NoReturn

from ...common.errors import RequestError, brief

_MAX_DEPTH = 100  # Well within what llguidance reads, and what Python does from any depth of its stack.
_STRING = re.compile(r'"(?:[^"\\]+|\\.)*+"?', re.DOTALL)
_CONTROL_OR_BACKSLASH = re.compile(r"\\\\|\\?[\x00-\x1f]")


def dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def load(text: str) -> Any:
    """Raises ValueError, also for what Python reads and nothing else takes: NaN, and half a surrogate pair."""
    try:
        value = json.loads(text)
        dump(value).encode()
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return value


def load_object(field: str, text: str) -> dict[str, Any]:
    """An empty text counts as an empty object."""
    try:
        value = load(text.strip() or "{}")
    except ValueError as error:
        raise RequestError(field, f"it is not valid JSON: {brief(error)}") from None
    if not isinstance(value, dict):
        raise RequestError(field, "it must be a JSON object")
    level: list[Any] = [value]
    for _ in range(_MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [each for values in inner for each in values if isinstance(each, dict | list)]):
            return value
    raise RequestError(field, f"it is nested too deeply: the limit is {_MAX_DEPTH} levels")


def escape_controls(text: str) -> str:
    """JSON, with the raw tabs, newlines and other control characters in its strings escaped."""
    return _STRING.sub(lambda string: escape_controls_in_string(string[0]), text)


def escape_controls_in_string(part: str) -> str:
    """`part` must not end inside an escape. A backslash before a raw newline, as in a shell script, is kept."""
    return _CONTROL_OR_BACKSLASH.sub(lambda found: found[0] if found[0] == r"\\" else dump(found[0])[1:-1], part)


def kind_of(text: str) -> str | None:
    """Its type as a schema names it, with "number" for integers too. None if it is not JSON."""
    try:
        value = json.loads(text, parse_int=float, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return None
    return kind_of_value(value)


def kind_of_value(value: Any) -> str:
    kinds = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}
    return kinds.get(type(value), "null")


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)
