"""The types that request fields are declared with.

As in vLLM, 8.0 and "8" are read as 8, and "true" as true. pydantic would go further, and read true as 1 and "yes" as
true. Those are more likely a client's mistakes, so they are refused.
"""

from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field
from pydantic_core import PydanticKnownError

from .problems import Problem

T = TypeVar("T")
K = TypeVar("K")


def _integer(value: Any) -> Any:
    if isinstance(value, bool):
        raise PydanticKnownError("int_type")
    return value


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise PydanticKnownError("float_type")
    return value


def _boolean(value: Any) -> Any:
    if isinstance(value, str) and value.lower() not in ("true", "false", "1", "0"):
        raise PydanticKnownError("bool_parsing")
    return value


def _token_ids(value: Any) -> Any:
    if isinstance(value, list) and bool in set(map(type, value)):
        raise Problem("", "it must not hold true or false").as_error()
    return value


Json = dict[str, Any]
Integer = Annotated[int, BeforeValidator(_integer)]
Number = Annotated[float, BeforeValidator(_number)]
Boolean = Annotated[bool, BeforeValidator(_boolean)]

# Use these in place of list and dict. Without fail_fast, pydantic would build an error for each of two million bad
# entries, and hold the GIL all the while.
Array = Annotated[list[T], Field(fail_fast=True)]
Map = Annotated[dict[K, T], Field(fail_fast=True)]
# It is Array[Integer] without a Python call for each entry.
TokenIds = Annotated[list[int], Field(fail_fast=True), BeforeValidator(_token_ids)]
