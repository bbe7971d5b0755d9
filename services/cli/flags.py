"""Between settings classes and command lines."""

import argparse
import dataclasses
import difflib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

from ..common.errors import Diagnosis, encodable, quoted
from ..common.settings import Flag

T = TypeVar("T")


class Parser(argparse.ArgumentParser):
    """Its errors are diagnoses. It takes no abbreviations, which a new flag could make ambiguous."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        fix = f"see {self.prog} --help"
        if unknown := re.match(r"unrecognized arguments:.*? (--[\w-]+)", message):
            close = difflib.get_close_matches(unknown[1], self._option_string_actions, 1, 0.8)
            fix = f"did you mean {close[0]}? If not, {fix}" if close else fix
        raise Diagnosis("the command line is not valid", where="reading the command line", because=message, fix=fix)


def declared(settings: Any) -> Iterator[tuple[str, dataclasses.Field[Any], Flag]]:
    """Each setting of a class or an instance, with its flag's name."""
    for field in dataclasses.fields(settings):
        yield "--" + field.name.replace("_", "-"), field, field.metadata["flag"]


def describe(field: dataclasses.Field[Any], flag: Flag) -> str:
    if field.default is None or field.default == () or field.default is False:
        return flag.help
    return f"{flag.help} Default: {'on' if field.default is True else field.default}."


def add_flags(parser: argparse.ArgumentParser, settings: type) -> None:
    for name, field, flag in declared(settings):
        options: dict[str, Any] = {"default": None, "help": describe(field, flag).replace("%", "%%")}
        if isinstance(field.default, bool):
            options["action"] = argparse.BooleanOptionalAction
        else:
            options["type"] = _reader(flag)
            options["metavar"] = "|".join(flag.choices) or field.name.rpartition("_")[2].upper()
        if isinstance(field.default, tuple):
            options |= {"action": "extend", "nargs": "+"}
        parser.add_argument(*filter(None, (flag.short, name)), **options)


def normalize(arguments: Sequence[str]) -> list[str]:
    """Let `_` stand for `-` in a flag's name, as vLLM does."""
    return [re.sub(r"^--[\w-]+(?==|$)", lambda name: name[0].replace("_", "-"), argument) for argument in arguments]


def read(parsed: argparse.Namespace, settings: type[T]) -> T:
    given = {field.name: getattr(parsed, field.name) for _, field, _ in declared(settings)}
    return settings(**{k: tuple(v) if isinstance(v, list) else v for k, v in given.items() if v is not None})


def to_arguments(settings: Any) -> list[str]:
    """The flags that give another process these settings."""
    arguments = []
    for name, field, _ in declared(settings):
        if (value := getattr(settings, field.name)) == field.default:
            continue
        if isinstance(value, bool):
            arguments.append(name if value else f"--no-{name[2:]}")
        else:
            arguments += [f"{name}={each}" for each in (value if isinstance(value, tuple) else [value])]
    return arguments


def check_utf8(arguments: Sequence[str]) -> None:
    """Names and prompts travel in JSON and protobuf, which hold nothing else."""
    for argument in arguments:
        if encodable(argument) != argument:
            raise Diagnosis(
                "the command line is not valid",
                where="reading the command line",
                because=f"{quoted(os.fsencode(argument))[1:]} is not UTF-8",
                fix="convert it to UTF-8; if it is a folder, rename it or link to it",
            )


def _reader(flag: Flag) -> Callable[[str], Any]:
    def read_value(text: str) -> Any:
        try:
            text = flag.aliases.get(text, text)
            if flag.choices and text not in flag.choices:
                raise ValueError(f"it must be one of {', '.join(flag.choices)}")
            if not text:
                raise ValueError("it is empty")
            return flag.parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"cannot use {quoted(text)}: {error}") from None

    return read_value
