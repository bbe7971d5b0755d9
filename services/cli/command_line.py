"""Reads a command's arguments, and its --config file, into settings. It reports every fault at once."""

import argparse
import difflib
import os
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from ..common.errors import Diagnosis, Problems, encodable, quoted
from . import flags
from .spellings import normalize
from .vllm_flags import add_foreign_flags, judge

_WHERE = "reading the command line"


class Parser(argparse.ArgumentParser):
    """Its errors are diagnoses. It takes no abbreviations, which a new flag could make ambiguous."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise self.fault(message)

    def fault(self, because: str, guess: str = "") -> Diagnosis:
        fix = f"did you mean {guess}? If not, " * bool(guess) + f"see {self.prog} --help"
        return Diagnosis("the command line is not valid", where=_WHERE, because=because, fix=fix)

    def parse_noting(self, arguments: Sequence[str], problems: Problems, origin: str = "") -> argparse.Namespace:
        try:
            parsed, rest = self.parse_known_args(normalize(arguments))
        except ValueError as error:
            self.error(f"{error}{origin}")
        unknown = [each.partition("=")[0] for each in rest if each.startswith("-")]
        for name in unknown:  # What follows one may be its value, which may be a secret.
            long = f"--{name.lstrip('-').lower()}"
            close = difflib.get_close_matches(long, self._option_string_actions, 1, 0.8)
            problems.add(self.fault(f"there is no flag {name}{origin}", "".join(close)))
        if rest and not unknown:
            problems.add(self.fault(f"{quoted(rest[0])} belongs to no flag"))
        return parsed


class CommandLine(NamedTuple):
    values: list[Any]  # MODEL, if the command takes one, and then its settings.
    report_fd: int | None  # The pipe to a supervisor.
    notices: list[str]


def read_command_line(
    parser: Parser, arguments: Sequence[str], settings: Sequence[type], takes_model: bool, like_vllm: bool
) -> CommandLine:
    if takes_model:
        about = "A hub name, a folder or s3://BUCKET/PREFIX."
        parser.add_argument("positional_model", nargs="?", metavar="MODEL", help=about)
        parser.add_argument("--model", help="The same as MODEL.")
    if like_vllm:
        parser.add_argument("--config", metavar="FILE", help="A YAML file of flags. The command line overrides it.")
        add_foreign_flags(parser)
    flags.add_flags(parser, *settings)
    for argument in arguments:
        _check_utf8(argument)
    problems = Problems()
    parsed = parser.parse_noting(arguments, problems)
    models = {getattr(parsed, name, None) for name in ("positional_model", "model")} - {None}
    if like_vllm and parsed.config is not None:
        from .config_file import read_arguments  # YAML is slow to import.

        with problems.noting():
            in_file = read_arguments(parsed.config, parser._option_string_actions)
            typed = {name: value for name, value in vars(parsed).items() if value is not None}
            parsed = argparse.Namespace(**vars(parser.parse_noting(in_file, problems, f" in {parsed.config}")) | typed)
            models = models or {parsed.model} - {None}
    if takes_model and len(models) != 1 and not problems.errors:  # An unknown flag's value passes for MODEL.
        problems.add(
            parser.fault("MODEL and --model differ" if models else "MODEL is missing: give a hub name or a folder")
        )
    values: list[Any] = [flags.read(parsed, each, lambda why: problems.add(parser.fault(why))) for each in settings]
    notices = judge(parsed, problems) if like_vllm else []
    problems.raise_any()
    return CommandLine([*models, *values], getattr(parsed, "report_fd", None), notices)


def _check_utf8(argument: str) -> None:
    """Names and prompts travel in JSON and protobuf, which hold nothing else."""
    if encodable(argument) != argument:
        raise Diagnosis(
            "the command line is not valid",
            where=_WHERE,
            because=f"{quoted(os.fsencode(argument))[1:]} is not UTF-8",
            fix="convert it to UTF-8; if it is a folder, rename it or link to it",
        )
