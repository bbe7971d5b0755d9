"""Reads a JSON value into its declaration. Null means absent, and no field is accepted only to be ignored."""

import difflib
import functools
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

import msgspec

from ...common.errors import RequestError, brief, quoted
from ...common.request_limits import check_count


class Declaration(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    # Fields of OpenAI's or vLLM's that we lack, each with the values at which it asks for nothing.
    lacking: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    # The most entries of some lists, checked before any of them is read.
    most: ClassVar[Mapping[str, int]] = {}


D = TypeVar("D", bound=Declaration)


class _Field(NamedTuple):
    kind: Any
    required: bool
    as_object: type[Declaration] | None  # What declares the value, if that is an object.
    as_entries: type[Declaration] | None  # And its entries, if it is a list.
    words: tuple[str, ...]  # If it is a string, and only some will do.
    is_integer: bool


def read(declaration: type[D], value: Any, path: str = "") -> D:
    if not isinstance(value, dict):
        raise RequestError(path or "body", "it must be a JSON object")
    fields, prefix, values = _fields(declaration), f"{path}." if path else "", {}
    for key, item in value.items():
        if item is None:
            continue
        if key in fields:
            if key in declaration.most and isinstance(item, list):
                check_count(prefix + key, item, declaration.most[key])
            values[key] = _read_field(fields[key], item, prefix + key)
        elif key not in declaration.lacking:
            close = "".join(f"; did you mean {each}?" for each in difflib.get_close_matches(key[:80], fields, 1))
            raise RequestError(prefix + key[:80], f"unknown field{close}")
        elif item not in (harmless := declaration.lacking[key]):
            other = "".join(f" or give {msgspec.json.encode(each).decode()}" for each in harmless[:1])
            raise RequestError(prefix + key, f"Tokenyard does not support this; leave it out{other}")
    try:
        return declaration(**values)
    except TypeError:
        missing = next(name for name, field in fields.items() if field.required and name not in values)
        raise RequestError(prefix + missing, "it is missing") from None


def _read_field(field: _Field, value: Any, path: str) -> Any:
    if field.as_object and isinstance(value, dict):
        return read(field.as_object, value, path)
    if field.as_entries and isinstance(value, list):
        return [read(field.as_entries, entry, f"{path}[{index}]") for index, entry in enumerate(value)]
    if field.words and isinstance(value, str) and value not in field.words:
        raise RequestError(path, f"Tokenyard supports {', '.join(field.words)}, and not {quoted(value)}")
    if field.is_integer and isinstance(value, float) and value.is_integer():  # To JSON Schema and to vLLM, 8.0 is one.
        return int(value)
    try:
        return msgspec.convert(value, field.kind, str_keys=True)
    except (msgspec.ValidationError, OverflowError) as error:
        reason = brief(error).replace("Expected", "expected").replace(" | null`", "`").replace("`$", f"`{path}")
        raise RequestError(path, reason) from None


@functools.cache
def _fields(declaration: type[Declaration]) -> dict[str, _Field]:
    fields = {}
    for field in msgspec.structs.fields(declaration):
        kinds = list(_alternatives(field.type))
        entries = [typing.get_args(kind)[0] for kind in kinds if typing.get_origin(kind) is list]
        words = tuple(word for kind in kinds if typing.get_origin(kind) is Literal for word in typing.get_args(kind))
        fields[field.name] = _Field(
            field.type, field.required, _declared(kinds), _declared(entries), words, int in kinds
        )
    return fields


def _alternatives(kind: Any) -> Iterator[Any]:
    origin = typing.get_origin(kind)
    if origin is Annotated:
        yield from _alternatives(typing.get_args(kind)[0])
    elif origin in (typing.Union, types.UnionType):
        for each in typing.get_args(kind):
            yield from _alternatives(each)
    else:
        yield kind


def _declared(kinds: list[Any]) -> type[Declaration] | None:
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Declaration)), None)
