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


def add_flags(parser: argparse.ArgumentParser, *settings: type) -> None:
    """A setting that two of the classes inherit is one flag, which both read."""
    for name, field, flag in {each[1]: each for kind in settings for each in declared(kind)}.values():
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
    for _, field, flag in declared(settings):
        if flag.secret_variable and given[field.name] is None:
            secrets = _secrets_in(flag)
            given[field.name] = secrets if isinstance(field.default, tuple) else next(iter(secrets), None)
    return settings(**{k: tuple(v) if isinstance(v, list) else v for k, v in given.items() if v is not None})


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
    """Put them where child processes will find them."""
    for _, field, flag in declared(settings):
        if flag.secret_variable and (secrets := getattr(settings, field.name)):
            os.environ[flag.secret_variable] = "\n".join(secrets)


def _secrets_in(flag: Flag) -> list[str]:
    """One a line, which also drops the line end of a secret that was kept in a file."""
    try:
        return [flag.parse(line) for line in os.environ.get(flag.secret_variable, "").splitlines() if line]
    except ValueError as error:
        name = flag.secret_variable
        raise Diagnosis(
            f"cannot use {name}", where="reading the environment", because=str(error), fix="correct it"
        ) from None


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
            raise argparse.ArgumentTypeError(
                f"cannot use {'it' if flag.secret_variable else quoted(text)}: {error}"
            ) from None

    return read_value
