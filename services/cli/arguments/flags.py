"""Converts between settings classes and command-line flags."""

import argparse
import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ...common.errors import Diagnosis, quoted
from ...common.settings.fields import Flag

T = TypeVar("T")


def declared(settings: Any) -> Iterator[tuple[str, dataclasses.Field[Any], Flag]]:
    """Each setting of a class or an instance, with its flag's name."""
    for field in dataclasses.fields(settings):
        yield "--" + field.name.replace("_", "-"), field, field.metadata["flag"]


def describe(field: dataclasses.Field[Any], flag: Flag) -> str:
    if field.default is None or field.default == () or field.default is False:
        return flag.help
    return f"{flag.help} Default: {'on' if field.default is True else field.default}."


def add_flags(parser: argparse.ArgumentParser, *settings: type) -> None:
    """A setting that two of the classes inherit is one flag, which both read."""
    for name, field, flag in {each[1]: each for kind in settings for each in declared(kind)}.values():
        options: dict[str, Any] = {"default": None, "help": describe(field, flag).replace("%", "%%")}
        if isinstance(field.default, bool):
            options["action"] = argparse.BooleanOptionalAction
        else:
            choices = "|".join(flag.choices)
            options["metavar"] = choices if 0 < len(choices) < 80 else field.name.rpartition("_")[2].upper()
            if len(choices) >= 80:
                options["help"] += f" The choices are {', '.join(flag.choices)}."
        if isinstance(field.default, tuple):
            options |= {"action": "extend", "nargs": "+"}
        parser.add_argument(*filter(None, (flag.short, name)), **options)


def read(parsed: argparse.Namespace, settings: type[T], complain: Callable[[str], None]) -> T:
    given: dict[str, Any] = {}
    for name, field, flag in declared(settings):
        several = isinstance(field.default, tuple)
        if (typed := getattr(parsed, field.name)) is None and flag.secret_variable:
            secrets = _secrets_in(flag)
            given[field.name] = tuple(secrets) if several else next(iter(secrets), None)
        elif isinstance(typed, bool):
            given[field.name] = typed
        elif typed is not None:
            try:
                given[field.name] = tuple(_value(flag, each) for each in typed) if several else _value(flag, typed)
            except ValueError as error:
                complain(f"{name}: {error}")
    return settings(**given)


def to_arguments(settings: Any) -> list[str]:
    """The flags that give another process these settings. Anyone can read them, so secrets are left out."""
    arguments = []
    for name, field, flag in declared(settings):
        if (value := getattr(settings, field.name)) == field.default or flag.secret_variable:
            continue
        if isinstance(value, bool):
            arguments.append(name if value else f"--no-{name[2:]}")
        else:
            arguments += [f"{name}={each}" for each in (value if isinstance(value, tuple) else [value])]
    return arguments


def export_secrets(settings: Any) -> None:
    """Put the secrets in the environment, where child processes will find them."""
    os.environ.update(secret_variables(settings))


def secret_variables(settings: Any) -> dict[str, str]:
    return {
        flag.secret_variable: secrets if isinstance(secrets, str) else "\n".join(secrets)
        for _, field, flag in declared(settings)
        if flag.secret_variable and (secrets := getattr(settings, field.name))
    }


def _secrets_in(flag: Flag) -> list[str]:
    """The variable holds one secret per line. This also drops the newline of a secret that came from a file."""
    try:
        return [flag.parse(line) for line in os.environ.get(flag.secret_variable, "").splitlines() if line]
    except ValueError as error:
        name = flag.secret_variable
        raise Diagnosis(
            f"cannot use {name}", where="reading the environment", because=str(error), fix="correct it"
        ) from None


def _value(flag: Flag, text: str) -> Any:
    try:
        text = flag.aliases.get(text, text)
        if flag.choices and text not in flag.choices:
            raise ValueError(f"it must be one of {', '.join(flag.choices)}")
        if not text:
            raise ValueError("it is empty")
        return flag.parse(text)
    except ValueError as error:
        raise ValueError(f"cannot use {'it' if flag.secret_variable else quoted(text)}: {error}") from None
