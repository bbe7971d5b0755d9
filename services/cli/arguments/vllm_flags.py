"""The flags of `vllm serve` that are not settings here. Each gets a notice or a refusal."""

import argparse
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from ...common.errors import Diagnosis, Problems, quoted
from .vllm_table import FOREIGN, NOT_APPLIED, REFUSED, Group


class ForeignFlag(NamedTuple):
    name: str
    short: str
    takes: str  # "", "=" or "=*".
    harmless: list[str]
    group: Group

    @property
    def dest(self) -> str:
        return self.name[2:].replace("-", "_")


def flags_of(groups: Sequence[Group]) -> Iterator[ForeignFlag]:
    for group in groups:
        for entry in group.flags.split():
            long, _, short = entry.partition(",")
            name, takes, values = long.partition("=")
            several = values == "*"
            harmless = values.split("|") if values and not several else []
            yield ForeignFlag(f"--{name}", short, takes + "*" * several, harmless, group)


def foreign_flags(settings: Container[str]) -> list[ForeignFlag]:
    """The table's flags that are not among a command's settings."""
    return [flag for flag in flags_of(FOREIGN) if flag.name not in settings]


def add_foreign_flags(parser: argparse.ArgumentParser, foreign: Sequence[ForeignFlag]) -> None:
    for flag in foreign:
        names = filter(None, (flag.name, flag.short))
        if flag.takes:
            parser.add_argument(*names, nargs="+" if flag.takes == "=*" else None, help=argparse.SUPPRESS)
        else:
            parser.add_argument(*names, action=argparse.BooleanOptionalAction, help=argparse.SUPPRESS)


def judge(parsed: argparse.Namespace, foreign: Sequence[ForeignFlag], problems: Problems) -> list[str]:
    """Note the flags that are refused, and return a notice for each group of the others that were given."""
    idle: dict[str, list[str]] = {}
    notices = []
    for flag in foreign:
        if (value := getattr(parsed, flag.dest, None)) is None:
            continue
        group, asks = flag.group, value is not False and value not in flag.harmless
        typed = flag.name + f" {quoted(value)}" * bool(flag.harmless)
        if asks and group in REFUSED:
            where = "reading the command line"
            problems.add(Diagnosis(f"vLLM's {typed} is not supported", where=where, because=group.why, fix=group.fix))
        elif asks and group in NOT_APPLIED:
            notices.append(f"{typed} is not applied, so answers may differ from vLLM's: {group.why}; {group.fix}.")
        else:
            idle.setdefault(group.why, []).append(f"--no-{flag.name[2:]}" if value is False else flag.name)
    return [*(changes_nothing(names, why) for why, names in idle.items()), *notices]


def changes_nothing(names: Sequence[str], why: str) -> str:
    return f"{' and '.join(names)} change{'s' * (len(names) == 1)} nothing here: {why}."
