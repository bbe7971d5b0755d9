"""The names and signatures of the Python client."""

import inspect
import typing

import grpc

import tokenyard
from tests.release.snapshots import NEEDS

_PROTOCOLS = {f"__{prefix}{name}__" for prefix in ("", "a") for name in ("enter", "exit", "iter", "next")}


def signatures():
    clients = (tokenyard.Client, tokenyard.AsyncClient)
    # A stream's class has no public name, so it goes by the call that gives it.
    streams = {f"{each.__name__}.stream()": typing.get_type_hints(each.stream)["return"] for each in clients}
    surface = {"tokenyard": {*tokenyard.__all__}}
    for name, kind in ({name: getattr(tokenyard, name) for name in tokenyard.__all__} | streams).items():
        if name not in streams:
            surface[name] = set(_describe(kind.__init__))
        for method, function in inspect.getmembers(kind, inspect.isfunction):
            if method in _PROTOCOLS or not method.startswith("_"):
                surface[f"{name}.{method}"] = set(_describe(function))
    with tokenyard.Client("127.0.0.1:1") as client:  # It connects only when it is called.
        for each in (client, tokenyard.ClientError(grpc.StatusCode.UNKNOWN, "")):
            surface[type(each).__name__] |= {f".{name}" for name in vars(each) if not name.startswith("_")}
    return surface


def _describe(function):
    yield "awaited" if inspect.iscoroutinefunction(function) else "called"
    _, *parameters = inspect.signature(function).parameters.values()
    for position, each in enumerate(parameters, 1):
        if each.kind is each.VAR_KEYWORD:
            for options in typing.get_args(typing.get_type_hints(function).get(each.name)):
                yield from (NEEDS + name for name in options.__required_keys__)
                yield from options.__annotations__
        elif each.kind is not each.VAR_POSITIONAL:
            yield NEEDS + each.name if each.default is each.empty else f"{each.name}={each.default!r}"
            if each.kind is not each.KEYWORD_ONLY:
                yield f"{position}:{each.name}"
            if each.kind is not each.POSITIONAL_ONLY:
                yield each.name
