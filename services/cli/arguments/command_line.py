"""Reads a command's arguments, and its --config file, into settings. It reports every fault at once."""

import argparse
import difflib
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from ...common.errors import Diagnosis, Problems, encodable, quoted
from . import flags
from .aliases import normalize
from .vllm_flags import add_foreign_flags, foreign_flags, judge

_WHERE = "reading the command line"


class Parser(argparse.ArgumentParser):
    """Its errors are diagnoses. It takes no abbreviations, which a new flag could make ambiguous."""

    def __init__(self, owners: Mapping[str, str] | None = None, **options: Any) -> None:
        """`owners` maps other commands' flags to those commands, so that an error can say where a flag belongs."""
        super().__init__(allow_abbrev=False, **options)
        self._owners = owners or {}

    def error(self, message: str) -> NoReturn:
        raise self.fault(message)

    def fault(self, because: str, hint: str = "") -> Diagnosis:
        fix = f"{hint} see {self.prog} --help".lstrip()
        return Diagnosis("the command line is not valid", where=_WHERE, because=because, fix=fix)

    def parse_noting(self, arguments: Sequence[str], problems: Problems, origin: str = "") -> argparse.Namespace:
        names = (sorted(action.option_strings, key=len) for action in self._actions if action.option_strings)
        long_names = {short: each[0] for short, *each in names if not short.startswith("--")}
        try:
            parsed, rest = self.parse_known_args(normalize(arguments, long_names))
        except ValueError as error:
            self.error(f"{error}{origin}")
        unknown = [each.partition("=")[0] for each in rest if each.startswith("-")]
        for name in unknown:  # What follows one may be its value, which may be a secret.
            if owner := self._owners.get(name):
                problems.add(self.fault(f"{name}{origin} is a flag of `tokenyard {owner}`", "give it there, and"))
            else:
                close = " or ".join(self._suggestions(name.lstrip("-").lower()))
                hint = f"did you mean {close}? If not," * bool(close)
                problems.add(self.fault(f"there is no flag {name}{origin}", hint))
        if rest and not unknown:
            problems.add(self.fault(f"{quoted(rest[0])} belongs to no flag"))
        return parsed

    def _suggestions(self, typed: str) -> list[str]:
        """The flag that `typed` is a typo of, or else the flags in --help that it abbreviates."""
        known = self._option_string_actions
        if f"-{typed}" in known:
            return [f"-{typed}"]
        words = re.compile("-" + ".*-".join(map(re.escape, typed.split("-"))))
        shown = [name for name in known if known[name].help != argparse.SUPPRESS and not name.startswith("--no-")]
        return (
            difflib.get_close_matches(f"--{typed}", known, 1, 0.9)
            or sorted((name for name in shown if len(typed) > 2 and words.search(name)), key=len)[:2]
            or difflib.get_close_matches(f"--{typed}", known, 1, 0.8)
        )


class CommandLine(NamedTuple):
    values: list[Any]  # MODEL, if the command takes one, and then its settings.
    report_fd: int | None  # The socket to a supervisor.
    notices: list[str]


def read_command_line(
    parser: Parser, arguments: Sequence[str], settings: Sequence[type], takes_model: bool, like_vllm: bool
) -> CommandLine:
    if takes_model:
        about = "A hub name, a folder or s3://BUCKET/PREFIX."
        parser.add_argument("positional_model", nargs="?", metavar="MODEL", help=about)
        parser.add_argument("--model", help="The same as MODEL.")
    foreign = foreign_flags({name for each in settings for name, _, _ in flags.declared(each)}) if like_vllm else []
    if like_vllm:
        about = "A YAML file of flags. The command line overrides it."
        parser.add_argument("--config", action="append", metavar="FILE", help=about)
        add_foreign_flags(parser, foreign)
    flags.add_flags(parser, *settings)
    for argument in arguments:
        _check_utf8(argument)
    problems = Problems()
    parsed = parser.parse_noting(arguments, problems)
    models = {getattr(parsed, name, None) for name in ("positional_model", "model")} - {None}
    if like_vllm and parsed.config is not None:
        from .config_file import read_arguments  # YAML is slow to import.

        with problems.noting():
            path, *more = parsed.config
            if more:
                parser.error("--config is given twice, and only one file is read")
            in_file = read_arguments(path, parser._option_string_actions)
            typed = {name: value for name, value in vars(parsed).items() if value is not None}
            parsed = argparse.Namespace(**vars(parser.parse_noting(in_file, problems, f" in {path}")) | typed)
            models = models or {parsed.model} - {None}
    if takes_model and len(models) != 1 and not problems.errors:  # An unknown flag's value looks like MODEL.
        problems.add(parser.fault("MODEL and --model differ") if models else _no_model(parser, parsed))
    if like_vllm:  # In vLLM, the value None leaves a flag out.
        parsed = argparse.Namespace(**{name: None if each == "None" else each for name, each in vars(parsed).items()})
    values: list[Any] = [flags.read(parsed, each, lambda why: problems.add(parser.fault(why))) for each in settings]
    notices = judge(parsed, foreign, problems)
    problems.raise_any()
    return CommandLine([*models, *values], getattr(parsed, "report_fd", None), notices)


def _no_model(parser: Parser, parsed: argparse.Namespace) -> Diagnosis:
    for name, values in vars(parsed).items():
        if isinstance(values, list) and len(values) > 1:
            because = f"MODEL is missing, and --{name.replace('_', '-')} takes every word up to the next flag"
            return parser.fault(because, "put MODEL first, and")
    return parser.fault("MODEL is missing: give a hub name or a folder")


def _check_utf8(argument: str) -> None:
    """Names and prompts travel in JSON and protobuf, which hold nothing else."""
    if encodable(argument) != argument:
        raise Diagnosis(
            "the command line is not valid",
            where=_WHERE,
            because=f"{quoted(os.fsencode(argument))[1:]} is not UTF-8",
            fix="convert it to UTF-8; if it is a folder, rename it or link to it",
        )
