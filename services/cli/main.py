"""The entry point of `tokenyard`. `COMMANDS` names the function that runs each command.

That function's module is imported only when the command runs, because imports are most of the start-up time.
"""

import argparse
import contextlib
import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..common.errors import Diagnosis
from ..common.packages import explain_import
from ..common.settings.parallel import ParallelSettings
from ..common.settings.router import PeerSettings, RouterSettings
from ..common.settings.shared import ServiceSettings
from ..common.settings.tokenizer import PairingSettings, TokenizerSettings
from ..common.settings.worker import WorkerServiceSettings, WorkerSettings
from ..supervision.console.display import open_display
from ..version import __version__
from .arguments import flags
from .arguments.command_line import CommandLine, Parser, read_command_line
from .commands.batch_settings import BatchSettings
from .commands.check_settings import CheckSettings
from .commands.clients.client_settings import (
    BenchSettings,
    ChatSettings,
    PromptSettings,
    ServerSettings,
    StatusSettings,
    TargetSettings,
)


@dataclass(frozen=True)
class Command:
    help: str
    function: str  # module:name. It takes MODEL if the command does, then the settings, then a service's reporter.
    settings: tuple[type, ...]
    takes_model: bool = False
    is_service: bool = False
    like_vllm: bool = False  # It takes --config, and knows all of vLLM's flags.


COMMANDS = {
    "serve": Command(
        "Serve a model: start a router, a tokenizer and a worker.",
        "cli.commands.serve:serve",
        (RouterSettings, WorkerSettings, ParallelSettings, TokenizerSettings),
        takes_model=True,
        like_vllm=True,
    ),
    "check": Command(
        "Say whether `serve` would start with these flags, and what each rank would hold. It reads no weight.",
        "cli.commands.check:check",
        (RouterSettings, WorkerSettings, ParallelSettings, TokenizerSettings, CheckSettings),
        takes_model=True,
        like_vllm=True,
    ),
    "run-batch": Command(
        "Answer a file of requests in OpenAI's batch format. After an interruption, it goes on where it stopped.",
        "offline.batch.command:run_batch",
        (RouterSettings, WorkerSettings, ParallelSettings, TokenizerSettings, BatchSettings),
        takes_model=True,
        like_vllm=True,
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
        "worker.launch.main:run_worker",
        (WorkerServiceSettings, WorkerSettings, ParallelSettings),
        takes_model=True,
        is_service=True,
        like_vllm=True,
    ),
    "chat": Command(
        "Chat with a running server.", "cli.commands.clients.talk:chat", (TargetSettings, PromptSettings, ChatSettings)
    ),
    "complete": Command(
        "Have a running server continue a text.", "cli.commands.clients.talk:complete", (TargetSettings, PromptSettings)
    ),
    "status": Command(
        "Show a router's workers, load and cache.",
        "cli.commands.clients.status:status",
        (ServerSettings, StatusSettings),
    ),
    "bench": Command(
        "Measure a server's throughput and latency.",
        "cli.commands.clients.bench:bench",
        (TargetSettings, BenchSettings),
    ),
    "env": Command("Print what a bug report needs, without secrets.", "cli.commands.env:print_environment", ()),
}


def main(arguments: Sequence[str] | None = None) -> None:
    gc.set_threshold(50_000)  # Imports make many objects and no garbage.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model may write what this locale cannot.
    try:
        try:
            _run(list(sys.argv[1:] if arguments is None else arguments))
        finally:
            if sys.stdout:
                sys.stdout.flush()
    except BrokenPipeError:  # The reader has closed the pipe, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes once more as it exits.
        sys.exit(128 + signal.SIGPIPE)
    except Diagnosis as diagnosis:
        sys.exit(str(diagnosis))
    except ModuleNotFoundError as error:
        sys.exit(str(explain_import(error)))
    except KeyboardInterrupt:
        sys.exit(130)


def parse(name: str, arguments: Sequence[str]) -> CommandLine:
    command = COMMANDS[name]
    epilog = "vLLM's other flags get a notice or a refusal: see docs/vllm-flags.md." if command.like_vllm else None
    others = ("check", "worker", "tokenizer", "router") if command.takes_model or command.is_service else ()
    owners = {
        alias: other
        for other in others
        for kind in COMMANDS[other].settings
        for long, _, flag in flags.declared(kind)
        for alias in (long, flag.short)
    }
    parser = Parser(owners, prog=f"tokenyard {name}", description=command.help, epilog=epilog)
    if command.is_service:
        parser.add_argument("--report-fd", type=int, help=argparse.SUPPRESS)  # See supervision/children/launching.py.
    return read_command_line(parser, arguments, command.settings, command.takes_model, command.like_vllm)


def _run(arguments: list[str]) -> None:
    if not arguments or arguments[0] not in COMMANDS:
        parser = Parser(prog="tokenyard", description="An LLM inference server.")
        parser.add_argument("--version", action="version", version=__version__)
        commands = parser.add_subparsers(metavar="COMMAND", required=True)
        for name, command in COMMANDS.items():
            commands.add_parser(name, help=command.help)
        parser.parse_args(arguments[:1] or ["--help"])  # Whatever it is, this prints and exits, or raises.
    name, command = arguments[0], COMMANDS[arguments[0]]
    try:
        with _explaining(name) if command.like_vllm else contextlib.nullcontext():
            _start(name, command, arguments[1:])
    except Diagnosis as diagnosis:
        if name == "check":
            from .commands.check_report import report_only

            report_only(diagnosis, as_json="--json" in arguments)
        raise


@contextlib.contextmanager
def _explaining(name: str) -> Iterator[None]:
    """Turn an unexpected exception into a diagnosis, as a service does. Its traceback goes to the log file."""
    try:
        yield
    except (Diagnosis, BrokenPipeError):
        raise
    except Exception as error:
        from ..common.lifecycle.reporter import Reporter
        from ..supervision.children.postmortem import explain_exception
        from ..supervision.console.log_file import LogFile

        log = LogFile()
        reporter = Reporter(lambda report: log.add(name, report.transcript))
        raise log.attach(explain_exception("the command", f"running tokenyard {name}", error, reporter)) from None


def _start(name: str, command: Command, arguments: list[str]) -> None:
    values, report_fd, notices = parse(name, arguments)

    def call(*more: Any) -> None:
        module, _, function = command.function.partition(":")
        getattr(importlib.import_module(f"..{module}", __package__), function)(*values, *more)

    if (where := next((each for each in values if isinstance(each, RouterSettings | ServiceSettings)), None)) is None:
        return call()
    for settings in values[command.takes_model :]:
        flags.export_secrets(settings)
    if name == "check":
        return call(notices)
    display = open_display(where.log_format, where.log_level, name)
    for notice in notices:
        display.say(notice)
    display.close()
    if command.is_service:
        from ..supervision.service_process import run_service

        run_service(name, where, call, report_fd)
    try:
        with _explaining(name):
            call()
    except Diagnosis as diagnosis:
        display.diagnosis(diagnosis)
        sys.exit(1)
