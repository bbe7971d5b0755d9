"""The commands. Each imports what it needs only when it runs: imports decide the start-up time."""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .. import __version__
from ..common.errors import Diagnosis
from ..common.parallel_settings import ParallelSettings, RankSettings
from ..common.settings import (
    PairingSettings,
    PeerSettings,
    RouterSettings,
    ServiceSettings,
    TokenizerSettings,
    WorkerSettings,
)
from . import flags
from .client_settings import BenchSettings, ChatSettings, PromptSettings, ServerSettings, StatusSettings, TargetSettings
from .display import open_display


@dataclass(frozen=True)
class Command:
    help: str  # Empty for one that only Tokenyard itself runs.
    function: str  # module:name. It takes MODEL if the command does, then the settings, then a service's reporter.
    settings: tuple[type, ...]
    takes_model: bool = False
    is_service: bool = False


COMMANDS = {
    "serve": Command(
        "Serve a model: start a router, a tokenizer and a worker.",
        "cli.supervisor:serve",
        (RouterSettings, WorkerSettings, ParallelSettings, TokenizerSettings),
        takes_model=True,
    ),
    "router": Command(
        "Run a router alone.", "router.service:run_router", (RouterSettings, PeerSettings), is_service=True
    ),
    "tokenizer": Command(
        "Run a tokenizer alone.",
        "tokenizer.service:run_tokenizer",
        (ServiceSettings, TokenizerSettings, PairingSettings),
        takes_model=True,
        is_service=True,
    ),
    "worker": Command(
        "Run a worker alone.",
        "cli.node:run_worker",
        (ServiceSettings, WorkerSettings, ParallelSettings),
        takes_model=True,
        is_service=True,
    ),
    "rank": Command(
        "",
        "cli.rank:run_rank",
        (ServiceSettings, WorkerSettings, ParallelSettings, RankSettings),
        takes_model=True,
        is_service=True,
    ),
    "chat": Command("Chat with a running server.", "cli.talk:chat", (TargetSettings, PromptSettings, ChatSettings)),
    "complete": Command(
        "Have a running server continue a text.", "cli.talk:complete", (TargetSettings, PromptSettings)
    ),
    "status": Command(
        "Show a router's workers, load and cache.", "cli.status:status", (ServerSettings, StatusSettings)
    ),
    "bench": Command("Measure a server's throughput and latency.", "cli.bench:bench", (TargetSettings, BenchSettings)),
}


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model may write what this locale cannot.
    try:
        try:
            _run(flags.normalize(sys.argv[1:] if arguments is None else arguments))
        finally:
            print(end="", flush=True)
    except BrokenPipeError:  # The reader has had enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes once more as it exits.
        sys.exit(128 + signal.SIGPIPE)
    except Diagnosis as diagnosis:
        sys.exit(str(diagnosis))
    except KeyboardInterrupt:
        sys.exit(130)


def parse(name: str, arguments: Sequence[str]) -> tuple[list[Any], int | None]:
    """Return what the command's function takes, and the pipe to a supervisor, if there is one."""
    command = COMMANDS[name]
    parser = flags.Parser(prog=f"tokenyard {name}", description=command.help)
    if command.takes_model:
        parser.add_argument(
            "positional_model", nargs="?", metavar="MODEL", help="A hub name, a folder or s3://BUCKET/PREFIX."
        )
        parser.add_argument("--model", help="The same as MODEL.")
    if command.is_service:
        parser.add_argument("--report-fd", type=int, help=argparse.SUPPRESS)
    flags.add_flags(parser, *command.settings)
    flags.check_utf8(arguments)
    parsed = parser.parse_args(arguments)
    values: list[Any] = [flags.read(parsed, settings) for settings in command.settings]
    if command.takes_model:
        models = {model for model in (parsed.positional_model, parsed.model) if model is not None}
        if len(models) != 1:
            parser.error("MODEL and --model differ" if models else "MODEL is missing: give a hub name or a folder")
        values.insert(0, models.pop())
    return values, getattr(parsed, "report_fd", None)


def _run(arguments: list[str]) -> None:
    if not arguments or arguments[0] not in COMMANDS:
        parser = flags.Parser(prog="tokenyard", description="An LLM inference server.")
        parser.add_argument("--version", action="version", version=__version__)
        commands = parser.add_subparsers(metavar="COMMAND", required=True)
        for name, command in COMMANDS.items():
            if command.help:
                commands.add_parser(name, help=command.help)
        parser.parse_args(arguments[:1] or ["--help"])  # Whatever it is, this prints and exits, or raises.
    name, command = arguments[0], COMMANDS[arguments[0]]
    values, report_fd = parse(name, arguments[1:])

    def call(*more: Any) -> None:
        module, _, function = command.function.partition(":")
        getattr(importlib.import_module(f"..{module}", __package__), function)(*values, *more)

    if (where := next((each for each in values if isinstance(each, RouterSettings | ServiceSettings)), None)) is None:
        return call()
    flags.export_secrets(where)
    if command.is_service:
        from .service_process import run_service

        run_service(name, where, call, report_fd)
    try:
        call()
    except Diagnosis as diagnosis:
        open_display(where.log_format, name).diagnosis(diagnosis)
        sys.exit(1)
