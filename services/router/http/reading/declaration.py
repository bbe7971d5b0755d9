"""Reads a JSON value into its declaration. As in vLLM, null means absent, and an unknown field is ignored."""

import functools
import types
import typing
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

import msgspec

from ....common.errors import RequestError, brief, quoted
from ....common.requests.limits import check_count
from .ignored import IgnoredFields

Json = dict[str, Any]


class Declaration(msgspec.Struct, kw_only=True):
    # Fields of OpenAI's or vLLM's that would change the answer and that we lack, each with the values at which it asks
    # for nothing.
    lacking: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    # Those that change no answer, whatever their values.
    ignored: ClassVar[Collection[str]] = ()
    # The few for which null is a value.
    null_means: ClassVar[Mapping[str, Any]] = {}
    # The most entries of some lists, checked before any of them is read.
    most: ClassVar[Mapping[str, int]] = {}


D = TypeVar("D", bound=Declaration)


class _Field(NamedTuple):
    kind: Any
    required: bool
    as_object: type[Declaration] | None  # What declares the value, if that is an object.
    as_entries: type[Declaration] | None  # And its entries, if it is a list.
    takes_texts: bool  # Among those entries.
    words: tuple[str, ...]  # If it is a string, and only some will do.


def read(declaration: type[D], value: Any, ignored: IgnoredFields, path: str = "") -> D:
    if not isinstance(value, dict):
        raise RequestError(path or "body", "it must be a JSON object")
    fields, prefix, values = _fields(declaration), f"{path}." if path else "", {}
    for key, item in value.items():
        if item is None and (item := declaration.null_means.get(key)) is None:
            continue
        if key in fields:
            if key in declaration.most and isinstance(item, list):
                check_count(prefix + key, item, declaration.most[key])
            values[key] = _read_field(fields[key], item, ignored, prefix + key)
        elif key not in declaration.lacking:
            ignored.note(declaration, prefix, key, None if key in declaration.ignored else fields)
        elif item not in (harmless := declaration.lacking[key]):
            other = "".join(f" or give {msgspec.json.encode(each).decode()}" for each in harmless[:1])
            raise RequestError(prefix + key, f"Tokenyard does not support this; leave it out{other}")
    try:
        return declaration(**values)
    except TypeError:
        missing = next(name for name, field in fields.items() if field.required and name not in values)
        raise RequestError(prefix + missing, "it is missing") from None


def _read_field(field: _Field, value: Any, ignored: IgnoredFields, path: str) -> Any:
    if field.as_object and isinstance(value, dict):
        return read(field.as_object, value, ignored, path)
    if field.as_entries and isinstance(value, list):
        return [
            entry
            if field.takes_texts and isinstance(entry, str)
            else read(field.as_entries, entry, ignored, f"{path}[{index}]")
            for index, entry in enumerate(value)
        ]
    if field.words and isinstance(value, str) and value not in field.words:
        raise RequestError(path, f"Tokenyard supports {', '.join(field.words)}, and not {quoted(value)}")
    try:
        # Like vLLM, this takes 8.0 and "8" for 8, and "true" for true.
        return msgspec.convert(value, field.kind, strict=False)
    except (msgspec.ValidationError, OverflowError) as error:
        reason = brief(error).replace("Expected", "expected").replace(" | null`", "`").replace("`$", f"`{path}")
        raise RequestError(path, reason) from None


@functools.cache
def _fields(declaration: type[Declaration]) -> dict[str, _Field]:
    fields = {}
    for field in msgspec.structs.fields(declaration):
        kinds = list(_alternatives(field.type))
        entries = [
            entry
            for kind in kinds
            if typing.get_origin(kind) is list
            for entry in _alternatives(typing.get_args(kind)[0])
        ]
        words = tuple(word for kind in kinds if typing.get_origin(kind) is Literal for word in typing.get_args(kind))
        fields[field.name] = _Field(
            field.type, field.required, _declared(kinds), _declared(entries), str in entries, words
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
